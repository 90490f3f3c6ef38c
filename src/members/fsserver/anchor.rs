//! A volume's anchor at the provisioner: a deposit whose secret is the key, with the mark beside it.

use std::net::SocketAddr;
use std::sync::Arc;

use conclave::Member;
use disk::{Anchor, Error, Mark, VolumeId};
use protocol::deposit::{DepositId, Drawer};
use secret::Key;
use serde::{Deserialize, Serialize};
use startup::Deposited;
use tokio::runtime::Handle;

use crate::failure::Failure;

/// None of this has to be true: the deposit's own signed policy judges whoever answers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Provisioner {
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) deposit: DepositId,
    /// The id for a volume that is being made.
    pub(crate) volume: VolumeId,
    /// For a conclave's volume: what its startup configuration says of the deposit.
    pub(crate) pushed: Option<Deposited>,
}

/// Its calls block, so none may be made on the runtime's own thread.
#[derive(Debug)]
pub(super) struct RemoteAnchor {
    runtime: Handle,
    drawer: Drawer,
    key: Key,
    /// As it was drawn or last swapped. If another writer has come since, the next swap says so.
    mark: Option<Mark>,
    accepts: bool,
}

impl RemoteAnchor {
    pub(super) fn open(member: &Member, at: &Provisioner) -> Result<Self, Failure> {
        let (runtime, clock) = (Handle::current(), crate::members::time::clock(member)?);
        let draw = Drawer::open(at.deposit, &at.addresses, Arc::new(member.clone()), &clock);
        let (drawer, secret, anchored) = runtime.block_on(draw)?;
        let key = Key::try_from(secret).or(Err(Failure::new("the deposit is not a volume's")))?;
        if at.pushed.as_ref().is_some_and(|pushed| !pushed.opens(&key)) {
            return Err(Failure::new("the startup configuration is not from the volume's owner"));
        }
        let mark = anchored.mark.map(|mark| Mark::decode(&mark)).transpose()?;
        Ok(Self { runtime, drawer, key, mark, accepts: anchored.accepts })
    }
}

impl Anchor for RemoteAnchor {
    fn key(&self) -> &Key {
        &self.key
    }

    fn read(&mut self) -> disk::Result<Option<Mark>> {
        Ok(self.mark)
    }

    fn swap(&mut self, old: Option<&Mark>, new: &Mark) -> disk::Result<()> {
        let (old, encoded) = (old.map(Mark::encode), new.encode());
        match self.runtime.block_on(self.drawer.swap(old.as_deref(), &encoded)) {
            Ok(true) => (self.mark, self.accepts) = (Some(*new), false),
            Ok(false) => return Err(Error::Fenced),
            Err(error) => return Err(Error::Anchor(error.to_string())),
        }
        Ok(())
    }

    fn may_accept(&self) -> bool {
        self.accepts
    }
}
