//! The fields that tell an origin who the visitor is.

use std::cell::Cell;
use std::net::IpAddr;

use http::header::{CONNECTION, FORWARDED, HOST, VIA};
use http::{HeaderName, HeaderValue, Request, Version};

use crate::head::{self, CDN_LOOP};
use crate::refusal::Refusal;

const X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const X_FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const X_FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
const X_REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");

/// One connection's. It keeps the last request's values, which the next nearly always shares.
#[derive(Default)]
pub(crate) struct Forwarding(Cell<Option<Box<Values>>>);

struct Values {
    client: IpAddr,
    host: HeaderValue,
    address: HeaderValue,
    forwarded: HeaderValue,
}

impl Forwarding {
    /// `mark` stands for the site in `CDN-Loop` (RFC 8586), so a request may pass through Phoenix
    /// twice, though not for the same site.
    pub(crate) fn add_to<B>(
        &self,
        request: &mut Request<B>,
        client: IpAddr,
        mark: &HeaderValue,
    ) -> Result<(), Refusal> {
        if head::tokens(request.headers(), &CDN_LOOP).any(|token| token == mark.as_bytes()) {
            return Err(Refusal::Loop);
        }
        let authority = head::authority(request);
        let values = match self.0.take() {
            Some(last) if last.client == client && last.host == authority => last,
            _ => Values::new(client, authority).ok_or(Refusal::BadHost)?,
        };
        let via = match request.version() {
            Version::HTTP_2 => const { HeaderValue::from_static("2 phoenix") },
            Version::HTTP_10 => const { HeaderValue::from_static("1.0 phoenix") },
            _ => const { HeaderValue::from_static("1.1 phoenix") },
        };

        let headers = request.headers_mut();
        headers.remove(CONNECTION);
        headers.try_reserve(8).map_err(|_| Refusal::LargeHead)?;
        headers.entry(HOST).or_insert_with(|| values.host.clone());
        headers.insert(X_FORWARDED_FOR, values.address.clone());
        headers.insert(X_FORWARDED_HOST, values.host.clone());
        headers.insert(X_FORWARDED_PROTO, const { HeaderValue::from_static("https") });
        headers.insert(X_REAL_IP, values.address.clone());
        headers.insert(FORWARDED, values.forwarded.clone());
        headers.append(VIA, via);
        headers.append(CDN_LOOP, mark.clone());
        self.0.set(Some(values));
        Ok(())
    }
}

impl Values {
    fn new(client: IpAddr, authority: &str) -> Option<Box<Self>> {
        let value = |text: &str| HeaderValue::from_str(text).ok();
        let address = client.to_string();
        let (open, close) = if client.is_ipv6() { ("\"[", "]\"") } else { ("", "") };
        let forwarded = ["for=", open, &address, close, ";host=\"", authority, "\";proto=https"];
        Some(Box::new(Self {
            client,
            host: value(authority)?,
            address: value(&address)?,
            forwarded: value(&forwarded.concat())?,
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_request_of_a_connection_names_its_own_host_and_an_ipv6_visitor_is_quoted() {
        let forwarding = Forwarding::default();
        for (client, host, expected) in [
            ("192.0.2.1", "a", r#"for=192.0.2.1;host="a";proto=https"#),
            ("192.0.2.1", "a", r#"for=192.0.2.1;host="a";proto=https"#),
            ("192.0.2.1", "a:1", r#"for=192.0.2.1;host="a:1";proto=https"#),
            ("2001:db8::1", "a:1", r#"for="[2001:db8::1]";host="a:1";proto=https"#),
        ] {
            let mut request = Request::get("/").header(HOST, host).body(()).unwrap();
            let mark = HeaderValue::from_static("m");
            forwarding.add_to(&mut request, client.parse().unwrap(), &mark).unwrap();
            let headers = request.headers();
            assert_eq!(headers[FORWARDED], expected);
            assert!(headers[X_FORWARDED_HOST] == host && headers[X_REAL_IP] == client);
        }
    }
}
