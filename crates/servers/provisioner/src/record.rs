//! What the store holds for a site, and how it is encrypted.

use std::sync::Arc;

use bytes::Bytes;
use notation::{Format, FormatError};
use protocol::feed::Purges;
use secret::{Digest, Key, PublicKey, Secret};
use serde::{Deserialize, Serialize};
use site::{File, SignedSite, SiteId, SiteKey};

/// The part in the clear: enough to answer an owner, and to keep files, when no key is at hand.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Row {
    pub(crate) owner: PublicKey,
    pub(crate) version: u64,
    /// The [`file_name`]s that the site needs.
    pub(crate) files: Vec<Digest>,
    /// A [`Record`] under the record key. A removed site has none, and keeps only its version.
    pub(crate) record: Option<Bytes>,
    /// The record key, sealed. It is only a shortcut: the owner can derive the key again.
    pub(crate) seal: Option<Bytes>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) site: SignedSite,
    pub(crate) keys: Vec<SiteKey>,
    #[serde(with = "secret::exposed")]
    pub(crate) file_key: Key,
}

/// It has a row of its own, because it changes far more often than the site.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct PurgeRecord {
    pub(crate) purges: Arc<Purges>,
    pub(crate) delegates: Vec<PublicKey>,
}

const PURGES: Format = Format::new("site's purge log", 1);
const ROW: Format = Format::new("provisioner's store", 1);
const RECORD: Format = Format::new("site's record", 1);
const FILE: Format = Format::new("site's file", 1);

impl Row {
    pub(crate) fn encode(&self) -> Vec<u8> {
        ROW.encode(self)
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        ROW.decode(bytes)
    }

    /// The record and its key, if the seal still opens.
    pub(crate) fn unseal(&self, id: SiteId, sealing_key: &Key) -> Option<(Record, Key)> {
        let record_key = tee::unseal(sealing_key, &seal_purpose(id), self.seal.as_ref()?).ok()?;
        let record_key = Key::try_from(record_key).ok()?;
        let record =
            encryption_key(&record_key).decrypt(id.as_bytes(), self.record.as_ref()?).ok()?;
        Some((RECORD.decode(record.expose()).ok()?, record_key))
    }
}

impl Record {
    pub(crate) fn encrypt(&self, id: SiteId, record_key: &Key) -> Bytes {
        // Room for all of it, so that growing the buffer leaves no copy of a key behind.
        let mut plain = Vec::with_capacity(self.site.size() + 4096 * (1 + self.keys.len()));
        RECORD.encode_into(self, &mut plain);
        encryption_key(record_key).encrypt(id.as_bytes(), Secret::new(plain).expose()).into()
    }
}

impl PurgeRecord {
    pub(crate) fn encrypt(&self, id: SiteId, record_key: &Key) -> Vec<u8> {
        let key = record_key.derive("phoenix purges", &[]);
        [&[PURGES.version()][..], &key.encrypt(id.as_bytes(), &PURGES.encode(self))].concat()
    }

    pub(crate) fn decrypt(id: SiteId, record_key: &Key, stored: &[u8]) -> Option<Self> {
        let key = record_key.derive("phoenix purges", &[]);
        PURGES.decode(key.decrypt(id.as_bytes(), PURGES.body(stored).ok()?).ok()?.expose()).ok()
    }
}

pub(crate) fn seal(id: SiteId, record_key: &Key, sealing_key: &Key) -> Bytes {
    tee::seal(sealing_key, &seal_purpose(id), record_key.expose()).into()
}

fn seal_purpose(id: SiteId) -> String {
    format!("record key {}", id.0)
}

fn encryption_key(record_key: &Key) -> Key {
    record_key.derive("phoenix record", &[])
}

/// A file's plain hash would tell the host which public rule set a site uses.
pub(crate) fn file_name(file_key: &Key, digest: &Digest) -> Digest {
    Digest::of(file_key.derive("phoenix file name", &[&digest.0]).expose())
}

pub(crate) fn encrypt_file(file_key: &Key, file: &File) -> Vec<u8> {
    let key = file_key.derive("phoenix file", &[]);
    [&[FILE.version()][..], &key.encrypt(&file.digest().0, file.bytes())].concat()
}

pub(crate) fn decrypt_file(file_key: &Key, digest: &Digest, stored: &[u8]) -> Option<File> {
    let key = file_key.derive("phoenix file", &[]);
    let plain = key.decrypt(&digest.0, FILE.body(stored).ok()?).ok()?;
    Some(Bytes::copy_from_slice(plain.expose()).into())
}
