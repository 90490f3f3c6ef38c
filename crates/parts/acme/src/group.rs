//! Sites of several owners that have all signed one list of names, and so share a certificate.

use std::sync::Arc;

use clock::Time;
use notation::Domain;
use secret::Digest;
use site::acme::{Acme, ChallengeKind, Keys};
use site::{Content, Site, VerifiedSite};

use crate::Applicant;

/// Only a list that every owner on it has signed makes one.
#[derive(Debug)]
pub struct Group {
    /// What the CA deals with: one site that has all the names. Nobody signed it, and it is never
    /// served.
    site: Site,
    keys: Keys,
    members: Vec<(Arc<VerifiedSite>, Keys)>,
}

impl Group {
    /// `members` are sites with one [`Acme::group`], in a fixed order, each with its own keys.
    pub fn of(members: Vec<(Arc<VerifiedSite>, Keys)>) -> Option<Self> {
        let asked = || members.iter().filter_map(|it| Some((it.0.content.acme.as_ref()?, it)));
        // A CA that wants an external account gets that of the first member who has one.
        let (acme, (lead, lead_keys)) = asked().min_by_key(|it| it.0.binding_id.is_none())?;
        if !acme.unsigned(members.iter().map(|it| &**it.0)).is_empty() {
            return None;
        }
        // Every owner gives a part, so none knows it, and their pushes bring it back after a loss.
        let mut parts: Vec<&[u8]> = members.iter().map(|it| it.1.account.expose()).collect();
        parts.sort_unstable();
        parts.dedup();
        let first = members.iter().map(|it| &it.1.account).min_by_key(|key| key.expose())?;
        let account = first.derive("phoenix group account", &parts);
        let name = Digest::of(account.derive("phoenix account name", &[]).expose());
        let acme = Acme {
            account: name.to_string(),
            challenges: vec![ChallengeKind::TlsAlpn, ChallengeKind::Http, ChallengeKind::Dns],
            ..acme.clone()
        };
        let keys = Keys::new(&acme, account, lead_keys.secrets.clone());
        let domains = acme.shared.values().flatten().cloned().collect();
        let site = Site {
            owner: lead.owner,
            name: acme.group()?.to_string(),
            // A push by any member counts as a new version.
            version: members.iter().fold(0, |sum, it| sum.wrapping_add(it.0.version)),
            expires: members.iter().filter_map(|it| it.0.expires).min(),
            lease: lead.lease,
            policy: Default::default(),
            log_reader: lead.log_reader,
            content: Content { domains, acme: Some(acme), ..Content::default() },
        };
        Some(Self { site, keys, members })
    }

    /// The group as its [`Record`](crate::Record) knows it.
    pub fn site(&self) -> &Site {
        &self.site
    }

    pub fn members(&self) -> impl Iterator<Item = &Arc<VerifiedSite>> {
        self.members.iter().map(|(site, _)| site)
    }

    /// A signature lasts only as long as its site.
    pub fn has_expired(&self, now: Time) -> bool {
        self.site.expires.is_some_and(|end| end <= now)
    }

    pub fn applicant(&self) -> Applicant<'_> {
        Applicant { site: &self.site, keys: Some(&self.keys), group: Some(self), in_reserve: false }
    }

    /// Each name is proved as its own site says, with that site's secrets.
    pub(crate) fn prover(&self, domain: &Domain) -> Option<(&Acme, &Keys)> {
        let lists = |site: &Site| {
            let listed = site.content.acme.as_ref().and_then(|it| it.shared.get(&site.owner));
            site.content.domains.contains(domain) && listed.is_some_and(|it| it.contains(domain))
        };
        let (site, keys) = self.members.iter().find(|(site, _)| lists(site))?;
        Some((site.content.acme.as_ref()?, keys))
    }
}
