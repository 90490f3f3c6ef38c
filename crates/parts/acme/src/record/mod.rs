//! All that is kept about a site's managed certificate, and what to do next. There is no I/O here.

use std::time::Duration;

use clock::Time;
use notation::Domain;
use secret::{Certificate, Digest};
use serde::{Deserialize, Serialize};
use site::acme::{Acme, Failure, Shown, Status};
use site::{Chain, Site, SiteKey};

use crate::Applicant;
use crate::account::{Account, Advice};
use crate::proofs::Proofs;

/// It holds private keys, so only provisioners may be able to read it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub(crate) account: Option<Account>,
    pub(crate) current: Option<Current>,
    /// Replaced and not yet expired, so a key that leaks would still be of use.
    retired: Vec<Issued>,
    revoking: Vec<Issued>,
    claim: Option<Claim>,
    pub(crate) proofs: Proofs,
    setback: Option<Setback>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Current {
    pub(crate) account: Account,
    pub(crate) chain: Chain,
    key: SiteKey,
    domains: Vec<Domain>,
    profile: Option<String>,
    renew: Time,
    /// Set when the key must go, whatever the CA advises.
    replace: bool,
    /// The CA is asked for advice at this time, or when the site has another version.
    ask: Time,
    asked_for: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Issued {
    pub(crate) account: Account,
    pub(crate) leaf: Certificate,
}

/// One provisioner's sole right to talk to the CA about this site.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Claim {
    holder: u64,
    until: Time,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Setback {
    failure: Failure,
    /// A newer version of the site is tried at once, unless this CA has asked for a pause.
    version: u64,
    pause: Option<(String, Time)>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Task {
    /// Only the account, which the owner needs for a CAA record.
    Register,
    Order,
    Ask(Box<Issued>),
    Revoke(Box<Issued>),
}

pub(crate) const CLAIM: Duration = Duration::from_secs(30);
const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);
/// Failed orders after which a leaked key's certificate is revoked though it has no successor.
const ORDERS_BEFORE_REVOKING: u32 = 3;
const MAX_RETIRED: usize = 16;
const MAX_CAUSE: usize = 2000;

impl Record {
    /// Whether [`tend`](crate::tend()) has anything to do.
    pub fn is_due(&self, site: &Site, now: Time) -> bool {
        self.task(site, now).is_some()
    }

    /// The same for a site that may be [in reserve](Applicant::in_reserve).
    pub fn is_due_for(&self, applicant: &Applicant<'_>, now: Time) -> bool {
        self.task_of(applicant.site, applicant.in_reserve, now).is_some()
    }

    /// Whether it has a certificate for the site that is not yet to be renewed.
    pub fn is_fresh(&self, site: &Site, now: Time) -> bool {
        let both = self.current.as_ref().zip(site.content.acme.as_ref());
        both.is_some_and(|(it, acme)| it.suits(site, acme) && now < it.renew)
    }

    /// Whether a certificate that it knows of has neither expired nor been revoked.
    pub fn has_valid(&self, now: Time) -> bool {
        !self.valid(now).is_empty()
    }

    /// Whether an unexpired certificate is still to be revoked.
    pub fn is_revoking(&self, now: Time) -> bool {
        self.revoking.iter().any(|old| now < end_of(&old.leaf))
    }

    /// The present one first.
    pub(crate) fn valid(&self, now: Time) -> Vec<Issued> {
        let current = self.current.as_ref().map(Current::issued);
        let earlier = self.revoking.iter().chain(&self.retired);
        let earlier = earlier.filter(|old| Some(*old) != current.as_ref()).cloned();
        current.clone().into_iter().chain(earlier).filter(|it| now < end_of(&it.leaf)).collect()
    }

    /// Whether the last attempt at the CA failed.
    pub fn has_failed(&self) -> bool {
        self.setback.is_some()
    }

    pub fn chain(&self) -> Option<&Chain> {
        self.current.as_ref().map(|current| &current.chain)
    }

    /// What edges get, and the keys that keyservers get with it: this record's certificate, and
    /// the challenges for the site's names that are open in any of `orders`.
    pub fn shown(&self, site: &Site, orders: &[&Self]) -> (Shown, Vec<SiteKey>) {
        if site.content.acme.is_none() {
            return Default::default();
        }
        let is_its = |name: &Domain| site.content.domains.contains(name);
        let http = orders.iter().flat_map(|it| &it.proofs.http).filter(|it| is_its(&it.domain));
        let (tls_alpn, mut keys): (_, Vec<_>) = (orders.iter().flat_map(|it| &it.proofs.tls_alpn))
            .filter(|(chain, _)| chain.leaf().names().iter().any(is_its))
            .cloned()
            .unzip();
        keys.extend(self.current.iter().map(|current| current.key.clone()));
        (Shown { chain: self.chain().cloned(), http: http.cloned().collect(), tls_alpn }, keys)
    }

    /// Has a certificate ordered for a new key; the old one serves until then. With `revoke`, it
    /// and all before it that are still valid are then revoked at the CA.
    pub fn replace_keys(&mut self, revoke: bool) {
        if let Some(current) = &mut self.current {
            current.replace = true;
            if revoke && !self.revoking.contains(&current.issued()) {
                self.revoking.push(current.issued());
            }
        }
        if revoke {
            self.revoking.append(&mut self.retired);
        }
        if let Some(setback) = &mut self.setback {
            (setback.failure.attempts, setback.failure.retry) = (0, Time::EPOCH);
        }
    }

    /// `None` if the site does not ask for a managed certificate.
    pub fn status(&self, site: &Site, now: Time) -> Option<Status> {
        let acme = site.content.acme.as_ref()?;
        let account = self.account.as_ref().filter(|account| account.is_for(acme));
        let current = self.current.as_ref();
        Some(Status {
            directory: acme.directory.clone(),
            account: account.map(|account| account.url.clone()),
            caa_identities: account.map(|it| it.caa_identities.clone()).unwrap_or_default(),
            expires: current.map(|current| end_of(current.chain.leaf())),
            renews: current.map(|it| if it.suits(site, acme) { it.renew } else { now }),
            working: self.is_due(site, now) || self.claim.is_some_and(|claim| now < claim.until),
            revoking: self.revoking.iter().filter(|old| now < end_of(&old.leaf)).count(),
            failure: self.setback.as_ref().map(|setback| setback.failure.clone()),
        })
    }

    /// In reserve, a certificate is ordered only in place of one that leaked.
    fn task_of(&self, site: &Site, in_reserve: bool, now: Time) -> Option<Task> {
        let task = self.task(site, now)?;
        if !in_reserve || self.is_revoking(now) {
            return Some(task);
        }
        let both = self.account.as_ref().zip(site.content.acme.as_ref());
        (!both.is_some_and(|(account, acme)| account.is_for(acme))).then_some(Task::Register)
    }

    fn task(&self, site: &Site, now: Time) -> Option<Task> {
        let acme = site.content.acme.as_ref();
        if self.claim.is_some_and(|claim| now < claim.until)
            || self.setback.as_ref().is_some_and(|setback| now < setback.over(site))
        {
            return None;
        }
        let current = self.current.as_ref();
        let wanted = acme.is_some() && !self.is_fresh(site, now);
        let revoke = self.revoking.iter().find(|old| now < end_of(&old.leaf));
        // From then on the two take turns, so that neither can hold up the other for good.
        let failed = self.setback.as_ref().map_or(0, |setback| setback.failure.attempts);
        let revokes_first = failed >= ORDERS_BEFORE_REVOKING && failed % 2 == 1;
        match revoke {
            Some(old) if !wanted || revokes_first => Some(Task::Revoke(old.clone().into())),
            _ if wanted => Some(Task::Order),
            _ => current
                .filter(|it| acme.is_some() && (it.ask <= now || it.asked_for != site.version))
                .map(|current| Task::Ask(current.issued().into())),
        }
    }

    pub(crate) fn claim(
        &mut self,
        site: &Site,
        in_reserve: bool,
        holder: u64,
        now: Time,
    ) -> Option<Task> {
        let task = self.task_of(site, in_reserve, now)?;
        (self.claim, self.proofs) = (Some(Claim { holder, until: now + CLAIM }), Proofs::default());
        Some(task)
    }

    /// Extends the claim, unless another provisioner has taken it over.
    pub(crate) fn hold(&mut self, holder: u64, now: Time) -> bool {
        let held = self.claim.as_mut().filter(|claim| claim.holder == holder);
        held.map(|claim| claim.until = now + CLAIM).is_some()
    }

    pub(crate) fn release(&mut self) {
        (self.claim, self.proofs) = Default::default();
    }

    pub(crate) fn registered(&mut self, account: Account) {
        (self.account, self.setback) = (Some(account), None);
    }

    /// `site` is the version that the order was for.
    pub(crate) fn obtained(
        &mut self,
        site: &Site,
        account: Account,
        (chain, key): (Chain, SiteKey),
        advice: Option<Advice>,
        now: Time,
    ) {
        let (start, end) = (Time::EPOCH + chain.leaf().not_before(), end_of(chain.leaf()));
        let mut current = Current {
            account,
            chain,
            key,
            domains: site.content.domains.clone(),
            profile: site.content.acme.as_ref().and_then(|acme| acme.profile.clone()),
            renew: end - (end - start) / 3,
            replace: false,
            ask: now,
            asked_for: site.version,
        };
        current.follow(advice, site, now);
        // No backdating and no advice may send us straight back to the CA.
        current.renew = current.renew.max(now + HOUR.min((end - now) / 2));
        let old = self.current.replace(current).map(|old| old.issued());
        self.retired.extend(old.filter(|old| !self.revoking.contains(old)));
        for list in [&mut self.retired, &mut self.revoking] {
            list.retain(|old| now < end_of(&old.leaf));
        }
        self.retired.drain(..self.retired.len().saturating_sub(MAX_RETIRED));
        self.setback = None;
    }

    pub(crate) fn advised(&mut self, site: &Site, advice: Option<Advice>, now: Time) {
        if let Some(current) = &mut self.current {
            current.follow(advice, site, now);
        }
        // Advice is asked for only while nothing else is wanted.
        self.setback = None;
    }

    pub(crate) fn revoked(&mut self, old: &Issued) {
        self.revoking.retain(|listed| listed != old);
        if self.revoking.is_empty() && self.current.as_ref().is_some_and(|it| !it.replace) {
            self.setback = None;
        }
    }

    /// `pause` is the time before which the CA has asked not to be called.
    pub(crate) fn failed(&mut self, site: &Site, cause: &str, pause: Option<Time>, now: Time) {
        let same = self.setback.as_ref().filter(|setback| setback.version == site.version);
        let before = same.map_or(0, |setback| setback.failure.attempts);
        let wait = (6 * HOUR).min(MINUTE * 4u32.pow(before.min(5)));
        // Sites that failed together should not all come back together.
        let wait = wait + wait / 1024 * u32::from(site.id().as_bytes()[0]);
        let failure = Failure {
            attempts: before.saturating_add(1),
            cause: cause.chars().take(MAX_CAUSE).collect(),
            retry: (now + wait).max(pause.unwrap_or(now)),
        };
        let directory = site.content.acme.as_ref().map(|acme| acme.directory.clone());
        self.setback =
            Some(Setback { failure, version: site.version, pause: directory.zip(pause) });
    }
}

impl Current {
    fn suits(&self, site: &Site, acme: &Acme) -> bool {
        let domains = &site.content.domains;
        let same_names = self.domains == *domains
            || (self.domains.len() == domains.len()
                && domains.iter().all(|domain| self.domains.contains(domain)));
        !self.replace && same_names && self.account.is_for(acme) && self.profile == acme.profile
    }

    fn issued(&self) -> Issued {
        Issued { account: self.account.clone(), leaf: self.chain.leaf().clone() }
    }

    /// RFC 9773, 4.2. The point in the window comes from the certificate, so that asking again
    /// does not draw again.
    fn follow(&mut self, advice: Option<Advice>, site: &Site, now: Time) {
        let pause = advice.and_then(|advice| advice.ask_again).unwrap_or(6 * HOUR);
        (self.ask, self.asked_for) = (now + pause.clamp(10 * MINUTE, 24 * HOUR), site.version);
        let Some(Advice { start, end, .. }) = advice else { return };
        let leaf = self.chain.leaf();
        let point = start + (end - start) / 256 * u32::from(Digest::of(&leaf.der()).0[0]);
        self.renew =
            point.min(end_of(leaf) - leaf.not_after().saturating_sub(leaf.not_before()) / 10);
    }
}

impl Setback {
    fn over(&self, site: &Site) -> Time {
        let is_named =
            |url: &String| site.content.acme.as_ref().is_some_and(|acme| acme.directory == *url);
        let pause = self.pause.iter().filter(|(url, _)| is_named(url)).map(|&(_, until)| until);
        let retry = (self.version == site.version).then_some(self.failure.retry);
        pause.chain(retry).max().unwrap_or(Time::EPOCH)
    }
}

impl Account {
    fn is_for(&self, acme: &Acme) -> bool {
        self.directory == acme.directory && self.name == acme.account
    }
}

fn end_of(leaf: &Certificate) -> Time {
    Time::EPOCH + leaf.not_after()
}

#[cfg(test)]
mod tests;
