//! `up` as an owner: certifies the sites that need it, signs them all and pushes them.

use std::collections::HashMap;

use clock::{Clock, Time};
use notation::{Domain, printable};
use owner::{Contact, Home, LocalCa, Session, SessionError};
use site::{Chain, Draft, SiteKey};

use crate::failure::Failure;
use crate::output::log;
use crate::state::State;

pub(super) struct Publisher {
    home: Home,
    contact: Contact,
    clock: Clock,
    ca: LocalCa,
    /// As the config has them, with no local certificates.
    sites: Vec<Draft>,
    /// Kept, so that a reload does not change a site's certificate.
    issued: HashMap<Vec<Domain>, (Chain, SiteKey)>,
}

/// A change that is durable, and perhaps not yet served.
pub(super) struct Pushed(Session, u64);

impl Publisher {
    /// Leaves `contact` in the state folder for the owner's commands, and the CA for clients.
    pub(super) fn new(state: &State, contact: Contact, clock: Clock) -> Result<Self, Failure> {
        let home = state.home();
        home.set_contact(&contact)?;
        let ca = state.local_ca(clock.now())?;
        Ok(Self { home, contact, clock, ca, sites: Vec::new(), issued: HashMap::new() })
    }

    pub(super) fn sites(&self) -> &[Draft] {
        &self.sites
    }

    /// `sites` replace those that were there.
    pub(super) async fn push(&mut self, sites: Vec<Draft>) -> Result<Pushed, Failure> {
        let (mut whole, mut issued, now) = (sites.clone(), HashMap::new(), self.clock.now());
        for site in whole.iter_mut().filter(|site| site.needs_local_certificate()) {
            let domains = &site.content.domains;
            let (chain, key) = match self.issued.get(domains) {
                Some(kept) if !is_due(&kept.0, now) => kept.clone(),
                _ => self.ca.issue(domains, now)?,
            };
            issued.insert(domains.clone(), (chain.clone(), key.clone()));
            (site.content.chains, site.keys) = (vec![chain], vec![key]);
        }
        let session = Session::open(&self.home, &self.contact, &self.clock).await?;
        let revision = match session.replace_local(&whole).await {
            Err(SessionError::RevokedKey(_)) if !self.issued.is_empty() => {
                self.issued.clear();
                return Box::pin(self.push(sites)).await;
            }
            pushed => pushed?,
        };
        (self.sites, self.issued) = (sites, issued);
        Ok(Pushed(session, revision))
    }

    /// A site that the edge cannot serve is logged, and is a failure only if it is every site.
    pub(super) async fn await_live(
        &self,
        Pushed(session, revision): Pushed,
    ) -> Result<(), Failure> {
        let outcome = session.link().live(revision, 1).await?;
        if outcome.live == 0 {
            return Err(Failure::new("the edge did not take the sites in time"));
        }
        let mut served = self.sites.len();
        for site in self.sites.iter().filter(|_| !outcome.problems.is_empty()) {
            let id = session.id(site);
            if let Some(problem) = outcome.problems.iter().find(|problem| problem.site == id) {
                log(format!("{}: {}", site.name, printable(&problem.cause)));
                served -= 1;
            }
        }
        if served == 0 { Err(Failure::new("the edge can serve none of the sites")) } else { Ok(()) }
    }

    /// Replaces the local certificates that have a third of their life left.
    pub(super) async fn renew(&mut self) -> Result<(), Failure> {
        if !self.issued.values().any(|(chain, _)| is_due(chain, self.clock.now())) {
            return Ok(());
        }
        let pushed = self.push(self.sites.clone()).await?;
        self.await_live(pushed).await
    }
}

fn is_due(chain: &Chain, now: Time) -> bool {
    Time::EPOCH + chain.leaf().not_after() < now + LocalCa::LEAF_LIFETIME / 3
}
