//! The writing end of one stream.

use bytes::Bytes;
use secret::{Key, NotAuthentic, Recipient};

use crate::{BODY, Block, Body};

#[derive(Debug)]
pub struct Writer {
    stream: Recipient,
    key: Key,
    next: u64,
}

/// A block's plaintext is a multiple of this.
const STEP: usize = 1024;
/// Padding this long or longer has a length prefix of one size.
const LEAST_PADDING: usize = 256;

impl Writer {
    /// `site` is a secret that the owner shares with those who may write.
    pub fn new(owner: &Recipient, site: &Key) -> Result<Self, NotAuthentic> {
        let (key, stream) = owner.encapsulate(site)?;
        Ok(Self { stream, key, next: 0 })
    }

    /// `dropped` counts the lines that were lost since the last block.
    pub fn seal(&mut self, lines: Vec<u8>, dropped: u64) -> Block {
        let zeros = |count| Bytes::from(vec![0; count]);
        let mut body = Body { lines: lines.into(), dropped, padding: zeros(LEAST_PADDING) };
        let least = BODY.encode(&body).len();
        body.padding = zeros(LEAST_PADDING + least.next_multiple_of(STEP) - least);
        let number = self.next;
        self.next += 1;
        let ciphertext = self.key.encrypt(&number.to_be_bytes(), &BODY.encode(&body)).into();
        Block { stream: self.stream, number, ciphertext }
    }
}
