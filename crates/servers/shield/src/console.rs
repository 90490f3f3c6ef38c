//! The console shield: keeps each program's latest output, and talks to `phoenix attach`.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use clock::Time;
use notation::file::{self, Readers};
use notation::log;
use secret::Key;
use startup::console::{Blocks, Event, Greeting, MOST_BYTES};
use startup::{Name, Plan};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, RwLock, mpsc, watch};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::cell::Cell;
use crate::context;
use crate::relay::accept_each;

#[derive(Clone)]
pub(crate) struct Consoles(Arc<Shared>);

struct Shared {
    key: Key,
    start: Time,
    all: BTreeMap<Name, Console>,
    /// Each conversation holds a share of it.
    talking: RwLock<()>,
}

/// It outlives its program's restarts.
pub(crate) struct Console {
    theirs: [OwnedFd; 3],
    input: Mutex<Option<pipe::Sender>>,
    history: Arc<Mutex<History>>,
    ended: watch::Sender<bool>,
    readers: Mutex<Vec<JoinHandle<()>>>,
}

#[derive(Default)]
struct History {
    events: VecDeque<Event>,
    weight: usize,
    forgotten: u64,
    watchers: Vec<mpsc::Sender<Event>>,
}

const KEPT: usize = 1 << 20;
/// What an event costs beside its bytes.
const OVERHEAD: usize = 64;
const MOST_CONVERSATIONS: usize = 256;
/// For a greeting, and for a reader that takes no more output. The program waits meanwhile.
const PATIENCE: Duration = Duration::from_secs(30);
/// For readers to take what is left when the conclave ends.
const FAREWELL: Duration = Duration::from_secs(10);

impl Consoles {
    pub(crate) fn open(
        plan: &Plan,
        cell: &Cell,
        listener: std::net::TcpListener,
        start: Time,
    ) -> io::Result<Self> {
        let console = |name: &Name| Ok((name.clone(), Console::new(cell.owner_of(name))?));
        let all = plan.programs.iter().map(|it| console(&it.name)).collect::<io::Result<_>>()?;
        let key = plan.keys.console.clone();
        let consoles = Self(Arc::new(Shared { key, start, all, talking: RwLock::new(()) }));
        let (listener, ours) = (TcpListener::from_std(listener)?, consoles.clone());
        tokio::spawn(accept_each(listener, MOST_CONVERSATIONS, move |stream, _| {
            ours.clone().talk(stream)
        }));
        Ok(consoles)
    }

    pub(crate) fn of(&self, name: &Name) -> &Console {
        &self.0.all[name]
    }

    /// Leaves each console in `folder`, as a conversation with nobody.
    pub(crate) async fn close(&self, folder: &Path) {
        for (name, console) in &self.0.all {
            let kept = async {
                let (greetings, mut bytes) =
                    ([(); 2].map(|()| Greeting::new(name.clone())), Vec::new());
                let [mut output, _] = Blocks::pair(&self.0.key, &greetings[0], &greetings[1]);
                for greeting in &greetings {
                    greeting.send(&mut bytes).await?;
                }
                let past = console.history.lock().await.past(self.0.start);
                for event in &past {
                    output.send(&mut bytes, event).await?;
                }
                file::replace(&folder.join(name), &bytes, Readers::User)
            };
            kept.await.map_err(context(format!("keep the console of {name}"))).unwrap_or_else(log);
            console.history.lock().await.watchers.clear();
        }
        _ = timeout(FAREWELL, self.0.talking.write()).await;
    }

    /// A stranger learns nothing, so every failure is the same: the connection closes.
    async fn talk(self, stream: TcpStream) -> Option<()> {
        let (mut from, mut to) = stream.into_split();
        let greet = async {
            let theirs = Greeting::receive(&mut from).await.ok()?;
            let (console, ours) =
                (self.0.all.get(&theirs.member)?, Greeting::new(theirs.member.clone()));
            ours.send(&mut to).await.ok()?;
            let [output, mut input] = Blocks::pair(&self.0.key, &theirs, &ours);
            input.receive(&mut from).await.ok().map(|_| (console, output, input))
        };
        let (console, mut output, mut input) = timeout(PATIENCE, greet).await.ok()??;
        let (_talking, (watcher, mut live)) = (self.0.talking.read().await, mpsc::channel(16));
        let past = {
            let mut history = console.history.lock().await;
            history.watchers.retain(|watcher| !watcher.is_closed());
            history.watchers.push(watcher);
            history.past(self.0.start)
        };
        let showing = async {
            let mut past = past.into_iter();
            loop {
                let event = match past.next() {
                    Some(event) => event,
                    None => live.recv().await?,
                };
                timeout(PATIENCE, output.send(&mut to, &event)).await.ok()?.ok()?;
                if matches!(event, Event::Ended(_)) {
                    return Some(());
                }
            }
        };
        let typing = async {
            while let Ok(event) = input.receive(&mut from).await {
                let mut pipe = console.input.lock().await;
                match (event, pipe.as_mut()) {
                    (Event::Input(bytes), Some(pipe)) => _ = pipe.write_all(&bytes).await,
                    (Event::InputEnded, _) => *pipe = None,
                    _ => {}
                }
            }
        };
        tokio::select! {
            shown = showing => shown?,
            () = typing => return None,
        }
        // Closing with input unread would reset the connection, and lose the end of the output.
        timeout(FAREWELL, tokio::io::copy(&mut from, &mut tokio::io::sink())).await.ok().map(drop)
    }
}

impl Console {
    /// The pipes belong to the program's user, who may open them again as `/dev/stderr`.
    fn new((uid, gid): (u32, u32)) -> io::Result<Self> {
        let [stdin, stdout, stderr] = [std::io::pipe()?, std::io::pipe()?, std::io::pipe()?];
        let theirs: [OwnedFd; 3] = [stdin.0.into(), stdout.1.into(), stderr.1.into()];
        theirs.iter().try_for_each(|end| std::os::unix::fs::fchown(end, Some(uid), Some(gid)))?;
        let (history, ended) = (Arc::<Mutex<History>>::default(), watch::Sender::new(false));
        let reader = |end: io::PipeReader, event| {
            let end = pipe::Receiver::from_owned_fd(end.into())?;
            io::Result::Ok(tokio::spawn(record(end, event, history.clone(), ended.subscribe())))
        };
        let readers = vec![
            reader(stdout.0, (|bytes| Event::Output(bytes.into())) as fn(Vec<u8>) -> Event)?,
            reader(stderr.0, |bytes| Event::Error(bytes.into()))?,
        ];
        let input = Some(pipe::Sender::from_owned_fd(stdin.1.into())?).into();
        Ok(Self { theirs, input, history, ended, readers: readers.into() })
    }

    pub(crate) fn streams(&self) -> [BorrowedFd<'_>; 3] {
        self.theirs.each_ref().map(AsFd::as_fd)
    }

    /// Comes after all that the program wrote.
    pub(crate) async fn end(&self, status: u8) {
        self.ended.send_replace(true);
        for reader in self.readers.lock().await.drain(..) {
            _ = reader.await;
        }
        self.history.lock().await.add(Event::Ended(status)).await;
    }
}

async fn record(
    mut pipe: pipe::Receiver,
    event: fn(Vec<u8>) -> Event,
    history: Arc<Mutex<History>>,
    mut ended: watch::Receiver<bool>,
) {
    let mut buffer = vec![0; MOST_BYTES];
    while !*ended.borrow() {
        let read = tokio::select! {
            read = pipe.read(&mut buffer) => read,
            _ = ended.changed() => break,
        };
        let Ok(length @ 1..) = read else { return };
        history.lock().await.add(event(buffer[..length].to_vec())).await;
    }
    // A process that the program left behind may write on, so only what is there now is taken.
    let mut left = rustix::io::ioctl_fionread(&pipe).unwrap_or(0);
    while left > 0 {
        let Ok(length @ 1..) = rustix::io::read(&pipe, &mut buffer[..]) else { return };
        history.lock().await.add(event(buffer[..length].to_vec())).await;
        left = left.saturating_sub(length as u64);
    }
}

impl History {
    async fn add(&mut self, event: Event) {
        for watcher in std::mem::take(&mut self.watchers) {
            if watcher.send(event.clone()).await.is_ok() {
                self.watchers.push(watcher);
            }
        }
        self.weight += length(&event) + OVERHEAD;
        self.events.push_back(event);
        while self.weight > KEPT {
            let length = self.events.pop_front().as_ref().map_or(0, length);
            self.weight -= length + OVERHEAD;
            self.forgotten += length as u64;
        }
    }

    fn past(&self, start: Time) -> Vec<Event> {
        let forgotten = (self.forgotten > 0).then_some(Event::Forgotten(self.forgotten));
        let opened = [Event::Opened(start.as_secs())].into_iter();
        opened.chain(forgotten).chain(self.events.iter().cloned()).collect()
    }
}

fn length(event: &Event) -> usize {
    match event {
        Event::Output(bytes) | Event::Error(bytes) => bytes.len(),
        _ => 0,
    }
}
