//! A site's origins, as the client wants them described.

use std::sync::Arc;

use notation::Domain;
use outbound::{HealthCheck, Identity, Scheme, SetupError, Upstream};
use site::{Content, SiteId};

use crate::Edge;
use crate::tls::ClientCertificate;

#[derive(Clone)]
pub(crate) struct Origins(Option<Upstream>);

impl Origins {
    pub(crate) fn new(site: SiteId, content: &Content, edge: &Edge) -> Result<Self, SetupError> {
        Self::among(&content.origins, site, content, edge)
    }

    /// Balances `origins`, under the site's CA and client certificate.
    pub(crate) fn among(
        origins: &[site::Origin],
        site: SiteId,
        content: &Content,
        edge: &Edge,
    ) -> Result<Self, SetupError> {
        if origins.is_empty() {
            return Ok(Self(None));
        }
        let origins: Vec<_> = origins.iter().flat_map(|origin| describe(origin, content)).collect();
        let identity = content
            .client_chain
            .as_ref()
            .map(|chain| Arc::new(ClientCertificate::new(site, chain)) as Arc<dyn Identity>);
        let operator = edge.settings.subscribe();
        let reach = outbound::Reach::new(move |ip| operator.borrow().allows_origin(ip));
        let settings = outbound::Settings {
            ca: content.origin_ca.clone(),
            identity,
            reach,
            ..Default::default()
        };
        Upstream::new(&origins, &settings, &edge.clock).map(|upstream| Self(Some(upstream)))
    }

    /// Whether connections that were made for one version of a site suit another.
    pub(crate) fn same(one: &Content, other: &Content) -> bool {
        (&one.origins, &one.origin_ca, &one.client_chain, first_name(one))
            == (&other.origins, &other.origin_ca, &other.client_chain, first_name(other))
    }

    /// `None` stands for the demo page.
    pub(crate) fn upstream(&self) -> Option<&Upstream> {
        self.0.as_ref()
    }
}

/// Each of an origin's addresses is balanced and checked as an origin of its own.
fn describe(origin: &site::Origin, content: &Content) -> Vec<outbound::Origin> {
    let url = &origin.url;
    let host = first_name(content).unwrap_or(&url.host).clone();
    let described = outbound::Origin {
        scheme: if url.tls { Scheme::Https } else { Scheme::Http },
        host: url.host.to_string(),
        port: url.port,
        base_path: url.path.clone(),
        address: None,
        host_header: origin.host.as_ref().map(ToString::to_string),
        backup: origin.backup,
        http2: origin.http2,
        health: origin.health.as_ref().map(|health| HealthCheck {
            host: site::Address { host, port: None }.to_string(),
            path: health.path.clone(),
            interval: health.interval.0,
            timeout: health.timeout.0,
        }),
    };
    let at = |address: &site::Address| outbound::Origin {
        address: Some((address.host.to_string(), address.port.unwrap_or(url.port))),
        ..described.clone()
    };
    if origin.address.is_empty() {
        vec![described]
    } else {
        origin.address.iter().map(at).collect()
    }
}

fn first_name(content: &Content) -> Option<&Domain> {
    content.domains.iter().find(|domain| domain.wildcard_parent().is_none())
}

pub(crate) fn timeouts(site: &site::Timeouts) -> outbound::Timeouts {
    outbound::Timeouts { connect: site.connect.0, response: site.response.0, idle: site.idle.0 }
}
