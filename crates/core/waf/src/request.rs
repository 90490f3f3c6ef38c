//! The head of a request, as the variables that rules read.

use std::io::Write;
use std::net::SocketAddr;

use time::OffsetDateTime;

use crate::body::{Fault, Reader, split_pair};
use crate::fields::Fields;
use crate::rule::Settings;
use crate::transform::{percent, trim_end, trim_start};
use crate::variable::Source;

/// All of a request's head but its header fields.
#[derive(Clone, Copy)]
#[allow(missing_debug_implementations, reason = "request data must not reach the host's log")]
pub struct Request<'a> {
    pub method: &'a [u8],
    /// The path and query, as they were sent.
    pub target: &'a [u8],
    /// Such as `HTTP/1.1`.
    pub protocol: &'a [u8],
    pub client: SocketAddr,
    pub server_port: u16,
    pub id: &'a [u8],
    /// Seconds since 1970.
    pub time: u64,
}

impl Request<'_> {
    pub(crate) fn store(&self, fields: &mut Fields, settings: &Settings) -> Result<(), Fault> {
        fields.set(Source::Method, self.method);
        fields.set(Source::Protocol, self.protocol);
        fields.set(Source::RawUri, self.target);
        fields.set(Source::UniqueId, self.id);
        fields.set_with(Source::RequestLine, |out| {
            [self.method, b" ", self.target, b" ", self.protocol]
                .iter()
                .for_each(|part| out.extend_from_slice(part));
        });
        fields.set_shown(Source::ClientAddress, self.client.ip().to_canonical());
        fields.set_shown(Source::ClientPort, self.client.port());
        fields.set_shown(Source::ServerPort, self.server_port);
        self.store_time(fields);

        let uri = without_authority(
            &self.target[..memchr::memchr(b'#', self.target).unwrap_or(self.target.len())],
        );
        let (path, query) =
            memchr::memchr(b'?', uri).map_or((uri, None), |at| (&uri[..at], Some(&uri[at + 1..])));
        fields.set_with(Source::Uri, |out| percent(uri, false, None, out));
        if fields.wanted.has_any(&[Source::Path, Source::Basename]) {
            let mut decoded = Vec::new();
            percent(path, false, None, &mut decoded);
            fields.set(Source::Path, &decoded);
            if let Some(slash) = memchr::memrchr2(b'/', b'\\', &decoded) {
                fields.set(Source::Basename, &decoded[slash + 1..]);
            }
        }
        query.iter().for_each(|query| fields.set(Source::Query, query));
        fields.set_flag(Source::UrlEncodingError, false);
        if !fields.wanted.has_any(&[
            Source::QueryArguments,
            Source::ArgumentsSize,
            Source::UrlEncodingError,
        ]) {
            return Ok(());
        }
        let mut reader = Reader { fields, settings };
        let read = reader.form(Source::QueryArguments, query.unwrap_or_default());
        reader.sum_up_arguments();
        read
    }

    fn store_time(&self, fields: &mut Fields) {
        use Source::{Day, Epoch, Hour, Minute, Month, Second, Time, Weekday, Year};
        if !fields.wanted.has_any(&[Day, Epoch, Hour, Minute, Month, Second, Time, Weekday, Year]) {
            return;
        }
        let now = OffsetDateTime::from_unix_timestamp(self.time.cast_signed())
            .unwrap_or(OffsetDateTime::UNIX_EPOCH);
        let (hour, minute, second) = now.to_hms();
        for (source, value) in [(Hour, hour), (Minute, minute), (Second, second), (Day, now.day())]
        {
            fields.set_shown(source, format_args!("{value:02}"));
        }
        fields.set_with(Time, |out| drop(write!(out, "{hour:02}:{minute:02}:{second:02}")));
        fields.set_shown(Epoch, self.time);
        fields.set_shown(Year, now.year());
        // Both count as in ModSecurity 3.0.9: January is 0, and Monday 1.
        fields.set_shown(Month, now.month() as u8 - 1);
        fields.set_shown(Weekday, now.weekday().number_from_monday());
    }
}

fn without_authority(uri: &[u8]) -> &[u8] {
    let scheme = uri.iter().take_while(|byte| byte.is_ascii_alphabetic()).count();
    match uri[scheme..].strip_prefix(b"://") {
        Some(rest) => &rest[memchr::memchr2(b'/', b'?', rest).unwrap_or(rest.len())..],
        None => uri,
    }
}

/// Stores the header fields, and what is read from them.
pub(crate) fn store_headers<'h, H: Iterator<Item = (&'h [u8], &'h [u8])>>(
    fields: &mut Fields,
    headers: impl Fn() -> H,
) {
    if fields.wanted.has(Source::Headers) {
        headers().for_each(|(name, value)| fields.add_pair(Source::Headers, name, value));
    }
    let named = |wanted: &'static str| {
        headers()
            .filter(|(name, _)| name.eq_ignore_ascii_case(wanted.as_bytes()))
            .map(|(_, value)| value)
    };
    if fields.wanted.has(Source::Cookies) {
        let cookies = named("cookie").flat_map(|line| {
            trim_end(line.strip_suffix(b";").unwrap_or(line)).split(|byte| *byte == b';')
        });
        for (name, value) in cookies.map(split_pair).map(|(name, value)| (trim_start(name), value))
        {
            if !name.is_empty() {
                fields.add_pair(Source::Cookies, name, value);
            }
        }
    }
    if let Some(host) =
        fields.wanted.has(Source::ServerName).then(|| named("host").next()).flatten()
    {
        let port = memchr::memrchr(b':', host).filter(|colon| !host[*colon..].contains(&b']'));
        fields.set(Source::ServerName, &host[..port.unwrap_or(host.len())]);
    }
    if let Some(value) =
        fields.wanted.has(Source::AuthType).then(|| named("authorization").next()).flatten()
    {
        fields.set(Source::AuthType, &value[..memchr::memchr(b' ', value).unwrap_or(value.len())]);
    }
}
