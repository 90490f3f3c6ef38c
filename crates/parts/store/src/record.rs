//! What is known about a stored reply, apart from its body.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use bytes::Bytes;
use cache::{Key, Stored};
use http::HeaderMap;
use secret::Digest;

use crate::delivery::Content;
use crate::tier::Id;

/// What an entry costs beside its text: its structures, its slots in the tier's trees, and the
/// allocator's own bytes for each.
const ENTRY_OVERHEAD: usize = 768;
/// The same for one header, whose name may have an allocation of its own.
const FIELD_OVERHEAD: usize = 88;

pub(crate) struct Record {
    /// The site, its key and its rules.
    pub(crate) space: Digest,
    pub(crate) key: Key,
    /// The request's values of the headers that the reply varies on.
    pub(crate) selector: Box<[u8]>,
    pub(crate) stored: Stored,
    /// Random, and the same for as long as the body is: a 304 keeps it.
    pub(crate) serial: u64,
    /// The site's purge number when the origin was asked.
    pub(crate) purge: u64,
    /// The edition of the purge log in which nothing was last found against it.
    pub(crate) cleared: AtomicU64,
}

/// An object in the memory tier.
pub(crate) struct Entry {
    pub(crate) record: Arc<Record>,
    pub(crate) body: Bytes,
    /// Its place in the disk tier, if there is one.
    pub(crate) on_disk: Option<Id>,
}

/// A reply that can answer a request, wherever its body is.
pub(crate) struct Found {
    pub(crate) record: Arc<Record>,
    pub(crate) content: Content,
}

impl Record {
    pub(crate) fn matches(&self, space: &Digest, key: &Key, request: &HeaderMap) -> bool {
        self.space == *space
            && self.key == *key
            && *self.selector == *self.stored.vary().select(request)
    }

    pub(crate) fn with_length(self: &Arc<Self>, length: u64) -> Arc<Self> {
        if self.stored.length() == Some(length) {
            return self.clone();
        }
        Arc::new(Self {
            key: self.key.clone(),
            selector: self.selector.clone(),
            stored: self.stored.with_length(length),
            cleared: AtomicU64::new(0),
            ..**self
        })
    }

    /// The memory that it takes as an entry with a body of this size.
    pub(crate) fn weight(&self, body: usize) -> u64 {
        let fields = self.stored.fields();
        let fields = fields.map(|(name, value)| FIELD_OVERHEAD + name.as_str().len() + value.len());
        let vary = self.stored.vary().names().len() * FIELD_OVERHEAD + self.selector.len();
        let key = self.key.url().len() + self.key.form().len();
        (ENTRY_OVERHEAD + key + vary + fields.sum::<usize>() + body) as u64
    }
}
