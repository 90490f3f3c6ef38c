//! A site's origins, as the client wants them described.

use clock::Clock;
use outbound::{Scheme, SetupError, Upstream};
use site::Content;

#[derive(Clone)]
pub(crate) struct Origins(Option<Upstream>);

impl Origins {
    pub(crate) fn new(content: &Content, clock: &Clock) -> Result<Self, SetupError> {
        let Some(origin) = content.origins.iter().min_by_key(|origin| origin.backup) else {
            return Ok(Self(None));
        };
        let url = &origin.url;
        let place =
            |address: &site::Address| (address.host.to_string(), address.port.unwrap_or(url.port));
        let origin = outbound::Origin {
            base_path: url.path.clone(),
            address: origin.address.first().map(place),
            host_header: origin.host.as_ref().map(ToString::to_string),
            ..outbound::Origin::new(
                if url.tls { Scheme::Https } else { Scheme::Http },
                url.host.as_str(),
                url.port,
            )
        };
        let settings = outbound::Settings { ca: content.origin_ca.clone(), ..Default::default() };
        Upstream::new(&origin, &settings, clock).map(|upstream| Self(Some(upstream)))
    }

    /// Whether connections that were made for one version of a site suit another.
    pub(crate) fn same(one: &Content, other: &Content) -> bool {
        (&one.origins, &one.origin_ca) == (&other.origins, &other.origin_ca)
    }

    /// `None` stands for the demo page.
    pub(crate) fn upstream(&self) -> Option<&Upstream> {
        self.0.as_ref()
    }
}

pub(crate) fn timeouts(site: &site::Timeouts) -> outbound::Timeouts {
    outbound::Timeouts { connect: site.connect.0, response: site.response.0, idle: site.idle.0 }
}
