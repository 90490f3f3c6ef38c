//! Calls about deposits: from their owners, from the conclaves that draw them, and from replicas.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use channel::{Admitted, AttestedPeer, AttestedStream, Call, Request};
use futures_util::future::join_all;
use manifest::Role;
use protocol::deposit::{Draw, LIMIT, Put, StoreKeys, Swap};
use protocol::fleet::Edge;
use secret::PublicKey;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use crate::Provisioner;
use crate::registry::{Change, Open};

/// The reply has the keys of those deposits that the caller may hold.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ShareDeposits(pub(crate) Vec<PublicKey>);

impl Call for ShareDeposits {
    const METHOD: &'static str = "share deposits";
    type Reply = Vec<(PublicKey, StoreKeys)>;
}

/// A link lasts no longer, so that the evidence on it is always fresh.
const LINK_LIFETIME: Duration = Duration::from_secs(600);
const DEADLINE: Duration = Duration::from_secs(5);
const ASK_EVERY: Duration = Duration::from_secs(2);
const DEPOSITS_A_CALL: usize = 2000;

/// A conclave's link, for the one deposit whose handle it proved.
pub(super) async fn serve(
    provisioner: &Arc<Provisioner>,
    stream: AttestedStream,
    peer: AttestedPeer,
) {
    let Some(handle) = peer.key() else { return super::refuse(stream, "name a deposit").await };
    if provisioner.deposits.get(&handle).is_some_and(|known| known.open.is_none()) {
        provisioner.ask_for_deposits(&[handle]).await;
    }
    if let Err(cause) = provisioner.admit_to_deposit(&handle, &peer) {
        return super::refuse(stream, &cause).await;
    }
    // Each call asks the policy again, so that narrowing it binds open links too.
    let draw = async |Draw| {
        provisioner.change(|_| Ok((Change::default(), ()))).await?;
        let (open, admitted) = provisioner.admit_to_deposit(&handle, &peer)?;
        let anchored = provisioner.deposits.get(&handle).map(|known| known.anchored());
        Ok((open.release(&admitted), anchored.unwrap_or_default()))
    };
    let swap = async |swap: Swap| {
        let (_, admitted) = provisioner.admit_to_deposit(&handle, &peer)?;
        Ok(provisioner
            .change(move |registry| registry.swap_mark(&handle, &swap, &admitted))
            .await?
            .1)
    };
    let answer = async |request: Request| match request.method() {
        Draw::METHOD => request.answer(&draw).await,
        Swap::METHOD => request.answer(&swap).await,
        _ => request.unknown(),
    };
    let _ = timeout(LINK_LIFETIME, channel::serve(stream, LIMIT, &answer)).await;
}

impl Provisioner {
    pub(super) fn comes_for_deposit(&self, peer: &AttestedPeer) -> bool {
        peer.role() == Role::Fsserver
            || peer.key().is_some_and(|key| self.deposits.get(&key).is_some())
    }

    pub(super) fn deposit_accepts_replica(&self, peer: &AttestedPeer) -> bool {
        peer.role() == Role::Provisioner && self.deposits.accept(peer, self.clock.now())
    }

    pub(super) async fn put_deposit(
        self: &Arc<Self>,
        caller: PublicKey,
        put: Put,
    ) -> Result<(), String> {
        let put = Arc::new(put);
        self.change(|_| Ok((Change::default(), ()))).await?;
        let unlock = put.clone();
        self.with_registry(move |registry| registry.unlock_deposit(&caller, &unlock)).await?;
        self.change(move |registry| Ok((registry.put_deposit(&caller, &put)?, ()))).await.map(drop)
    }

    /// The operator may say no. Only the deposit's policy can say yes.
    fn admit_to_deposit(
        &self,
        handle: &PublicKey,
        peer: &AttestedPeer,
    ) -> Result<(Arc<Open>, Admitted), String> {
        let known = self.deposits.get(handle).filter(|known| self.is_owner(&known.head.owner));
        let open = known.ok_or("there is no such deposit, or its owner is not admitted")?.open;
        let open = open.ok_or("the deposit is locked until its owner opens or pushes it again")?;
        let claims = peer.claims();
        let conclave = Edge {
            name: String::new(),
            labels: Vec::new(),
            token: None,
            platform: claims.platform,
            identity: claims.identity,
            hardware: claims.hardware.clone(),
            version: claims.release.as_ref().map(|release| release.version),
        };
        if let Some(revocation) = self.fleet.borrow().revocation_of(&conclave) {
            return Err(format!("the operator has revoked {revocation}"));
        }
        match peer.admit_to_deposit(&open.policy, self.clock.now()) {
            Ok(admitted) => Ok((open, admitted)),
            Err(refusal) => Err(format!("the owner's policy refuses this conclave: {refusal}")),
        }
    }

    pub(crate) fn share_deposits(
        &self,
        handles: Vec<PublicKey>,
        replica: &AttestedPeer,
    ) -> Vec<(PublicKey, StoreKeys)> {
        let share = |handle| {
            let open = self.deposits.get(&handle)?.open?;
            Some((handle, open.share(&replica.admit(&open.policy, self.clock.now()).ok()?)))
        };
        handles.into_iter().filter_map(share).collect()
    }

    /// So that a new or upgraded replica has the keys before the old ones go.
    pub(crate) async fn keep_deposits_unlocked(self: Arc<Self>) -> Infallible {
        loop {
            for handles in self.deposits.locked().chunks(DEPOSITS_A_CALL) {
                self.ask_for_deposits(handles).await;
            }
            sleep(ASK_EVERY).await;
        }
    }

    pub(crate) async fn ask_for_deposits(self: &Arc<Self>, handles: &[PublicKey]) {
        let call = &ShareDeposits(handles.to_vec());
        let asked = self.replicas.iter().map(|replica| async move {
            let (keys, giver) = replica.call(self, call, DEADLINE).await?;
            let now = self.clock.now();
            self.with_registry(move |registry| registry.adopt_deposits(keys, &giver, now))
                .await
                .ok()
        });
        let _ = timeout(DEADLINE, join_all(asked)).await;
    }
}
