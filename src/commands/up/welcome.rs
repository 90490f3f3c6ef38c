//! The ready line, and a `curl` command that works as it is printed.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use notation::Domain;
use site::{Address, Draft};

use crate::members::{LISTEN, Listeners};
use crate::output::{shell_path, shell_word};
use crate::state::State;

pub(super) fn lines(listeners: &Listeners, sites: &[Draft], state: &State) -> String {
    let bound =
        listeners.iter().filter_map(|(name, socket)| Some((name, socket.local_addr().ok()?)));
    let (https, others): (Vec<_>, Vec<_>) = bound.partition(|(name, _)| *name == LISTEN);
    let mut lines: Vec<String> =
        others.iter().map(|(name, address)| format!("phoenix: {name} on {address}")).collect();
    let host = sites.first().and_then(|site| host(&site.content.domains));
    let (Some(&(_, address)), Some(host)) = (https.first(), host) else {
        return [lines, vec!["phoenix: ready".into()]].concat().join("\n");
    };
    let route = route(&host, address);
    let url =
        format!("https://{}", Address { host, port: Some(address.port()).filter(|&p| p != 443) });
    let ca = match sites[0].needs_local_certificate() {
        true => format!("--cacert {} ", shell_path(&state.ca_file())),
        false => String::new(),
    };
    lines.push(format!("phoenix: ready on {url}"));
    lines.push(format!("curl {ca}{route}{}", shell_word(&format!("{url}/"))));
    lines.join("\n")
}

fn host(domains: &[Domain]) -> Option<Domain> {
    let plain = domains.iter().find(|domain| domain.wildcard_parent().is_none()).cloned();
    plain.or_else(|| format!("www.{}", domains.first()?.wildcard_parent()?).parse().ok())
}

/// The option that takes curl to this listener whatever DNS says, if it needs one.
fn route(host: &Domain, mut address: SocketAddr) -> String {
    let loopback = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
    if address.ip().is_unspecified() {
        address.set_ip(loopback[usize::from(address.is_ipv6())]);
    }
    let direct = host.as_str() == "localhost" && loopback.contains(&address.ip());
    if direct || host.ip() == Some(address.ip()) {
        return String::new();
    }
    format!("--connect-to {} ", shell_word(&format!("::{address}")))
}
