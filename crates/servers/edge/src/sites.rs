//! The sites that are being served, as one snapshot that is swapped whole.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use protocol::keyserver::{SiteChanges, SiteWatch};
use protocol::tenancy::Scope;
use site::SiteId;

use crate::Edge;
use crate::compartments::Compartment;
use crate::tenant::Tenant;

/// How often ticket keys that nobody is using are checked for age.
const TICKET_ROUND: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Sites {
    /// In the order of their first arrival, so that a domain which was moved goes to its new site.
    arrivals: Vec<Arc<Tenant>>,
    by_id: HashMap<SiteId, Arc<Tenant>>,
    exact: HashMap<Box<str>, Arc<Tenant>>,
    /// `*.example.com` is under `example.com`.
    wildcards: HashMap<Box<str>, Arc<Tenant>>,
    /// Those that keep an access log. While there is none, looking for one costs nothing.
    logging: HashMap<SiteId, Arc<Tenant>>,
}

impl Sites {
    /// If two sites name one domain, the later in the list has it.
    fn new(arrivals: Vec<Arc<Tenant>>) -> Self {
        let mut sites = Self::default();
        sites.by_id.reserve(arrivals.len());
        sites.exact.reserve(arrivals.len());
        for tenant in &arrivals {
            sites.by_id.insert(tenant.id, tenant.clone());
            if tenant.site.content.access_log {
                sites.logging.insert(tenant.id, tenant.clone());
            }
            for domain in &tenant.site.content.domains {
                match domain.wildcard_parent() {
                    Some(parent) => sites.wildcards.insert(parent.into(), tenant.clone()),
                    None => sites.exact.insert(domain.as_str().into(), tenant.clone()),
                };
            }
        }
        Self { arrivals, ..sites }
    }

    pub(crate) fn all(&self) -> impl ExactSizeIterator<Item = &Arc<Tenant>> {
        self.by_id.values()
    }

    pub(crate) fn get(&self, site: &SiteId) -> Option<&Arc<Tenant>> {
        self.by_id.get(site)
    }

    pub(crate) fn logging(&self, site: &SiteId) -> Option<&Arc<Tenant>> {
        self.logging.get(site)
    }

    /// `host` is in lower case. An exact name comes before a wildcard.
    pub(crate) fn find(&self, host: &str) -> Option<&Arc<Tenant>> {
        self.exact.get(host).or_else(|| self.wildcards.get(host.split_once('.')?.1))
    }

    /// For a client that names no server, as happens when it is given an IP address.
    pub(crate) fn find_unnamed(&self, local: IpAddr) -> Option<&Arc<Tenant>> {
        let only = || self.by_id.values().next().filter(|_| self.by_id.len() == 1);
        self.exact.get(local.to_string().as_str()).or_else(only)
    }
}

/// Keeps a compartment's sites the same as its keyserver's, and sends their logs back.
pub(crate) async fn follow(
    edge: &Edge,
    compartment: Arc<Compartment>,
    mut feed: SiteWatch,
) -> Infallible {
    let (scope, courier, keyserver) = (compartment.scope, feed.courier(), feed.keyserver());
    let following = async {
        loop {
            let changes = feed.next().await;
            if !matches!(scope, Scope::Owner(_)) {
                edge.draining.store(changes.draining, Ordering::Relaxed);
            }
            apply(edge, &compartment, changes, &mut feed);
            let _ = compartment.loaded.set(());
        }
    };
    let retiring = async {
        loop {
            tokio::time::sleep(TICKET_ROUND).await;
            let (sites, now) = (edge.sites.borrow().clone(), edge.clock.now());
            let own = sites.all().filter(|tenant| tenant.scope == scope);
            own.for_each(|tenant| tenant.tickets.retire(now));
        }
    };
    tokio::select! {
        never = following => never,
        never = retiring => never,
        never = courier.run() => never,
        never = crate::traffic::report(edge, scope, keyserver) => never,
    }
}

/// An owner's keyserver can neither add nor remove a site of another.
fn apply(edge: &Edge, compartment: &Compartment, changes: SiteChanges, feed: &mut SiteWatch) {
    let (old, scope) = (edge.sites.borrow().clone(), compartment.scope);
    let is_own = |site: &SiteId| old.get(site).is_some_and(|tenant| tenant.scope == scope);
    let mut changed: HashMap<_, _> =
        changes.removed.into_iter().filter(is_own).map(|site| (site, None)).collect();
    let mut added = Vec::new();
    let latest: HashMap<_, _> =
        changes.leased.into_iter().map(|lease| (lease.site.id(), lease)).collect();
    for (id, lease) in latest {
        if !scope.covers(&lease.site.owner) {
            feed.report(id, "it came from a keyserver that is not its owner's");
            continue;
        }
        let before = old.get(&id);
        if before.is_some_and(|tenant| tenant.renew(&lease)) {
            continue;
        }
        match Tenant::new(edge, compartment, lease, before.map(Arc::as_ref)).map(Arc::new) {
            Ok(tenant) if before.is_some() => drop(changed.insert(id, Some(tenant))),
            Ok(tenant) => added.push(tenant),
            // The version before it, if there is one, serves until its lease ends.
            Err(cause) => feed.report(id, cause),
        }
    }
    if !changed.is_empty() || !added.is_empty() {
        let current = |tenant: &Arc<Tenant>| {
            changed.remove(&tenant.id).unwrap_or_else(|| Some(tenant.clone()))
        };
        let tenants = old.arrivals.iter().filter_map(current).chain(added).collect();
        edge.sites.send_replace(Arc::new(Sites::new(tenants)));
    }
}

/// Stops serving the sites of a compartment that has been closed.
pub(crate) fn forget(edge: &Edge, scope: Scope) {
    let old = edge.sites.borrow().clone();
    let others = old.arrivals.iter().filter(|tenant| tenant.scope != scope).cloned().collect();
    edge.sites.send_replace(Arc::new(Sites::new(others)));
}
