//! The last step of every response: hit, miss or refusal.

use std::mem;
use std::rc::Rc;
use std::sync::Arc;

use http::header::{
    CONNECTION, CONTENT_DISPOSITION, CONTENT_ENCODING, CONTENT_LANGUAGE, CONTENT_LENGTH,
    CONTENT_TYPE, DATE, ETAG, LAST_MODIFIED, TRAILER,
};
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Version};
use http_body::Body;
use site::rules::{self, Edits, Plan};

use super::Outcome;
use crate::access::Logged;
use crate::connection::{Connection, Content, Exchange, Outgoing};
use crate::incoming::Incoming;
use crate::metrics::NO_CACHE;
use crate::refusal::{self, CACHE_STATUS};
use crate::sites::Sites;
use crate::tenant::Tenant;

pub(super) struct Reply {
    exchange: Exchange,
    version: Version,
    method: Method,
    has_body: bool,
    edits: Edits,
    /// The rules that matched, if any of them has an error page.
    pages: Option<(Arc<Tenant>, Vec<usize>)>,
}

impl Reply {
    pub(super) fn to(request: &Request<Incoming>, connection: &Rc<Connection>) -> Self {
        let has_body = !request.body().is_end_stream();
        if has_body {
            connection.linger();
        }
        Self {
            exchange: Exchange::begin(connection),
            version: request.version(),
            method: request.method().clone(),
            has_body,
            edits: Edits::default(),
            pages: None,
        }
    }

    /// A request belongs in the log of the site that the connection was made for, even a bad one.
    pub(super) fn begin_log(&mut self, sites: &Sites, request: &Request<Incoming>) {
        let connection = self.exchange.connection();
        if let Some(tenant) = connection.visit().and_then(|visit| sites.logging(&visit.site)) {
            let logged = Logged::begin(
                tenant,
                request,
                connection.client(),
                connection.worker.edge.clock.now(),
            );
            self.exchange.log = Some(Box::new(logged));
        }
    }

    /// Takes from `plan` what it says of the response.
    pub(super) fn follow(&mut self, tenant: &Arc<Tenant>, plan: &mut Plan<'_>) {
        self.edits = mem::take(&mut plan.response_headers);
        let rules = &tenant.site.content.rules;
        if plan.matched.iter().any(|&rule| !rules[rule].error_pages.is_empty()) {
            self.pages = Some((tenant.clone(), plan.matched.clone()));
        }
    }

    pub(super) fn send(mut self, outcome: Outcome) -> Response<Outgoing> {
        let connection = self.exchange.connection();
        let worker = &connection.worker;
        // After a body that was not read, there is no telling where the next request begins.
        let last = worker.draining().is_some()
            || outcome.as_ref().is_err_and(|refusal| self.has_body || refusal.ends_connection());
        let (mut response, cache) = match outcome {
            Ok(response) => {
                let cache = cache_outcome(response.headers());
                (response, cache)
            }
            Err(refusal) => (refusal.response().map(Content::Whole), NO_CACHE),
        };
        let status = response.status();
        if status.is_client_error() || status.is_server_error() {
            self.use_error_page(&mut response);
        }

        *response.version_mut() = Version::HTTP_11;
        let headers = response.headers_mut();
        headers.entry(DATE).or_insert_with(|| refusal::date(worker.edge.clock.now()));
        self.edits.apply(headers);
        if last && self.version != Version::HTTP_2 && status != StatusCode::SWITCHING_PROTOCOLS {
            headers.insert(CONNECTION, HeaderValue::from_static("close"));
            connection.linger();
        }

        if let Some(visit) = connection.visit() {
            visit.tally.response(status, cache);
        }
        if let Some(logged) = &mut self.exchange.log {
            logged.answered(status, cache);
        }
        if self.method == Method::GET && is_event_stream(&response) {
            self.exchange.mark_event_stream();
        }
        let bodiless = self.method == Method::HEAD
            || matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
        response.map(|content| self.exchange.send(if bodiless { Content::EMPTY } else { content }))
    }

    /// Fields that do not describe the body stay, such as `WWW-Authenticate` and `Retry-After`.
    fn use_error_page(&self, response: &mut Response<Content>) {
        let Some((tenant, matched)) = &self.pages else { return };
        let Some(page) = rules::error_page(&tenant.site.content.rules, matched, response.status())
        else {
            return;
        };
        let Some(file) = tenant.site.files().get(&page.file) else { return };
        *response.body_mut() = Content::Whole(file.bytes().clone());
        let headers = response.headers_mut();
        for name in
            [CONTENT_DISPOSITION, CONTENT_ENCODING, CONTENT_LANGUAGE, ETAG, LAST_MODIFIED, TRAILER]
        {
            headers.remove(name);
        }
        crate::compress::remove_digests(headers);
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(page.kind.content_type()));
        headers.insert(CONTENT_LENGTH, file.bytes().len().into());
    }
}

/// What the edge makes itself is neither a hit nor forwarded, so it has only a detail.
fn cache_outcome(headers: &HeaderMap) -> &'static str {
    let is_own = || {
        let last = headers.get_all(CACHE_STATUS).iter().next_back();
        last.is_some_and(|status| status.as_bytes().starts_with(b"phoenix; detail="))
    };
    match store::outcome(headers) {
        "miss" if is_own() => NO_CACHE,
        outcome => outcome,
    }
}

fn is_event_stream(response: &Response<Content>) -> bool {
    matches!(response.body(), Content::Stream(_))
        && response
            .headers()
            .get(CONTENT_TYPE)
            .is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
}
