//! One request to one server, and the checks on its reply (RFC 10049, 5.4).

use std::time::Duration;

use aws_lc_rs::digest::{SHA512, digest};
use aws_lc_rs::signature::{ED25519, UnparsedPublicKey};
use clock::{Interval, Time};
use roughenough_protocol::cursor::ParseCursor;
use roughenough_protocol::header::find_value_range;
use roughenough_protocol::request::Request;
use roughenough_protocol::response::Response;
use roughenough_protocol::tag::Tag;
use roughenough_protocol::tags::{ProtocolVersion, SrvCommitment};
use roughenough_protocol::wire::{FRAME_OVERHEAD, FromFrame, ToFrame};
use secret::PublicKey;

#[derive(Clone, Debug)]
pub struct Query {
    key: PublicKey,
    packet: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReplyError {
    #[error("its reply is not Roughtime")]
    Malformed,
    #[error("its reply is not signed with the key that is named for it")]
    Forged,
    #[error("its reply answers another request")]
    Replayed,
    #[error("its reply has a time for which its key was not delegated")]
    Undelegated,
    #[error("it is unsure of the time by more than {WIDEST_RADIUS} seconds")]
    Vague,
}

/// The RFC's, and the last draft's, which differs only in what it signs in front of a message.
pub(crate) const VERSIONS: [ProtocolVersion; 2] = [ProtocolVersion::RFC, ProtocolVersion::DRAFT];
/// A server that is unsure agrees with any liar.
const WIDEST_RADIUS: u32 = 30;

impl Query {
    /// A reply proves only that it was signed after `nonce` was drawn.
    pub fn new(key: PublicKey, nonce: [u8; 32]) -> Self {
        let request =
            Request::new_with_server_and_versions(&nonce.into(), &commitment(&key), &VERSIONS);
        Self { key, packet: request.as_frame_bytes().expect("the buffer is made to fit") }
    }

    pub fn packet(&self) -> &[u8] {
        &self.packet
    }

    /// Returns when the server signed it.
    pub fn check(&self, reply: &[u8]) -> Result<Interval, ReplyError> {
        let response: Response = parse(reply).ok_or(ReplyError::Malformed)?;
        let (signed, certificate) = (response.srep(), response.cert());
        let (version, delegation) = (signed.ver(), certificate.dele());

        // Signatures cover the bytes as they came, with any tags that the parser skips.
        let message = message(reply).ok_or(ReplyError::Malformed)?;
        let verify = |key: &[u8], context: &[u8], path: &[Tag], signature: &[u8]| {
            let value = find_value_range(message, path).ok().and_then(|range| message.get(range));
            let text = [context, value.ok_or(ReplyError::Malformed)?].concat();
            UnparsedPublicKey::new(&ED25519, key)
                .verify(&text, signature)
                .or(Err(ReplyError::Forged))
        };
        let path = [Tag::CERT, Tag::DELE];
        verify(&self.key.0, version.dele_prefix(), &path, certificate.sig().as_ref())?;
        let online = delegation.pubk().as_ref();
        verify(online, version.srep_prefix(), &[Tag::SREP], response.sig().as_ref())?;

        let index = response.indx() as usize;
        let root = roughenough_merkle::root_from_paths(index, &self.packet, response.path());
        if root.as_ref() != Some(signed.root().as_ref()) {
            return Err(ReplyError::Replayed);
        }
        if !(delegation.mint()..=delegation.maxt()).contains(&signed.midp()) {
            return Err(ReplyError::Undelegated);
        }
        if signed.radi() > WIDEST_RADIUS {
            return Err(ReplyError::Vague);
        }
        let (middle, radius) =
            (Time::from_secs(signed.midp()), Duration::from_secs(signed.radi().into()));
        // The midpoint is in whole seconds.
        Ok(Interval { earliest: middle - radius, latest: middle + radius + Duration::from_secs(1) })
    }
}

pub(crate) fn parse<T: FromFrame>(packet: &[u8]) -> Option<T> {
    T::from_frame(&mut ParseCursor::new(&mut packet.to_vec())).ok()
}

/// Exactly what [`parse`] reads of a packet.
fn message(packet: &[u8]) -> Option<&[u8]> {
    let (frame, rest) = packet.split_at_checked(FRAME_OVERHEAD)?;
    rest.get(..u32::from_le_bytes(*frame.last_chunk()?) as usize)
}

/// How a request names the key that it expects (RFC 10049, 5.1).
pub(crate) fn commitment(key: &PublicKey) -> SrvCommitment {
    let hash = digest(&SHA512, &[SrvCommitment::HASH_PREFIX_SRV, &key.0].concat());
    SrvCommitment::from(*hash.as_ref().first_chunk::<32>().expect("SHA-512 gives 64 bytes"))
}
