//! What a provisioner's dealings with other servers depend on.

use std::net::IpAddr;

use clock::Clock;
use notation::List;
use site::rules::Network;

#[derive(Clone, Debug)]
pub struct Outside {
    pub clock: Clock,
    /// Owners name the servers, so the operator says where they may be; see [`Network::admit`].
    pub networks: Option<List<Network>>,
}

impl Outside {
    pub(crate) const OUT_OF_REACH: &str = "the operator's `acme_networks` do not allow its address";

    pub(crate) fn allows(&self, address: IpAddr) -> bool {
        Network::admit(self.networks.as_deref(), address.to_canonical())
    }
}
