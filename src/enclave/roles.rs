//! Joins each server crate to an [`Enclave`], as `members` does to init.

use std::io;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use keyserver::Keyserver;
use manifest::Role;
use notation::{ConfigError, ConfigFile};
use provisioner::Provisioner;
use secret::Digest;
use tee::PlatformKind;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};

use super::{Enclave, Unopened, link};
use crate::commands::edge::membership;
use crate::commands::provisioner::Table;
use crate::commands::server::announce;
use crate::failure::Failure;
use crate::front::Front;
use crate::members::{ADMIN, LISTEN, Listeners};
use crate::output::log;
use crate::{listen, signals};

/// An edge has one for each of its at most 1,024 workers, and one more.
const MOST_LINKS: usize = 2048;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// `edge` is the MRENCLAVE of the one enclave that may call it.
pub(super) async fn keyserver(
    enclave: Enclave,
    file: &ConfigFile,
    table: edge::Settings,
    edge: Digest,
) -> Result<(), Failure> {
    enclave.publish_policy().await?;
    let (table, settings) = membership(file, table)?;
    let networks = table.origin_networks.map(|networks| networks.0);
    let (_fixed, settings) = watch::channel(keyserver::Settings { networks, ..settings });
    let (listeners, (mut stop, _hangup)) =
        (listen::bind(LISTEN, &[link::address()?])?, signals::listen()?);
    let listener = named(&listeners, LISTEN)?.remove(0);
    let (keyserver, enclave) = (Keyserver::new(enclave.clock.clone()), Arc::new(enclave));
    announce(&listeners)?;
    tokio::select! {
        never = keyserver.follow(settings, Arc::new(enclave.attester())) => never,
        never = answer(&enclave, &keyserver, listener, edge) => never,
        () = stop.asked() => Ok(()),
    }
}

/// Each link gets a thread, on which its signatures are made.
async fn answer(
    enclave: &Arc<Enclave>,
    keyserver: &Keyserver,
    listener: TcpListener,
    edge: Digest,
) -> ! {
    let places = Arc::new(Semaphore::new(MOST_LINKS));
    loop {
        let place = places.clone().acquire_owned().await;
        let (enclave, keyserver) = (enclave.clone(), keyserver.clone());
        let started = listener.accept().await.and_then(|(stream, _)| {
            let stream = stream.into_std()?;
            let serve = async move {
                match link::accept(&enclave, TcpStream::from_std(stream)?, edge).await? {
                    Some(link) => Ok(keyserver.serve(link).await?),
                    None => Ok(()),
                }
            };
            thread::Builder::new().name("signer".into()).spawn(move || {
                let _place = place;
                if let Err(error) = crate::block_on(serve) {
                    log(format!("keyserver: a link failed: {error}"));
                }
            })
        });
        if let Err(error) = started {
            log(format!("keyserver: cannot take a link: {error}"));
            tokio::time::sleep(ACCEPT_PAUSE).await;
        }
    }
}

pub(super) async fn edge(
    enclave: Unopened,
    file: &ConfigFile,
    table: edge::Settings,
) -> Result<(), Failure> {
    let (settings, address) = (membership(file, table)?.0, link::address()?);
    let listeners = Front::bind(&settings)?;
    let identity = link::meet(address).await;
    let enclave = Arc::new(enclave.open(Some(identity))?);
    enclave.publish_policy().await?;

    let caller = enclave.clone();
    let keyserver = move |_| {
        let caller = caller.clone();
        protocol::keyserver::Keyserver::new(move || {
            let caller = caller.clone();
            async move { link::dial(&caller, address, identity).await }
        })
    };
    let cache_folder = (settings.cache.disk.0 > 0).then(|| enclave.folder.join("cache"));
    cache_folder.as_deref().map(notation::file::create_private_folder).transpose()?;
    let (settings, owners) = (watch::Sender::new(settings), watch::Sender::new(Vec::new()));
    let setup = edge::Setup {
        settings: settings.subscribe(),
        owners: owners.subscribe(),
        listeners: listen::by_name(&listeners)?,
        cache_folder,
        clock: enclave.clock.clone(),
        simulated: enclave.platform.kind() == PlatformKind::Sim,
        attester: Arc::new(enclave.attester()),
        keyserver: Box::new(keyserver),
    };
    let (mut stop, _hangup) = signals::listen()?;
    // This drops our handles, or visitors would queue on them during the drain.
    let ready = move || announce(&listeners).unwrap_or_else(log);
    Ok(edge::serve(setup, ready, stop.asked()).await?)
}

pub(super) async fn provisioner(
    enclave: Enclave,
    file: &ConfigFile,
    table: &Table,
) -> Result<(), Failure> {
    // First, because the operator's key is made with this policy.
    enclave.publish_policy().await?;
    let (settings, folder) = (table.settings(file)?, enclave.folder.display());
    if settings.operator.is_none() {
        let cause = format!(
            "[provisioner] needs `operator_key`, the id that the operator's `phoenix owner init` \
             prints; the policy for that is now in {folder}"
        );
        return Err(ConfigError::in_file(file.path(), cause).into());
    }
    let listeners = table.bind()?;
    let sealing_key = enclave.platform.sealing_key(Role::Provisioner.as_str())?;
    let (attester, clock) = (enclave.attester(), enclave.clock.clone());
    let provisioner = Provisioner::open(settings, &enclave.folder, attester, sealing_key, clock)
        .map_err(|error| Failure::new(format!("{folder}: {error}")))?;
    for listener in named(&listeners, ADMIN)? {
        tokio::spawn(provisioner.clone().serve_page(listener));
    }
    let (mut stop, _hangup) = signals::listen()?;
    announce(&listeners)?;
    tokio::select! {
        never = provisioner.serve(named(&listeners, LISTEN)?) => match never {},
        () = stop.asked() => Ok(()),
    }
}

fn named(listeners: &Listeners, name: &str) -> io::Result<Vec<TcpListener>> {
    conclave::listeners_named(listeners, name)?.into_iter().map(TcpListener::from_std).collect()
}
