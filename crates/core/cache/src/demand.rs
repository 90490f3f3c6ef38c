//! What a request asks of the cache (RFC 9111 section 5.2.1).

use http::header::{
    AUTHORIZATION, CACHE_CONTROL, IF_MATCH, IF_MODIFIED_SINCE, IF_NONE_MATCH, IF_RANGE,
    IF_UNMODIFIED_SINCE, RANGE, UPGRADE,
};
use http::{HeaderMap, HeaderName, Method};

use crate::directives::Directives;
use crate::{Options, Ttl};

#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    pub(crate) directives: Directives,
    pub(crate) authorized: bool,
    /// It has a condition or a range, so a plain 200 may not be the answer.
    pub(crate) selective: bool,
    pub(crate) head: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Handling {
    Lookup(Demand),
    /// A rule, a header or a safe method other than GET and HEAD leaves it to the origin.
    Bypass,
    /// It goes to the origin, and its success outdates what is stored (section 4.4).
    Unsafe,
}

impl Handling {
    pub fn of(method: &Method, headers: &HeaderMap, options: &Options) -> Self {
        if !method.is_safe() {
            return Self::Unsafe;
        }
        if options.bypass || (method != Method::GET && method != Method::HEAD) {
            return Self::Bypass;
        }
        let mut demand = Demand { head: method == Method::HEAD, ..Demand::default() };
        // One pass over the names costs less than a lookup for each of these.
        for name in headers.keys() {
            if name == CACHE_CONTROL && !matches!(options.ttl, Ttl::Forced(_)) {
                demand.directives = Directives::of(headers, name);
            } else if name == AUTHORIZATION {
                demand.authorized = true;
            } else if name == IF_NONE_MATCH || name == IF_MODIFIED_SINCE || name == RANGE {
                demand.selective = true;
            } else if name == IF_MATCH
                || name == IF_UNMODIFIED_SINCE
                || name == UPGRADE
                || overrides_method(name)
            {
                // Section 4.3.2: these conditions are the origin's to judge.
                return Self::Bypass;
            }
        }
        Self::Lookup(demand)
    }
}

/// Frameworks answer such a GET as another method, say with an empty body, and send no `Vary`.
fn overrides_method(name: &HeaderName) -> bool {
    matches!(name.as_str(), "x-http-method-override" | "x-http-method" | "x-method-override")
}

impl Demand {
    /// Whether it may wait for the reply to another request, or have others wait for its own.
    pub fn may_collapse(&self) -> bool {
        let asked = &self.directives;
        !(self.head || asked.no_store || asked.no_cache || asked.max_age == Some(0))
    }

    /// Whether it has a condition or a range.
    pub fn is_selective(&self) -> bool {
        self.selective
    }

    pub fn is_authorized(&self) -> bool {
        self.authorized
    }

    pub fn forbids_storing(&self) -> bool {
        self.directives.no_store
    }

    pub fn forbids_origin(&self) -> bool {
        self.directives.only_if_cached
    }

    /// Takes out the visitor's validators, so that the origin's reply is one that can be stored.
    pub fn remove_validators(headers: &mut HeaderMap) {
        headers.remove(IF_NONE_MATCH);
        headers.remove(IF_MODIFIED_SINCE);
    }

    pub fn remove_range(headers: &mut HeaderMap) {
        headers.remove(RANGE);
        headers.remove(IF_RANGE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::headers;

    #[test]
    fn a_get_that_names_another_method_goes_past_the_cache() {
        for name in ["X-HTTP-Method-Override", "X-HTTP-Method", "X-Method-Override"] {
            let request = headers(&format!("{name}: HEAD"));
            let handling = Handling::of(&Method::GET, &request, &Options::default());
            assert!(matches!(handling, Handling::Bypass), "{name}");
        }
    }
}
