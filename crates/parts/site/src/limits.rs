//! The sizes and waits that an owner chooses.

use notation::{Period, Size};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Limits {
    /// The largest request body. Bodies stream, so this protects the origin and not the edge.
    pub max_body: Size,
    pub timeouts: Timeouts,
}

/// How long the edge waits for an origin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Timeouts {
    /// To resolve, connect and shake hands.
    pub connect: Period,
    /// From the end of the request to the head of the response.
    pub response: Period,
    /// Between two pieces of a body.
    pub idle: Period,
}

impl Timeouts {
    pub(crate) fn check(&self) -> Result<(), &'static str> {
        let zero = [self.connect, self.response, self.idle].contains(&Period::seconds(0));
        if zero { Err("a timeout is longer than 0s") } else { Ok(()) }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self { max_body: Size::gib(16), timeouts: Timeouts::default() }
    }
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            connect: Period::seconds(5),
            response: Period::seconds(60),
            idle: Period::seconds(300),
        }
    }
}
