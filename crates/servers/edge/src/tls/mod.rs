//! TLS without the private key: ClientHello, the site by SNI, and one call to the keyserver.

mod certificates;
mod fibre;
mod tickets;
mod to_origins;

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use certificates::Unsigned;
pub(crate) use certificates::{Groups, server_config};
use rustls::ServerConnection;
use rustls::server::{Accepted, AcceptedAlert, Acceptor};
use site::{KeyId, SiteId};
pub(crate) use tickets::Tickets;
pub(crate) use to_origins::ClientCertificate;

use crate::connection::{Connection, Visit};
use crate::refusal::Refusal;
use crate::tenant::Tenant;
use crate::worker::Worker;

/// How long a handshake waits for a keyserver that is restarting.
const KEYSERVER_PATIENCE: Duration = Duration::from_secs(3);
const KEYSERVER_RETRY: Duration = Duration::from_millis(50);

/// Fatal alerts that come before there are any keys (RFC 8446, 6).
const UNRECOGNIZED_NAME: [u8; 7] = [21, 3, 3, 0, 2, 2, 112];
const INTERNAL_ERROR: [u8; 7] = [21, 3, 3, 0, 2, 2, 80];

/// On failure, what the visitor should hear is left in the wire, to be sent as it closes.
pub(crate) async fn handshake(connection: &Connection) -> io::Result<()> {
    let Connection { wire, worker, .. } = connection;
    let accepted = read_hello(connection).await?;

    let hello = accepted.client_hello();
    let named = hello.server_name().is_some();
    let tenant = {
        let sites = worker.sites();
        let found = match hello.server_name() {
            Some(name) => sites.find(name.strip_suffix('.').unwrap_or(name)),
            None => sites.find_unnamed(wire.borrow().local_ip()?),
        };
        // This also stands before resumption, which the keyserver never sees.
        found.filter(|tenant| tenant.is_leased(worker.edge.clock.now())).cloned()
    };
    let Some(tenant) = tenant else { return Err(fail(connection, &UNRECOGNIZED_NAME)) };
    connection.begin_visit(Visit { site: tenant.id, named });

    let config = tenant.tls(Groups::of(&hello));
    let begin = move || accepted.into_connection(config).map(Box::new).map_err(|(_, alert)| alert);
    let begun = with_signer(worker, &tenant, begin).await?;
    let mut session = begun.map_err(|alert| fail_with(connection, alert))?;

    // The last flight is left unsent, so that it can share a write with the first response.
    while session.is_handshaking() {
        wire.borrow_mut().take_records(&mut session)?;
        poll_fn(|cx| wire.borrow_mut().poll_flush(cx)).await?;
        poll_fn(|cx| wire.borrow_mut().poll_feed(cx, |bytes| session.read_tls(bytes))).await?;
        // After a HelloRetryRequest it is this step that signs.
        let step = move || (session.process_new_packets().is_ok(), session);
        let sound;
        (sound, session) = with_signer(worker, &tenant, step).await?;
        if !sound {
            return Err(abort(connection, &mut session));
        }
    }
    wire.borrow_mut().secure(session);
    Ok(())
}

async fn read_hello(connection: &Connection) -> io::Result<Accepted> {
    let wire = &connection.wire;
    let first = poll_fn(|cx| wire.borrow_mut().poll_peek(cx, 1).map_ok(|bytes| bytes[0])).await?;
    if first.is_ascii_uppercase() {
        return Err(fail(
            connection,
            &Refusal::PlainHttp.to_http1(connection.worker.edge.clock.now()),
        ));
    }
    let mut acceptor = Acceptor::default();
    loop {
        poll_fn(|cx| wire.borrow_mut().poll_feed(cx, |bytes| acceptor.read_tls(bytes))).await?;
        if let Some(accepted) =
            acceptor.accept().map_err(|(_, alert)| fail_with(connection, alert))?
        {
            return Ok(accepted);
        }
    }
}

/// Runs a step of the handshake that may need a signature.
async fn with_signer<T: 'static>(
    worker: &Worker,
    tenant: &Arc<Tenant>,
    step: impl FnOnce() -> T + 'static,
) -> io::Result<T> {
    // Sites queue apart, so that a flood of handshakes for one does not stand before the others.
    let _site_turn = tenant.handshakes.acquire().await;
    let _worker_turn = worker.handshakes.acquire().await;
    let sign = async |unsigned: Unsigned| {
        sign(worker, tenant.id, tenant.key_id(unsigned.certificate)?, unsigned).await
    };
    fibre::run(step, sign).await
}

async fn sign(worker: &Worker, site: SiteId, key: KeyId, unsigned: Unsigned) -> Option<Vec<u8>> {
    let Unsigned { scheme, message, .. } = unsigned;
    let give_up = worker.now() + KEYSERVER_PATIENCE;
    loop {
        match worker.keyserver.sign(site, key, scheme, &message).await {
            Ok(signature) => return Some(signature),
            // One that has just restarted also refuses, until it has its sites again.
            Err(_) if worker.now() < give_up => tokio::time::sleep(KEYSERVER_RETRY).await,
            Err(error) => {
                worker.edge.unsigned.line(format_args!("a handshake failed: {error}"));
                return None;
            }
        }
    }
}

fn abort(connection: &Connection, session: &mut ServerConnection) -> io::Error {
    let _ = connection.wire.borrow_mut().take_records(session);
    io::ErrorKind::InvalidData.into()
}

fn fail_with(connection: &Connection, mut alert: AcceptedAlert) -> io::Error {
    let mut records = Vec::new();
    let _ = alert.write_all(&mut records);
    fail(connection, if records.is_empty() { &INTERNAL_ERROR } else { &records })
}

fn fail(connection: &Connection, last_words: &[u8]) -> io::Error {
    connection.wire.borrow_mut().queue(last_words);
    io::ErrorKind::InvalidData.into()
}
