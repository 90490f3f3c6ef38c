//! A path from a signing key to a root, with its dates and revocation lists.

use std::time::Duration;

use clock::Time;

use crate::Refusal;
use crate::roots::Vendor;
use crate::x509::{Certificate, Crl};

/// Leaf first. Each certificate is in date and signed by the next, which is a CA.
#[derive(Debug)]
pub(crate) struct Chain(Vec<Certificate>);

/// Judges each part of the collateral at one time, and remembers which part expires first.
#[derive(Debug)]
pub(crate) struct Dates {
    now: Time,
    pub(crate) expires: Option<Time>,
}

pub(crate) const MOST_CERTIFICATES: usize = 16;
const LONGEST: usize = 5;
/// Signed time is a lower bound, and a service may issue collateral at the moment of asking.
const SKEW: Duration = Duration::from_secs(60);

impl Chain {
    /// `given` is in any order. It need not hold the root; if it holds roots, one must be the one.
    pub(crate) fn to_vendor(
        vendor: Vendor,
        leaf: &Certificate,
        given: &[Certificate],
        dates: &mut Dates,
    ) -> Result<Self, Refusal> {
        let roots = vendor.roots();
        let has_root = given.iter().any(|it| it.names_as_issuer(it));
        let pool = [given, if has_root { &[] } else { &roots }].concat();
        let chain = Self::build(leaf, &pool)?;
        let top = chain.top();
        if !top.names_as_issuer(top) {
            let cause = format!("the certificate that signed {} is not given", top.name());
            return Err(Refusal::Incomplete(cause));
        }
        if !roots.contains(top) {
            return Err(Refusal::ForeignRoot { found: top.name(), vendor: vendor.name() });
        }
        chain.in_date(dates)
    }

    /// Goes as far up as `given` leads. The caller must judge the [`top`](Self::top).
    pub(crate) fn to_any_root(
        leaf: &Certificate,
        given: &[Certificate],
        dates: &mut Dates,
    ) -> Result<Self, Refusal> {
        Self::build(leaf, given)?.in_date(dates)
    }

    fn build(leaf: &Certificate, pool: &[Certificate]) -> Result<Self, Refusal> {
        if pool.len() > MOST_CERTIFICATES {
            return Err(Refusal::Malformed(format!("over {MOST_CERTIFICATES} certificates")));
        }
        let mut chain = Self(vec![leaf.clone()]);
        loop {
            let top = chain.top();
            let refuse = |cause| Err(Refusal::NotGenuine(format!("{} {cause}", top.name())));
            if top.has_unknown_critical_extension() {
                return refuse("has a critical extension that is not known");
            }
            if top.names_as_issuer(top) || !pool.iter().any(|it| top.names_as_issuer(it)) {
                return Ok(chain);
            }
            let Some(issuer) = pool.iter().find(|it| top.is_signed_by(it)) else {
                return refuse("is not signed by its issuer");
            };
            if !issuer.may_issue(chain.0.len() - 1) || chain.0.len() == LONGEST {
                return refuse("is signed by a key that may not issue it");
            }
            chain.0.push(issuer.clone());
        }
    }

    fn in_date(self, dates: &mut Dates) -> Result<Self, Refusal> {
        self.0.iter().try_for_each(|certificate| dates.require(certificate.validity()))?;
        Ok(self)
    }

    pub(crate) fn certificates(&self) -> &[Certificate] {
        &self.0
    }

    pub(crate) fn top(&self) -> &Certificate {
        &self.0[self.0.len() - 1]
    }

    /// Applies a list from one of this chain's issuers, and returns the place of the certificate
    /// that it has cleared.
    pub(crate) fn check_crl(&self, der: &[u8], dates: &mut Dates) -> Result<usize, Refusal> {
        let crl = Crl::from_der(der)?;
        let place = self.0[1..].iter().position(|issuer| crl.is_signed_by(issuer));
        let place = place.ok_or_else(|| {
            Refusal::NotGenuine("a revocation list is not signed by a CA of this chain".into())
        })?;
        if crl.lists(&self.0[place]) {
            return Err(Refusal::Revoked(format!("the certificate {}", self.0[place].name())));
        }
        let validity = crl.validity().filter(|_| crl.is_complete());
        dates.require(validity.ok_or_else(|| {
            Refusal::Malformed("a revocation list is partial, or has no end date".into())
        })?)?;
        Ok(place)
    }
}

impl Dates {
    pub(crate) fn at(now: Time) -> Self {
        Self { now, expires: None }
    }

    pub(crate) fn require(&mut self, (from, until): (Time, Time)) -> Result<(), Refusal> {
        if self.now + SKEW < from {
            return Err(Refusal::NotYetValid(from));
        }
        if until <= self.now {
            return Err(Refusal::Expired(until));
        }
        self.expires = Some(self.expires.map_or(until, |earlier| earlier.min(until)));
        Ok(())
    }
}
