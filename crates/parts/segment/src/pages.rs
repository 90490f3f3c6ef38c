//! Encrypted pages in the host's memory.
//!
//! Each page has two slots, and a writer fills the one that is not current, so its death spoils
//! nothing. A slot is a nonce, a tag and the page under AES-256-GCM, bound to its number. Slots are
//! copied by system call and not mapped, so a host that cuts them short causes no SIGBUS.

use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use secret::Key;

use crate::PAGE;
use crate::error::{Error, Result};
use crate::protocol::SEAL;

pub(crate) struct HostPages {
    file: File,
    key: LessSafeKey,
}

/// A slot, 0 or 1, then its nonce and its tag.
pub(crate) type Seal = [u8; SEAL];

const NONCE: usize = 12;
const HEADER: usize = SEAL - 1;
const SLOT: usize = HEADER + PAGE;

impl HostPages {
    pub(crate) fn new(file: OwnedFd, key: &Key) -> Self {
        let key = UnboundKey::new(&AES_256_GCM, key.expose()).expect("a key has 32 bytes");
        Self { file: file.into(), key: LessSafeKey::new(key) }
    }

    pub(crate) fn write(
        &self,
        page: usize,
        slot: u8,
        nonce: [u8; NONCE],
        bytes: &[u8],
    ) -> Result<Seal> {
        let mut sealed = [0; SLOT];
        let (header, body) = sealed.split_at_mut(HEADER);
        body.copy_from_slice(bytes);
        let tag = self.key.seal_in_place_separate_tag(Nonce::from(&nonce), context(page), body);
        header[..NONCE].copy_from_slice(&nonce);
        header[NONCE..].copy_from_slice(tag.expect("a page is within the cipher's limit").as_ref());
        let mut seal = [slot; SEAL];
        seal[1..].copy_from_slice(header);
        self.file.write_all_at(&sealed, offset(page, slot))?;
        Ok(seal)
    }

    /// With no `latest`, any version of this page passes.
    pub(crate) fn read(
        &self,
        page: usize,
        slot: u8,
        latest: Option<&Seal>,
        into: &mut [u8],
    ) -> Result {
        let mut sealed = [0; SLOT];
        match self.file.read_exact_at(&mut sealed, offset(page, slot)) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Err(Error::Tampered),
            read => read?,
        }
        let (header, body) = sealed.split_at(HEADER);
        let (nonce, tag) = latest.map_or(header, |seal| &seal[1..]).split_at(NONCE);
        Nonce::try_assume_unique_for_key(nonce)
            .and_then(|nonce| self.key.open_separate_gather(nonce, context(page), body, tag, into))
            .map_err(|_| Error::Tampered)
    }
}

fn context(page: usize) -> Aad<[u8; 8]> {
    Aad::from((page as u64).to_be_bytes())
}

fn offset(page: usize, slot: u8) -> u64 {
    (2 * page as u64 + u64::from(slot & 1)) * SLOT as u64
}
