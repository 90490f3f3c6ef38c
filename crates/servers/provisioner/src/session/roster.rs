//! The link of an edge's host, which starts a keyserver or a conclave for each owner. It has proved
//! only the join token, and learns only what the operator decided.

use std::sync::Arc;

use channel::{AttestedStream, Call, Request};
use protocol::FRAME_LIMIT;
use protocol::feed::{Applied, Reader, Stake};
use protocol::fleet::{Join, Revocation};
use protocol::tenancy::{NextRoster, Roster};
use secret::PublicKey;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout_at};

use crate::Provisioner;
use crate::registry::Held;

struct Link<'a> {
    provisioner: &'a Provisioner,
    token: PublicKey,
    /// It reads no site. Through it, an admission waits until the owner's processes run.
    reader: Reader<Held>,
    sent: Mutex<Option<Roster>>,
}

pub(super) async fn serve(
    provisioner: &Arc<Provisioner>,
    stream: AttestedStream,
    token: PublicKey,
) {
    let mut current = provisioner.current.subscribe();
    if !*current.borrow_and_update() {
        return super::refuse(stream, "this replica is cut off from its store").await;
    }
    let reader = provisioner.board.reader();
    reader.declare(Stake::Host);
    let link = &Link { provisioner, token, reader, sent: Mutex::default() };
    let answer = |request: Request| async move {
        match request.method() {
            NextRoster::METHOD => request.answer(|NextRoster(join)| link.next(join)).await,
            _ => request.unknown(),
        }
    };
    // A host whose token is revoked may keep no change waiting.
    let mut fleet = provisioner.fleet.clone();
    let revoked = Revocation::Token(token);
    if fleet.borrow().revocations.contains(&revoked) {
        return super::refuse(stream, "its join token is revoked").await;
    }
    tokio::select! {
        _ = channel::serve(stream, FRAME_LIMIT, answer) => {}
        _ = current.wait_for(|current| !current) => {}
        _ = fleet.wait_for(|fleet| fleet.revocations.contains(&revoked)) => {}
        () = link.stalls() => {}
    }
}

impl Link<'_> {
    async fn next(&self, join: Join) -> Result<Roster, String> {
        join.check()?;
        let (board, deadline) = (&self.provisioner.board, Instant::now() + NextRoster::PATIENCE);
        let applied = |revision| self.reader.applied(Applied { revision, problems: Vec::new() });
        let mut sent = self.sent.lock().await;
        applied(0);
        loop {
            // In this order, because a change reaches the fleet before it reaches the board.
            let (revision, roster) = (board.revision(), self.roster(&join));
            if sent.as_ref() != Some(&roster) {
                return Ok(sent.insert(roster).clone());
            }
            applied(revision);
            if timeout_at(deadline, board.changed_since(revision)).await.is_err() {
                return Ok(roster);
            }
        }
    }

    fn roster(&self, join: &Join) -> Roster {
        let fleet = self.provisioner.fleet.borrow();
        let given = fleet.tokens.get(&self.token).into_iter().flatten();
        let labels: Vec<String> = join.labels.iter().chain(given).cloned().collect();
        let placed = fleet.owners.iter().filter(|(owner, _)| fleet.places(owner, &labels));
        placed.map(|(owner, admission)| (*owner, admission.domains.clone())).collect()
    }

    /// A host that has vanished without closing its link must not hold up changes for ever.
    async fn stalls(&self) {
        loop {
            let revision = self.provisioner.board.revision();
            tokio::time::sleep(NextRoster::PATIENCE).await;
            if !self.reader.has_applied(revision) {
                return;
            }
        }
    }
}
