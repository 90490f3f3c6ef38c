//! What the store holds for a site, and how it is encrypted.

use std::sync::Arc;

use bytes::Bytes;
use notation::Format;
use protocol::feed::Purges;
use secret::{Digest, Key, PublicKey, Secret};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use site::{File, KeyId, SignedSite, SiteId, SiteKey};

/// The part in the clear: enough to answer an owner, and to keep files, when no key is at hand.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Row {
    pub(crate) owner: PublicKey,
    pub(crate) version: u64,
    /// Of the record key.
    pub(crate) epoch: u64,
    /// The [`file_name`]s that the record needs.
    pub(crate) files: Vec<Digest>,
    /// The [`SiteKeys::name`] of the keys that open the site. A removed site has none.
    pub(crate) keys: Option<Digest>,
    /// A [`Record`].
    pub(crate) record: Bytes,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) site: SignedSite,
    pub(crate) keys: Vec<SiteKey>,
    /// The version before, for a rollback.
    pub(crate) previous: Option<(SignedSite, Vec<SiteKey>)>,
    #[serde(default)]
    pub(crate) acme: Option<site::acme::Keys>,
    #[serde(default)]
    pub(crate) previous_acme: Option<site::acme::Keys>,
    #[serde(with = "secret::exposed")]
    pub(crate) file_key: Key,
}

/// What changes without a push. It has a row of its own, because it changes far more often.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Annex {
    pub(crate) purges: Arc<Purges>,
    pub(crate) delegates: Vec<PublicKey>,
    /// Uploaded keys that a compromised edge may have held.
    pub(crate) exposed: Vec<KeyId>,
}

/// All that it takes to open a site. Each replica seals its own copy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SiteKeys {
    /// The owner can derive this one again.
    #[serde(with = "secret::exposed")]
    pub(crate) record: Key,
    /// Nobody but provisioners ever has this one.
    #[serde(with = "secret::exposed")]
    pub(crate) managed: Key,
}

/// One kind of encrypted value: its format, and the label of its key.
pub(crate) struct Cipher(pub(crate) Format, pub(crate) &'static str);

pub(crate) const ROW: Format = Format::new("provisioner's store", 1);
pub(crate) const RECORD: Cipher = Cipher(Format::new("site's record", 1), "phoenix record");
pub(crate) const ANNEX: Cipher = Cipher(Format::new("site's purge log", 1), "phoenix annex");
pub(crate) const MANAGED: Cipher = Cipher(Format::new("site's managed keys", 1), "phoenix managed");
const FILE: Cipher = Cipher(Format::new("site's file", 1), "phoenix file");
const KEYS: Format = Format::new("site's keys", 1);
const SEAL: &str = "site keys";

impl Cipher {
    /// `place` ties the value to its row, so that the host cannot swap two.
    pub(crate) fn encrypt(&self, key: &Key, place: &[u8], value: &impl Serialize) -> Vec<u8> {
        // Room for a usual record, so that growing the buffer leaves no copy of a key behind.
        let mut plain = Vec::with_capacity(32 << 10);
        self.0.encode_into(value, &mut plain);
        let sealed = key.derive(self.1, &[]).encrypt(place, Secret::new(plain).expose());
        [&[self.0.version()][..], &sealed].concat()
    }

    pub(crate) fn decrypt<T: DeserializeOwned>(
        &self,
        key: &Key,
        place: &[u8],
        stored: &[u8],
    ) -> Option<T> {
        let plain = key.derive(self.1, &[]).decrypt(place, self.0.body(stored).ok()?).ok()?;
        self.0.decode(plain.expose()).ok()
    }
}

impl Row {
    pub(crate) fn open(&self, id: SiteId, record_key: &Key) -> Option<Record> {
        RECORD.decrypt(record_key, id.as_bytes(), &self.record)
    }
}

impl Annex {
    /// Its epoch changes the cache's key, so nothing that a lost log had purged can be read again.
    pub(crate) fn new() -> Self {
        let purges = Purges { epoch: u64::from_be_bytes(secret::random()), ..Purges::default() };
        Self { purges: Arc::new(purges), delegates: Vec::new(), exposed: Vec::new() }
    }
}

impl SiteKeys {
    pub(crate) fn name(&self) -> Digest {
        Digest::of_parts("phoenix site keys", &[self.record.expose(), self.managed.expose()])
    }

    pub(crate) fn seal(&self, sealing_key: &Key) -> Vec<u8> {
        tee::seal(sealing_key, SEAL, Secret::new(KEYS.encode(self)).expose())
    }

    pub(crate) fn unseal(sealing_key: &Key, sealed: &[u8]) -> Option<Self> {
        KEYS.decode(tee::unseal(sealing_key, SEAL, sealed).ok()?.expose()).ok()
    }
}

/// A file's plain hash would tell the host which public rule set a site uses.
pub(crate) fn file_name(file_key: &Key, digest: &Digest) -> Digest {
    Digest::of(file_key.derive("phoenix file name", &[&digest.0]).expose())
}

pub(crate) fn encrypt_file(file_key: &Key, file: &File) -> Vec<u8> {
    FILE.encrypt(file_key, &file.digest().0, file)
}

pub(crate) fn decrypt_file(file_key: &Key, digest: &Digest, stored: &[u8]) -> Option<File> {
    FILE.decrypt(file_key, &digest.0, stored)
}
