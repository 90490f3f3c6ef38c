//! `phoenix attach`: the owner's end of a program's console.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::time::Duration;

use clock::Time;
use notation::file::{self, Readers};
use notation::{Format, Size};
use owner::OwnerKeys;
use secret::Key;
use serde::{Deserialize, Serialize};
use startup::console::{Blocks, Event, Fault, Greeting, MOST_BYTES};
use startup::{Description, Keys, Name};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::failure::Failure;
use crate::output::log;
use crate::state::State;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// A member's name
    name: Name,
    /// The console's address, for a conclave that runs from another state folder or machine
    #[arg(long, value_name = "ADDR")]
    pub(crate) address: Option<String>,
    /// With --address, the conclave's name [default: the member's]
    #[arg(long, value_name = "NAME", requires = "address")]
    conclave: Option<Name>,
    /// Only read
    #[arg(long)]
    no_stdin: bool,
}

/// What `phoenix run` leaves in its state folder.
#[derive(Serialize, Deserialize)]
struct Notice {
    conclave: Name,
    members: Vec<Name>,
    address: SocketAddr,
}

const FOLDER: &str = "console";
/// No member can have this name.
const NOTICE_FILE: &str = ".address";
const NOTICE: Format = Format::new("console's address", 1);
const PATIENCE: Duration = Duration::from_secs(60);
const LONGEST_RECORD: Size = Size::mib(8);

/// Also removes what the last run kept, which could be taken for this run's.
pub(super) fn announce(
    state: &State,
    description: &Description,
    address: SocketAddr,
) -> Result<(), Failure> {
    let members: Vec<_> =
        description.members.iter().map(|member| member.name.get_ref().clone()).collect();
    let folder = state.folder(FOLDER)?;
    members.iter().for_each(|member| drop(std::fs::remove_file(folder.join(member))));
    let notice = NOTICE.encode(&Notice { conclave: description.name.clone(), members, address });
    file::replace(&folder.join(NOTICE_FILE), &notice, Readers::User)
        .map_err(|error| state.unusable(error))
}

pub(crate) async fn run(arguments: Arguments, state: &State) -> Result<(), Failure> {
    let (name, folder) = (&arguments.name, state.path().join(FOLDER));
    let key = |conclave| {
        Ok::<_, Failure>(
            Keys::derive(&OwnerKeys::open(&state.home())?.conclave_root(), conclave).console,
        )
    };
    if let Some(address) = &arguments.address {
        state.contact()?;
        let stream = connect(address)
            .await
            .map_err(|error| Failure::new(format!("cannot reach {address}: {error}")))?;
        return talk(stream, &key(arguments.conclave.as_ref().unwrap_or(name))?, &arguments).await;
    }
    let notice = file::read(&folder.join(NOTICE_FILE), Size::kib(64)).map_err(|_| {
        Failure::new(format!(
            "no conclave has run from {}; name its --state or its --address",
            state.path().display()
        ))
    })?;
    let Notice { conclave, members, address } = NOTICE.decode(&notice)?;
    if !members.contains(name) {
        let members: Vec<&str> = members.iter().map(|member| &**member).collect();
        return Err(Failure::usage(format!(
            "the conclave has no member {name}, only {}",
            members.join(", ")
        )));
    }
    let key = key(&conclave)?;
    // A conclave that ends keeps each console first, and stops listening after.
    if !folder.join(name).exists()
        && let Ok(stream) = connect(&address.to_string()).await
    {
        return talk(stream, &key, &arguments).await;
    }
    let record = file::read(&folder.join(name), LONGEST_RECORD);
    let record = record.map_err(|_| faulty(Fault::Cut))?;
    let mut rest = &record[..];
    let (ours, theirs) = (Greeting::receive(&mut rest).await, Greeting::receive(&mut rest).await);
    let ours = ours.and_then(|it| if it.member == *name { Ok(it) } else { Err(Fault::Forged(0)) });
    let [output, _] = Blocks::pair(&key, &ours.map_err(faulty)?, &theirs.map_err(faulty)?);
    show(output, &mut rest).await
}

async fn connect(address: &str) -> io::Result<TcpStream> {
    let stream = timeout(PATIENCE, TcpStream::connect(address)).await??;
    stream.set_nodelay(true).map(|()| stream)
}

async fn talk(stream: TcpStream, key: &Key, arguments: &Arguments) -> Result<(), Failure> {
    let ((mut from, mut to), ours) = (stream.into_split(), Greeting::new(arguments.name.clone()));
    let greet = async {
        ours.send(&mut to).await.ok()?;
        let [mut output, mut input] =
            Blocks::pair(key, &ours, &Greeting::receive(&mut from).await.ok()?);
        input.send(&mut to, &Event::Opened(0)).await.ok()?;
        match output.receive(&mut from).await {
            Err(Fault::Cut) => None,
            opened => Some(opened.map(|_| (output, input))),
        }
    };
    let refused = || {
        Failure::new(
            "the console did not open: check the member's and the conclave's names, and that this is its owner's --state",
        )
    };
    let (output, input) =
        timeout(PATIENCE, greet).await.ok().flatten().ok_or_else(refused)?.map_err(faulty)?;
    tokio::select! {
        shown = show(output, &mut from) => shown,
        never = type_in(input, &mut to), if !arguments.no_stdin => never,
    }
}

/// Ends with the program's own status.
async fn show(mut output: Blocks, from: &mut (impl AsyncRead + Unpin)) -> Result<(), Failure> {
    loop {
        match output.receive(from).await.map_err(faulty)? {
            // The host could show the record of any earlier run.
            Event::Opened(start) => {
                log(format!("from the run that started at {}", Time::from_secs(start)))
            }
            Event::Forgotten(bytes) => {
                log(format!("the conclave no longer has the first {bytes} bytes"))
            }
            Event::Output(bytes) => {
                io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush())?
            }
            Event::Error(bytes) => io::stderr().write_all(&bytes)?,
            Event::Ended(status) => return Failure::passed_on(status),
            _ => {}
        }
    }
}

/// An input that is empty from the start, such as `/dev/null`, leaves the program's open.
async fn type_in(mut input: Blocks, to: &mut (impl AsyncWrite + Unpin)) -> ! {
    let (sender, mut typed) = mpsc::channel(4);
    std::thread::spawn(move || {
        let (mut buffer, mut end) = (vec![0; MOST_BYTES], None);
        while let Ok(length @ 1..) = io::stdin().read(&mut buffer) {
            end = Some(Event::InputEnded);
            _ = sender.blocking_send(Event::Input(buffer[..length].to_vec().into()));
        }
        end.map(|end| sender.blocking_send(end))
    });
    while let Some(event) = typed.recv().await {
        _ = input.send(to, &event).await;
    }
    std::future::pending().await
}

fn faulty(fault: Fault) -> Failure {
    Failure::new(format!("the console cannot be trusted from here on: {fault}"))
}
