//! Segments by name.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use notation::Size;
use parking_lot::Mutex;
use segment::protocol::{MOST_WRITERS, Open};
use segment::{PAGE, Refusal};

use crate::shared::Shared;

pub(crate) struct Table {
    memory: Size,
    names: Mutex<Names>,
}

#[derive(Default)]
struct Names {
    entries: HashMap<String, Entry>,
    pages: usize,
}

struct Entry {
    shared: Arc<Shared>,
    places: BTreeSet<u32>,
    writers: u64,
}

/// One handle's claim on a segment.
pub(crate) struct Hold<'a> {
    table: &'a Table,
    name: String,
    pub(crate) shared: Arc<Shared>,
    pub(crate) place: u32,
    pub(crate) writer: u64,
}

impl Table {
    pub(crate) fn new(memory: Size) -> Self {
        Self { memory, names: Mutex::default() }
    }

    pub(crate) fn open(&self, open: Open) -> Result<Hold<'_>, Refusal> {
        let Open { name, size, form, again } = open;
        Refusal::check(&name, size)?;
        let Names { entries, pages } = &mut *self.names.lock();
        if again.is_some() && again != entries.get(&name).map(|entry| entry.shared.id) {
            return Err(Refusal::Gone);
        }
        if !entries.contains_key(&name) {
            let total = *pages + size.div_ceil(PAGE);
            if total > self.memory.as_usize().div_ceil(PAGE) {
                return Err(Refusal::Full(self.memory.0));
            }
            let shared = Shared::new(form, size).map_err(|it| Refusal::Failed(it.to_string()))?;
            let entry = Entry { shared: Arc::new(shared), places: BTreeSet::new(), writers: 0 };
            entries.insert(name.clone(), entry);
            *pages = total;
        }
        let Entry { shared, places, writers } = entries.get_mut(&name).ok_or(Refusal::Gone)?;
        if (shared.size, shared.form) != (size, form) {
            return Err(Refusal::Differs { size: shared.size, form: shared.form });
        }
        let free = (1..=u32::MAX).find(|place| !places.contains(place));
        let place = free.filter(|_| *writers + 1 < MOST_WRITERS).ok_or(Refusal::Crowded)?;
        places.insert(place);
        *writers += 1;
        Ok(Hold { table: self, name, shared: shared.clone(), place, writer: *writers })
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.shared.bury(self.place);
        let Names { entries, pages } = &mut *self.table.names.lock();
        let Some(entry) = entries.get_mut(&self.name) else { return };
        entry.places.remove(&self.place);
        if entry.places.is_empty() {
            entries.remove(&self.name);
            *pages -= self.shared.size.div_ceil(PAGE);
        }
    }
}

impl std::fmt::Debug for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Table").field("memory", &self.memory).finish_non_exhaustive()
    }
}
