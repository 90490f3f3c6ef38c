//! One request, and its response, on their way through a site's rules.

use std::cell::Cell;
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::Arc;

use bytes::Bytes;
use clock::Time;
use http::header::{CONTENT_LENGTH, HOST};
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, Version};
use http_body::Body;
use serde::Serialize;
use waf::{Block, Match, Phase, Transaction, Unfinished};

use super::ahead::{Ahead, Resumed};
use super::{Held, Share};
use crate::connection::Content;
use crate::head;
use crate::refusal::Refusal;
use crate::tenant::Tenant;
use crate::upload::Upload;

/// A longer body is parsed off the worker.
const BRIEF_BODY: usize = 8 << 10;
const LONGEST_TARGET: usize = 1024;
/// Lines in the log for one phase of one request. One that blocks is always there.
const MOST_LINES: usize = 100;

/// Its last phase runs when it is dropped, however the request ends.
pub(crate) struct Inspection {
    transaction: Transaction,
    tenant: Arc<Tenant>,
    /// The request phase that is to run next.
    next: Phase,
    /// False for a copy that has not been used.
    is_due: bool,
    held: Option<Held>,
    seen: Seen,
}

/// What the log says of the request.
#[derive(Clone)]
struct Seen {
    id: RequestId,
    time: Time,
    client: IpAddr,
    method: Method,
    uri: Uri,
    host: Option<HeaderValue>,
}

/// One line of JSON in the owner's log.
#[derive(Serialize)]
struct Entry<'a> {
    time: String,
    request_id: &'a str,
    client: IpAddr,
    method: &'a str,
    host: &'a str,
    target: &'a str,
    #[serde(flatten)]
    found: &'a Match,
}

/// The firewall's answer to a visitor.
#[derive(Debug)]
pub(crate) struct Blocked {
    pub(crate) status: StatusCode,
    pub(crate) id: HeaderValue,
    pub(crate) location: Option<HeaderValue>,
    reason: Option<&'static str>,
}

impl Inspection {
    /// `None` if the site's rules are not ready.
    pub(crate) fn begin(
        tenant: &Arc<Tenant>,
        request: &Request<Upload>,
        client: IpAddr,
        port: u16,
        now: Time,
    ) -> Option<Box<Self>> {
        let firewall = tenant.firewall.as_ref()?.ready(tenant.site.content.waf.as_ref()?)?;
        let (id, headers) = (RequestId::new(), request.headers());
        let host = headers.get(HOST).cloned();
        let seen = waf::Request {
            method: request.method().as_str().as_bytes(),
            target: target(request.uri()).as_bytes(),
            protocol: match request.version() {
                Version::HTTP_2 => b"HTTP/2.0",
                Version::HTTP_10 => b"HTTP/1.0",
                _ => b"HTTP/1.1",
            },
            client: (client, 0).into(),
            server_port: port,
            id: &id.0,
            time: now.as_secs(),
        };
        // Rules expect `:authority` as Host, and the field that framed a chunked body.
        let authority =
            host.is_none().then(|| head::authority(request)).filter(|name| !name.is_empty());
        let is_chunked = !request.body().is_end_stream()
            && request.version() == Version::HTTP_11
            && !headers.contains_key(CONTENT_LENGTH);
        let implied = [
            authority.map(|name| ("host", name)),
            is_chunked.then_some(("transfer-encoding", "chunked")),
        ];
        let implied =
            implied.into_iter().flatten().map(|(name, value)| (name.as_bytes(), value.as_bytes()));
        let fields = || {
            implied.clone().chain(
                headers.iter().map(|(name, value)| (name.as_str().as_bytes(), value.as_bytes())),
            )
        };
        Some(Box::new(Self {
            transaction: Transaction::new(firewall.clone(), &seen, fields),
            tenant: tenant.clone(),
            next: Phase::RequestHeaders,
            is_due: true,
            held: None,
            seen: Seen {
                id,
                time: now,
                client,
                method: request.method().clone(),
                uri: request.uri().clone(),
                host,
            },
        }))
    }

    /// For a request with no body. False if [`Self::screen`] has to finish the work.
    pub(crate) fn screen_briefly(&mut self) -> Result<bool, Refusal> {
        for next in [Phase::RequestBody, Phase::ResponseHeaders] {
            let Ok(block) = self.transaction.run_briefly(self.next) else { return Ok(false) };
            self.conclude(block)?;
            self.next = next;
        }
        Ok(true)
    }

    /// Runs what is left of the request's phases. The body can then be read as if for the first time.
    pub(crate) async fn screen(
        mut self: Box<Self>,
        body: &mut Upload,
    ) -> Result<Box<Self>, Refusal> {
        if self.next == Phase::RequestHeaders {
            self = self.run(Phase::RequestHeaders, None).await?;
        }
        let mut inspected = None;
        if let Some(limit) = self.transaction.request_body_limit().filter(|_| !body.is_end_stream())
        {
            if limit.refuses_more && body.size_hint().lower() > limit.bytes as u64 {
                return self.run(Phase::RequestBody, Some((Bytes::new(), false))).await;
            }
            let held = self.held.insert(Held { share: self.share()?, counted: 0 });
            // Trailers are dropped: no rule sees them, and an origin may take them for headers.
            let Ahead { bytes, is_whole, .. } =
                Ahead::read(body, limit.bytes, held, |refusal| refusal).await?;
            body.put_back(bytes.clone());
            inspected = Some((bytes, is_whole));
        }
        self.run(Phase::RequestBody, inspected).await
    }

    /// A copy for a second response to the same request, as when the cache asks again.
    pub(crate) fn spare(&self) -> Box<Self> {
        let (transaction, tenant, seen) =
            (self.transaction.clone(), self.tenant.clone(), self.seen.clone());
        Box::new(Self { transaction, tenant, next: self.next, is_due: false, held: None, seen })
    }

    pub(crate) async fn screen_response(
        mut self: Box<Self>,
        mut response: Response<Content>,
    ) -> Result<Response<Content>, Refusal> {
        self.is_due = true;
        let headers = response
            .headers()
            .iter()
            .map(|(name, value)| (name.as_str().as_bytes(), value.as_bytes()));
        self.transaction.set_response(response.status().as_u16(), headers);
        self = self.run(Phase::ResponseHeaders, None).await?;
        let Some(limit) = self.transaction.response_body_limit() else {
            return self.run(Phase::ResponseBody, None).await.map(|_| response);
        };
        let mut held = Held { share: self.share()?, counted: 0 };
        let blame = |error: store::BoxError| {
            Refusal::Origin(error.downcast().map_or(outbound::Error::Malformed, |error| *error))
        };
        let ahead = Ahead::read(response.body_mut(), limit.bytes, &mut held, blame).await?;
        self.run(Phase::ResponseBody, Some((ahead.bytes.clone(), ahead.is_whole))).await?;
        Ok(response.map(|rest| Content::stream(Resumed { ahead, rest, held: Some(held) })))
    }

    /// `body` comes with whether it is whole.
    async fn run(
        mut self: Box<Self>,
        phase: Phase,
        mut body: Option<(Bytes, bool)>,
    ) -> Result<Box<Self>, Refusal> {
        let give = move |transaction: &mut Transaction, body| match (phase, body) {
            (_, None::<(Bytes, bool)>) => {}
            (Phase::RequestBody, Some((bytes, is_whole))) => {
                transaction.set_request_body(&bytes, is_whole)
            }
            (_, Some((bytes, is_whole))) => transaction.set_response_body(&bytes, is_whole),
        };
        give(&mut self.transaction, body.take_if(|(bytes, _)| bytes.len() <= BRIEF_BODY));
        let brief =
            if body.is_none() { self.transaction.run_briefly(phase) } else { Err(Unfinished) };
        if let Ok(block) = brief {
            return self.conclude(block).map(|()| self);
        }
        let share = self.share()?;
        let work = move || {
            give(&mut self.transaction, body);
            let block = self.transaction.run(phase);
            self.conclude(block).map(|()| self)
        };
        share.off_the_worker(work).await?
    }

    fn conclude(&mut self, block: Option<Block>) -> Result<(), Refusal> {
        self.seen.log(&self.tenant, &self.transaction.take_matches());
        let Some(Block { status, location, reason }) = block else { return Ok(()) };
        Err(Refusal::Blocked(Box::new(Blocked {
            status: StatusCode::from_u16(status).unwrap_or(StatusCode::FORBIDDEN),
            id: HeaderValue::from_bytes(&self.seen.id.0).map_err(|_| Refusal::Busy)?,
            location: location.and_then(|location| location.try_into().ok()),
            reason,
        })))
    }

    fn share(&self) -> Result<Arc<Share>, Refusal> {
        self.tenant.firewall.as_ref().map(|firewall| firewall.share.clone()).ok_or(Refusal::Busy)
    }

    pub(crate) fn wants_response(&self) -> bool {
        self.transaction.wants_response()
    }
}

impl Drop for Inspection {
    /// Nobody waits for this phase, so it gets a brief try and no more.
    fn drop(&mut self) {
        if self.is_due && self.transaction.run_briefly(Phase::Logging).is_err() {
            self.seen.log(
                &self.tenant,
                &[Match::of_limit(5, "the rules of phase 5 take too much work", false)],
            );
        }
        self.seen.log(&self.tenant, &self.transaction.take_matches());
    }
}

impl Seen {
    fn log(&self, tenant: &Tenant, matches: &[Match]) {
        for (_, found) in
            matches.iter().enumerate().filter(|(n, found)| *n < MOST_LINES || found.blocked)
        {
            let host = self.host.as_ref().and_then(|host| host.to_str().ok()).or(self.uri.host());
            let (method, target) = (self.method.as_str(), target(&self.uri));
            tenant.log(&Entry {
                time: humantime::format_rfc3339_millis(self.time.into()).to_string(),
                request_id: str::from_utf8(&self.id.0).unwrap_or_default(),
                client: self.client,
                method: &method[..method.floor_char_boundary(LONGEST_TARGET)],
                host: head::host(host.unwrap_or_default()),
                target: &target[..target.floor_char_boundary(LONGEST_TARGET)],
                found,
            });
        }
    }
}

fn target(uri: &Uri) -> &str {
    uri.path_and_query().map_or("/", |target| target.as_str())
}

impl fmt::Display for Blocked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("The site's firewall stopped this request")?;
        self.reason.map_or(Ok(()), |reason| write!(f, ": {reason}"))?;
        let id = self.id.to_str().unwrap_or_default();
        write!(
            f,
            ". If that is a mistake, give the site's owner this request id: <code>{id}</code>"
        )
    }
}

/// In hexadecimal. It says nothing of how many requests there have been.
#[derive(Clone, Copy)]
struct RequestId([u8; 16]);

impl RequestId {
    fn new() -> Self {
        thread_local! {
            static SERIES: (RandomState, Cell<u64>) = Default::default();
        }
        let number = SERIES.with(|(key, count)| key.hash_one(count.replace(count.get() + 1)));
        Self(std::array::from_fn(|place| {
            b"0123456789abcdef"[(number >> (4 * place) & 15) as usize]
        }))
    }
}
