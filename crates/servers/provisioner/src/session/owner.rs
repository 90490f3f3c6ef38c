//! The calls of owners, and of the keys that they let purge.

use std::collections::HashSet;
use std::sync::Arc;

use channel::{Call, Request, Response};
use notation::Domain;
use protocol::deposit::{ListDeposits, Put};
use protocol::feed::{Lease, Problem};
use protocol::provisioner::{
    Await, ChangeDelegates, Fetch, Find, List, LogPage, Peers, PurgeCache, Push, ReadLog,
    RevokeCertificates, SiteStatus, Status,
};
use secret::PublicKey;
use site::{Chain, File, SignedSite, SiteId, VerifiedSite};

use crate::Provisioner;
use crate::registry::{Held, RegistryError, may_purge};

pub(super) async fn answer(
    provisioner: &Arc<Provisioner>,
    caller: PublicKey,
    request: Request,
) -> Response {
    match request.method() {
        Peers::METHOD => request.answer_now(|Peers| Ok(provisioner.settings.peers.clone())),
        Find::METHOD => request.answer_now(|Find(domain)| find(provisioner, &caller, &domain)),
        PurgeCache::METHOD => {
            let purge = async |call: PurgeCache| {
                Ok(provisioner.change(move |sites| Ok((sites.purge(&caller, &call)?, ()))).await?.0)
            };
            request.answer(purge).await
        }
        Await::METHOD => {
            let wait = async |call: Await| {
                let owners: HashSet<PublicKey> = provisioner.board.look(|leases| {
                    let theirs = leases.values().filter(|lease| may_purge(lease, &caller));
                    theirs.map(|lease| lease.site.owner).filter(|it| *it != caller).collect()
                });
                let is_operator = provisioner.settings.operator == Some(caller);
                let concerns = |it: &PublicKey| is_operator || *it == caller || owners.contains(it);
                let mut outcome = provisioner.await_here(call, concerns).await?;
                outcome.problems.retain_mut(|problem| may_see(provisioner, &caller, problem));
                Ok(outcome)
            };
            request.answer(wait).await
        }
        _ if !provisioner.is_owner(&caller) => {
            Response::failure("this key is not an admitted owner's")
        }
        List::METHOD => {
            let list = async |List| {
                provisioner.settle().await?;
                provisioner.with_registry(move |registry| Ok(registry.list(&caller))).await
            };
            request.answer(list).await
        }
        Push::METHOD => {
            let push = async |push: Push| {
                Ok(provisioner.change(move |sites| Ok((sites.push(&caller, &push)?, ()))).await?.0)
            };
            request.answer(push).await
        }
        Put::METHOD => request.answer(|put| provisioner.put_deposit(caller, put)).await,
        ListDeposits::METHOD => {
            let list = async |ListDeposits| {
                provisioner.settle().await.map(|()| provisioner.deposits.of(&caller))
            };
            request.answer(list).await
        }
        Fetch::METHOD => {
            let fetch = |call| {
                provisioner.with_registry(move |sites| Ok(whole(&sites.fetch(&caller, &call)?)))
            };
            request.answer::<Fetch, _>(fetch).await
        }
        Status::METHOD => request.answer_now(|Status(site)| {
            Ok(status(provisioner, &owned(provisioner, &caller, site)?))
        }),
        RevokeCertificates::METHOD => {
            let revoke = async |RevokeCertificates(site)| {
                provisioner.revoke_once_gone(owned(provisioner, &caller, site)?).await
            };
            request.answer(revoke).await
        }
        ChangeDelegates::METHOD => {
            let change = async |call: ChangeDelegates| {
                Ok(provisioner.change(move |sites| sites.change_delegates(&caller, &call)).await?.1)
            };
            request.answer(change).await
        }
        ReadLog::METHOD => request.answer(|call| read_log(provisioner, &caller, call)).await,
        _ => request.unknown(),
    }
}

/// A cause may quote the site, so a purge key learns only that there is one.
fn may_see(provisioner: &Provisioner, caller: &PublicKey, problem: &mut Problem) -> bool {
    match provisioner.board.get(&problem.site) {
        Some(lease) if lease.site.owner == *caller => true,
        Some(lease) => {
            problem.cause = "the site's owner can see why in `site status`".into();
            may_purge(&lease, caller)
        }
        None => provisioner.locked.borrow().get(&problem.site) == Some(caller),
    }
}

/// An exact name comes before a wildcard, as at the edge.
fn find(provisioner: &Provisioner, caller: &PublicKey, domain: &Domain) -> Result<SiteId, String> {
    let found = provisioner.board.look(|leases| {
        let sites =
            leases.values().filter(|lease| may_purge(lease, caller)).map(|lease| &lease.site);
        let serving = sites.filter(|site| site.content.covers(domain.as_str()));
        serving.max_by_key(|site| site.content.domains.contains(domain)).map(|site| site.id())
    });
    found.ok_or_else(|| format!("no site of yours serves {domain}"))
}

fn owned(
    provisioner: &Provisioner,
    owner: &PublicKey,
    site: SiteId,
) -> Result<Lease<Held>, String> {
    let lease = provisioner.board.get(&site).filter(|lease| lease.site.owner == *owner);
    lease.ok_or_else(|| RegistryError::NotYours.to_string())
}

fn whole(site: &VerifiedSite) -> (SignedSite, Vec<File>) {
    (site.signed().clone(), site.files().values().cloned().collect())
}

fn status(provisioner: &Provisioner, lease: &Lease<Held>) -> SiteStatus {
    let mut problems = provisioner.board.problems(lease.site.id());
    let exposed = |chain: &Chain| lease.secrets.annex.exposed.contains(&chain.key_id());
    if lease.site.content.all_chains().any(exposed) {
        problems.push(
            "the operator says that an edge which may have held this site's key was compromised; \
             push a new key, and revoke the certificate at its CA"
                .into(),
        );
    }
    let acme = lease.secrets.managed.status(&lease.site, provisioner.clock.now());
    let holders = provisioner.conclaves.holders(provisioner, lease);
    let (shared, keyserver) = (provisioner.sharing(lease), lease.site.content.keyserver.clone());
    SiteStatus { holders, problems, acme, shared, keyserver }
}

async fn read_log(
    provisioner: &Arc<Provisioner>,
    owner: &PublicKey,
    ReadLog { site, kind, from, wait }: ReadLog,
) -> Result<LogPage, String> {
    owned(provisioner, owner, site)?;
    let (log, mut appended) =
        (crate::logs::name(site, kind), provisioner.logs.appended.subscribe());
    let deadline = tokio::time::Instant::now() + ReadLog::PATIENCE;
    loop {
        let page = provisioner.on_disk(move |this| Ok(this.logs.read(log, from)?)).await?;
        let waits = wait && page.next == from;
        if !waits || tokio::time::timeout_at(deadline, appended.changed()).await.is_err() {
            return Ok(page);
        }
    }
}
