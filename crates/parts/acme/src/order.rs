//! One order, from the list of names to a checked chain (RFC 8555, 7.4).

use std::time::Duration;

use clock::Time;
use instant_acme::{
    AuthorizationStatus, CertificateIdentifier, ChallengeType, Identifier, NewOrder, OrderStatus,
};
use notation::Domain;
use secret::Certificate;
use site::acme::{Acme, ChallengeKind};
use site::{Chain, SiteKey};
use tokio::time::{Instant, sleep};

use crate::dns::Txt;
use crate::error::{Error, describe};
use crate::proofs::{self, Proofs};

pub(crate) struct Order {
    inner: instant_acme::Order,
    /// The challenge that was chosen for each name that the CA has yet to validate.
    chosen: Vec<(Domain, ChallengeKind)>,
}

/// For the CA to validate, and again for it to issue.
const PATIENCE: Duration = Duration::from_secs(300);
const FIRST_POLL: Duration = Duration::from_millis(250);
const LONGEST_POLL: Duration = Duration::from_secs(10);

impl Order {
    pub(crate) async fn place(
        account: &instant_acme::Account,
        acme: &Acme,
        domains: &[Domain],
        replaces: Option<CertificateIdentifier<'_>>,
    ) -> Result<Self, Error> {
        let identifier = |domain: &Domain| match domain.ip() {
            Some(address) => Identifier::Ip(address),
            None => Identifier::Dns(domain.to_string()),
        };
        let identifiers: Vec<_> = domains.iter().map(identifier).collect();
        let plain = || match &acme.profile {
            Some(profile) => NewOrder::new(&identifiers).profile(profile),
            None => NewOrder::new(&identifiers),
        };
        if let Some(old) = replaces {
            match account.new_order(&plain().replaces(old)).await.map_err(Error::from) {
                Ok(inner) => return Ok(Self { inner, chosen: Vec::new() }),
                Err(error) if error.is("rateLimited") => return Err(error),
                // An order that failed may already count as the replacement (RFC 9773, 5).
                Err(_) => {}
            }
        }
        Ok(Self { inner: account.new_order(&plain()).await?, chosen: Vec::new() })
    }

    /// Picks for each name the first kind of challenge that has not `failed` for it, and returns
    /// what must be in place before [`validate`](Self::validate). `settings` gives each name's.
    pub(crate) async fn choose<'a>(
        &mut self,
        settings: impl Fn(&Domain) -> &'a Acme,
        domains: &[Domain],
        failed: &[(Domain, ChallengeKind)],
    ) -> Result<(Proofs, Vec<(Domain, Txt)>), Error> {
        if self.inner.state().authorizations.len() > domains.len() {
            return Err("the CA asks for more proofs than there are names".into());
        }
        let (mut proofs, mut records) = (Proofs::default(), Vec::new());
        let mut authorizations = self.inner.authorizations();
        while let Some(authorization) = authorizations.next().await {
            let mut authorization = authorization?;
            if authorization.status == AuthorizationStatus::Valid {
                continue;
            }
            // Or a CA could have us prove a name that the owner never listed.
            let name = authorization.identifier().to_string().parse::<Domain>().ok();
            let domain = name.filter(|name| domains.contains(name));
            let domain = domain.ok_or("the CA asks about a name that is not the site's")?;
            let usable = |&kind: &ChallengeKind| {
                authorization.challenges.iter().any(|offered| offered.r#type == type_of(kind))
                    && !failed.contains(&(domain.clone(), kind))
            };
            let acme = settings(&domain);
            let kind = acme.challenges_for(&domain).find(usable);
            let kind =
                kind.ok_or_else(|| format!("the CA offers no usable challenge for {domain}"))?;
            let challenge = authorization.challenge(type_of(kind)).ok_or("a challenge vanished")?;
            let answer = challenge.key_authorization();
            match kind {
                ChallengeKind::Http => proofs.add_http(&domain, &challenge.token, &answer)?,
                ChallengeKind::TlsAlpn => proofs.add_tls_alpn(&domain, &answer)?,
                ChallengeKind::Dns => records.extend(acme.dns.iter().map(|dns| {
                    let txt = Txt { name: dns.record_name(&domain), value: answer.dns_value() };
                    (domain.clone(), txt)
                })),
            }
            self.chosen.push((domain, kind));
        }
        Ok((proofs, records))
    }

    /// Adds to `failed` each challenge that the CA did not accept.
    pub(crate) async fn validate(
        &mut self,
        failed: &mut Vec<(Domain, ChallengeKind)>,
    ) -> Result<(), Error> {
        let mut chosen = self.chosen.iter();
        let mut authorizations = self.inner.authorizations();
        while let Some(authorization) = authorizations.next().await {
            let mut authorization = authorization?;
            if authorization.status != AuthorizationStatus::Valid
                && let Some(&(_, kind)) = chosen.next()
                && let Some(mut challenge) = authorization.challenge(type_of(kind))
            {
                match challenge.set_ready().await.map_err(Error::from) {
                    Err(error) if error.is("rateLimited") => return Err(error),
                    // A CA that validates at once refuses here. The order's state tells the rest.
                    Ok(()) | Err(Error::Refused(_)) => {}
                    Err(error) => return Err(error),
                }
            }
        }
        if self.settle(OrderStatus::Pending).await? != OrderStatus::Invalid {
            return Ok(());
        }
        let mut causes = Vec::new();
        let mut authorizations = self.inner.authorizations();
        while let Some(authorization) = authorizations.next().await {
            let mut authorization = authorization?;
            let state = authorization.refresh().await?;
            let name = state.identifier().to_string();
            let Some(tried) = self.chosen.iter().find(|(domain, _)| domain.as_str() == name) else {
                continue;
            };
            if let Some(problem) = state.challenges.iter().find_map(|it| it.error.as_ref()) {
                causes.push(format!("{} failed for {name}: {}", tried.1, describe(problem)));
                failed.push(tried.clone());
            }
        }
        Err(if causes.is_empty() { self.refusal() } else { Error::Validation(causes.join("; ")) })
    }

    pub(crate) async fn finish(
        mut self,
        domains: &[Domain],
        now: Time,
    ) -> Result<(Chain, SiteKey), Error> {
        let (request, key) = proofs::request(domains)?;
        self.inner.finalize_csr(&request).await?;
        if self.settle(OrderStatus::Processing).await? != OrderStatus::Valid {
            return Err(self.refusal());
        }
        let pem = self.inner.certificate().await?.unwrap_or_default();
        Ok((checked_chain(&pem, &key, domains, now)?, key))
    }

    async fn settle(&mut self, from: OrderStatus) -> Result<OrderStatus, Error> {
        let (give_up, mut pause) = (Instant::now() + PATIENCE, FIRST_POLL);
        while self.inner.state().status == from {
            if Instant::now() > give_up {
                return Err("the CA did not decide on the order in 5 minutes".into());
            }
            sleep(pause).await;
            pause = LONGEST_POLL.min(2 * pause);
            self.inner.refresh().await?;
        }
        Ok(self.inner.state().status)
    }

    fn refusal(&mut self) -> Error {
        let problem = self.inner.state().error.clone();
        problem.map_or_else(|| "the CA gave up the order".into(), Error::Refused)
    }
}

fn type_of(kind: ChallengeKind) -> ChallengeType {
    match kind {
        ChallengeKind::Http => ChallengeType::Http01,
        ChallengeKind::TlsAlpn => ChallengeType::TlsAlpn01,
        ChallengeKind::Dns => ChallengeType::Dns01,
    }
}

/// A certificate that could not be served must not replace one that can.
fn checked_chain(pem: &str, key: &SiteKey, domains: &[Domain], now: Time) -> Result<Chain, Error> {
    const MAX_PEM: usize = 64 << 10;
    let all = Certificate::read_all(pem.as_bytes()).ok().filter(|_| pem.len() <= MAX_PEM);
    let chain = Chain::try_from(all.ok_or("the CA sent no certificate, or more than 64 KiB")?)?;
    let leaf = chain.leaf();
    if !key.0.belongs_to(leaf) {
        return Err("the CA's certificate is for another key".into());
    }
    if let Some(domain) = domains.iter().find(|domain| !leaf.covers(domain)) {
        return Err(format!("the CA's certificate does not cover {domain}").into());
    }
    if Time::EPOCH + leaf.not_after() <= now {
        return Err("the CA's certificate has already expired".into());
    }
    Ok(chain)
}

#[cfg(test)]
mod tests {
    use site::Site;

    use super::*;

    #[test]
    fn a_certificate_that_could_not_be_served_is_refused() {
        let sample = |name| Site::sample(&secret::Signer::generate(), name, tee::Policy::default());
        let ((site, key), (other, other_key)) = (sample("a.test"), sample("b.test"));
        let (pem, now) = (site.content.chains[0].leaf().to_pem(), Time::from_secs(1_800_000_000));
        let (ours, theirs) = (&site.content.domains, &other.content.domains);
        assert!(checked_chain(&pem, &key, ours, now).is_ok());
        for (checked, cause) in [
            (checked_chain("", &key, ours, now), "no certificate"),
            (checked_chain(&pem, &other_key, ours, now), "another key"),
            (checked_chain(&pem, &key, theirs, now), "does not cover b.test"),
            (checked_chain(&pem, &key, ours, Time::from_secs(1 << 40)), "expired"),
        ] {
            assert!(checked.unwrap_err().to_string().contains(cause), "{cause}");
        }
    }
}
