//! Who may make which call. An owner changes their own sites, and a keyserver reads leases.

use std::sync::Arc;
use std::time::Duration;

use channel::{AttestedPeer, AttestedStream, Call, OwnerPeer, Peer, Request, Response};
use notation::Size;
use protocol::FRAME_LIMIT;
use protocol::feed::{Applied, Lease, Reader, Watch};
use protocol::provisioner::{Await, Grant, List, Push};

use crate::registry::Held;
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
        Peer::Owner(owner) => Err(format!("the owner {} is not admitted here", owner.key())),
        Peer::Attested(keyserver) => match keyserver.admit(conclaves, provisioner.clock.now()) {
            Ok(_) => Ok(()),
            Err(refusal) => Err(format!("this conclave is not admitted here: {refusal}")),
        },
    }
}

async fn answer_owner(
    provisioner: &Arc<Provisioner>,
    owner: &OwnerPeer,
    request: Request,
) -> Response {
    let (owner, now) = (owner.key(), provisioner.clock.now());
    match request.method() {
        List::METHOD => {
            let list = |List| provisioner.with_registry(move |registry| Ok(registry.list(&owner)));
            request.answer(list).await
        }
        Push::METHOD => {
            let push = |push| provisioner.with_registry(move |sites| sites.push(&owner, push, now));
            request.answer::<Push, _>(push).await
        }
        Await::METHOD => {
            let board = &provisioner.board;
            let wait = async |Await { revision, conclaves }| {
                let mut outcome = board.outcome(revision, conclaves, Await::PATIENCE).await;
                let owner_of = |site| board.get(&site).map(|lease| lease.site.owner);
                outcome.problems.retain(|problem| owner_of(problem.site) == Some(owner));
                Ok(outcome)
            };
            request.answer(wait).await
        }
        _ => request.unknown(),
    }
}

async fn answer_keyserver(
    provisioner: &Provisioner,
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
        Applied::METHOD => request.answer_now(|applied| {
            reader.applied(applied);
            Ok(())
        }),
        _ => request.unknown(),
    }
}
