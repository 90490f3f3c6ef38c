//! `phoenix keyserver`: a keyserver as a conclave of its own, for the servers on this machine.
//!
//! Unless told otherwise this process is also its owner, as `up` is.

pub(crate) mod openssl_cnf;
mod sockets;
mod table;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use channel::LocalStream;
use clock::Clock;
use conclave::Conclave;
use manifest::{Manifest, Role};
use owner::KeyserverLink;
use protocol::keys::Address;
use protocol::keys::owner::Sealing;
use sockets::Sockets;
pub(crate) use table::{Table, group, user};
use table::{Unlocking, Wishes};
use tee::{PlatformKind, Policy};

use super::accelerator::Supervised;
use crate::failure::Failure;
use crate::host::{GRACE, Host, failure_of};
use crate::members::{self, DRIVER, LISTEN, Listeners};
use crate::output::{log, print, shell_path};
use crate::state::State;
use crate::{listen, signals};

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// A phoenix.toml with a [keyserver] table; SIGHUP reads it again
    #[allow(rustdoc::broken_intra_doc_links, reason = "it is help text")]
    file: Option<PathBuf>,
    /// Print the policy entry that accepts this build on this machine, and exit
    #[arg(long)]
    print_policy: bool,
}

/// A started conclave. The caller has locked the state folder.
pub(super) struct Running {
    host: Host,
    policy: Policy,
    conclave: Conclave,
    sockets: Sockets,
    state: State,
}

pub(super) const OWNER_SOCKET: &str = "owner.sock";
const DRIVER_SOCKET: &str = "accelerator.sock";
pub(super) const STORE: &str = "keys";
const PATIENCE: Duration = Duration::from_secs(10);

pub(crate) async fn run(arguments: Arguments, state: State) -> Result<(), Failure> {
    let (mut stop, mut hangup) = signals::listen()?;
    let file = arguments.file.as_deref();
    let wishes = Wishes::read(file, &state)?;
    if arguments.print_policy {
        let policy = host(&wishes, &state)?.policy(&[Role::Keyserver]).await?;
        return super::server::print_policy(&policy);
    }
    make_folder(&state)?;
    let _lock = state.lock()?;
    let start = async {
        let for_edges = listen::bind(LISTEN, &wishes.listen)?;
        let mut sockets = Sockets::public(&wishes.settings.address, &state)?;
        for (_, socket) in &for_edges {
            print(format!("phoenix: edges on {}", socket.local_addr()?));
        }
        sockets.listeners.extend(for_edges);
        let driver = start_driver(&wishes, &mut sockets, &state).await?;
        let running = Running::start(&wishes, sockets, &state).await?;
        if wishes.unlock == Unlocking::Auto {
            let identity = running.link().await?.unlock(Some(wishes.seal)).await?;
            print(format!("phoenix: identity {identity}"));
        }
        Ok::<_, Failure>((running, driver))
    };
    let started = stop.unless_asked(start).await.transpose()?;
    let Some((mut running, mut driver)) = started else { return Ok(()) };
    let config = openssl_cnf::write(&state)?;
    print(format!("phoenix: start servers with OPENSSL_CONF={}", shell_path(&config)));
    print(format!("phoenix: ready on {}", wishes.settings.address));

    let serve = async {
        let reloads = async {
            while hangup.recv().await.is_some() {
                signals::report_reload(running.reload(&wishes, file).await);
            }
        };
        tokio::select! {
            () = reloads => Failure::new("signals are no longer delivered"),
            never = running.keep_unlocked(wishes.seal), if wishes.unlock == Unlocking::Auto => never,
            Some(never) = async { Some(driver.as_mut()?.keep().await) } => match never {},
            failure = failure_of(&running.conclave) => failure,
        }
    };
    match stop.unless_asked(serve).await {
        Some(failure) => Err(failure),
        None => stop.finish(running.stop()).await,
    }
}

async fn start_driver(
    wishes: &Wishes,
    sockets: &mut Sockets,
    state: &State,
) -> Result<Option<Supervised>, Failure> {
    let Some(settings) = wishes.accelerator.clone() else { return Ok(None) };
    let socket = state.path().join(DRIVER_SOCKET);
    sockets.add(DRIVER, &socket, 0o600)?;
    Supervised::start(settings, socket, vec![state.path().into()]).await.map(Some)
}

/// Servers that run as other users must get to `openssl.cnf` and the socket. All else in the folder
/// is closed to them by its own mode.
pub(super) fn make_folder(state: &State) -> Result<(), Failure> {
    let path = state.path();
    if path.exists() {
        return Ok(());
    }
    let made = notation::file::create_private_folder(path);
    made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o711)))
        .map_err(|error| state.unusable(error))
}

fn host(wishes: &Wishes, state: &State) -> Result<Host, Failure> {
    let (wanted, time) = (&wishes.platform, wishes.time.clone());
    let host = match wishes.settings.leasing.sources[..] {
        [] => Host::new(state, wanted.for_one_machine(), wanted, time),
        _ => Host::in_fleet(state, wanted, time),
    };
    Ok(host?.only(Manifest::keyserver()))
}

/// The owner's channel to whoever listens at `socket`.
pub(super) async fn dial(
    socket: std::os::unix::net::UnixStream,
    state: &State,
    policy: &Policy,
    clock: &Clock,
) -> Result<KeyserverLink, Failure> {
    Ok(KeyserverLink::open(LocalStream::new(socket)?, &state.home(), policy, clock).await?)
}

pub(super) fn connect(socket: &Path) -> Result<std::os::unix::net::UnixStream, Failure> {
    Ok(Address::new(socket).connect(PATIENCE)?)
}

impl Running {
    /// For one command of the owner's, while no keyserver runs. Nobody else can call it.
    pub(super) async fn briefly(state: &State) -> Result<Self, Failure> {
        Self::start(&Wishes::read(None, state)?, Sockets::private(state)?, state).await
    }

    async fn start(wishes: &Wishes, sockets: Sockets, state: &State) -> Result<Self, Failure> {
        let host = host(wishes, state)?;
        if wishes.unlock == Unlocking::Auto
            && wishes.platform.for_one_machine() != PlatformKind::Sim
        {
            log("whoever reads the state folder can unlock the keys; see `unlock` in [keyserver]");
        }
        let policy = host.policy(&[Role::Keyserver]).await?;
        let setup = setup(wishes, sockets.listeners.clone(), state)?;
        let conclave = host.start([(Role::Keyserver, setup)]).await?;
        conclave.ready().await?;
        Ok(Self { host, policy, conclave, sockets, state: state.clone() })
    }

    pub(super) async fn link(&self) -> Result<KeyserverLink, Failure> {
        let socket = connect(&self.sockets.owner)?;
        dial(socket, &self.state, &self.policy, &self.host.timing.clock).await
    }

    /// A platform with no sealing key locks the store at each restart of the member.
    async fn keep_unlocked(&self, sealing: Sealing) -> ! {
        loop {
            // A link that has carried nothing secret, only to learn when the member ends.
            if let Ok(idle) = self.link().await {
                let unlocked = async { Ok(self.link().await?.unlock(Some(sealing)).await?) };
                match unlocked.await {
                    Ok::<_, Failure>(_) => idle.closed().await,
                    Err(failure) => log(format!("cannot unlock the store: {failure}")),
                }
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    async fn reload(&self, first: &Wishes, file: Option<&Path>) -> Result<(), Failure> {
        let new = Wishes::read(file, &self.state)?;
        self.host.check_reload(&new.platform, new.time.as_ref())?;
        let fixed = |it: &Wishes| (it.settings.address.clone(), it.seal, it.unlock);
        if fixed(&new) != fixed(first) {
            return Err(Failure::new("`socket`, `seal` and `unlock` change only with a restart"));
        }
        if (&new.listen, &new.accelerator) != (&first.listen, &first.accelerator) {
            return Err(Failure::new("`listen` and `accelerator` change only with a restart"));
        }
        let setup = setup(&new, self.sockets.listeners.clone(), &self.state)?;
        Ok(self.conclave.reload(Role::Keyserver, self.host.timing.add_to(setup)).await?)
    }

    pub(super) async fn stop(&mut self) -> Result<(), Failure> {
        self.sockets.close();
        Ok(self.conclave.stop(GRACE).await?)
    }
}

fn setup(wishes: &Wishes, sockets: Listeners, state: &State) -> Result<conclave::Setup, Failure> {
    Ok(members::setup(&wishes.settings, sockets, vec![state.folder(STORE)?]))
}
