//! Who may make which call. Each kind of caller has a module.

mod conclave;
mod deposits;
mod operator;
mod owner;
mod roster;

use std::sync::Arc;
use std::time::Duration;

use channel::{AttestedStream, Peer, Request, Response};
pub(crate) use conclave::Conclaves;
pub(crate) use deposits::ShareDeposits;
use manifest::Role;
use notation::Size;
use protocol::FRAME_LIMIT;
use secret::PublicKey;

use crate::Provisioner;
use crate::registry::may_purge;

/// Anyone can make a key, so a stranger gets only enough room to be told no.
const STRANGER_LIMIT: Size = Size::kib(4);
const STRANGER_PATIENCE: Duration = Duration::from_secs(5);

/// A link that breaks is the peer's to report.
pub(crate) async fn serve(provisioner: &Arc<Provisioner>, stream: AttestedStream, peer: Peer) {
    match peer {
        Peer::Attested(peer) if provisioner.comes_for_deposit(&peer) => {
            deposits::serve(provisioner, stream, peer).await;
        }
        Peer::Attested(peer) if provisioner.deposit_accepts_replica(&peer) => {
            provisioner.serve_replica(stream, peer).await;
        }
        Peer::Attested(peer) if peer.role() == Role::Provisioner => {
            let now = provisioner.clock.now();
            let is_accepted = (provisioner.board)
                .look(|all| all.values().any(|it| peer.admit(&it.site.policy, now).is_ok()));
            // A replica that is still waiting for its first keys must answer for its edges too.
            if !is_accepted && !provisioner.is_peer(&peer).await {
                return refuse(stream, "no site here accepts this provisioner").await;
            }
            provisioner.serve_replica(stream, peer).await;
        }
        Peer::Attested(keyserver) => conclave::serve(provisioner, stream, keyserver).await,
        Peer::Owner(host) if provisioner.fleet.borrow().tokens.contains_key(&host.key()) => {
            roster::serve(provisioner, stream, host.key()).await;
        }
        Peer::Owner(caller) if provisioner.knows(&caller.key()) => {
            let answer = |request| answer(provisioner, caller.key(), request);
            let _ = channel::serve(stream, FRAME_LIMIT, answer).await;
        }
        Peer::Owner(caller) => {
            let cause = format!(
                "the key {} is not admitted here, or was revoked; an operator admits an owner \
                 with `phoenix fleet admit`",
                caller.key()
            );
            refuse(stream, &cause).await;
        }
    }
}

/// Rights are looked up for each call, so that taking one away also binds open links.
async fn answer(provisioner: &Arc<Provisioner>, caller: PublicKey, request: Request) -> Response {
    if operator::METHODS.contains(&request.method()) {
        operator::answer(provisioner, caller, request).await
    } else {
        owner::answer(provisioner, caller, request).await
    }
}

async fn refuse(stream: AttestedStream, cause: &str) {
    let refuse = channel::serve(stream, STRANGER_LIMIT, |_| async { Response::failure(cause) });
    let _ = tokio::time::timeout(STRANGER_PATIENCE, refuse).await;
}

impl Provisioner {
    fn knows(&self, key: &PublicKey) -> bool {
        self.is_owner(key)
            || self.settings.operator == Some(*key)
            || self.board.look(|all| all.values().any(|site| may_purge(site, key)))
    }

    fn is_owner(&self, key: &PublicKey) -> bool {
        self.settings.owners.contains(key) || self.fleet.borrow().owners.contains_key(key)
    }
}
