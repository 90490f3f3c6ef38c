//! The owner's channel to a keyserver that runs on its own.

use std::time::Duration;

use channel::{Admitted, Call, CallError, Client, Credential, HandshakeError, Stream};
use clock::Clock;
use notation::Format;
use protocol::FRAME_LIMIT;
use protocol::keys::owner::{Reseal, Sealing, Standing, Status, Unlock, Wrapped};
use secret::{Key, PublicKey, Signer};
use tee::Policy;

use crate::home::Entry;
use crate::{Home, HomeError};

#[derive(Debug)]
pub struct KeyserverLink {
    secret: Key,
    client: Client,
    /// Keys go out on this channel.
    _keyserver: Admitted,
}

#[derive(Debug, thiserror::Error)]
pub enum KeyserverError {
    #[error(transparent)]
    Home(#[from] HomeError),
    #[error("no attested channel to the keyserver: {0}")]
    Handshake(#[from] HandshakeError),
    #[error(transparent)]
    Call(#[from] CallError),
    #[error("the keyserver's store is locked, and its key is wrapped to another owner")]
    AnotherOwner,
}

/// It starts as a key derived from the owner's secret, so a backup from before it was made restores
/// it too. It is kept apart because `owner rotate` cannot reach every keyserver.
const SECRET: Entry = ("keyservers.key", Format::new("owner's key for keyservers", 1));
const WRAPPING: &str = "phoenix keyserver wrapping";
/// Enough for an RSA-4096 key on a busy machine, or to load a full store.
const DEADLINE: Duration = Duration::from_secs(300);

impl KeyserverLink {
    /// The keyserver must pass `policy` before it learns who dialled.
    pub async fn open(
        stream: impl Stream,
        home: &Home,
        policy: &Policy,
        clock: &Clock,
    ) -> Result<Self, KeyserverError> {
        let secret = Self::secret(home)?;
        let own =
            Credential::Owner(Signer::from_seed(&secret.derive("phoenix owner identity", &[])));
        let (link, _keyserver) = channel::dial_keyserver(stream, &own, policy, clock).await?;
        Ok(Self { secret, client: Client::new(link, FRAME_LIMIT), _keyserver })
    }

    pub async fn call<C: Call>(&self, call: &C) -> Result<C::Reply, KeyserverError> {
        Ok(self.client.call(call, DEADLINE).await?)
    }

    /// Makes the store or opens it, as needed, and returns the keyserver's identity. With no
    /// `sealing`, an open store keeps its own.
    pub async fn unlock(&self, sealing: Option<Sealing>) -> Result<PublicKey, KeyserverError> {
        let wrapping = self.secret.derive(WRAPPING, &[]);
        let (key, wrapped) = match self.call(&Status).await? {
            Standing::Open { identity, sealing: present } => {
                if let Some(sealing) = sealing.filter(|&it| it != present) {
                    self.call(&Reseal(sealing)).await?;
                }
                return Ok(identity);
            }
            Standing::Locked(wrapped) => {
                let key = wrapping.decrypt(b"", &wrapped.0).and_then(Key::try_from);
                (key.map_err(|_| KeyserverError::AnotherOwner)?, wrapped)
            }
            Standing::New => {
                let key = Key::generate();
                let wrapped = Wrapped(wrapping.encrypt(b"", key.expose()).into());
                (key, wrapped)
            }
        };
        let unlocked =
            self.call(&Unlock { key, wrapped, sealing: sealing.unwrap_or_default() }).await;
        // Another of the owner's commands may have made the store first.
        match self.call(&Status).await? {
            Standing::Open { identity, .. } => Ok(identity),
            _ => Err(unlocked.err().unwrap_or(CallError::Lost.into())),
        }
    }

    /// Under the lock, so that two first commands do not each make an owner.
    fn secret(home: &Home) -> Result<Key, HomeError> {
        home.make()?;
        let _lock = home.lock()?;
        let first = home.owner_secret()?.derive("phoenix keyservers", &[]);
        home.key_or(SECRET, || first)
    }

    /// Waits until the keyserver has hung up.
    pub async fn closed(&self) {
        self.client.closed().await;
    }
}
