//! File names. They are keyed hashes, from which the host learns only which files belong to one
//! site, which to one URL, and which vary on the same headers.

use std::fmt;

use aws_lc_rs::hmac::{self, HMAC_SHA256};
use cache::{Key, Vary};
use secret::Digest;

use crate::record::Record;
use crate::site::{half, leading};
use crate::tier::Id;

pub(super) const UNFINISHED: &str = "unfinished-";

/// One site's keys for the disk.
#[derive(Clone)]
pub(crate) struct DiskKeys {
    names: hmac::Key,
    pub(super) heads: secret::Key,
    pub(super) space: Digest,
    pub(super) site: u64,
}

/// Written as 64 hexadecimal digits.
#[derive(Clone, Copy)]
pub(super) struct Name {
    pub(super) site: u64,
    pub(super) id: Id,
}

impl DiskKeys {
    pub(crate) fn new(key: &secret::Key, space: Digest, site: u64) -> Self {
        let names = hmac::Key::new(HMAC_SHA256, key.derive("phoenix cache names", &[]).expose());
        Self { names, heads: key.derive("phoenix cache heads", &[]), space, site }
    }

    pub(crate) fn id(&self, record: &Record) -> Id {
        self.name(record).id
    }

    pub(super) fn name(&self, record: &Record) -> Name {
        let plain = self.plain(self.url(record.key.url()), &record.key);
        self.variant(plain, record.stored.vary(), &record.selector)
    }

    pub(super) fn url(&self, url: &[u8]) -> u64 {
        self.hash(&[b"u", url])
    }

    /// The name of a reply that does not vary.
    pub(super) fn plain(&self, url: u64, key: &Key) -> Name {
        let form = half(self.hash(&[b"f", &url.to_be_bytes(), &self.space.0, key.form()]));
        Name { site: self.site, id: Id { url, form, vary: 0, variant: 0 } }
    }

    pub(super) fn variant(&self, plain: Name, vary: &Vary, selector: &[u8]) -> Name {
        if vary.names().is_empty() {
            return plain;
        }
        let names: Vec<&str> = vary.names().iter().map(|name| name.as_str()).collect();
        let vary = half(self.hash(&[b"n", names.join(",").as_bytes()])) | 1;
        let variant = self.hash(&[b"v", &plain.id.fingerprint().to_be_bytes(), selector]);
        Name { id: Id { vary, variant, ..plain.id }, ..plain }
    }

    /// What a head is bound to, so that it opens for no other site, rules, URL or form.
    pub(super) fn context(&self, key: &Key) -> Vec<u8> {
        [&self.space.0[..], &(key.url().len() as u64).to_be_bytes(), key.url(), key.form()].concat()
    }

    /// All parts but the last have a fixed size.
    fn hash(&self, parts: &[&[u8]]) -> u64 {
        leading(hmac::sign(&self.names, &parts.concat()).as_ref())
    }
}

impl Name {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let long = |at: usize| u64::from_str_radix(text.get(at..at + 16)?, 16).ok();
        let short = |at: usize| u32::from_str_radix(text.get(at..at + 8)?, 16).ok();
        let id = Id { url: long(16)?, form: short(32)?, vary: short(40)?, variant: long(48)? };
        Some(Self { site: long(0)?, id }).filter(|name| name.to_string() == text)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { site, id: Id { url, form, vary, variant } } = self;
        write!(f, "{site:016x}{url:016x}{form:08x}{vary:08x}{variant:016x}")
    }
}
