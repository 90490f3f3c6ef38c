//! The entries of a site's access log. They are for its owner alone.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use clock::Time;
use http::header::{REFERER, USER_AGENT};
use http::{HeaderName, Request, StatusCode};
use serde::Serialize;

use crate::head;
use crate::tenant::Tenant;

/// In bytes. The rest is left out.
const LONGEST_TARGET: usize = 4096;
const LONGEST_FIELD: usize = 1024;

/// One line of JSON.
#[derive(Serialize)]
pub(crate) struct Entry {
    /// RFC 3339, with milliseconds.
    time: String,
    client: IpAddr,
    protocol: String,
    method: String,
    host: String,
    target: String,
    /// Null if the visitor left before there was a response.
    status: Option<u16>,
    cache: Option<&'static str>,
    /// Of the response's body, as far as it was passed on.
    bytes: u64,
    /// To the end of the response.
    seconds: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    referer: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    user_agent: Option<String>,
}

/// An entry in the making. It is written when it is dropped, however the request ends.
pub(crate) struct Logged {
    tenant: Arc<Tenant>,
    began: Instant,
    entry: Entry,
}

impl Logged {
    pub(crate) fn begin<B>(
        tenant: &Arc<Tenant>,
        request: &Request<B>,
        client: IpAddr,
        now: Time,
    ) -> Self {
        let field =
            |name: HeaderName| Some(text(request.headers().get(name)?.as_bytes(), LONGEST_FIELD));
        let target = request.uri().path_and_query().map_or("", |target| target.as_str());
        let entry = Entry {
            time: humantime::format_rfc3339_millis(now.into()).to_string(),
            client,
            protocol: format!("{:?}", request.version()),
            method: text(request.method().as_str().as_bytes(), LONGEST_FIELD),
            host: text(head::host(head::authority(request)).as_bytes(), LONGEST_FIELD),
            target: text(target.as_bytes(), LONGEST_TARGET),
            status: None,
            cache: None,
            bytes: 0,
            seconds: 0.0,
            referer: field(REFERER),
            user_agent: field(USER_AGENT),
        };
        Self { tenant: tenant.clone(), began: Instant::now(), entry }
    }

    pub(crate) fn answered(&mut self, status: StatusCode, cache: &'static str) {
        (self.entry.status, self.entry.cache) = (Some(status.as_u16()), Some(cache));
    }

    pub(crate) fn sent(&mut self, bytes: usize) {
        self.entry.bytes += bytes as u64;
    }
}

impl Drop for Logged {
    fn drop(&mut self) {
        self.entry.seconds = (self.began.elapsed().as_secs_f64() * 1e6).round() / 1e6;
        self.tenant.log(&self.entry);
    }
}

fn text(bytes: &[u8], longest: usize) -> String {
    String::from_utf8_lossy(&bytes[..bytes.len().min(longest)]).into_owned()
}
