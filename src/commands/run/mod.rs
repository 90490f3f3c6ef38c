//! `phoenix run`: unmodified programs in a conclave.
//!
//! This process is the host's side. It binds the addresses, gathers the files, and passes signals in
//! and the exit status out. With no provisioner it is also the owner.

pub(crate) mod file;

use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use channel::{Post, Sender};
use conclave::{Handed, Setup};
use file::ConclaveFile;
use manifest::{Manifest, Role};
use protocol::deposit::DepositId;
use secret::PublicKey;
use shield::{News, Signalled};
use startup::{Protection, VolumeTable};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::{attach, server};
use crate::failure::Failure;
use crate::host::{GRACE, Host, failure_of};
use crate::listen;
use crate::members::fsserver::VOLUMES;
use crate::members::programs::{CONSOLE, FILES, PARENT, Source, Storage};
use crate::members::{self, Listeners};
use crate::output::{log, print};
use crate::state::State;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// A conclave.toml
    file: PathBuf,
    /// Start from this provisioner, in place of those in the file; may be repeated
    #[arg(long, value_name = "ADDR")]
    provisioner: Vec<String>,
    /// What `phoenix conclave push` printed, in place of the file's `id`
    #[arg(long, value_name = "ID")]
    id: Option<PublicKey>,
    /// Print the policy entry that accepts these programs on this machine, and exit
    #[arg(long)]
    print_policy: bool,
}

const STOPPING: [SignalKind; 3] =
    [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::quit()];
const PASSED: [SignalKind; 4] = [
    SignalKind::hangup(),
    SignalKind::user_defined1(),
    SignalKind::user_defined2(),
    SignalKind::window_change(),
];

pub(crate) async fn run(arguments: Arguments, state: State) -> Result<(), Failure> {
    let (mut signals, mut file) = (listen_to_signals()?, ConclaveFile::read(&arguments.file)?);
    let has_provisioner = !arguments.provisioner.is_empty() || file.conclave.provisioners.is_some();
    let _lock = (!arguments.print_policy).then(|| state.lock()).transpose()?;
    let (archive, digest) = file.archive(&state)?;
    let (wanted, time, manifest) =
        (&file.conclave.platform, file.time.take(), Manifest::programs(digest));
    let host = match has_provisioner {
        true => Host::in_fleet(&state, wanted, time)?,
        false => Host::new(&state, wanted.for_one_machine(), wanted, time)?,
    };
    let host = host.only(manifest);
    if arguments.print_policy {
        return server::print_policy(&host.policy(&[Role::Shield]).await?);
    }
    let (source, provisioners) = if has_provisioner {
        let (addresses, id) = arguments.provisioners(&file)?;
        (Source::Provisioner(addresses.clone(), id), addresses)
    } else {
        (Source::Own(file.own_startup(&state, digest)?), Vec::new())
    };

    let (listeners, (ours, theirs)) = (bind(&file, &state)?, UnixStream::pair()?);
    let storage = Storage { state: state.path().into(), provisioners };
    let descriptors =
        vec![(FILES.into(), Handed::new(archive)), (PARENT.into(), Handed::new(theirs))];
    let folders = vec![state.folder(VOLUMES)?, state.folder(Storage::DATA)?];
    let setups = [
        (Role::Keyserver, members::setup(&source, Vec::new(), Vec::new())),
        (Role::Fsserver, members::setup(&storage, Vec::new(), folders)),
        (
            Role::Shield,
            Setup {
                descriptors,
                ..members::setup(&settings(&file, &state)?, listeners.clone(), Vec::new())
            },
        ),
    ];
    let ready = ready_lines(listeners)?;
    if std::fs::read_to_string("/proc/swaps").is_ok_and(|table| table.lines().count() > 1) {
        log("this machine has swap, to which the kernel may write the programs' memory");
    }
    let conclave = host.start(setups).await?;
    let asked_to_stop =
        async { while signals.recv().await.is_some_and(|it| !STOPPING.contains(&it)) {} };
    tokio::select! {
        started = conclave.ready() => started?,
        () = asked_to_stop => return Ok(conclave.stop(GRACE).await?),
    }

    let shield = Post::new(ours, Sender::Child)?;
    let following = async {
        loop {
            match shield.receive().await {
                Ok((News::Ready, _)) => print(&ready),
                Ok((News::Ended(ended), _)) => return ended.map_err(Failure::new),
                Err(_) => {
                    return Err(Failure::new("the shield ended, so the programs were killed"));
                }
            }
        }
    };
    let ended = tokio::select! {
        ended = following => ended,
        failure = pass_on(&mut signals, &shield) => Err(failure),
        failure = failure_of(&conclave) => return Err(failure),
    };
    conclave.stop(GRACE).await?;
    Failure::passed_on(ended?)
}

impl Arguments {
    fn provisioners(&self, file: &ConclaveFile) -> Result<(Vec<SocketAddr>, DepositId), Failure> {
        let addresses = match &file.conclave.provisioners {
            Some(named) if self.provisioner.is_empty() => listen::resolve(named.get_ref())
                .map_err(|cause| file.description.file.error(named.span(), cause))?,
            _ => listen::resolve(&self.provisioner).map_err(Failure::usage)?,
        };
        let missing = || {
            file.refuse("with a provisioner, give the `id` that `phoenix conclave push` printed")
        };
        Ok((addresses, DepositId(self.id.or(file.conclave.id).ok_or_else(missing)?)))
    }
}

/// Each listener is named by its port inside. The console's address is left for `phoenix attach`.
fn bind(file: &ConclaveFile, state: &State) -> Result<Listeners, Failure> {
    let mut listeners = Listeners::new();
    for (port, addresses) in file.description.listeners() {
        listeners.extend(
            listen::bind("listen", &addresses)?.into_iter().map(|(_, it)| (port.to_string(), it)),
        );
    }
    let console =
        listen::bind(CONSOLE, &[file.conclave.console.unwrap_or((Ipv4Addr::LOCALHOST, 0).into())])?;
    attach::announce(state, &file.description, console[0].1.local_addr()?)?;
    Ok([listeners, console].concat())
}

fn settings(
    ConclaveFile { description, .. }: &ConclaveFile,
    state: &State,
) -> Result<shield::Settings, Failure> {
    let data = state.folder("stage").and(state.folder(Storage::DATA))?;
    let place = |VolumeTable { name, from, .. }: &VolumeTable| {
        let from = from.as_ref().map(|from| description.file.resolve(from.get_ref()));
        let folder = from.unwrap_or_else(|| data.join(format!("{}.plain", name.get_ref())));
        Ok((name.get_ref().clone(), std::path::absolute(folder)?.into()))
    };
    let plain = description.volumes.iter().filter(|volume| volume.protection == Protection::Plain);
    Ok(shield::Settings {
        state: state.path().into(),
        plain: plain.map(place).collect::<Result<_, Failure>>()?,
    })
}

/// Takes the listeners, so that they close with the programs.
fn ready_lines(listeners: Listeners) -> Result<String, Failure> {
    let (mut lines, mut first) = (String::new(), None);
    for (name, socket) in listeners {
        let (address, is_port) = (socket.local_addr()?, name != CONSOLE);
        lines += &format!("phoenix: {}{name} on {address}\n", if is_port { "port " } else { "" });
        first = first.or(is_port.then(|| format!(" on {address}")));
    }
    Ok(format!("{lines}phoenix: ready{}", first.unwrap_or_default()))
}

fn listen_to_signals() -> Result<mpsc::Receiver<SignalKind>, Failure> {
    let (sender, signals) = mpsc::channel(16);
    for kind in STOPPING.into_iter().chain(PASSED) {
        let (mut arrivals, sender) = (signal(kind)?, sender.clone());
        tokio::spawn(async move {
            while arrivals.recv().await.is_some() && sender.send(kind).await.is_ok() {}
        });
    }
    Ok(signals)
}

/// Returns when a stop is asked for a second time.
async fn pass_on(signals: &mut mpsc::Receiver<SignalKind>, shield: &Post) -> Failure {
    let mut was_asked = false;
    while let Some(kind) = signals.recv().await {
        if STOPPING.contains(&kind) && std::mem::replace(&mut was_asked, true) {
            break;
        }
        _ = shield.send(&Signalled(kind.as_raw_value()), &[]).await;
    }
    Failure::new("stopped at once, as asked a second time")
}
