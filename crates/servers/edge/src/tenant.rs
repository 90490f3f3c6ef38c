//! One version of a site, with all that the edge keeps for it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use clock::{Clock, Time};
use http::HeaderValue;
use outbound::{SetupError, Upstream};
use protocol::keyserver::LeasedSite;
use protocol::logs::Log;
use protocol::tenancy::Scope;
use rustls::ServerConfig;
use secret::Key;
use site::acme::Shown;
use site::{Chain, KeyId, SiteId, VerifiedSite};
use store::{KeyRule, SiteCache};
use tokio::sync::Semaphore;

use crate::Edge;
use crate::compartments::Compartment;
use crate::firewall::SiteFirewall;
use crate::metrics::Usage;
use crate::origins::Origins;
use crate::tls::{self, Groups, Tickets};

/// Handshake steps at a time, over all workers.
const HANDSHAKES: usize = 256;

pub(crate) struct Tenant {
    pub(crate) id: SiteId,
    /// Of the keyserver that has its keys.
    pub(crate) scope: Scope,
    pub(crate) site: Arc<VerifiedSite>,
    pub(crate) managed: Arc<Shown>,
    key: Key,
    /// All that a renewal changes.
    lease_end: AtomicU64,
    clock: Clock,
    /// One for each of [`Groups`], made for the first visitor who needs it.
    tls: [OnceLock<Arc<ServerConfig>>; 2],
    pub(crate) tickets: Arc<Tickets>,
    pub(crate) handshakes: Semaphore,
    pub(crate) usage: Arc<Usage>,
    pub(crate) firewall: Option<SiteFirewall>,
    pub(crate) cache: SiteCache,
    /// By the rule that has each, as are the next.
    pub(crate) key_rules: BTreeMap<usize, Arc<KeyRule>>,
    rule_origins: BTreeMap<usize, Origins>,
    origins: Origins,
    log: Log,
    /// The site's name in `CDN-Loop`.
    pub(crate) mark: HeaderValue,
}

impl Tenant {
    /// The error is for the site's owner.
    pub(crate) fn new(
        edge: &Edge,
        compartment: &Compartment,
        lease: LeasedSite,
        before: Option<&Self>,
    ) -> Result<Self, String> {
        let LeasedSite { site, managed, lease_end, key, purges, log } = lease;
        let id = site.id();
        let origins =
            match before.filter(|before| Origins::same(&before.site.content, &site.content)) {
                Some(before) => before.origins.clone(),
                None => Origins::new(id, &site.content, edge).map_err(|error| error.to_string())?,
            };
        let rule_origins = rule_origins(&site, before, edge).map_err(|error| error.to_string())?;
        let key_rules = (site.content.rules.iter().enumerate())
            .filter_map(|(index, rule)| Some((index, rule.cache_key.as_ref()?.to_rule().into())))
            .collect();
        // A new key is how an owner or a revocation cuts off what went before.
        let tickets = match before.filter(|before| before.key == key) {
            Some(before) => before.tickets.clone(),
            None => Arc::new(Tickets::new(edge.clock.clone())),
        };
        let cache = compartment.store.site(id.0, &key, site.content.cache_digest());
        cache.purge(purges.floor, &purges.list);
        Ok(Self {
            id,
            scope: compartment.scope,
            lease_end: AtomicU64::new(lease_end.as_millis()),
            clock: edge.clock.clone(),
            tls: Default::default(),
            tickets,
            handshakes: Semaphore::new(HANDSHAKES),
            firewall: edge.firewalls.of(&site, before.and_then(|before| before.firewall.as_ref())),
            cache,
            usage: before.map(|before| before.usage.clone()).unwrap_or_default(),
            key_rules,
            rule_origins,
            origins,
            log,
            mark: HeaderValue::try_from(format!("phoenix; site={id}")).expect("it is printable"),
            site,
            managed,
            key,
        })
    }

    /// Takes over the lease's end and its purges, if nothing else has changed.
    pub(crate) fn renew(&self, lease: &LeasedSite) -> bool {
        let same = Arc::ptr_eq(&self.site, &lease.site)
            && self.key == lease.key
            && self.managed == lease.managed;
        if same {
            self.cache.purge(lease.purges.floor, &lease.purges.list);
            self.lease_end.store(lease.lease_end.as_millis(), Ordering::Relaxed);
        }
        same
    }

    pub(crate) fn is_leased(&self, now: Time) -> bool {
        now < self.lease_end()
    }

    pub(crate) fn lease_end(&self) -> Time {
        Time::from_millis(self.lease_end.load(Ordering::Relaxed))
    }

    pub(crate) fn tls(&self, groups: Groups) -> Arc<ServerConfig> {
        let config = self.tls[groups as usize].get_or_init(|| {
            let chains = self.chains().take(self.served_chains()).map(Chain::certificates);
            tls::server_config(chains, groups, self.tickets.clone(), &self.clock).into()
        });
        config.clone()
    }

    /// The origins of `rule`, or else the site's. `None` stands for the demo page.
    pub(crate) fn upstream(&self, rule: Option<usize>) -> Option<&Upstream> {
        rule.and_then(|rule| self.rule_origins.get(&rule)).unwrap_or(&self.origins).upstream()
    }

    /// Hands an entry to the owner's log.
    pub(crate) fn log(&self, entry: &impl serde::Serialize) {
        if let Ok(line) = serde_json::to_vec(entry) {
            self.log.write(&line);
        }
    }

    pub(crate) fn key_id(&self, certificate: usize) -> Option<KeyId> {
        self.chains().nth(certificate).map(Chain::key_id)
    }

    /// Those for visitors, with the managed one first, and then those of open challenges.
    pub(crate) fn chains(&self) -> impl Iterator<Item = &Chain> {
        self.managed.chain.iter().chain(&self.site.content.chains).chain(&self.managed.tls_alpn)
    }

    pub(crate) fn served_chains(&self) -> usize {
        self.managed.chain.iter().len() + self.site.content.chains.len()
    }
}

/// Rules that name the same origins share their connections and health, also across versions.
fn rule_origins(
    site: &VerifiedSite,
    before: Option<&Tenant>,
    edge: &Edge,
) -> Result<BTreeMap<usize, Origins>, SetupError> {
    let content = &site.content;
    let mut known: Vec<(&[site::Origin], Origins)> = Vec::new();
    if let Some(before) = before.filter(|before| Origins::same(&before.site.content, content)) {
        let rules = &before.site.content.rules;
        known.extend(
            before
                .rule_origins
                .iter()
                .map(|(&rule, origins)| (&*rules[rule].origin, origins.clone())),
        );
    }
    let mut by_rule = BTreeMap::new();
    for (index, rule) in
        content.rules.iter().enumerate().filter(|(_, rule)| !rule.origin.is_empty())
    {
        let origins = match known.iter().find(|(listed, _)| **listed == *rule.origin) {
            Some((_, origins)) => origins.clone(),
            None => Origins::among(&rule.origin, site.id(), content, edge)?,
        };
        known.push((&rule.origin, origins.clone()));
        by_rule.insert(index, origins);
    }
    Ok(by_rule)
}
