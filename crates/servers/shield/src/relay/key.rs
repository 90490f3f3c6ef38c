//! The relay's TLS keys, which stay in the keyserver.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::{fmt, io};

use outbound::{Handshake, Identity};
use parking_lot::Mutex;
use protocol::keys::{Client, Input, KeyId, Sign};
use rustls::sign::{CertifiedKey, Signer, SigningKey};
use rustls::{SignatureAlgorithm, SignatureScheme};
use site::Chain;

/// A call holds its thread for about as long as signing on that thread would.
pub(super) struct Keyserver(Mutex<Client>);

#[derive(Clone, Debug)]
struct FarKey {
    keyserver: Arc<Keyserver>,
    chain: Chain,
}

#[derive(Debug)]
struct Chosen(FarKey, SignatureScheme);

#[derive(Debug)]
struct ClientCertificate(Arc<CertifiedKey>);

impl Keyserver {
    pub(super) fn new(socket: UnixStream) -> io::Result<Self> {
        Ok(Self(Client::over(socket, super::PATIENCE).map_err(io::Error::other)?.into()))
    }

    pub(super) fn certified(self: &Arc<Self>, chain: &Chain) -> Arc<CertifiedKey> {
        let certificates = chain.certificates().iter().map(|it| it.der().into_owned()).collect();
        let key = FarKey { keyserver: self.clone(), chain: chain.clone() };
        CertifiedKey::new(certificates, Arc::new(key)).into()
    }

    pub(super) fn identity(self: &Arc<Self>, chain: &Chain) -> Arc<dyn Identity> {
        Arc::new(ClientCertificate(self.certified(chain)))
    }
}

impl SigningKey for FarKey {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        let scheme = self.chain.key_kind().schemes().iter().find(|ours| offered.contains(ours))?;
        Some(Box::new(Chosen(self.clone(), *scheme)))
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        self.chain.key_kind().algorithm()
    }
}

impl Signer for Chosen {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        let Self(FarKey { keyserver, chain }, scheme) = self;
        let (key, input) =
            (KeyId::of(chain.leaf().public_key()), Input::Message(message.to_vec().into()));
        let signed =
            keyserver.0.lock().call(&Sign { key, scheme: (*scheme).into(), input, pass: None });
        signed
            .map(|signature| signature.into_vec())
            .map_err(|error| rustls::Error::General(error.to_string()))
    }

    fn scheme(&self) -> SignatureScheme {
        self.1
    }
}

impl Identity for ClientCertificate {
    fn certificate(&self) -> Arc<CertifiedKey> {
        self.0.clone()
    }

    fn run(&self, handshake: Handshake) -> Handshake {
        handshake
    }
}

impl fmt::Debug for Keyserver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Keyserver")
    }
}
