//! The log that replicas share through etcd.
//!
//! Each entry is one [`Batch`], cut into pieces that fit etcd's requests. A single key, the head,
//! lists the entries since the last snapshot, and a compare-and-swap on it commits one. So a push
//! of any size is atomic, and all replicas apply the same batches in the same order to their own
//! embedded stores. etcd sees only what those stores hold: ciphertext and the operator's own data.

mod gateway;

use std::fmt;

use clock::Clock;
use gateway::Gateway;
use notation::{Format, FormatError};
use secret::{Certificate, Digest};
use serde::{Deserialize, Serialize};
use site::{OriginUrl, SiteKey};

use crate::store::{Batch, Position};

/// From the operator, whose etcd it is: TLS here protects their cluster, and no owner's secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EtcdSettings {
    pub endpoints: Vec<OriginUrl>,
    /// Goes in front of every key, so that fleets can share a cluster.
    pub prefix: String,
    pub ca: Vec<Certificate>,
    pub chain: Vec<Certificate>,
    pub key: Option<SiteKey>,
}

pub(crate) struct Etcd {
    gateway: Gateway,
    prefix: String,
}

/// The head as it was last read.
#[derive(Debug, Default)]
pub(crate) struct Head {
    /// The first is a snapshot. Empty while etcd holds nothing.
    entries: Vec<Entry>,
    revision: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) position: Position,
    bytes: usize,
    digest: Digest,
}

#[derive(Debug, thiserror::Error)]
pub enum EtcdError {
    #[error("cannot reach etcd: {0}")]
    Unreachable(String),
    #[error("etcd's certificates cannot be used: {0}")]
    Tls(String),
    #[error("an entry in etcd is missing or damaged")]
    Damaged,
    #[error(transparent)]
    Format(#[from] FormatError),
    #[error("etcd holds another fleet's state; use another prefix, or an empty state folder")]
    Foreign,
    #[error("etcd was put back to an older state than change {0}, which this replica has seen")]
    Older(u64),
}

const HEAD: Format = Format::new("head of the log in etcd", 1);
const BATCH: Format = Format::new("entry of the log in etcd", 1);
/// etcd takes requests of up to 1.5 MiB.
const PIECE: usize = 512 << 10;
const MAX_ENTRY: usize = 1 << 30;
const MAX_ENTRIES: usize = 256;
const LEAST_BYTES_FOR_SNAPSHOT: usize = 16 << 20;

impl Etcd {
    pub(crate) fn new(settings: &EtcdSettings, clock: &Clock) -> Result<Self, EtcdError> {
        Ok(Self { gateway: Gateway::new(settings, clock)?, prefix: settings.prefix.clone() })
    }

    pub(crate) async fn head(&mut self) -> Result<Head, EtcdError> {
        Ok(match self.gateway.get(&format!("{}/head", self.prefix)).await? {
            Some((bytes, revision)) => {
                Head { entries: HEAD.decode(&bytes)?, revision: Some(revision) }
            }
            None => Head::default(),
        })
    }

    /// Fails if a snapshot has replaced the entry meanwhile. The next head then leads past it.
    pub(crate) async fn read(&mut self, entry: &Entry) -> Result<Batch, EtcdError> {
        let mut bytes = Vec::new();
        for index in 0..entry.bytes.min(MAX_ENTRY).div_ceil(PIECE) {
            let piece = self.gateway.get(&format!("{}/{index}", self.folder(entry))).await?;
            bytes.extend(piece.ok_or(EtcdError::Damaged)?.0);
        }
        if Digest::of(&bytes) != entry.digest {
            return Err(EtcdError::Damaged);
        }
        Ok(BATCH.decode(&bytes)?)
    }

    /// Returns `false` if another replica got there first.
    pub(crate) async fn append(
        &mut self,
        head: &Head,
        position: Position,
        batch: &Batch,
    ) -> Result<bool, EtcdError> {
        let bytes = BATCH.encode(batch);
        let entry = Entry { position, bytes: bytes.len(), digest: Digest::of(&bytes) };
        for (index, piece) in bytes.chunks(PIECE).enumerate() {
            self.gateway.put(&format!("{}/{index}", self.folder(&entry)), piece).await?;
        }
        let (dropped, kept) =
            head.entries.split_at(if batch.is_whole() { head.entries.len() } else { 0 });
        let (key, new) = (format!("{}/head", self.prefix), HEAD.encode(&[kept, &[entry]].concat()));
        let won = self.gateway.swap(&key, head.revision.as_deref(), &new).await? || {
            let now = self.head().await?.entries;
            // Behind a later snapshot there is no telling, and nothing may be deleted.
            if now.first().is_some_and(|first| first.position.number > position.number) {
                return Err(EtcdError::Unreachable("the reply to a write was lost".into()));
            }
            now.iter().any(|written| written.position == position)
        };
        for unused in if won { dropped } else { std::slice::from_ref(&entry) } {
            if self.gateway.delete(&self.folder(unused)).await.is_err() {
                break;
            }
        }
        Ok(won)
    }

    fn folder(&self, entry: &Entry) -> String {
        format!("{}/log/{}-{:016x}", self.prefix, entry.position.number, entry.position.mark)
    }
}

impl Head {
    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Whether the next entry should be a snapshot, to keep the log short.
    pub(crate) fn is_long(&self) -> bool {
        let Some((snapshot, rest)) = self.entries.split_first() else { return false };
        let bytes = rest.iter().fold(0usize, |sum, entry| sum.saturating_add(entry.bytes));
        rest.len() >= MAX_ENTRIES || bytes > snapshot.bytes.max(LEAST_BYTES_FOR_SNAPSHOT)
    }

    /// What a replica at `own` has yet to apply.
    pub(crate) fn after(&self, own: Position) -> Result<&[Entry], EtcdError> {
        let Some(first) = self.entries.first().map(|entry| entry.position) else { return Ok(&[]) };
        if own.number > 0 && first.lineage != own.lineage {
            return Err(EtcdError::Foreign);
        }
        if own.number < first.number {
            return Ok(&self.entries);
        }
        let at = self.entries.iter().position(|entry| entry.position == own);
        at.map(|at| &self.entries[at + 1..]).ok_or(EtcdError::Older(own.number))
    }
}

impl fmt::Debug for Etcd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Etcd").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_follows_only_a_log_that_continues_what_it_has_seen() {
        let first = Position::default().next();
        let (second, fork) = (first.next(), first.next());
        let head = |positions: &[Position]| {
            let entry = |&position| Entry { position, bytes: 0, digest: Digest::of(b"") };
            Head { entries: positions.iter().map(entry).collect(), revision: None }
        };
        let todo = |log: &[Position], own| head(log).after(own).map(<[Entry]>::len);
        assert_eq!(todo(&[first, second], Position::default()).unwrap(), 2);
        assert_eq!(todo(&[first, second], first).unwrap(), 1);
        assert_eq!(todo(&[second.next()], first).unwrap(), 1);
        assert!(matches!(todo(&[first], second), Err(EtcdError::Older(2))));
        assert!(matches!(todo(&[first, fork, fork.next()], second), Err(EtcdError::Older(2))));
        assert!(matches!(todo(&[Position::default().next()], first), Err(EtcdError::Foreign)));
    }
}
