//! A time server. It signs what its own clock says, so it is only as good as its machine.

use std::net::UdpSocket;
use std::time::Duration;
use std::{fmt, thread};

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use clock::{Clock, Time};
use roughenough_protocol::request::{MAX_REQUEST_SIZE, Request};
use roughenough_protocol::response::Response;
use roughenough_protocol::tags::{
    Certificate, Delegation, MerklePath, ProtocolVersion, Signature, SignedResponse,
    SupportedVersions,
};
use roughenough_protocol::wire::{ToFrame, ToWire};
use secret::{Key, PublicKey};

use crate::query::{VERSIONS, commitment, parse};

pub struct Server {
    identity: Ed25519KeyPair,
    online: Option<Online>,
}

/// The key that signs replies, with its certificate for each of [`VERSIONS`].
pub(crate) struct Online {
    key: Ed25519KeyPair,
    certificates: [Certificate; 2],
}

/// The least for a server that knows nothing of leap seconds (RFC 10049, 5.2.5).
const RADIUS: u32 = 3;
const DELEGATION: Duration = Duration::from_secs(24 * 3600);

impl Server {
    pub fn new(seed: &Key) -> Self {
        Self { identity: key_pair(seed), online: None }
    }

    pub fn public_key(&self) -> PublicKey {
        PublicKey(public_half(&self.identity))
    }

    /// Answers on a blocking socket, for good.
    pub fn serve(mut self, socket: &UdpSocket, clock: &Clock) -> ! {
        let mut packet = [0; MAX_REQUEST_SIZE];
        loop {
            match socket.recv_from(&mut packet) {
                Ok((length, client)) => {
                    if let Some(reply) = self.answer(&packet[..length], clock.now()) {
                        // A client that hears nothing asks again.
                        _ = socket.send_to(&reply, client);
                    }
                }
                Err(_) => thread::sleep(Duration::from_millis(10)),
            }
        }
    }

    /// Nothing, for a request that is malformed, short or meant for another key. So a reply is
    /// always smaller than its request, and no use for flooding a third party.
    pub fn answer(&mut self, packet: &[u8], now: Time) -> Option<Vec<u8>> {
        let request: Request = parse(packet)?;
        if request.srv().is_some_and(|wanted| *wanted != commitment(&self.public_key())) {
            return None;
        }
        let version = VERSIONS.into_iter().find(|&version| request.ver().is_supported(version))?;
        let root = roughenough_merkle::root_from_paths(0, packet, &MerklePath::default())?;
        let mut response = self.online(now).sign(version, root, now, RADIUS);
        response.set_nonc(*request.nonc());
        response.as_frame_bytes().ok()
    }

    pub(crate) fn online(&mut self, now: Time) -> &Online {
        self.online.take_if(|online| {
            let delegation = online.certificates[0].dele();
            !(delegation.mint()..delegation.maxt()).contains(&now.as_secs())
        });
        self.online.get_or_insert_with(|| {
            let key = key_pair(&Key::generate());
            let delegation = Delegation::new(public_half(&key).into(), now.as_secs(), DELEGATION);
            let certificates = VERSIONS.map(|version| {
                let signature = sign(&self.identity, version.dele_prefix(), &delegation);
                Certificate::new(signature, delegation.clone())
            });
            Online { key, certificates }
        })
    }
}

impl Online {
    pub(crate) fn sign(
        &self,
        version: ProtocolVersion,
        root: [u8; 32],
        now: Time,
        radius: u32,
    ) -> Response {
        let mut signed = SignedResponse::default();
        signed.set_ver(version);
        signed.set_radi(radius);
        signed.set_midp(now.as_secs());
        signed.set_vers(&SupportedVersions::new(&VERSIONS));
        signed.set_root(&root.into());
        let mut response = Response::default();
        response.set_sig(sign(&self.key, version.srep_prefix(), &signed));
        response.set_cert(self.certificates[usize::from(version != VERSIONS[0])].clone());
        response.set_srep(signed);
        response
    }
}

fn key_pair(seed: &Key) -> Ed25519KeyPair {
    Ed25519KeyPair::from_seed_unchecked(seed.expose()).expect("any 32 bytes are a seed")
}

fn public_half(key: &Ed25519KeyPair) -> [u8; 32] {
    key.public_key().as_ref().try_into().expect("Ed25519 keys have 32 bytes")
}

fn sign(key: &Ed25519KeyPair, context: &[u8], value: &impl ToWire) -> Signature {
    let value = value.as_bytes().expect("the buffer is made to fit");
    let signature = key.sign(&[context, &value].concat());
    <[u8; 64]>::try_from(signature.as_ref()).expect("Ed25519 signatures have 64 bytes").into()
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Server").field(&self.public_key()).finish()
    }
}
