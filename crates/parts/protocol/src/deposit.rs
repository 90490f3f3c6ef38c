//! Deposits: a secret that an owner leaves with a provisioner, for the conclaves that a policy
//! accepts. Beside it is a mark, which those conclaves compare and swap. A volume's deposit holds
//! its key and anchors its root.
//!
//! An owner calls [`Put`], and a conclave starts at [`Drawer::open`].

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use channel::{Attester, CallError, Client, Credential};
use clock::Clock;
use notation::{Format, Size};
use secret::{Digest, Key, PublicKey, Secret, Signature, Signer};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tee::{Policy, Refusal};

use crate::provisioner::{DialError, dial};

/// The key that signs a deposit's terms. It is no secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DepositId(pub PublicKey);

/// What the owner decides.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Terms {
    /// Who may put it.
    pub owner: PublicKey,
    pub policy: Policy,
    /// The [`StoreKeys::name`].
    pub keys: Digest,
}

/// [`Terms`] and a secret, under one signature.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deposit {
    terms: ByteBuf,
    #[serde(with = "secret::exposed")]
    secret: Secret,
    signature: Signature,
}

/// Only provisioners get these.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoreKeys {
    /// Encrypts the deposit. It depends on the policy, so a provisioner that was dropped cannot
    /// read a later secret.
    #[serde(with = "secret::exposed")]
    pub record: Key,
    /// Authenticates the mark, which has to outlast a change of policy.
    #[serde(with = "secret::exposed")]
    pub mark: Key,
}

/// Makes a deposit or replaces its terms and secret, and keeps its mark. It also unlocks it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Put {
    pub id: DepositId,
    pub deposit: Deposit,
    pub keys: StoreKeys,
    pub intent: Intent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Intent {
    /// Whether or not it is there. It takes back an `Accept` that was not used.
    Store,
    /// Only if it is there. It can be repeated at any time.
    Renew,
    /// Also lets the next conclave that swaps take an older copy of the volume.
    Accept,
}

/// Asks which deposits the caller has.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListDeposits;

/// Asks for the deposit that the channel was opened for.
#[derive(Debug, Serialize, Deserialize)]
pub struct Draw;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Anchored {
    pub mark: Option<ByteBuf>,
    /// The owner said [`Intent::Accept`], and there was no swap since.
    pub accepts: bool,
}

/// The reply comes once `new` is durable, or is `false` if the mark is neither `old` nor `new`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Swap {
    pub old: Option<ByteBuf>,
    pub new: ByteBuf,
}

crate::calls! {
    Put = "put deposit" -> (),
    ListDeposits = "list deposits" -> Vec<DepositId>,
    Draw = "draw" -> (Deposit, Anchored),
    Swap = "swap" -> bool,
}

pub const MAX_SECRET: Size = Size::mib(4);
pub const MAX_MARK: usize = 256;
/// The largest call or reply on a conclave's link.
pub const LIMIT: Size = Size::mib(5);
const TERMS: Format = Format::new("deposit's terms", 1);
const SIGNED: &str = "phoenix deposit";

impl DepositId {
    /// A conclave names its deposit by proving this key in the handshake, so that one which the
    /// policy refuses never gets a link. Anyone can work it out.
    pub fn handle(&self) -> Signer {
        let seed = Digest::of_parts("phoenix deposit handle", &[&self.0.0]);
        Signer::from_seed(&Key::try_from(Secret::new(seed.0.into())).expect("a key has 32 bytes"))
    }
}

impl Deposit {
    pub fn sign(signer: &Signer, terms: &Terms, secret: Secret) -> Self {
        let terms = ByteBuf::from(TERMS.encode(terms));
        Self { signature: signer.sign(SIGNED, &digest(&terms, &secret).0), terms, secret }
    }

    pub fn verify(&self, id: &DepositId) -> Option<(Terms, &Secret)> {
        id.0.verify(SIGNED, &digest(&self.terms, &self.secret).0, &self.signature).ok()?;
        Some((TERMS.decode(&self.terms).ok()?, &self.secret))
    }
}

fn digest(terms: &[u8], secret: &Secret) -> Digest {
    Digest::of_parts(SIGNED, &[terms, secret.expose()])
}

impl StoreKeys {
    pub fn name(&self) -> Digest {
        Digest::of_parts("phoenix deposit keys", &[self.record.expose(), self.mark.expose()])
    }
}

/// A conclave's hold on one deposit.
#[derive(Debug)]
pub struct Drawer {
    id: DepositId,
    addresses: Vec<SocketAddr>,
    credential: Credential,
    clock: Clock,
    link: Option<Client>,
    /// How long a swap waits for a replica.
    pub patience: Duration,
    /// The last swap gave up.
    is_cut_off: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum DrawError {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("the provisioner: {0}")]
    Call(#[from] CallError),
    #[error("the provisioner gave something that the owner did not sign")]
    Forged,
    #[error("the owner's policy refuses the provisioner: {0}")]
    Refused(#[from] Refusal),
}

const DEADLINE: Duration = Duration::from_secs(15);
/// A swap outlasts a restart of the provisioner, or a new leader in etcd.
const PATIENCE: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(200);

impl DrawError {
    /// Whether nobody answered, so that asking again may help.
    pub fn is_outage(&self) -> bool {
        use channel::HandshakeError::{Deadline, Io};
        matches!(
            self,
            Self::Dial(DialError::Unreachable(..) | DialError::Handshake(_, Io(_) | Deadline))
        )
    }
}

impl Drawer {
    /// Takes the secret from the first replica that gives it. The host may choose the addresses,
    /// since only a provisioner that the owner's policy accepts is believed.
    pub async fn open(
        id: DepositId,
        addresses: &[SocketAddr],
        attester: Arc<dyn Attester>,
        clock: &Clock,
    ) -> Result<(Self, Secret, Anchored), DrawError> {
        let credential = Credential::Attested { attester, key: Some(id.handle()) };
        let mut drawer = Self {
            id,
            addresses: addresses.to_vec(),
            credential,
            clock: clock.clone(),
            link: None,
            patience: PATIENCE,
            is_cut_off: false,
        };
        let (link, secret, anchored) = drawer.draw().await?;
        drawer.link = Some(link);
        Ok((drawer, secret, anchored))
    }

    /// See [`Swap`]. It goes from replica to replica for up to 30 seconds. Once that has failed,
    /// each swap asks them only once until one answers, since a volume stands still meanwhile.
    pub async fn swap(&mut self, old: Option<&[u8]>, new: &[u8]) -> Result<bool, DrawError> {
        let swap = Swap { old: old.map(ByteBuf::from), new: ByteBuf::from(new) };
        let start = Instant::now();
        loop {
            let was_linked = self.link.is_some();
            match self.try_swap(&swap).await {
                Err(_) if !self.is_cut_off && start.elapsed() < self.patience => {
                    self.addresses.rotate_left(1);
                }
                outcome => {
                    self.is_cut_off = outcome.is_err();
                    return outcome;
                }
            }
            if !was_linked {
                tokio::time::sleep(PAUSE).await;
            }
        }
    }

    async fn try_swap(&mut self, swap: &Swap) -> Result<bool, DrawError> {
        let link = match self.link.take() {
            Some(link) => link,
            // An upgraded provisioner is named only by newer terms.
            None => self.draw().await?.0,
        };
        let swapped = link.call(swap, DEADLINE).await?;
        self.link = Some(link);
        Ok(swapped)
    }

    async fn draw(&self) -> Result<(Client, Secret, Anchored), DrawError> {
        let mut outcome = Err(DialError::NoAddress.into());
        for &address in &self.addresses {
            outcome = self.draw_from(address).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    async fn draw_from(
        &self,
        address: SocketAddr,
    ) -> Result<(Client, Secret, Anchored), DrawError> {
        let (stream, peer) = dial(&[address], &self.credential, None, &self.clock).await?;
        let link = Client::new(stream, LIMIT);
        let (deposit, anchored) = link.call(&Draw, DEADLINE).await?;
        let (terms, secret) = deposit.verify(&self.id).ok_or(DrawError::Forged)?;
        peer.admit(&terms.policy, self.clock.now())?;
        Ok((link, secret.clone(), anchored))
    }
}
