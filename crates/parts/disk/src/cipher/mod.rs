//! What each protection does to a block. The tree and the log are always authenticated, which is
//! also how a torn write is told from a whole one.

mod xts;

use std::fmt;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use secret::{Digest, Key};
use xts::Xts;

use crate::{Error, Label, Protection, Result};

pub(crate) enum Cipher {
    Keyed(Box<Keyed>),
    /// An image has no secret, so its seals are SHA-256, cut to 224 bits.
    Hashed,
}

pub(crate) struct Keyed {
    gcm: LessSafeKey,
    data: Data,
    /// Starts at a random value each time that a volume opens. Nothing that is stored has a say in
    /// it, so neither a crash nor a rollback can bring a nonce back.
    nonce: u128,
}

enum Data {
    Authenticated,
    Encrypted(Xts),
    Plain,
}

/// What it takes to check one block: a nonce and a tag, or a hash.
pub(crate) type Seal = [u8; SEAL];
pub(crate) const SEAL: usize = 28;

/// Where a block belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Place {
    /// 0 for data, and from 1 up for the nodes of the tree.
    pub(crate) level: u8,
    pub(crate) index: u32,
}

impl Cipher {
    pub(crate) fn new(key: &Key, label: &Label) -> Self {
        let derive = |purpose: &[u8]| key.derive("phoenix volume", &[&label.encode(), purpose]);
        let data = match label.protection {
            Protection::Vericrypt | Protection::Verity => Data::Authenticated,
            Protection::Crypt => Data::Encrypted(Xts::new(&derive(b"data"), &derive(b"tweak"))),
            Protection::Plain => Data::Plain,
        };
        let key = UnboundKey::new(&AES_256_GCM, derive(b"seal").expose());
        let gcm = LessSafeKey::new(key.expect("a key has 32 bytes"));
        Self::Keyed(Box::new(Keyed { gcm, data, nonce: u128::from_le_bytes(secret::random()) }))
    }

    /// Fills `stored`. Data that reads will not check gets a seal only if it is to be `checked`
    /// after a crash.
    pub(crate) fn seal(
        &mut self,
        place: Place,
        plain: &[u8],
        stored: &mut [u8],
        checked: bool,
    ) -> Seal {
        let Self::Keyed(keyed) = self else {
            stored.copy_from_slice(plain);
            return hash(&place.context(), plain);
        };
        match (place.level, &keyed.data) {
            (0, Data::Plain) => stored.copy_from_slice(plain),
            (0, Data::Encrypted(xts)) => {
                stored.copy_from_slice(plain);
                xts.encrypt(place.index, stored);
            }
            _ => return keyed.encrypt(&place.context(), plain, stored),
        }
        if checked { keyed.encrypt(stored, &[], &mut []) } else { [0; SEAL] }
    }

    pub(crate) fn open(&self, place: Place, seal: &Seal, block: &mut [u8]) -> Result<()> {
        match (place.level, self.data()) {
            (0, Data::Plain) => {}
            (0, Data::Encrypted(xts)) => xts.decrypt(place.index, block),
            _ => self.open_record(&place.context(), seal, block)?,
        }
        Ok(())
    }

    /// Whether all of a block of data reached the disk.
    pub(crate) fn is_whole(&self, place: Place, seal: &Seal, block: &mut [u8]) -> bool {
        match self.data() {
            Data::Authenticated => self.open(place, seal, block).is_ok(),
            _ => *seal == [0; SEAL] || self.open_record(block, seal, &mut []).is_ok(),
        }
    }

    pub(crate) fn seal_record(&mut self, context: &[u8], plain: &[u8], stored: &mut [u8]) -> Seal {
        match self {
            Self::Keyed(keyed) => keyed.encrypt(context, plain, stored),
            Self::Hashed => {
                stored.copy_from_slice(plain);
                hash(context, plain)
            }
        }
    }

    pub(crate) fn open_record(&self, context: &[u8], seal: &Seal, body: &mut [u8]) -> Result<()> {
        let authentic = match self {
            Self::Keyed(keyed) => {
                let (nonce, tag) = seal.split_first_chunk::<NONCE_LEN>().ok_or(Error::Damaged)?;
                let (nonce, context) = (Nonce::from(nonce), Aad::from(context));
                keyed.gcm.open_in_place_separate_tag(nonce, context, tag, body).is_ok()
            }
            Self::Hashed => hash(context, body) == *seal,
        };
        if authentic { Ok(()) } else { Err(Error::Damaged) }
    }

    fn data(&self) -> &Data {
        match self {
            Self::Keyed(keyed) => &keyed.data,
            Self::Hashed => &Data::Authenticated,
        }
    }
}

impl Keyed {
    fn encrypt(&mut self, context: &[u8], plain: &[u8], stored: &mut [u8]) -> Seal {
        self.nonce = self.nonce.wrapping_add(1);
        let mut seal = [0; SEAL];
        let (nonce, tag) = seal.split_first_chunk_mut::<NONCE_LEN>().expect("a seal has room");
        nonce.copy_from_slice(&self.nonce.to_le_bytes()[..NONCE_LEN]);
        let (nonce, context) = (Nonce::from(&*nonce), Aad::from(context));
        let sealed = self.gcm.seal_out_of_place_scatter(nonce, context, plain, stored, &[], tag);
        sealed.expect("the buffers have the same length");
        seal
    }
}

impl Place {
    pub(crate) fn data(index: u32) -> Self {
        Self { level: 0, index }
    }

    fn context(self) -> [u8; 5] {
        let [a, b, c, d] = self.index.to_le_bytes();
        [self.level, a, b, c, d]
    }
}

fn hash(context: &[u8], bytes: &[u8]) -> Seal {
    let digest = Digest::of_parts("phoenix image block", &[context, bytes]);
    *digest.0.first_chunk().expect("a digest is longer than a seal")
}

impl fmt::Debug for Cipher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Cipher(..)")
    }
}
