//! An owner's deposits: secrets that a provisioner releases to the conclaves that a policy accepts.
//!
//! All keys of a deposit derive from the owner's secret and its name, so they outlast any store.

use notation::Format;
use protocol::deposit::{Deposit, DepositId, Intent, ListDeposits, Put, StoreKeys, Terms};
use secret::{Key, Secret, Signer};
use serde::{Deserialize, Serialize};
use tee::Policy;

use crate::home::Entry;
use crate::{Session, SessionError};

/// What a replaced owner's key leaves behind, since a volume cannot change its key.
#[derive(Serialize, Deserialize)]
struct Bequest {
    #[serde(with = "secret::exposed")]
    root: Key,
    deposits: Vec<DepositId>,
}

const BEQUESTS: Entry = ("deposits", Format::new("keys of earlier deposits", 1));

impl Session {
    /// Leaves `secret` under `name` with every replica that can be reached and that `policy`
    /// accepts. Doing it again replaces policy and secret, and keeps the mark.
    pub async fn deposit(
        &self,
        name: &str,
        policy: &Policy,
        secret: Secret,
        intent: Intent,
    ) -> Result<DepositId, SessionError> {
        let root = self.deposit_root(name)?;
        let keys = StoreKeys {
            record: root.derive("record", &[&Format::new("policy", 1).encode(policy)]),
            mark: root.derive("mark", &[]),
        };
        let terms =
            Terms { owner: self.keys.public_key(), policy: policy.clone(), keys: keys.name() };
        let deposit = Deposit::sign(&signer(&root), &terms, secret);
        let put = Put { id: id(&root), deposit, keys, intent };
        self.link.admit(policy)?;
        self.link.call(&put).await?;
        // The others could ask the first for the keys, but it may be gone by the time they do.
        for replica in self.link.replicas().await?.iter().skip(1) {
            if replica.admit(policy).is_ok() {
                let _ = replica.call(&put).await;
            }
        }
        Ok(put.id)
    }

    /// A deposit whose secret is the key of the volume of this name.
    pub async fn deposit_volume(
        &self,
        name: &str,
        policy: &Policy,
        intent: Intent,
    ) -> Result<DepositId, SessionError> {
        let key = self.volume_key(name)?;
        self.deposit(&format!("volume {name}"), policy, key.as_ref().clone(), intent).await
    }

    pub fn volume_key(&self, name: &str) -> Result<Key, SessionError> {
        Ok(self.deposit_root(&format!("volume {name}"))?.derive("volume", &[]))
    }

    /// Notes which deposits derive from the present secret, before that is replaced.
    pub(crate) async fn bequeath_deposits(&self) -> Result<(), SessionError> {
        let (root, deposits) = (self.keys.deposit_root(), self.link.call(&ListDeposits).await?);
        if deposits.is_empty() {
            return Ok(());
        }
        let mut bequests: Vec<Bequest> = self.home.read(BEQUESTS)?.unwrap_or_default();
        bequests.push(Bequest { root, deposits });
        Ok(self.home.write(BEQUESTS, &bequests)?)
    }

    fn deposit_root(&self, name: &str) -> Result<Key, SessionError> {
        let named = |root: &Key| root.derive("phoenix deposit", &[name.as_bytes()]);
        let bequests: Vec<Bequest> = self.home.read(BEQUESTS)?.unwrap_or_default();
        let earlier = bequests.iter().find(|it| it.deposits.contains(&id(&named(&it.root))));
        Ok(named(&earlier.map_or_else(|| self.keys.deposit_root(), |it| it.root.clone())))
    }
}

fn signer(root: &Key) -> Signer {
    Signer::from_seed(&root.derive("terms", &[]))
}

fn id(root: &Key) -> DepositId {
    DepositId(signer(root).public_key())
}
