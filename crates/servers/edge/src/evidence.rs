//! The well-known path, at which a visitor gets evidence for their own TLS session.

use std::collections::HashMap;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use channel::Attester;
use clock::Time;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use http::header::{ALLOW, CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use parking_lot::Mutex;
use protocol::visitor::{Exporter, MEDIA_TYPE, PATH, Proof};
use secret::Digest;
use site::SiteId;
use tokio::sync::Semaphore;

use crate::connection::{Connection, Content};
use crate::log::Seldom;
use crate::refusal::{CACHE_STATUS, Refusal};
use crate::tenant::Tenant;
use crate::worker::Worker;

pub(crate) struct Witness {
    attester: Arc<dyn Attester>,
    tally: Mutex<Tally>,
    /// The keyserver needs the platform too, and must never stand behind a queue of visitors.
    turn: Arc<Semaphore>,
    failed: Seldom,
}

/// What each site has been granted in one second.
#[derive(Default)]
struct Tally {
    second: u64,
    total: u32,
    sites: HashMap<SiteId, u32>,
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
enum Declined {
    #[error("Ask with GET.")]
    Method,
    #[error("Ask with ?nonce= and 64 hexadecimal digits, or run phoenix verify.")]
    Nonce,
    #[error("Evidence is given only over TLS 1.3.")]
    OldTls,
    #[error("Too many are asking for evidence. Try again in a second.")]
    Busy,
    #[error("The platform gave no evidence.")]
    Platform,
}

/// For a turn at the platform.
const PATIENCE: Duration = Duration::from_secs(5);

pub(crate) fn is_asked<B>(request: &Request<B>, worker: &Worker) -> bool {
    request.uri().path() == PATH && worker.settings().evidence
}

pub(crate) fn answer<B>(
    connection: &Connection,
    tenant: &Tenant,
    request: &Request<B>,
    now: Time,
) -> LocalBoxFuture<'static, Result<Response<Content>, Refusal>> {
    let exporter = match admit(connection, tenant, request, now) {
        Ok(exporter) => exporter,
        Err(declined) => return ready(Ok(declined.response())).boxed_local(),
    };
    let (edge, owner, site) =
        (connection.worker.edge.clone(), tenant.site.owner, tenant.site.digest());
    let proof = async move {
        let turn = tokio::time::timeout(PATIENCE, edge.witness.turn.clone().acquire_owned()).await;
        let turn = turn.or(Err(Declined::Busy))?;
        // In a task, so that a visitor who leaves does not free the turn while the platform works.
        let attested = tokio::spawn(async move {
            let Witness { attester, failed, .. } = &edge.witness;
            let evidence = attester.attest(exporter.binding(&owner, &site)).await;
            drop(turn);
            evidence
                .map_err(|cause| failed.line(format_args!("no evidence for a visitor: {cause}")))
        });
        let evidence = attested.await.ok().and_then(Result::ok).ok_or(Declined::Platform)?;
        Ok(response(StatusCode::OK, MEDIA_TYPE, Proof { owner, site, evidence }.encode()))
    };
    proof.map(|proof| Ok(proof.unwrap_or_else(Declined::response))).boxed_local()
}

fn admit<B>(
    connection: &Connection,
    tenant: &Tenant,
    request: &Request<B>,
    now: Time,
) -> Result<Exporter, Declined> {
    if request.method() != Method::GET {
        return Err(Declined::Method);
    }
    let nonce = request.uri().query().and_then(|query| query.strip_prefix("nonce="));
    let nonce: Digest = nonce.and_then(|nonce| nonce.parse().ok()).ok_or(Declined::Nonce)?;
    let exporter = connection.wire.borrow().session().and_then(|tls| Exporter::of(tls, &nonce));
    let exporter = exporter.ok_or(Declined::OldTls)?;
    let rate = connection.worker.settings().limits.evidence.get();
    let granted = connection.worker.edge.witness.tally.lock().grant(tenant.id, rate, now);
    granted.then_some(exporter).ok_or(Declined::Busy)
}

impl Witness {
    pub(crate) fn new(attester: Arc<dyn Attester>) -> Self {
        let turn = Arc::new(Semaphore::new(1));
        Self { attester, tally: Mutex::default(), turn, failed: Seldom::default() }
    }
}

impl Tally {
    /// One site gets at most half, so that a flood at it leaves some for the others.
    fn grant(&mut self, site: SiteId, rate: u32, now: Time) -> bool {
        // Workers read the clock before they come here, so a late one may bring the second before.
        if now.as_secs() != self.second && now.as_secs() + 1 != self.second {
            *self = Self { second: now.as_secs(), ..Self::default() };
        }
        let had = self.sites.get(&site).copied().unwrap_or(0);
        let granted = self.total < rate && had < rate.div_ceil(2);
        if granted {
            self.total += 1;
            self.sites.insert(site, had + 1);
        }
        granted
    }
}

impl Declined {
    fn response(self) -> Response<Content> {
        let (status, field) = match self {
            Self::Method => (StatusCode::METHOD_NOT_ALLOWED, Some((ALLOW, "GET"))),
            Self::Nonce | Self::OldTls => (StatusCode::BAD_REQUEST, None),
            Self::Busy => (StatusCode::TOO_MANY_REQUESTS, Some((RETRY_AFTER, "1"))),
            Self::Platform => (StatusCode::SERVICE_UNAVAILABLE, None),
        };
        let mut response = response(status, "text/plain", format!("{self}\n").into());
        let field = field.map(|(name, value)| (name, HeaderValue::from_static(value)));
        response.headers_mut().extend(field);
        response
    }
}

fn response(status: StatusCode, media_type: &'static str, body: Vec<u8>) -> Response<Content> {
    let length = body.len();
    let mut response = Response::new(Content::Whole(Bytes::from(body)));
    *response.status_mut() = status;
    response.headers_mut().extend([
        (CONTENT_TYPE, HeaderValue::from_static(media_type)),
        (CONTENT_LENGTH, length.into()),
        (CACHE_CONTROL, HeaderValue::from_static("no-store")),
        (CACHE_STATUS, HeaderValue::from_static("phoenix; detail=evidence")),
    ]);
    response
}
