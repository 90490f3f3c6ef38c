//! The names that a site answers to.

use std::borrow::Borrow;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

/// A host name in its one canonical form: ASCII, lower case, no final dot. It may start with
/// `*.`, which stands for exactly one label as it does in a certificate (RFC 9525, 6.3). An IP
/// address is a name too, written without brackets.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Domain(String);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a domain: {cause}")]
pub struct DomainError {
    text: String,
    cause: &'static str,
}

impl Domain {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// For `*.example.com`, `example.com`.
    pub fn wildcard_parent(&self) -> Option<&str> {
        self.0.strip_prefix("*.")
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.0.parse().ok()
    }

    /// Whether `host`, an ASCII name with no port in any letter case, is this name or falls under
    /// its wildcard.
    pub fn covers(&self, host: &str) -> bool {
        let host = host.strip_suffix('.').unwrap_or(host);
        match (self.wildcard_parent(), host.split_once('.')) {
            (None, _) => self.0.eq_ignore_ascii_case(host),
            (Some(parent), Some((label, rest))) => {
                !label.is_empty() && parent.eq_ignore_ascii_case(rest)
            }
            (Some(_), None) => false,
        }
    }
}

impl FromStr for Domain {
    type Err = DomainError;

    fn from_str(text: &str) -> Result<Self, DomainError> {
        let refuse = |cause| Err(DomainError { text: text.chars().take(300).collect(), cause });
        let name = text.trim();
        let unbracketed = name.strip_prefix('[').and_then(|name| name.strip_suffix(']'));
        if let Ok(ip) = unbracketed.unwrap_or(name).parse::<IpAddr>() {
            return Ok(Self(ip.to_string()));
        }
        if name.contains(['/', ':']) {
            return refuse("write the name alone, with no scheme, port or path");
        }
        let (star, name) = name.strip_prefix("*.").map_or(("", name), |parent| ("*.", parent));
        if name.contains('*') {
            return refuse("a wildcard is a whole first label, as in *.example.com");
        }
        let Ok(ascii) = idna::domain_to_ascii(name) else {
            return refuse("it has no ASCII form");
        };
        let ascii = ascii.strip_suffix('.').unwrap_or(&ascii);
        if !ascii.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b)) {
            return refuse("only letters, digits, hyphens and dots are allowed");
        }
        if star.len() + ascii.len() > 253 || ascii.split('.').any(|l| !(1..=63).contains(&l.len()))
        {
            return refuse("each label has 1 to 63 characters, and the whole at most 253");
        }
        if ascii.rsplit('.').next().is_some_and(|last| last.bytes().all(|b| b.is_ascii_digit())) {
            return refuse("it ends in a number but is not an IP address");
        }
        Ok(Self(format!("{star}{ascii}")))
    }
}

impl fmt::Display for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl Borrow<str> for Domain {
    fn borrow(&self) -> &str {
        &self.0
    }
}

crate::serde_as_text!(Domain);

#[cfg(test)]
mod tests {
    use super::*;

    fn domain(text: &str) -> Domain {
        text.parse().unwrap()
    }

    #[test]
    fn unicode_capitals_and_a_final_dot_name_the_same_site() {
        for text in ["bücher.example", "BÜCHER.Example.", " xn--bcher-kva.example "] {
            assert_eq!(domain(text).as_str(), "xn--bcher-kva.example");
        }
        assert_eq!(domain("*.Bücher.example.").as_str(), "*.xn--bcher-kva.example");
        assert_eq!(domain("[0::1]").as_str(), "::1");
    }

    #[test]
    fn a_wildcard_covers_exactly_one_label() {
        let wildcard = domain("*.example.com");
        assert!(wildcard.covers("WWW.example.com."));
        for host in ["example.com", "a.b.example.com", ".example.com", "aexample.com"] {
            assert!(!wildcard.covers(host), "{host}");
        }
    }

    #[test]
    fn what_is_not_a_name_is_refused_with_the_cause() {
        for (text, cause) in [
            ("https://example.com", "no scheme"),
            ("example.com:443", "no scheme, port"),
            ("a*.example.com", "whole first label"),
            ("a b.com", "only letters"),
            ("a..com", "1 to 63"),
            ("", "1 to 63"),
            ("10.0.0.256", "not an IP address"),
        ] {
            let error = text.parse::<Domain>().unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
