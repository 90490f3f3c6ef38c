//! The embedded store: named tables of opaque bytes, changed in durable transactions.
//!
//! It lives on the host's disk, so it is given nothing secret and believed about nothing.

use std::collections::HashSet;
use std::fmt;
use std::path::Path;

use bytes::Bytes;
use notation::{Format, FormatError};
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, TableError};
use serde::{Deserialize, Serialize};

pub(crate) struct Store(Database);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Table {
    /// The replica's sealed identity and keys of deposits, and its [`Position`].
    Own,
    /// The replica's sealed copies of the sites' keys.
    Seals,
    Logs,
    Sites,
    Annexes,
    Managed,
    Files,
    Fleet,
    Deposits,
    Marks,
}

/// Writes that happen together or not at all.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Batch {
    /// `None` deletes.
    writes: Vec<(Table, Bytes, Option<Bytes>)>,
    /// It is a snapshot: whatever it does not write is gone from the shared tables.
    whole: bool,
}

/// How far a replica has come in the history of changes that all replicas share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Position {
    /// Random, and the same for all of one history.
    pub(crate) lineage: u64,
    pub(crate) number: u64,
    /// Random, to tell apart two changes that had the same number.
    pub(crate) mark: u64,
}

const POSITION: Format = Format::new("provisioner's position", 1);
const POSITION_KEY: &[u8] = b"position";
const SHARED: [Table; 7] = [
    Table::Sites,
    Table::Annexes,
    Table::Managed,
    Table::Files,
    Table::Fleet,
    Table::Deposits,
    Table::Marks,
];

#[derive(Debug, thiserror::Error)]
#[error("the provisioner's store failed: {0}")]
pub struct StoreError(#[from] redb::Error);

const CACHE_BYTES: usize = 8 << 20;

impl Store {
    pub(crate) fn open(file: &Path) -> Result<Self, StoreError> {
        let database = Database::builder().set_cache_size(CACHE_BYTES).create(file);
        Ok(Self(database.map_err(redb::Error::from)?))
    }

    pub(crate) fn get(&self, table: Table, key: &[u8]) -> Result<Option<Vec<u8>>, StoreError> {
        self.read(table, |rows| Ok(rows.get(key)?.map(|value| value.value().to_vec())))
    }

    /// Calls `visit` with each key from `start` on, and its value, for as long as it returns true.
    pub(crate) fn scan(
        &self,
        table: Table,
        start: &[u8],
        mut visit: impl FnMut(&[u8], &[u8]) -> bool,
    ) -> Result<(), StoreError> {
        self.read(table, |rows| {
            for row in rows.range(start..)? {
                let (key, value) = row?;
                if !visit(key.value(), value.value()) {
                    break;
                }
            }
            Ok(())
        })
    }

    pub(crate) fn keys(&self, table: Table) -> Result<Vec<Bytes>, StoreError> {
        let mut keys = Vec::new();
        self.scan(table, &[], |key, _| {
            keys.push(Bytes::copy_from_slice(key));
            true
        })?;
        Ok(keys)
    }

    pub(crate) fn position(&self) -> Result<Result<Position, FormatError>, StoreError> {
        let stored = self.get(Table::Own, POSITION_KEY)?;
        Ok(stored.map_or(Ok(Position::default()), |stored| POSITION.decode(&stored)))
    }

    pub(crate) fn snapshot(&self) -> Result<Batch, StoreError> {
        let mut batch = Batch::default().into_whole();
        for table in SHARED {
            self.scan(table, &[], |key, value| {
                batch.put(table, key, value.to_vec());
                true
            })?;
        }
        Ok(batch)
    }

    /// Spells out the deletions that a snapshot implies.
    pub(crate) fn complete(&self, batch: &mut Batch) -> Result<(), StoreError> {
        if std::mem::take(&mut batch.whole) {
            let written: HashSet<_> =
                batch.writes.iter().map(|(table, key, _)| (*table, key.clone())).collect();
            for table in SHARED {
                let gone = self
                    .keys(table)?
                    .into_iter()
                    .filter(|key| !written.contains(&(table, key.clone())));
                gone.for_each(|key| batch.delete(table, &key));
            }
        }
        Ok(())
    }

    /// Returns once the batch is on the disk.
    pub(crate) fn commit(&self, batch: Batch) -> Result<(), StoreError> {
        if batch.is_empty() {
            return Ok(());
        }
        let write = || {
            let transaction = self.0.begin_write()?;
            for (table, key, value) in &batch.writes {
                let mut rows = transaction.open_table(table.definition())?;
                match value {
                    Some(value) => rows.insert(&key[..], &value[..])?,
                    None => rows.remove(&key[..])?,
                };
            }
            Ok(transaction.commit()?)
        };
        write().map_err(StoreError)
    }

    fn read<T: Default>(
        &self,
        table: Table,
        look: impl FnOnce(Rows) -> Result<T, redb::Error>,
    ) -> Result<T, StoreError> {
        let transaction = self.0.begin_read().map_err(redb::Error::from)?;
        match transaction.open_table(table.definition()) {
            Ok(rows) => Ok(look(rows)?),
            Err(TableError::TableDoesNotExist(_)) => Ok(T::default()),
            Err(error) => Err(StoreError(error.into())),
        }
    }
}

type Rows = redb::ReadOnlyTable<&'static [u8], &'static [u8]>;

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Store")
    }
}

impl Position {
    pub(crate) fn next(self) -> Self {
        let random = || u64::from_be_bytes(secret::random());
        let lineage = if self.number == 0 { random() } else { self.lineage };
        Self { lineage, number: self.number.saturating_add(1), mark: random() }
    }
}

impl Table {
    /// Whether all replicas have the same rows in it.
    pub(crate) fn is_shared(self) -> bool {
        SHARED.contains(&self)
    }

    fn definition(self) -> TableDefinition<'static, &'static [u8], &'static [u8]> {
        TableDefinition::new(match self {
            Self::Own => "own",
            Self::Sites => "sites",
            Self::Files => "files",
            Self::Seals => "seals",
            Self::Annexes => "annexes",
            Self::Managed => "managed",
            Self::Fleet => "fleet",
            Self::Logs => "logs",
            Self::Deposits => "deposits",
            Self::Marks => "marks",
        })
    }
}

impl Batch {
    pub(crate) fn put(&mut self, table: Table, key: &[u8], value: Vec<u8>) {
        self.writes.push((table, Bytes::copy_from_slice(key), Some(value.into())));
    }

    pub(crate) fn delete(&mut self, table: Table, key: &[u8]) {
        self.writes.push((table, Bytes::copy_from_slice(key), None));
    }

    pub(crate) fn set_position(&mut self, position: Position) {
        self.put(Table::Own, POSITION_KEY, POSITION.encode(&position));
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = (Table, &[u8])> {
        self.writes.iter().map(|(table, key, _)| (*table, &key[..]))
    }

    pub(crate) fn retain(&mut self, keep: impl Fn(Table, &[u8], Option<&[u8]>) -> bool) {
        self.writes.retain(|(table, key, value)| keep(*table, key, value.as_deref()));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.writes.is_empty()
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.whole
    }

    pub(crate) fn into_whole(self) -> Self {
        Self { whole: true, ..self }
    }
}
