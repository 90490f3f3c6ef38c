//! Does the one thing that a site's record says is due, under a claim.

use std::convert::Infallible;
use std::time::Duration;

use notation::Domain;
use site::acme::{Acme, ChallengeKind, Keys};
use site::{Chain, Site, SiteKey};
use tokio::time::sleep;

use crate::Outside;
use crate::account::{Account, Authority};
use crate::dns::{self, Action, Txt};
use crate::error::Error;
use crate::https::Https;
use crate::order::Order;
use crate::proofs::Proofs;
use crate::record::{CLAIM, Issued, Record, Task};

/// Where one site's [`Record`] is kept.
pub trait Keeper: Sync {
    /// Changes the record durably, as if no other provisioner did at the same time, and sends
    /// edges what it then [shows](Record::shown). `change` may run more than once. The number is
    /// for [`await_edges`](Self::await_edges).
    fn change<T: Send + 'static>(
        &self,
        change: impl Fn(&Site, &mut Record) -> T + Send + Sync + 'static,
    ) -> impl Future<Output = Result<(T, u64), String>> + Send;

    /// Waits until every edge that serves the site has a change.
    fn await_edges(&self, change: u64) -> impl Future<Output = Result<(), String>> + Send;
}

/// What the host may be told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Also if another provisioner has the work.
    Unchanged,
    Obtained,
    Revoked,
    /// The record says why.
    Failed,
}

struct Job<'a, K> {
    keeper: &'a K,
    site: &'a Site,
    keys: Option<&'a Keys>,
    outside: &'a Outside,
    holder: u64,
}

/// Whatever a slow CA does, a job ends: this leaves room for the longest wait for DNS.
const DEADLINE: Duration = Duration::from_secs(2 * 3600);
const SAVE_TRIES: u32 = 10;

/// `keys` came with this version of `site`. The error is the keeper's, and quotes no CA.
pub async fn tend(
    keeper: &impl Keeper,
    site: &Site,
    keys: Option<&Keys>,
    outside: &Outside,
) -> Result<Outcome, String> {
    let clock = &outside.clock;
    let (holder, version, now) = (u64::from_be_bytes(secret::random()), site.version, clock.now());
    let claim = move |site: &Site, record: &mut Record| {
        (site.version == version).then(|| record.claim(site, holder, now)).flatten()
    };
    let (Some(task), _) = keeper.change(claim).await? else { return Ok(Outcome::Unchanged) };
    let job = Job { keeper, site, keys, outside, holder };
    let ca = match &task {
        Task::Order => site.content.acme.as_ref().map_or(&[][..], |acme| &acme.ca),
        Task::Ask(issued) | Task::Revoke(issued) => &issued.account.ca,
    };
    let https = Https::new(ca, outside);
    let work = async {
        match &task {
            Task::Order => job.obtain(&https).await,
            Task::Ask(issued) => job.ask(&https, issued).await,
            Task::Revoke(issued) => job.revoke(&https, issued).await,
        }
    };
    let done = tokio::select! {
        done = work => done,
        never = job.keep_claim() => match never {},
        () = sleep(DEADLINE) => Err("the CA took too long".into()),
    };
    let Err(error) = done else { return done.map_err(|error| error.to_string()) };
    let (site, cause, pause, now) =
        (site.clone(), error.to_string(), https.busy_until(), clock.now());
    job.finish(move |record| record.failed(&site, &cause, pause, now)).await?;
    Ok(Outcome::Failed)
}

impl<K: Keeper> Job<'_, K> {
    async fn obtain(&self, https: &Https) -> Result<Outcome, Error> {
        let acme = self.site.content.acme.as_ref();
        let (acme, keys) = acme.zip(self.keys).ok_or("the account's key is missing; push again")?;
        let authority = Authority::open(https, &acme.directory).await?;
        let account = authority.register(acme, keys).await?;
        // Kept at once, so that the owner can write a CAA record before any order succeeds.
        let known = account.clone();
        let note = move |record: &mut Record| {
            record.account = Some(known.clone());
            let ours = record.current.as_ref().filter(|it| it.account.url == known.url);
            ours.map(|current| current.chain.leaf().clone())
        };
        let (old, _) = self.change(note).await?;
        let replaces = old.and_then(|old| authority.renewal_id(&old));
        let (session, domains) = (authority.log_in(&account).await?, &self.site.content.domains);

        // A failed challenge ends its order, so each other kind needs a new one.
        let (mut failed, mut causes) = (Vec::new(), Vec::new());
        let order = loop {
            let attempt = async {
                let mut order = Order::place(&session, acme, domains, replaces.clone()).await?;
                self.prove(&mut order, acme, keys, &mut failed).await.map(|()| order)
            };
            let error = match attempt.await {
                Ok(order) => break order,
                Err(error) => error,
            };
            causes.push(error.to_string());
            let has_other = |(domain, _): &(Domain, _)| {
                acme.challenges_for(domain).any(|kind| !failed.contains(&(domain.clone(), kind)))
            };
            let hopeful = matches!(error, Error::Validation(_)) && failed.iter().all(has_other);
            if !hopeful || causes.len() >= acme.challenges.len() {
                return Err(causes.join("; then ").into());
            }
        };
        let issued = order.finish(domains, self.outside.clock.now()).await?;
        self.keep(&authority, account, issued).await
    }

    async fn prove(
        &self,
        order: &mut Order,
        acme: &Acme,
        keys: &Keys,
        failed: &mut Vec<(Domain, ChallengeKind)>,
    ) -> Result<(), Error> {
        let (proofs, records) = order.choose(acme, &self.site.content.domains, failed).await?;
        if proofs != Proofs::default() {
            let ((), change) = self.change(move |record| record.proofs = proofs.clone()).await?;
            self.keeper.await_edges(change).await?;
        }
        let mut sent: &[Txt] = &[];
        let validated = async {
            for (index, record) in records.iter().enumerate() {
                sent = &records[..=index];
                dns::change(acme, &keys.secrets.dns, Action::Present, record, self.outside).await?;
            }
            if let Some(dns) = acme.dns.as_ref().filter(|_| !records.is_empty()) {
                sleep(dns.wait.0).await;
            }
            order.validate(failed).await
        };
        let validated = validated.await;
        for record in sent {
            // A record that stays behind proves nothing to anyone else.
            let _ =
                dns::change(acme, &keys.secrets.dns, Action::CleanUp, record, self.outside).await;
        }
        validated
    }

    async fn keep(
        &self,
        authority: &Authority,
        account: Account,
        issued: (Chain, SiteKey),
    ) -> Result<Outcome, Error> {
        let advice = authority.advice(issued.0.leaf()).await;
        let (site, now) = (self.site.clone(), self.outside.clock.now());
        let keep = move |record: &mut Record| {
            record.obtained(&site, account.clone(), issued.clone(), advice, now);
        };
        let change = self.finish(keep).await?;
        // So that a revocation which is due next does not reach visitors before the successor.
        let _ = self.keeper.await_edges(change).await;
        Ok(Outcome::Obtained)
    }

    /// With no advice, for whatever reason, the time that was set before stands.
    async fn ask(&self, https: &Https, issued: &Issued) -> Result<Outcome, Error> {
        let advice = match Authority::open(https, &issued.account.directory).await {
            Ok(authority) => authority.advice(&issued.leaf).await,
            Err(_) => None,
        };
        let (site, now) = (self.site.clone(), self.outside.clock.now());
        self.finish(move |record| record.advised(&site, advice, now)).await?;
        Ok(Outcome::Unchanged)
    }

    async fn revoke(&self, https: &Https, old: &Issued) -> Result<Outcome, Error> {
        let revoke = async {
            let authority = Authority::open(https, &old.account.directory).await?;
            authority.revoke(&old.account, &old.leaf).await
        };
        revoke.await.map_err(|error| format!("cannot revoke an old certificate: {error}"))?;
        let old = old.clone();
        self.finish(move |record| record.revoked(&old)).await?;
        Ok(Outcome::Revoked)
    }

    /// If the claim is lost all the same, the next change says so.
    async fn keep_claim(&self) -> Infallible {
        loop {
            sleep(CLAIM / 3).await;
            let _ = self.change(|_| ()).await;
        }
    }

    /// Tries for as long as a claim lasts, since a certificate that is not saved is ordered again.
    async fn finish(
        &self,
        change: impl Fn(&mut Record) + Clone + Send + Sync + 'static,
    ) -> Result<u64, String> {
        let last = move |record: &mut Record| {
            change(record);
            record.release();
        };
        for _ in 1..SAVE_TRIES {
            match self.try_change(last.clone()).await {
                Ok((saved, change)) => return saved.map(|()| change).ok_or_else(taken_over),
                Err(_) => sleep(CLAIM / SAVE_TRIES).await,
            }
        }
        Ok(self.change(last).await?.1)
    }

    async fn change<T: Send + 'static>(
        &self,
        change: impl Fn(&mut Record) -> T + Send + Sync + 'static,
    ) -> Result<(T, u64), String> {
        let (result, change) = self.try_change(change).await?;
        Ok((result.ok_or_else(taken_over)?, change))
    }

    async fn try_change<T: Send + 'static>(
        &self,
        change: impl Fn(&mut Record) -> T + Send + Sync + 'static,
    ) -> Result<(Option<T>, u64), String> {
        let (holder, now) = (self.holder, self.outside.clock.now());
        self.keeper.change(move |_, record| record.hold(holder, now).then(|| change(record))).await
    }
}

fn taken_over() -> String {
    "another provisioner took over".to_owned()
}
