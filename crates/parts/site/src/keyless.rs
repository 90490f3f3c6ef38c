//! A site's `keyserver` key: where the private keys of its certificates stay.

use std::hash::{Hash, Hasher};

use notation::{List, Period};
use secret::PublicKey;
use serde::{Deserialize, Serialize};

use crate::Address;

/// A keyserver on the owner's premises, or several that hold the same keys.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FarKeyserver {
    /// Tried in order.
    pub address: List<Address>,
    /// Whoever answers must prove one of these.
    pub identity: List<PublicKey>,
    /// How long a handshake waits for its signature.
    #[serde(default = "usual_timeout")]
    pub timeout: Period,
}

const MOST: usize = 8;
const LONGEST_TIMEOUT: Period = Period::seconds(120);

fn usual_timeout() -> Period {
    Period::seconds(5)
}

impl FarKeyserver {
    pub(crate) fn check(&self) -> Result<(), String> {
        if ![self.address.len(), self.identity.len()].iter().all(|n| (1..=MOST).contains(n)) {
            return Err(format!("`address` and `identity` each take 1 to {MOST} values"));
        }
        if let Some(address) = self.address.iter().find(|address| address.port.is_none()) {
            return Err(format!("the address {address} needs a port"));
        }
        if self.timeout.0.is_zero() || self.timeout > LONGEST_TIMEOUT {
            return Err(format!("`timeout` is longer than 0s, and at most {LONGEST_TIMEOUT}"));
        }
        Ok(())
    }

    /// The addresses, for a person to read.
    pub fn place(&self) -> String {
        self.address.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
    }
}

impl Hash for FarKeyserver {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity.0.hash(state);
        self.address.iter().for_each(|address| (&address.host, address.port).hash(state));
    }
}
