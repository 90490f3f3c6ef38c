//! Does the one thing that a site's record says is due, under a claim.

use std::convert::Infallible;
use std::time::Duration;

use notation::Domain;
use site::acme::{Acme, ChallengeKind, Keys};
use site::{Chain, Site, SiteKey};
use tokio::time::sleep;

use crate::account::{Account, Authority};
use crate::dns::{self, Action};
use crate::error::Error;
use crate::https::Https;
use crate::order::Order;
use crate::proofs::Proofs;
use crate::record::{CLAIM, Issued, Record, Task};
use crate::{Group, Outside};

/// Whom a record is for.
#[derive(Clone, Copy, Debug)]
pub struct Applicant<'a> {
    pub site: &'a Site,
    /// They came with this version of `site`.
    pub keys: Option<&'a Keys>,
    /// The group that `site` stands for.
    pub group: Option<&'a Group>,
    /// The site has a shared certificate, and so for now needs only an account of its own.
    pub in_reserve: bool,
}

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
    group: Option<&'a Group>,
    outside: &'a Outside,
    holder: u64,
}

/// Whatever a slow CA does, a job ends: this leaves room for the longest wait for DNS.
const DEADLINE: Duration = Duration::from_secs(2 * 3600);
const SAVE_TRIES: u32 = 10;

/// The error is the keeper's, and quotes no CA.
pub async fn tend(
    keeper: &impl Keeper,
    Applicant { site, keys, group, in_reserve }: Applicant<'_>,
    outside: &Outside,
) -> Result<Outcome, String> {
    let clock = &outside.clock;
    let (holder, version, now) = (u64::from_be_bytes(secret::random()), site.version, clock.now());
    let claim = move |site: &Site, record: &mut Record| {
        (site.version == version).then(|| record.claim(site, in_reserve, holder, now)).flatten()
    };
    let (Some(task), _) = keeper.change(claim).await? else { return Ok(Outcome::Unchanged) };
    let job = Job { keeper, site, keys, group, outside, holder };
    let ca = match &task {
        Task::Register | Task::Order => site.content.acme.as_ref().map_or(&[][..], |acme| &acme.ca),
        Task::Ask(issued) | Task::Revoke(issued) => &issued.account.ca,
    };
    let https = Https::new(ca, outside);
    let work = async {
        match &task {
            Task::Register => job.register(&https).await,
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

/// For a site that is gone: revokes every certificate of its last record, and returns their
/// number. The error is for its owner.
pub async fn revoke_all(record: &Record, outside: &Outside) -> Result<usize, String> {
    let (valid, mut first_error) = (record.valid(outside.clock.now()), None);
    for issued in &valid {
        let revoked = revoke(&Https::new(&issued.account.ca, outside), issued).await;
        first_error = first_error.or(revoked.err());
    }
    first_error.map_or(Ok(valid.len()), |error| Err(error.to_string()))
}

async fn revoke(https: &Https, Issued { account, leaf }: &Issued) -> Result<(), Error> {
    Authority::open(https, &account.directory).await?.revoke(account, leaf).await
}

impl<K: Keeper> Job<'_, K> {
    fn settings(&self) -> Result<(&Acme, &Keys), &'static str> {
        let acme = self.site.content.acme.as_ref();
        acme.zip(self.keys).ok_or("the account's key is missing; push again")
    }

    async fn register(&self, https: &Https) -> Result<Outcome, Error> {
        let (acme, keys) = self.settings()?;
        let account = Authority::open(https, &acme.directory).await?.register(acme, keys).await?;
        self.finish(move |record| record.registered(account.clone())).await?;
        Ok(Outcome::Unchanged)
    }

    async fn obtain(&self, https: &Https) -> Result<Outcome, Error> {
        let (acme, keys) = self.settings()?;
        let prover =
            |name: &Domain| self.group.and_then(|it| it.prover(name)).unwrap_or((acme, keys));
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
                self.prove(&mut order, &prover, &mut failed).await.map(|()| order)
            };
            let error = match attempt.await {
                Ok(order) => break order,
                Err(error) => error,
            };
            causes.push(error.to_string());
            let has_other = |(domain, _): &(Domain, _)| {
                let mut kinds = prover(domain).0.challenges_for(domain);
                kinds.any(|kind| !failed.contains(&(domain.clone(), kind)))
            };
            let hopeful = matches!(error, Error::Validation(_)) && failed.iter().all(has_other);
            if !hopeful || causes.len() >= acme.challenges.len() {
                return Err(causes.join("; then ").into());
            }
        };
        let issued = order.finish(domains, self.outside.clock.now()).await?;
        self.keep(&authority, account, issued).await
    }

    /// `prover` gives the settings and the secrets by which a name is proved.
    async fn prove<'a>(
        &self,
        order: &mut Order,
        prover: &(dyn Fn(&Domain) -> (&'a Acme, &'a Keys) + Sync),
        failed: &mut Vec<(Domain, ChallengeKind)>,
    ) -> Result<(), Error> {
        let domains = &self.site.content.domains;
        let (proofs, records) = order.choose(|name| prover(name).0, domains, failed).await?;
        if proofs != Proofs::default() {
            let ((), change) = self.change(move |record| record.proofs = proofs.clone()).await?;
            self.keeper.await_edges(change).await?;
        }
        let mut sent = &records[..0];
        let validated = async {
            let mut wait = Duration::ZERO;
            for (index, (name, record)) in records.iter().enumerate() {
                let (acme, keys) = prover(name);
                sent = &records[..=index];
                dns::change(acme, &keys.secrets.dns, Action::Present, record, self.outside).await?;
                wait = wait.max(acme.dns.as_ref().map_or(wait, |dns| dns.wait.0));
            }
            sleep(wait).await;
            order.validate(failed).await
        };
        let validated = validated.await;
        for (name, record) in sent {
            let (acme, keys) = prover(name);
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
        revoke(https, old)
            .await
            .map_err(|error| format!("cannot revoke an old certificate: {error}"))?;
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
