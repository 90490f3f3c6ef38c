//! Who may make which call. An owner changes their own sites, a delegate only purges, and a
//! keyserver reads leases and delivers logs.

use std::sync::Arc;
use std::time::Duration;

use channel::{AttestedPeer, AttestedStream, Call, OwnerPeer, Peer, Request, Response};
use notation::{Domain, Size};
use protocol::FRAME_LIMIT;
use protocol::feed::{Applied, Lease, Reader, Watch};
use protocol::logs::Append;
use protocol::provisioner::{
    Await, ChangeDelegates, Fetch, Find, Grant, List, LogPage, PurgeCache, Push, ReadLog,
};
use secret::PublicKey;
use site::SiteId;

use crate::registry::{Held, RegistryError, may_purge};
use crate::{Provisioner, Settings};

/// Anyone can make a key, so a stranger gets only enough room to be told no.
const STRANGER_LIMIT: Size = Size::kib(4);
const STRANGER_PATIENCE: Duration = Duration::from_secs(5);

pub(crate) async fn serve(provisioner: &Arc<Provisioner>, stream: AttestedStream, peer: Peer) {
    // A link that breaks is the peer's to report.
    let _ = match (admit(provisioner, &peer), peer) {
        (Err(cause), _) => {
            let refuse =
                channel::serve(stream, STRANGER_LIMIT, |_| async { Response::failure(&cause) });
            tokio::time::timeout(STRANGER_PATIENCE, refuse).await.unwrap_or(Ok(()))
        }
        (Ok(()), Peer::Owner(owner)) => {
            let answer = |request| answer_owner(provisioner, &owner, request);
            channel::serve(stream, FRAME_LIMIT, answer).await
        }
        (Ok(()), Peer::Attested(keyserver)) => {
            let reader = provisioner.board.reader();
            let answer = |request| answer_keyserver(provisioner, &keyserver, &reader, request);
            channel::serve(stream, FRAME_LIMIT, answer).await
        }
    };
}

/// The operator's say in who may use the provisioner at all. It releases nothing.
fn admit(provisioner: &Provisioner, peer: &Peer) -> Result<(), String> {
    let Settings { owners, conclaves } = &provisioner.settings;
    match peer {
        Peer::Owner(owner) if owners.contains(&owner.key()) => Ok(()),
        Peer::Owner(delegate)
            if provisioner
                .board
                .look(|all| all.values().any(|site| may_purge(site, &delegate.key()))) =>
        {
            Ok(())
        }
        Peer::Owner(owner) => {
            Err(format!("the key {} is not admitted here, or was revoked", owner.key()))
        }
        Peer::Attested(keyserver) => match keyserver.admit(conclaves, provisioner.clock.now()) {
            Ok(_) => Ok(()),
            Err(refusal) => Err(format!("this conclave is not admitted here: {refusal}")),
        },
    }
}

async fn answer_owner(
    provisioner: &Arc<Provisioner>,
    caller: &OwnerPeer,
    request: Request,
) -> Response {
    let (caller, now, board) = (caller.key(), provisioner.clock.now(), &provisioner.board);
    let is_owner = provisioner.settings.owners.contains(&caller);
    match request.method() {
        Find::METHOD => request.answer_now(|Find(domain)| find(provisioner, &caller, &domain)),
        PurgeCache::METHOD => {
            let purge = |call| provisioner.with_registry(move |sites| sites.purge(&caller, call));
            request.answer::<PurgeCache, _>(purge).await
        }
        Await::METHOD => {
            let wait = async |Await { revision, conclaves }| {
                let mut outcome = board.outcome(revision, conclaves, Await::PATIENCE).await;
                let owner_of = |site| board.get(&site).map(|lease| lease.site.owner);
                outcome.problems.retain(|problem| owner_of(problem.site) == Some(caller));
                Ok(outcome)
            };
            request.answer(wait).await
        }
        _ if !is_owner => Response::failure("this key can only purge"),
        List::METHOD => {
            let list = |List| provisioner.with_registry(move |registry| Ok(registry.list(&caller)));
            request.answer(list).await
        }
        Push::METHOD => {
            let push =
                |push| provisioner.with_registry(move |sites| sites.push(&caller, push, now));
            request.answer::<Push, _>(push).await
        }
        Fetch::METHOD => request.answer_now(|Fetch(site)| {
            let site = owned(provisioner, &caller, site)?.site;
            Ok((site.signed().clone(), site.files().values().cloned().collect()))
        }),
        ChangeDelegates::METHOD => {
            let change = |call| {
                provisioner.with_registry(move |sites| sites.change_delegates(&caller, call))
            };
            request.answer::<ChangeDelegates, _>(change).await
        }
        ReadLog::METHOD => request.answer(|call| read_log(provisioner, &caller, call)).await,
        _ => request.unknown(),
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

async fn read_log(
    provisioner: &Arc<Provisioner>,
    owner: &PublicKey,
    ReadLog { site, from, wait }: ReadLog,
) -> Result<LogPage, String> {
    owned(provisioner, owner, site)?;
    let mut appended = provisioner.logs.appended.subscribe();
    let deadline = tokio::time::Instant::now() + ReadLog::PATIENCE;
    loop {
        let page = provisioner.on_disk(move |this| Ok(this.logs.read(site, from)?)).await?;
        let waits = wait && page.next == from;
        if !waits || tokio::time::timeout_at(deadline, appended.changed()).await.is_err() {
            return Ok(page);
        }
    }
}

async fn answer_keyserver(
    provisioner: &Arc<Provisioner>,
    keyserver: &AttestedPeer,
    reader: &Reader<Held>,
    request: Request,
) -> Response {
    let release =
        |lease: &Lease<Held>| match keyserver.admit(&lease.site.policy, provisioner.clock.now()) {
            Ok(admitted) => Ok(lease.secrets.release(&admitted)),
            Err(refusal) => Err(format!("the site's policy refuses a conclave: {refusal}")),
        };
    match request.method() {
        Watch::<Grant>::METHOD => {
            let next = async |watch| Ok(reader.next(watch, release).await);
            request.answer::<Watch<Grant>, _>(next).await
        }
        Append::METHOD => {
            let append = |Append(mut blocks)| {
                let holds =
                    |site| provisioner.board.get(&site).is_some_and(|it| release(&it).is_ok());
                blocks.retain(|&(site, _)| holds(site));
                provisioner.on_disk(move |this| Ok(this.logs.append(&blocks)?))
            };
            request.answer(append).await
        }
        Applied::METHOD => request.answer_now(|applied| {
            reader.applied(applied);
            Ok(())
        }),
        _ => request.unknown(),
    }
}
