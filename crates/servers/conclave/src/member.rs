//! A member's view of its conclave.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::io;
use std::os::fd::OwnedFd;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use channel::{Attester, CallError, Client, LocalStream, Post, Sender};
use futures_util::future::BoxFuture;
use manifest::{Manifest, Role, TimeTrust};
use notation::{log, printable};
use parking_lot::Mutex;
use rustix::process::Signal;
use secret::{Digest, Key};
use tee::Evidence;
use tokio::runtime::{self, Runtime};
use tokio::sync::{mpsc, oneshot, watch};

use crate::message::{Attest, CALL_LIMIT, FromMember, GetSealingKey, ToMember};
use crate::process::enter;
use crate::{Setup, names, sandbox};

/// Clones share one link to init, which has a thread of its own. Use them on any runtime.
#[derive(Clone)]
pub struct Member(Arc<Shared>);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("init: {0}")]
pub struct MemberError(String);

struct Shared {
    role: Role,
    manifest: Manifest,
    post: Post,
    init: Client,
    runtime: runtime::Handle,
    setup: watch::Sender<Arc<Setup>>,
    /// The time that is allowed, once the member must stop.
    stop: watch::Sender<Option<Duration>>,
    last_connect: AtomicU64,
    connecting: Mutex<BTreeMap<u64, oneshot::Sender<Result<LocalStream, String>>>>,
    callers: mpsc::Sender<(Role, LocalStream)>,
    waiting_callers: tokio::sync::Mutex<mpsc::Receiver<(Role, LocalStream)>>,
}

const DEADLINE: Duration = Duration::from_secs(15);
const MOST_WAITING_CALLERS: usize = 4096;
const LONGEST_REASON: usize = 4096;

/// The whole of `phoenix internal member ROLE`: enters the sandbox, then runs `work`.
///
/// Call it before any thread starts, or that thread would stay outside the sandbox. `work` should
/// return only after [`Member::stopping`]. Its error goes to the host's log.
pub fn run_member<E: Display>(role: Role, work: impl FnOnce(Member) -> Result<(), E>) -> ExitCode {
    let member = match join(role) {
        Ok(member) => member,
        Err(error) => {
            log(format_args!("{role}: {error}"));
            return ExitCode::FAILURE;
        }
    };
    let Err(error) = work(member.clone()) else { return ExitCode::SUCCESS };
    let mut reason = error.to_string();
    reason.truncate(reason.floor_char_boundary(LONGEST_REASON));
    _ = member.0.runtime.block_on(member.0.post.send(&FromMember::Failed(reason), &[]));
    ExitCode::FAILURE
}

fn join(role: Role) -> io::Result<Member> {
    let socket = enter(role.as_str())?;
    // If init died before this, the first read below says so.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    let runtime = runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
    let member = runtime.block_on(async {
        let post = Post::new(socket, Sender::Parent)?;
        let first = post.receive().await?;
        if let (ToMember::LookUp(address), _) = &first {
            names::answer(&post, role, address).await?;
            std::process::exit(0);
        }
        let ((ToMember::Start(profile, manifest), calls), (ToMember::Setup(setup), listeners)) =
            (first, post.receive().await?)
        else {
            return Err(io::Error::other("init sent a letter out of turn"));
        };
        let setup = setup.unpack(listeners)?;
        if let Err(error) = sandbox::enter(role, profile, &setup.folders) {
            post.send(&FromMember::Failed(error.to_string()), &[]).await?;
            std::process::exit(1);
        }
        let (callers, waiting_callers) = mpsc::channel(MOST_WAITING_CALLERS);
        Ok(Member(Arc::new(Shared {
            role,
            manifest,
            post,
            init: Client::new(stream(calls)?, CALL_LIMIT),
            runtime: runtime.handle().clone(),
            setup: watch::Sender::new(setup),
            stop: watch::Sender::new(None),
            last_connect: AtomicU64::new(0),
            connecting: Mutex::default(),
            callers,
            waiting_callers: waiting_callers.into(),
        })))
    })?;
    names::fall_back_on(member.0.init.clone(), runtime.handle().clone());
    let shared = member.0.clone();
    std::thread::Builder::new().name("init-link".into()).spawn(move || shared.follow(&runtime))?;
    Ok(member)
}

impl Member {
    pub fn role(&self) -> Role {
        self.0.role
    }

    /// From the manifest, and so measured. Where those servers are is in the [`Setup`].
    pub fn time(&self) -> Option<&TimeTrust> {
        self.0.manifest.time()
    }

    /// Unlike the [`Setup`], it is measured, so it may decide what a member is willing to do.
    pub fn manifest(&self) -> &Manifest {
        &self.0.manifest
    }

    /// The latest. Keeping it keeps its listeners open.
    pub fn setup(&self) -> Arc<Setup> {
        self.0.setup.borrow().clone()
    }

    /// Changes on each reload from now on. Take this first, and the first setup from it.
    pub fn setups(&self) -> watch::Receiver<Arc<Setup>> {
        self.0.setup.subscribe()
    }

    /// Says that this member serves.
    pub fn ready(&self) {
        self.tell(FromMember::Ready);
    }

    /// Waits for the order to stop, and returns how long after it this process will be killed.
    pub async fn stopping(&self) -> Duration {
        let mut stop = self.0.stop.subscribe();
        stop.wait_for(Option::is_some).await.ok().and_then(|grace| *grace).unwrap_or_default()
    }

    /// A new link to a member that the manifest lets this one call. If that one is restarting,
    /// the link waits for it.
    pub async fn connect(&self, callee: Role) -> Result<LocalStream, MemberError> {
        self.connect_to(callee, None).await
    }

    /// The same, or with a name to an [extra](crate::Conclave::set_extra) of that role.
    pub async fn connect_to(
        &self,
        callee: Role,
        extra: Option<String>,
    ) -> Result<LocalStream, MemberError> {
        let number = self.0.last_connect.fetch_add(1, Ordering::Relaxed);
        let (sender, link) = oneshot::channel();
        self.0.connecting.lock().insert(number, sender);
        self.tell(FromMember::Connect(number, callee, extra));
        match tokio::time::timeout(DEADLINE, link).await {
            Ok(Ok(link)) => link.map_err(MemberError),
            _ => Err(CallError::Deadline(DEADLINE).into()),
        }
    }

    /// The next link from another member, for whose role init vouches.
    pub async fn accept(&self) -> (Role, LocalStream) {
        let caller = self.0.waiting_callers.lock().await.recv().await;
        caller.expect("this handle keeps the sending side")
    }

    /// For [`tee::seal`]: this role's own, if the platform has any.
    pub async fn sealing_key(&self) -> Result<Option<Key>, MemberError> {
        Ok(self.0.init.call(&GetSealingKey { by_signer: false }, DEADLINE).await?.map(|key| key.0))
    }

    /// The same, but shared with every build of this one's signer.
    pub async fn signers_sealing_key(&self) -> Result<Option<Key>, MemberError> {
        Ok(self.0.init.call(&GetSealingKey { by_signer: true }, DEADLINE).await?.map(|key| key.0))
    }

    fn tell(&self, letter: FromMember) {
        let shared = self.0.clone();
        self.0.runtime.spawn(async move { shared.post.send(&letter, &[]).await });
    }
}

impl Attester for Member {
    fn attest(&self, binding: Digest) -> BoxFuture<'_, Result<Evidence, String>> {
        Box::pin(async move {
            let evidence = self.0.init.call(&Attest(binding), DEADLINE).await;
            evidence.map_err(|error| MemberError::from(error).to_string())
        })
    }
}

impl Shared {
    /// Ends the process when init is gone.
    fn follow(&self, runtime: &Runtime) {
        runtime.block_on(async {
            while let Ok((letter, sockets)) = self.post.receive().await {
                self.read(letter, sockets);
            }
        });
        std::process::exit(1);
    }

    fn read(&self, letter: ToMember, sockets: Vec<OwnedFd>) {
        let connected = |number, link| {
            self.connecting.lock().remove(&number).map(|waiting| waiting.send(link));
        };
        match letter {
            ToMember::Start(..) | ToMember::LookUp(_) => {}
            ToMember::Setup(setup) => match setup.unpack(sockets) {
                Ok(setup) => _ = self.setup.send_replace(setup),
                Err(error) => log(format_args!("the {} keeps its settings: {error}", self.role)),
            },
            ToMember::Connected(number) => {
                connected(number, stream(sockets).map_err(|error| error.to_string()));
            }
            ToMember::NotConnected(number, cause) => connected(number, Err(printable(&cause))),
            // A link that cannot be taken is closed, and its caller connects again.
            ToMember::Caller(role) => {
                _ = stream(sockets).map(|it| self.callers.try_send((role, it)))
            }
            ToMember::Stop(grace) => {
                self.setup.send_if_modified(|setup| {
                    Setup::close_listeners(setup);
                    false
                });
                self.stop.send_replace(Some(grace));
            }
        }
    }
}

fn stream(mut sockets: Vec<OwnedFd>) -> io::Result<LocalStream> {
    LocalStream::new(sockets.pop().ok_or(rustix::io::Errno::MFILE)?.into())
}

impl From<CallError> for MemberError {
    fn from(error: CallError) -> Self {
        Self(error.to_string())
    }
}

impl fmt::Debug for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Member").field(&self.0.role).finish()
    }
}
