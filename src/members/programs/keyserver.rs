//! The keyserver beside unmodified programs. It fetches the startup configuration, so that the
//! private keys in it reach no other process.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use clock::Clock;
use conclave::Member;
use keyserver::lone::{Keys, serve_callers, serve_one};
use protocol::deposit::{DepositId, Drawer};
use protocol::keys::{Address, Principal, Purpose, Rules};
use secret::Secret;
use serde::{Deserialize, Serialize};
use shield::{Granted, ToKeyserver};
use startup::{Name, OwnedKey, Startup};

use super::{link, only, reply};
use crate::failure::Failure;
use crate::members::{SETTINGS, time};
use crate::output::log;

/// Where the startup configuration comes from.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Source {
    /// A host can always be the owner of its own conclave. It then has no other owner's secrets.
    Own(#[serde(with = "secret::exposed")] Secret),
    Provisioner(Vec<SocketAddr>, DepositId),
}

const PAUSE: Duration = Duration::from_millis(500);

pub(super) async fn run(member: &Member) -> Result<(), Failure> {
    let clock = time::clock(member)?;
    let bytes = match SETTINGS.decode(&member.setup().settings)? {
        Source::Own(bytes) => bytes,
        Source::Provisioner(addresses, id) => fetch(member, &addresses, id, &clock).await?,
    };
    // The cause would show the host a part of whichever deposit it named.
    let Startup { plan, keys } = Startup::decode(bytes.expose()).map_err(|_| {
        Failure::new("the id is not a conclave's, or its configuration is for a newer build")
    })?;
    drop(bytes);
    let shield = link(member).await?;
    while let Ok((letter, enclosed)) = shield.receive().await {
        match letter {
            ToKeyserver::Plan => {
                reply(
                    &shield,
                    only(enclosed).and_then(|it| serve_shield(&keys, it, &clock)).map(|()| &plan),
                )
                .await
            }
            ToKeyserver::Serve(name, user) => {
                reply(
                    &shield,
                    only(enclosed).and_then(|it| serve_member(&keys, &name, user, it, &clock)),
                )
                .await;
            }
        }
    }
    Ok(())
}

/// Waits for a provisioner that cannot be reached. One that refuses ends the start.
async fn fetch(
    member: &Member,
    addresses: &[SocketAddr],
    id: DepositId,
    clock: &Clock,
) -> Result<Secret, Failure> {
    let mut has_said = false;
    loop {
        match Drawer::open(id, addresses, Arc::new(member.clone()), clock).await {
            Ok((_, secret, _)) => return Ok(secret),
            Err(error) if !error.is_outage() => return Err(error.into()),
            Err(error) if !std::mem::replace(&mut has_said, true) => {
                log(format!("{error}; trying again"))
            }
            Err(_) => tokio::time::sleep(PAUSE).await,
        }
    }
}

fn serve_shield(all: &[OwnedKey], socket: OwnedFd, clock: &Clock) -> Result<(), Failure> {
    let (keys, rules) = empty(0, clock);
    for OwnedKey { key, .. } in all.iter().filter(|key| key.holder.is_none()) {
        keys.hold(key, rules.clone())?;
    }
    Ok(serve_one(&keys, socket.into(), 0)?)
}

fn serve_member(
    all: &[OwnedKey],
    member: &Name,
    user: u32,
    socket: OwnedFd,
    clock: &Clock,
) -> Result<Granted, Failure> {
    let ((keys, rules), mut granted) = (empty(user, clock), Granted::new());
    for OwnedKey { holder, key } in all {
        if let Some((_, name)) = holder.as_ref().filter(|(holder, _)| holder == member) {
            granted.push((name.clone(), keys.hold(key, rules.clone())?.public_key));
        }
    }
    let listener = UnixListener::from(socket);
    listener.set_nonblocking(true)?;
    let listener = tokio::net::UnixListener::from_std(listener)?;
    tokio::spawn(async move { serve_callers(&keys, vec![listener]).await });
    Ok(granted)
}

/// Each caller has its own keys, which sign TLS handshakes and nothing else.
fn empty(user: u32, clock: &Clock) -> (Arc<Keys>, Rules) {
    let purposes = vec![Purpose::TlsServer, Purpose::TlsClient];
    let rules = Rules { callers: vec![Principal::User(user)], purposes, ..Rules::default() };
    (Keys::new(Address::new("".as_ref()), clock.clone(), None), rules)
}
