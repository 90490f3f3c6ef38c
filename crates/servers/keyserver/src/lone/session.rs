//! The secrets of one side of a TLS 1.2 connection with ECDHE and AES-GCM.

use std::fmt;

use aws_lc_rs::aead::{self, AES_128_GCM, AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::agreement::{self, PrivateKey, UnparsedPublicKey};
use aws_lc_rs::error::Unspecified;
use aws_lc_rs::tls_prf::{self, P_SHA256, P_SHA384};
use protocol::keys::Refusal;
use protocol::keys::session::{Derive, RECORD_LIMIT, RECORD_OVERHEAD, Side};
use serde_bytes::ByteBuf;

pub(super) struct Session {
    side: Side,
    stage: Stage,
}

enum Stage {
    /// With the `ServerECDHParams` that carry the public half (RFC 8422, 5.4).
    Agreeing(Box<PrivateKey>, Vec<u8>),
    Running(Box<Running>),
    Ended,
}

struct Running {
    suite: Suite,
    master: tls_prf::Secret,
    /// Random, because two sessions that take the same side toward each other send with one key.
    first_nonce: u64,
    sending: Direction,
    receiving: Direction,
}

#[derive(Clone, Copy)]
struct Suite {
    cipher: &'static aead::Algorithm,
    prf: &'static tls_prf::Algorithm,
    hash_length: usize,
}

struct Direction {
    key: LessSafeKey,
    salt: [u8; SALT],
    records: u64,
}

const SALT: usize = 4;
const RANDOMS: usize = 64;
/// 2^24.5, beyond which AES-GCM loses its margin (RFC 9325, 4.4).
const MOST_RECORDS: u64 = 23_726_566;

fn invalid(cause: &str) -> Refusal {
    Refusal::Invalid(cause.into())
}

fn failed(_: Unspecified) -> Refusal {
    Refusal::Unavailable("AWS-LC failed".into())
}

impl Session {
    /// Also returns the public share.
    pub(super) fn start(side: Side, group: u16) -> Result<(Self, ByteBuf), Refusal> {
        let curve = match group {
            23 => &agreement::ECDH_P256,
            24 => &agreement::ECDH_P384,
            29 => &agreement::X25519,
            _ => return Err(invalid("the group is not X25519 (29), P-256 (23) or P-384 (24)")),
        };
        let private = PrivateKey::generate(curve).map_err(failed)?;
        let share = private.compute_public_key().map_err(failed)?.as_ref().to_vec();
        let ([high, low], [length, ..]) = (group.to_be_bytes(), share.len().to_le_bytes());
        let parameters = [&[3, high, low, length], &share[..]].concat();
        Ok((Self { side, stage: Stage::Agreeing(private.into(), parameters) }, share.into()))
    }

    /// Whether `message` is what a server signs to vouch for this session's share.
    pub(super) fn is_key_exchange(&self, message: &[u8]) -> bool {
        let Stage::Agreeing(_, parameters) = &self.stage else { return false };
        self.side == Side::Server && message.get(RANDOMS..) == Some(&parameters[..])
    }

    pub(super) fn has_ended(&self) -> bool {
        matches!(self.stage, Stage::Ended)
    }

    /// The ephemeral key goes with the first attempt, so a session's keys are never made again.
    pub(super) fn derive(&mut self, call: &Derive) -> Result<(), Refusal> {
        let Stage::Agreeing(private, _) = std::mem::replace(&mut self.stage, Stage::Ended) else {
            return Err(invalid("the session's keys were derived before"));
        };
        let suite = Suite::of(call.suite)?;
        let (client, server) = (&call.client_random[..], &call.server_random[..]);
        // RFC 7627, 4, and RFC 5246, 8.1.
        let (label, seed) = match &call.session_hash {
            Some(hash) => ("extended master secret", suite.checked(hash)?.to_vec()),
            None => ("master secret", [client, server].concat()),
        };
        let peer = UnparsedPublicKey::new(private.algorithm(), &call.peer_share[..]);
        let unusable = invalid("the peer's share is not a point of the group");
        let master = agreement::agree(&private, peer, unusable, |shared| {
            suite.prf(shared, label, &seed, 48)
        })?;
        // RFC 5246, 6.3: the client's key, the server's, and then their salts.
        let (length, seed) = (suite.cipher.key_len(), [server, client].concat());
        let block = suite.prf(master.as_ref(), "key expansion", &seed, 2 * (length + SALT))?;
        let (keys, salts) = block.as_ref().split_at(2 * length);
        let direction = |index: usize| {
            let key = UnboundKey::new(suite.cipher, &keys[index * length..][..length]);
            let salt = salts.as_chunks().0[index];
            key.map(|key| Direction { key: LessSafeKey::new(key), salt, records: 0 })
                .map_err(failed)
        };
        let own = usize::from(self.side == Side::Server);
        let (sending, receiving) = (direction(own)?, direction(1 - own)?);
        let first_nonce = u64::from_ne_bytes(secret::random());
        let running = Running { suite, master, first_nonce, sending, receiving };
        self.stage = Stage::Running(Box::new(running));
        Ok(())
    }

    /// RFC 5246, 7.4.9. The labels are fixed: with one of its own, a caller would get the keys.
    pub(super) fn finished(&mut self, side: Side, transcript: &[u8]) -> Result<ByteBuf, Refusal> {
        let Running { suite, master, .. } = self.running()?;
        let label = match side {
            Side::Client => "client finished",
            Side::Server => "server finished",
        };
        let data = suite.prf(master.as_ref(), label, suite.checked(transcript)?, 12)?;
        Ok(data.as_ref().to_vec().into())
    }

    /// RFC 5288, 3.
    pub(super) fn seal(&mut self, content_type: u8, plaintext: &[u8]) -> Result<ByteBuf, Refusal> {
        if plaintext.len() > RECORD_LIMIT {
            return Err(invalid("a record holds at most 16384 bytes"));
        }
        let Running { first_nonce, sending, .. } = self.running()?;
        let explicit = first_nonce.wrapping_add(sending.records).to_be_bytes();
        let (nonce, header) = sending.next(explicit, content_type, plaintext.len())?;
        let mut fragment = Vec::with_capacity(plaintext.len() + RECORD_OVERHEAD);
        fragment.extend_from_slice(&explicit);
        fragment.extend_from_slice(plaintext);
        let body = &mut fragment[explicit.len()..];
        let tag = sending.key.seal_in_place_separate_tag(nonce, header, body).map_err(failed)?;
        fragment.extend_from_slice(tag.as_ref());
        Ok(fragment.into())
    }

    /// One bad record ends the session, as it ends a TLS connection (RFC 5246, 7.2.2).
    pub(super) fn open(&mut self, content_type: u8, fragment: ByteBuf) -> Result<ByteBuf, Refusal> {
        let opened = self.running()?.receiving.open(content_type, fragment.into_vec());
        opened.map(ByteBuf::from).inspect_err(|_| self.stage = Stage::Ended)
    }

    fn running(&mut self) -> Result<&mut Running, Refusal> {
        match &mut self.stage {
            Stage::Running(running) => Ok(running),
            _ => Err(invalid("the session's keys have not been derived")),
        }
    }
}

impl Suite {
    /// RFC 5289, 3.2.
    fn of(number: u16) -> Result<Self, Refusal> {
        match number {
            0xc02b | 0xc02f => Ok(Self { cipher: &AES_128_GCM, prf: &P_SHA256, hash_length: 32 }),
            0xc02c | 0xc030 => Ok(Self { cipher: &AES_256_GCM, prf: &P_SHA384, hash_length: 48 }),
            _ => Err(invalid("the suite is not one of ECDHE with AES-GCM")),
        }
    }

    fn checked(self, hash: &[u8]) -> Result<&[u8], Refusal> {
        let fits = Some(hash).filter(|hash| hash.len() == self.hash_length);
        fits.ok_or_else(|| invalid("the hash is not as long as the suite's"))
    }

    fn prf(
        self,
        secret: &[u8],
        label: &str,
        seed: &[u8],
        length: usize,
    ) -> Result<tls_prf::Secret, Refusal> {
        let secret = tls_prf::Secret::new(self.prf, secret).map_err(failed)?;
        secret.derive(label.as_bytes(), seed, length).map_err(failed)
    }
}

impl Direction {
    /// Counts a record, and returns its nonce and its additional data (RFC 5246, 6.2.3.3).
    fn next(
        &mut self,
        explicit: [u8; 8],
        content_type: u8,
        length: usize,
    ) -> Result<(Nonce, Aad<[u8; 13]>), Refusal> {
        if self.records >= MOST_RECORDS {
            return Err(invalid("the session has carried as many records as AES-GCM safely can"));
        }
        let (mut nonce, mut header) = ([0; 12], [0; 13]);
        nonce[..SALT].copy_from_slice(&self.salt);
        nonce[SALT..].copy_from_slice(&explicit);
        let [low, high, ..] = length.to_le_bytes();
        header[..8].copy_from_slice(&self.records.to_be_bytes());
        header[8..].copy_from_slice(&[content_type, 3, 3, high, low]);
        self.records += 1;
        Ok((Nonce::assume_unique_for_key(nonce), Aad::from(header)))
    }

    fn open(&mut self, content_type: u8, mut fragment: Vec<u8>) -> Result<Vec<u8>, Refusal> {
        let length = fragment.len().checked_sub(RECORD_OVERHEAD).filter(|&it| it <= RECORD_LIMIT);
        let (length, &explicit) = length.zip(fragment.first_chunk()).ok_or(Refusal::BadRecord)?;
        let (nonce, header) = self.next(explicit, content_type, length)?;
        let opened = self.key.open_within(nonce, header, &mut fragment, explicit.len()..);
        opened.map_err(|_| Refusal::BadRecord)?;
        fragment.truncate(length);
        Ok(fragment)
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("side", &self.side).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_seals_no_more_records_than_is_safe() {
        let key = LessSafeKey::new(UnboundKey::new(&AES_128_GCM, &[1; 16]).unwrap());
        let mut direction = Direction { key, salt: [0; SALT], records: MOST_RECORDS - 1 };
        assert!(direction.next([0; 8], 23, 1).is_ok());
        assert!(direction.next([0; 8], 23, 1).is_err());
    }
}
