//! Whether a reply may be stored (RFC 9111 section 3), and for how long it may be reused (4.2).

use std::time::Duration;

use clock::Time;
use http::header::{
    AGE, CACHE_CONTROL, CONTENT_TYPE, COOKIE, DATE, ETAG, EXPIRES, LAST_MODIFIED, SET_COOKIE,
    TRAILER,
};
use http::{HeaderMap, HeaderName, StatusCode};
use serde::{Deserialize, Serialize};

use crate::directives::{Directives, date, only, seconds, span};
use crate::{Demand, Options, Ttl, Vary};

static CDN_CACHE_CONTROL: HeaderName = HeaderName::from_static("cdn-cache-control");
const MAX_HEURISTIC_LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);
const MAX_HEADER_BYTES: usize = 64 * 1024;
const MAX_HEADERS: usize = 1024;

/// All spans are in seconds. The disk tier stores this, so its fields keep their names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Freshness {
    /// When its age was zero (section 4.2.3).
    born: Time,
    lifetime: u32,
    while_revalidating: u32,
    if_error: u32,
    never_stale: bool,
    /// It may answer a request with `Authorization` (section 3.5).
    public: bool,
    immutable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unstorable {
    NoStore,
    Private,
    SetCookie,
    Authorization,
    RequestNoStore,
    Status,
    NoLifetime,
    /// Only a heuristic would give it a lifetime, and the request's cookie may have shaped it.
    Cookie,
    Expired,
    VaryStar,
    Stream,
    LargeHeaders,
    TooLarge,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reuse {
    Fresh,
    /// Stale, but the request accepts that.
    Stale,
    /// Serve it, and validate it in the background (RFC 5861 section 3).
    WhileRevalidating,
    /// It is stale, and must be validated first.
    Validate,
    /// It is fresh, but this request wants the origin asked.
    Refused,
}

impl Freshness {
    /// Judges the reply to a GET that was sent at `sent`.
    pub fn judge(
        request: &HeaderMap,
        demand: &Demand,
        status: StatusCode,
        reply: &HeaderMap,
        options: &Options,
        sent: Time,
    ) -> Result<Self, Unstorable> {
        // RFC 9213 section 2.2: a usable targeted field replaces Cache-Control and Expires.
        let targeted = Directives::of(reply, &CDN_CACHE_CONTROL);
        let is_targeted = targeted != Directives::default();
        let said = if is_targeted { targeted } else { Directives::of(reply, &CACHE_CONTROL) };
        let code = status.as_u16();
        let ttl = if matches!(code, 200 | 203 | 204 | 300 | 301 | 308) {
            options.ttl
        } else {
            Ttl::Origin
        };
        let forced = matches!(ttl, Ttl::Forced(_));
        let public = said.public || said.must_revalidate || said.s_maxage.is_some();

        let refuse = |applies: bool, reason| if applies { Err(reason) } else { Ok(()) };
        // Section 5.2.2.3 would let must-understand lift no-store; storing less is always allowed.
        refuse(said.no_store, Unstorable::NoStore)?;
        refuse(said.private, Unstorable::Private)?;
        refuse(demand.directives.no_store, Unstorable::RequestNoStore)?;
        refuse(demand.authorized && !public, Unstorable::Authorization)?;
        // A page that comes with a new session is likely to be that session's.
        refuse(reply.contains_key(SET_COOKIE) && !forced, Unstorable::SetCookie)?;
        // These answer something in the request that the key leaves out (also RFC 6585).
        let particular =
            matches!(code, ..200 | 206 | 304 | 407 | 408 | 412 | 416 | 417 | 428 | 429 | 431 | 511);
        let unknown = said.must_understand && status.canonical_reason().is_none();
        refuse(particular || unknown, Unstorable::Status)?;

        let dated = reply.get(DATE).and_then(date);
        let expires = (!is_targeted && reply.contains_key(EXPIRES)).then(|| {
            // Section 5.3: a malformed date lies in the past.
            only(reply, &EXPIRES).and_then(date).unwrap_or(Time::EPOCH) - dated.unwrap_or(sent)
        });
        let stated = said.s_maxage.or(said.max_age).map(span).or(expires);
        let guessable = said.public
            || matches!(code, 200 | 203 | 204 | 300 | 301 | 308 | 404 | 405 | 410 | 414 | 501);
        let lifetime = match (ttl, stated) {
            (Ttl::Forced(ttl), _) => ttl,
            _ if said.no_cache && (guessable || stated.is_some()) => Duration::ZERO,
            (_, Some(stated)) => stated,
            (Ttl::Default(ttl), None) => ttl,
            (Ttl::Origin, None) => {
                // Section 4.2.2.
                let modified = reply.get(LAST_MODIFIED).and_then(date).filter(|_| guessable);
                let modified = modified.ok_or(Unstorable::NoLifetime)?;
                refuse(request.contains_key(COOKIE) && !said.public, Unstorable::Cookie)?;
                ((dated.unwrap_or(sent) - modified) / 10).min(MAX_HEURISTIC_LIFETIME)
            }
        };

        refuse(Vary::of(reply, options).is_none(), Unstorable::VaryStar)?;
        let kind = reply.get(CONTENT_TYPE).map_or(&b""[..], |kind| kind.as_bytes());
        let endless =
            [&b"text/event-stream"[..], b"multipart/x-mixed-replace"].iter().any(|stream| {
                kind.get(..stream.len()).is_some_and(|start| start.eq_ignore_ascii_case(stream))
            });
        refuse(endless || reply.contains_key(TRAILER), Unstorable::Stream)?;
        let size: usize = reply.iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
        refuse(size > MAX_HEADER_BYTES || reply.len() > MAX_HEADERS, Unstorable::LargeHeaders)?;

        let age = only(reply, &AGE).and_then(|age| seconds(age.as_bytes()));
        let malformed_age = age.is_none() && reply.contains_key(AGE);
        // Date is cut to the second, so the reply may be almost a second younger than it says.
        let latest = dated.map_or(sent, |dated| dated + Duration::from_millis(999));
        let lifetime = u32::try_from(lifetime.as_secs()).unwrap_or(u32::MAX);
        let freshness = Self {
            born: if forced { sent } else { latest.min(sent - span(age.unwrap_or(0))) },
            lifetime: if malformed_age && !forced { 0 } else { lifetime },
            while_revalidating: said.stale_while_revalidate.unwrap_or(0),
            if_error: said.stale_if_error.unwrap_or(0),
            // s-maxage implies proxy-revalidate (5.2.2.10), but an origin that sends it beside a
            // stale-* directive has given the leave that section 4.2.4 asks for.
            never_stale: said.must_revalidate
                || said.proxy_revalidate
                || said.no_cache
                || (said.s_maxage.is_some()
                    && said.stale_while_revalidate.or(said.stale_if_error).is_none()),
            public,
            immutable: said.immutable,
        };
        let of_use = freshness.is_current(sent)
            || freshness.is_within(freshness.if_error, sent)
            || (code == 200 && (reply.contains_key(ETAG) || reply.contains_key(LAST_MODIFIED)));
        refuse(!of_use, Unstorable::Expired)?;
        Ok(freshness)
    }

    /// For a reply that answers one request and is then dropped.
    pub fn spent(now: Time) -> Self {
        Self {
            born: now,
            lifetime: 0,
            while_revalidating: 0,
            if_error: 0,
            never_stale: true,
            public: false,
            immutable: false,
        }
    }

    pub fn age(&self, now: Time) -> Duration {
        now - self.born
    }

    /// Whether it could answer a plain request without waiting for the origin.
    pub fn is_current(&self, now: Time) -> bool {
        self.age(now) < span(self.lifetime) || self.is_within(self.while_revalidating, now)
    }

    /// Whether it may answer this request at all, even once validated.
    pub fn admits(&self, demand: &Demand) -> bool {
        self.public || !demand.authorized
    }

    /// `outdated` is true after a soft purge.
    pub fn reuse(&self, demand: &Demand, outdated: bool, now: Time) -> Reuse {
        let (age, lifetime, asked) = (self.age(now), span(self.lifetime), &demand.directives);
        let fresh = age < lifetime && !outdated;
        // RFC 8246: a reload does not validate what cannot change.
        let too_old =
            asked.max_age.is_some_and(|limit| age >= span(limit)) && !(fresh && self.immutable);
        let too_short = asked.min_fresh.is_some_and(|more| age + span(more) > lifetime);
        match (fresh, asked.no_cache || too_old || too_short) {
            (true, false) => Reuse::Fresh,
            (true, true) => Reuse::Refused,
            (false, false) if self.is_within(self.while_revalidating, now) => {
                Reuse::WhileRevalidating
            }
            (false, false) if !outdated && self.is_within(asked.max_stale.unwrap_or(0), now) => {
                Reuse::Stale
            }
            (false, _) => Reuse::Validate,
        }
    }

    /// Whether it may be served when the origin fails (RFC 5861 section 4).
    pub fn stands_in(&self, demand: &Demand, now: Time) -> bool {
        let allowed = self.if_error.max(demand.directives.stale_if_error.unwrap_or(0));
        !demand.directives.no_cache && self.is_within(allowed, now)
    }

    fn is_within(&self, staleness: u32, now: Time) -> bool {
        !self.never_stale && staleness > 0 && self.age(now) < span(self.lifetime) + span(staleness)
    }
}

impl Unstorable {
    /// A token for the `detail` of `Cache-Status`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NoStore => "no-store",
            Self::Private => "private",
            Self::SetCookie => "set-cookie",
            Self::Authorization => "authorization",
            Self::RequestNoStore => "request-no-store",
            Self::Status => "status",
            Self::NoLifetime => "no-lifetime",
            Self::Cookie => "cookie",
            Self::Expired => "expired",
            Self::VaryStar => "vary",
            Self::Stream => "stream",
            Self::LargeHeaders => "large-headers",
            Self::TooLarge => "too-large",
        }
    }

    /// Whether the reason lies in this request alone, and says nothing against a stored reply.
    pub fn is_personal(self) -> bool {
        matches!(self, Self::Authorization | Self::RequestNoStore | Self::Cookie)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{NOW, demand, headers, later};

    fn judge(request: &str, code: u16, reply: &str, ttl: Ttl) -> Result<Freshness, Unstorable> {
        let options = Options { ttl, ..Options::default() };
        let status = StatusCode::from_u16(code).unwrap();
        Freshness::judge(
            &headers(request),
            &demand(request),
            status,
            &headers(reply),
            &options,
            NOW,
        )
    }

    fn stored(control: &str) -> Freshness {
        judge("", 200, &format!("etag: \"a\"\ncache-control: {control}"), Ttl::Origin).unwrap()
    }

    fn fresh_for(reply: &str, ttl: Ttl) -> u64 {
        let freshness = judge("", 200, reply, ttl).unwrap();
        (0..).find(|&s| freshness.reuse(&demand(""), false, later(s)) != Reuse::Fresh).unwrap()
    }

    #[test]
    fn each_refusal_has_its_reason() {
        use Unstorable::*;
        let minute = "cache-control: max-age=60";
        for (request, status, reply, reason) in [
            ("", 200, "cache-control: no-store", NoStore),
            ("", 200, "cdn-cache-control: private", Private),
            ("", 200, "set-cookie: a=b", SetCookie),
            ("authorization: x", 200, "", Authorization),
            ("cache-control: no-store", 200, "", RequestNoStore),
            ("", 206, "", Status),
            ("", 599, "cache-control: must-understand", Status),
            ("", 200, "vary: a, *", VaryStar),
            ("", 200, "content-type: text/event-stream", Stream),
            ("", 200, "age: 60", Expired),
            ("", 200, "age: soon", Expired),
        ] {
            let judged = judge(request, status, &format!("{minute}\n{reply}"), Ttl::Origin);
            assert_eq!(judged, Err(reason));
        }
        let old = "last-modified: Wed, 01 Jan 2020 00:00:00 GMT";
        assert_eq!(judge("", 200, "etag: \"a\"", Ttl::Origin), Err(NoLifetime));
        assert_eq!(judge("", 403, old, Ttl::Origin), Err(NoLifetime));
        assert_eq!(judge("cookie: a=b", 200, old, Ttl::Origin), Err(Cookie));
    }

    #[test]
    fn the_most_specific_lifetime_holds() {
        let expires = "expires: Tue, 01 Jan 2030 00:00:40 GMT";
        for (reply, lifetime) in [
            ("", 40),
            ("cache-control: max-age=30", 30),
            ("cache-control: max-age=30, s-maxage=20", 20),
            ("cache-control: no-store\ncdn-cache-control: max-age=10", 10),
            ("cache-control: max-age=30\ncdn-cache-control: &&&", 30),
            ("cache-control: max-age=30\nage: 25", 5),
            ("cache-control: max-age=30\ndate: Mon, 31 Dec 2029 23:59:50 GMT", 21),
        ] {
            assert_eq!(fresh_for(&format!("{expires}\n{reply}"), Ttl::Origin), lifetime, "{reply}");
        }
        assert_eq!(fresh_for("last-modified: Mon, 31 Dec 2029 23:00:00 GMT", Ttl::Origin), 360);
    }

    #[test]
    fn a_rule_sets_the_lifetime_but_shares_nothing_private() {
        let (default, forced) = (Ttl::Default(span(7)), Ttl::Forced(span(7)));
        assert_eq!(fresh_for("", default), 7);
        assert_eq!(fresh_for("cache-control: max-age=3", default), 3);
        assert_eq!(fresh_for("cache-control: no-cache\nage: 99", forced), 7);
        assert_eq!(judge("", 200, "cache-control: private", forced), Err(Unstorable::Private));
        assert_eq!(judge("authorization: x", 200, "", forced), Err(Unstorable::Authorization));
        assert_eq!(judge("", 500, "", forced), Err(Unstorable::NoLifetime));
    }

    #[test]
    fn requests_and_replies_together_decide_on_reuse() {
        for (control, asked, age, reuse) in [
            ("max-age=10", "no-cache", 1, Reuse::Refused),
            ("max-age=10", "max-age=0", 0, Reuse::Refused),
            ("max-age=10, immutable", "max-age=0", 1, Reuse::Fresh),
            ("max-age=10", "min-fresh=5", 6, Reuse::Refused),
            ("max-age=10", "max-stale=5", 14, Reuse::Stale),
            ("max-age=10, must-revalidate", "max-stale", 14, Reuse::Validate),
            ("s-maxage=10, stale-while-revalidate=5", "", 14, Reuse::WhileRevalidating),
            ("max-age=10, stale-while-revalidate=5", "", 15, Reuse::Validate),
            ("max-age=10, no-cache", "", 0, Reuse::Validate),
        ] {
            let demand = demand(&format!("cache-control: {asked}"));
            assert_eq!(stored(control).reuse(&demand, false, later(age)), reuse, "{control}");
        }
    }

    #[test]
    fn a_stale_reply_stands_in_only_within_its_leave() {
        for (control, asked, age, expected) in [
            ("max-age=10", "", 11, false),
            ("max-age=10", "stale-if-error=5", 14, true),
            ("max-age=10, stale-if-error=90", "", 99, true),
            ("max-age=10, stale-if-error=90", "", 100, false),
            ("max-age=10, stale-if-error=90", "no-cache", 11, false),
            ("max-age=10, stale-if-error=90, must-revalidate", "", 11, false),
            ("s-maxage=10", "stale-if-error=5", 11, false),
        ] {
            let demand = demand(&format!("cache-control: {asked}"));
            assert_eq!(stored(control).stands_in(&demand, later(age)), expected, "{control}");
        }
    }
}
