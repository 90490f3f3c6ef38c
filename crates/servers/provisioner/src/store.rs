//! The embedded store: named tables of opaque bytes, changed in durable transactions.
//!
//! It lives on the host's disk, so it is given nothing secret and believed about nothing.

use std::fmt;
use std::path::Path;

use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, TableError};

pub(crate) struct Store(Database);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Table {
    /// The provisioner's own sealed keys.
    Own,
    Sites,
    Files,
    Purges,
    Logs,
}

/// Writes that happen together or not at all. `None` deletes.
#[derive(Default)]
pub(crate) struct Batch(Vec<(Table, Vec<u8>, Option<Vec<u8>>)>);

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

    /// Returns once the batch is on the disk.
    pub(crate) fn commit(&self, batch: Batch) -> Result<(), StoreError> {
        if batch.0.is_empty() {
            return Ok(());
        }
        let write = || {
            let transaction = self.0.begin_write()?;
            for (table, key, value) in &batch.0 {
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

impl Table {
    fn definition(self) -> TableDefinition<'static, &'static [u8], &'static [u8]> {
        TableDefinition::new(match self {
            Self::Own => "own",
            Self::Sites => "sites",
            Self::Files => "files",
            Self::Purges => "purges",
            Self::Logs => "logs",
        })
    }
}

impl Batch {
    pub(crate) fn put(&mut self, table: Table, key: &[u8], value: Vec<u8>) {
        self.0.push((table, key.to_vec(), Some(value)));
    }

    pub(crate) fn delete(&mut self, table: Table, key: &[u8]) {
        self.0.push((table, key.to_vec(), None));
    }
}
