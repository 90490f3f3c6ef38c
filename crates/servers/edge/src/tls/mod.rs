//! TLS without the private key: ClientHello, the site by SNI, and one call to the keyserver.

mod certificates;
mod challenge;
mod fibre;
mod tickets;
mod to_origins;

use std::future::poll_fn;
use std::io;
use std::time::{Duration, Instant};

use certificates::Unsigned;
pub(crate) use certificates::{Groups, server_config};
use channel::CallError;
use parking_lot::Mutex;
use protocol::tenancy::Scope;
use rustls::server::{Accepted, AcceptedAlert, Acceptor};
use rustls::{HandshakeKind, ServerConnection};
use site::{KeyId, SiteId};
pub(crate) use tickets::Tickets;
pub(crate) use to_origins::ClientCertificate;

use crate::connection::{Connection, Visit};
use crate::floods::Limit;
use crate::log::Seldom;
use crate::metrics::{Counter, Handshake};
use crate::refusal::Refusal;
use crate::tenant::Tenant;
use crate::worker::Worker;

/// How long a handshake waits for a keyserver that is restarting.
const KEYSERVER_PATIENCE: Duration = Duration::from_secs(3);
/// How long the keyserver counts as out after it last failed to answer.
const OUTAGE: Duration = Duration::from_secs(5);
const KEYSERVER_RETRY: Duration = Duration::from_millis(50);

/// Fatal alerts that come before there are any keys (RFC 8446, 6).
pub(crate) const UNRECOGNIZED_NAME: [u8; 7] = [21, 3, 3, 0, 2, 2, 112];
pub(crate) const INTERNAL_ERROR: [u8; 7] = [21, 3, 3, 0, 2, 2, 80];

/// How signing has been going, over all workers.
#[derive(Debug, Default)]
pub(crate) struct Signing {
    pub(crate) failures: Counter,
    last_silence: Mutex<Option<Instant>>,
    complaints: Seldom,
}

impl Signing {
    pub(crate) fn is_out(&self) -> bool {
        self.last_silence.lock().is_some_and(|at| at.elapsed() < OUTAGE)
    }

    /// One owner's keyserver is no reason to send all visitors to another edge.
    fn failed(&self, scope: Scope, error: &CallError) {
        self.failures.add(1);
        if scope == Scope::All && !matches!(error, CallError::Remote(_)) {
            *self.last_silence.lock() = Some(Instant::now());
        }
        self.complaints.line(format_args!("the keyserver did not sign a handshake: {error}"));
    }
}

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
    let visit = admit(connection, &tenant, named).map_err(|_| io::ErrorKind::ConnectionRefused)?;
    let tally = &connection.begin_visit(visit).tally;

    let session = finish(connection, &tenant, accepted).await;
    tally.handshake(match session.as_ref().map(|session| session.handshake_kind()) {
        Ok(Some(HandshakeKind::Resumed)) => Handshake::Resumed,
        Ok(_) => Handshake::Full,
        Err(_) => Handshake::Failed,
    });
    wire.borrow_mut().secure(session?);
    Ok(())
}

/// Applies the limits, before any costly work is done.
fn admit(connection: &Connection, tenant: &Tenant, named: bool) -> Result<Visit, Limit> {
    let worker = &connection.worker;
    let (edge, settings) = (&worker.edge, worker.settings());
    edge.floods.admit_handshake(
        connection.limited(),
        &tenant.id,
        &settings.limits,
        edge.clock.now(),
    )?;
    let most = match settings.limits.site_connections {
        Some(most) => most.get(),
        None if worker.sites().all().len() == 1 => u32::MAX,
        None => u32::try_from((edge.most_connections() * 3).div_ceil(4)).unwrap_or(u32::MAX),
    };
    let Some(seat) = tenant.usage.connections.hold(most) else {
        worker.note_crowded(tenant.id);
        return Err(edge.floods.refuse(Limit::SiteConnections));
    };
    Ok(Visit { site: tenant.id, named, tally: tenant.usage.tally(worker.index), _seat: seat })
}

async fn finish(
    connection: &Connection,
    tenant: &Tenant,
    accepted: Accepted,
) -> io::Result<Box<ServerConnection>> {
    let Connection { wire, worker, .. } = connection;
    let hello = accepted.client_hello();
    let config = challenge::config(tenant, &hello, &worker.edge.clock)
        .unwrap_or_else(|| tenant.tls(Groups::of(&hello)));
    let begin = move || accepted.into_connection(config).map(Box::new).map_err(|(_, alert)| alert);
    let begun = with_signer(worker, tenant, begin).await?;
    let mut session = begun.map_err(|alert| fail_with(connection, alert))?;

    // The last flight is left unsent, so that it can share a write with the first response.
    while session.is_handshaking() {
        wire.borrow_mut().take_records(&mut session)?;
        poll_fn(|cx| wire.borrow_mut().poll_flush(cx)).await?;
        poll_fn(|cx| wire.borrow_mut().poll_feed(cx, |bytes| session.read_tls(bytes))).await?;
        // After a HelloRetryRequest it is this step that signs.
        let step = move || (session.process_new_packets().is_ok(), session);
        let sound;
        (sound, session) = with_signer(worker, tenant, step).await?;
        if !sound {
            return Err(abort(connection, &mut session));
        }
    }
    if session.alpn_protocol() == Some(challenge::PROTOCOL) {
        session.send_close_notify();
        return Err(abort(connection, &mut session));
    }
    Ok(session)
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
    tenant: &Tenant,
    step: impl FnOnce() -> T + 'static,
) -> io::Result<T> {
    // A wait for a far key takes no turn from anyone. The keyserver limits how many there are.
    if let Some(far) = &tenant.site.content.keyserver {
        let sign = async |Unsigned { certificate, scheme, message }| {
            let (key, patience) = (tenant.key_id(certificate)?, far.timeout.0);
            let signer = worker.signer(tenant.scope);
            let signed = signer.keyserver.sign_far(tenant.id, key, scheme, &message, patience);
            signed.await.inspect_err(|error| worker.edge.signing.failed(tenant.scope, error)).ok()
        };
        return fibre::run(step, sign).await;
    }
    // Sites queue apart, so that a flood of handshakes for one does not stand before the others.
    let _site_turn = tenant.handshakes.acquire().await;
    let signer = worker.signer(tenant.scope);
    let _worker_turn = signer.handshakes.acquire().await;
    let sign = async |unsigned: Unsigned| {
        sign(worker, tenant.scope, tenant.id, tenant.key_id(unsigned.certificate)?, unsigned).await
    };
    fibre::run(step, sign).await
}

async fn sign(
    worker: &Worker,
    scope: Scope,
    site: SiteId,
    key: KeyId,
    unsigned: Unsigned,
) -> Option<Vec<u8>> {
    let Unsigned { scheme, message, .. } = unsigned;
    let (signer, give_up) = (worker.signer(scope), worker.now() + KEYSERVER_PATIENCE);
    loop {
        match signer.keyserver.sign(site, key, scheme, &message).await {
            Ok(signature) => return Some(signature),
            // One that has just restarted also refuses, until it has its sites again.
            Err(_) if worker.now() < give_up => tokio::time::sleep(KEYSERVER_RETRY).await,
            Err(error) => {
                worker.edge.signing.failed(scope, &error);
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
