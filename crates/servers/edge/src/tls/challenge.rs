//! TLS-ALPN-01 (RFC 8737): a handshake with a challenge's certificate, and nothing after it.

use std::sync::Arc;

use clock::Clock;
use rustls::ServerConfig;
use rustls::server::ClientHello;

use super::Groups;
use super::certificates::sole_config;
use crate::tenant::Tenant;

pub(super) const PROTOCOL: &[u8] = b"acme-tls/1";

/// `None` unless this is a CA that has come for one of the site's open challenges.
pub(super) fn config(
    tenant: &Tenant,
    hello: &ClientHello<'_>,
    clock: &Clock,
) -> Option<Arc<ServerConfig>> {
    if tenant.managed.tls_alpn.is_empty() || !hello.alpn()?.eq([PROTOCOL]) {
        return None;
    }
    let name = hello.server_name()?;
    let mut open = tenant.chains().enumerate().skip(tenant.served_chains());
    let (place, chain) =
        open.find(|(_, chain)| chain.leaf().names().iter().any(|own| own.as_str() == name))?;
    let mut config = sole_config(place, chain.certificates(), Groups::of(hello), clock);
    config.alpn_protocols = vec![PROTOCOL.to_vec()];
    Some(config.into())
}
