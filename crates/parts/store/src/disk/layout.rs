//! The bytes of a cache file.
//!
//! ```text
//! version (1) | chunk | chunk | ... | sealed head | the sealed head's size (4)
//! ```
//!
//! The body is padded with zeros and cut into chunks. Each is sealed with AES-256-GCM under a
//! random key of this file alone, with its number as the nonce, so none fits another place or file.
//! The head holds that key and the true length. It comes last, where a fill knows the length and
//! a 304 can replace it.

use std::num::NonZeroU64;
use std::sync::atomic::AtomicU64;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use bytes::Bytes;
use cache::{Freshness, Key, Options, Stored};
use clock::Time;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use notation::Format;
use serde::{Deserialize, Serialize};

use super::DiskKeys;
use crate::record::Record;
use crate::site::leading;

pub(super) const FORMAT: Format = Format::new("cache file", 1);
pub(super) const CHUNK: usize = 128 << 10;
pub(super) const TAG: usize = 16;
pub(super) const TRAILER: usize = 4;
/// Well above the largest head that `cache` lets through, with the request's values for `Vary`.
pub(super) const MAX_HEAD: usize = 256 << 10;
/// What `secret::Key::encrypt` adds.
const SEAL: usize = NONCE_LEN + TAG;
/// Room for a 304 to lengthen the headers.
const HEAD_SLACK: usize = 256;

#[derive(Serialize, Deserialize)]
pub(super) struct Head {
    #[serde(with = "secret::exposed")]
    pub(super) body_key: secret::Key,
    pub(super) serial: u64,
    pub(super) length: u64,
    status: u16,
    /// A line `name:value` for each.
    headers: Bytes,
    selector: Bytes,
    freshness: Freshness,
    purge: u64,
}

pub(super) struct Cipher(LessSafeKey);

/// A body's size as the host sees it: a multiple of 2 KiB, and one of eight steps in each doubling.
pub(super) fn padded(length: u64) -> u64 {
    length.max(1).next_multiple_of((1 << length.max(1).ilog2() >> 3).max(2048))
}

/// Where in the file a chunk starts.
pub(super) fn chunk_offset(number: u64) -> u64 {
    1 + number * (CHUNK + TAG) as u64
}

/// The size of a chunk with its tag, in a body of this length.
pub(super) fn chunk_size(number: u64, length: u64) -> usize {
    let rest = padded(length).saturating_sub(number * CHUNK as u64);
    usize::try_from(rest).map_or(CHUNK, |rest| rest.min(CHUNK)) + TAG
}

/// How many bytes the head and the trailer take, by the last bytes of a file.
pub(super) fn tail_size(end: &[u8]) -> Option<usize> {
    let size = usize::try_from(u32::from_be_bytes(*end.last_chunk()?)).ok()?;
    (size <= MAX_HEAD).then_some(size + TRAILER)
}

/// From the head's nonce, which is random and authenticated.
pub(super) fn edition(tail: &[u8]) -> NonZeroU64 {
    NonZeroU64::MIN | leading(tail)
}

impl Head {
    pub(super) fn new(record: &Record, length: u64, body_key: secret::Key) -> Self {
        let mut headers = Vec::new();
        for (name, value) in record.stored.fields() {
            for part in [name.as_ref(), &b":"[..], value.as_bytes(), b"\n"] {
                headers.extend_from_slice(part);
            }
        }
        Self {
            body_key,
            serial: record.serial,
            length,
            status: record.stored.status().as_u16(),
            headers: headers.into(),
            selector: Bytes::copy_from_slice(&record.selector),
            freshness: *record.stored.freshness(),
            purge: record.purge,
        }
    }

    /// The head and the trailer, of exactly `size` bytes if that is given. `None` if it cannot fit.
    pub(super) fn seal(&self, keys: &DiskKeys, key: &Key, size: Option<usize>) -> Option<Vec<u8>> {
        let mut plain = FORMAT.encode(self);
        // This byte marks where the padding starts.
        plain.push(1);
        let room = match size {
            Some(size) => size.checked_sub(SEAL + TRAILER)?,
            None => (plain.len() + HEAD_SLACK).next_power_of_two().max(1024),
        };
        if plain.len() > room || room + SEAL > MAX_HEAD {
            return None;
        }
        plain.resize(room, 0);
        let mut tail = keys.heads.encrypt(&keys.context(key), &plain);
        tail.extend(u32::try_from(tail.len()).ok()?.to_be_bytes());
        Some(tail)
    }

    /// Nothing is parsed before it has been authenticated.
    pub(super) fn open(tail: &[u8], keys: &DiskKeys, key: &Key) -> Option<Self> {
        let (sealed, _) = tail.split_last_chunk::<TRAILER>()?;
        let plain = keys.heads.decrypt(&keys.context(key), sealed).ok()?;
        let end = plain.expose().iter().rposition(|&byte| byte != 0)?;
        FORMAT.decode(&plain.expose()[..end]).ok()
    }

    pub(super) fn record(&self, keys: &DiskKeys, key: &Key, options: &Options) -> Option<Record> {
        let mut headers = HeaderMap::with_capacity(12);
        for line in self.headers.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()) {
            let colon = line.iter().position(|&byte| byte == b':')?;
            let value = HeaderValue::from_maybe_shared(self.headers.slice_ref(&line[colon + 1..]));
            headers.try_append(HeaderName::from_bytes(&line[..colon]).ok()?, value.ok()?).ok()?;
        }
        let status = StatusCode::from_u16(self.status).ok()?;
        Some(Record {
            space: keys.space,
            key: key.clone(),
            selector: self.selector[..].into(),
            // The headers have their Date, so the time goes unused.
            stored: Stored::new(
                status,
                &headers,
                Some(self.length),
                self.freshness,
                options,
                Time::EPOCH,
            ),
            serial: self.serial,
            purge: self.purge,
            cleared: AtomicU64::new(0),
        })
    }
}

impl Cipher {
    pub(super) fn new(key: &secret::Key) -> Self {
        Self(LessSafeKey::new(
            UnboundKey::new(&AES_256_GCM, key.expose()).expect("a key has 32 bytes"),
        ))
    }

    pub(super) fn seal(&self, number: u64, chunk: &mut Vec<u8>) {
        let sealed = self.0.seal_in_place_append_tag(nonce(number), Aad::empty(), chunk);
        sealed.expect("a chunk is within the cipher's limit");
    }

    /// Leaves the plaintext at the start of `chunk`, and returns its length.
    pub(super) fn open(&self, number: u64, chunk: &mut [u8]) -> Option<usize> {
        self.0.open_in_place(nonce(number), Aad::empty(), chunk).ok().map(|plain| plain.len())
    }
}

fn nonce(number: u64) -> Nonce {
    let mut nonce = [0; NONCE_LEN];
    nonce[4..].copy_from_slice(&number.to_be_bytes());
    Nonce::assume_unique_for_key(nonce)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padding_hides_the_length_and_costs_at_most_an_eighth() {
        assert_eq!([0, 1, 2048, 2049].map(padded), [2048, 2048, 2048, 4096]);
        assert_eq!([98_305, 102_400, 106_496].map(padded), [106_496; 3]);
        for length in (14..40).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]) {
            assert!((length..=length + length / 8 + 1).contains(&padded(length)));
        }
    }
}
