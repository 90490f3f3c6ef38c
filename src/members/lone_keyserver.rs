//! The keyserver, as the one member of its conclave.

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use channel::{Credential, LocalStream};
use conclave::Member;
use keyserver::lone::{self, Keys, Seals, Settings, Store};
use tokio::net::{TcpListener, UnixListener};
use tokio::runtime::Builder;
use tokio::sync::Semaphore;

use super::{CALLERS, DRIVER, LISTEN, OWNER};
use crate::failure::Failure;
use crate::output::log;

/// More wait in the socket's queue.
const MOST_OWNER_LINKS: usize = 64;

pub(super) async fn run(member: Member) -> Result<(), Failure> {
    #[allow(unsafe_code)]
    // SAFETY: a member's link to init uses no cryptography, and nothing else has run yet.
    if let Err(error) = unsafe { vault::open() } {
        log(format!("keyserver: keys are in ordinary memory, since memfd_secret failed: {error}"));
    }
    let clock = super::time::clock(&member)?;
    let mut settings = super::settings::<Settings>(&member)?;
    let Settings { address, admins, .. } = settings.borrow_and_update().clone();
    let seals = Seals {
        by_measurement: member.sealing_key().await?,
        by_signer: member.signers_sealing_key().await.unwrap_or_default(),
    };
    let keys = lone::discreetly(|| {
        let open = |folder: &std::path::PathBuf| {
            Store::open(folder, seals.clone())
                .map_err(|error| Failure::new(format!("{}: {error}", folder.display())))
        };
        let store = member.setup().folders.first().map(open).transpose();
        store.map(|store| Keys::new(address, clock, store))
    })?;
    drop(seals);
    keys.set_admins(admins);
    let leasing = lone::lease(keys.clone(), settings.clone(), Arc::new(member.clone()));
    on_thread("leases", async { match leasing.await {} })?;

    let (callers, owners) = (listeners(&member, CALLERS)?, listeners(&member, OWNER)?);
    listeners(&member, DRIVER)?.into_iter().for_each(|drivers| keys.use_device(drivers));
    serve_edges(&member, &keys)?;
    let reloads = async {
        while settings.changed().await.is_ok() {
            keys.set_admins(settings.borrow_and_update().admins.clone());
        }
        std::future::pending().await
    };
    member.ready();
    tokio::select! {
        never = lone::serve_callers(&keys, callers) => match never {},
        never = serve_owners(&member, &keys, owners.first()) => match never {},
        never = reloads => never,
        _ = member.stopping() => Ok(()),
    }
}

async fn serve_owners(
    member: &Member,
    keys: &Arc<Keys>,
    socket: Option<&UnixListener>,
) -> Infallible {
    let Some(socket) = socket else { return std::future::pending().await };
    let places = Arc::new(Semaphore::new(MOST_OWNER_LINKS));
    loop {
        let place = places.clone().acquire_owned().await;
        let (keys, own) = (keys.clone(), Credential::attested(member.clone(), None));
        let started = socket.accept().await.and_then(|(stream, _)| {
            let stream = LocalStream::new(stream.into_std()?)?;
            on_thread("owner", async move {
                let _place = place;
                // The owner's command says why.
                let _ = lone::serve_owner(&keys, stream, &own).await;
            })
        });
        if let Err(error) = started {
            log(format!("keyserver: cannot take the owner's connection: {error}"));
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}

/// On a runtime of its own, with a thread for each core.
fn serve_edges(member: &Member, keys: &Arc<Keys>) -> io::Result<()> {
    let (sockets, keys) = (member.setup().listeners(LISTEN)?, keys.clone());
    if sockets.is_empty() {
        return Ok(());
    }
    let runtime = Builder::new_multi_thread().thread_name("edges").enable_all().build()?;
    let sockets = {
        let _inside = runtime.enter();
        sockets.into_iter().map(TcpListener::from_std).collect::<io::Result<_>>()?
    };
    let serve = move || match runtime.block_on(lone::serve_edges(&keys, sockets)) {};
    thread::Builder::new().name("edges".into()).spawn::<_, ()>(serve).map(drop)
}

/// For work that keys pass through.
fn on_thread(name: &str, work: impl Future<Output = ()> + Send + 'static) -> io::Result<()> {
    let run = || {
        let work = async {
            work.await;
            Ok(())
        };
        lone::discreetly(|| crate::block_on(work)).unwrap_or_else(log);
    };
    thread::Builder::new().name(name.into()).spawn(run).map(drop)
}

/// Init carries any listening socket as a TCP one.
fn listeners(member: &Member, name: &str) -> io::Result<Vec<UnixListener>> {
    let sockets = member.setup().listeners(name)?.into_iter();
    sockets.map(|socket| UnixListener::from_std(OwnedFd::from(socket).into())).collect()
}
