//! The keys that derive from an owner's one secret, which itself never leaves their machine.

use channel::Admitted;
use notation::Format;
use secret::{Key, PublicKey, Signer};
use site::acme::Keys;
use site::{Draft, SiteId};
use tee::Policy;

use crate::{Home, HomeError, OriginCa};

#[derive(Clone, Debug)]
pub struct OwnerKeys {
    secret: Key,
    signer: Signer,
}

impl OwnerKeys {
    /// Makes the secret on first use.
    pub fn open(home: &Home) -> Result<Self, HomeError> {
        home.owner_secret().map(Self::new)
    }

    pub(crate) fn heir(home: &Home) -> Result<Self, HomeError> {
        home.heir_secret().map(Self::new)
    }

    fn new(secret: Key) -> Self {
        Self { signer: Signer::from_seed(&secret.derive("phoenix owner identity", &[])), secret }
    }

    pub fn public_key(&self) -> PublicKey {
        self.signer.public_key()
    }

    pub fn origin_ca(&self, site: SiteId) -> OriginCa {
        OriginCa::new(&self.secret, site)
    }

    pub fn signer(&self) -> &Signer {
        &self.signer
    }

    /// For a provisioner that the site's policy has admitted.
    pub(crate) fn record_key(&self, site: SiteId, epoch: u64, _to: &Admitted) -> Key {
        self.secret.derive("phoenix record key", &[site.as_bytes(), &epoch.to_be_bytes()])
    }

    /// The account is the same for all of the owner's sites at one CA, and outlasts every store.
    pub(crate) fn acme_keys(&self, draft: &Draft, _to: &Admitted) -> Option<Keys> {
        let acme = draft.content.acme.as_ref()?;
        let context = [acme.directory.as_bytes(), acme.account.as_bytes()];
        let account = self.secret.derive("phoenix ACME account", &context);
        Some(Keys::new(acme, account, draft.acme_secrets.clone()))
    }

    /// It never leaves this machine. The keys of consoles, images and links derive from it.
    pub fn conclave_root(&self) -> Key {
        self.secret.derive("phoenix conclaves", &[])
    }

    /// It never leaves this machine. Each deposit's keys derive from it.
    pub(crate) fn deposit_root(&self) -> Key {
        self.secret.derive("phoenix deposits", &[])
    }

    /// Only its public half leaves this machine.
    pub(crate) fn log_secret(&self, site: SiteId) -> Key {
        self.secret.derive("phoenix log reader", &[site.as_bytes()])
    }

    /// It depends on the policy, so a provisioner that was dropped cannot read later files.
    pub(crate) fn file_key(&self, policy: &Policy, _to: &Admitted) -> Key {
        self.secret.derive("phoenix file key", &[&Format::new("policy", 1).encode(policy)])
    }
}
