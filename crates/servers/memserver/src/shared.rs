//! One segment: its key, its memory on the host, and the truth about its turn and its pages.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use parking_lot::Mutex;
use secret::Key;
use segment::protocol::{Change, MOST_CHANGES, Reply, Tickets, host_memory};
use segment::{Form, PAGE};

pub(crate) struct Shared {
    /// Tells it from an earlier or later segment of the same name.
    pub(crate) id: u64,
    pub(crate) form: Form,
    pub(crate) size: usize,
    pub(crate) key: Key,
    pub(crate) tickets: Tickets,
    memory: Vec<OwnedFd>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    holder: Option<u32>,
    /// The ticket after the last that was served.
    turn: u32,
    /// Each published page makes a new version.
    version: u64,
    /// A page's version, and its bytes or its seal. One that was never written is all zeros.
    pages: HashMap<usize, (u64, Vec<u8>)>,
    /// The inverse, so that finding what changed costs nothing for the pages that did not.
    by_version: BTreeMap<u64, usize>,
}

impl Shared {
    pub(crate) fn new(form: Form, size: usize) -> io::Result<Self> {
        let (lock, mut memory) = (Tickets::create()?, host_memory(form, size)?);
        let tickets = Tickets::map(&lock)?;
        if form != Form::VericryptBasic {
            memory.insert(0, lock);
        }
        let (id, key) = (u64::from_ne_bytes(secret::random()), Key::generate());
        Ok(Self { id, form, size, key, tickets, memory, state: Mutex::default() })
    }

    pub(crate) fn on_the_host(&self) -> Vec<BorrowedFd<'_>> {
        self.memory.iter().map(AsFd::as_fd).collect()
    }

    /// Whether it really is this ticket's turn. Earlier ones may have been given up, but none is
    /// served twice, out of order, or beside another.
    pub(crate) fn admit(&self, place: u32, ticket: u32) -> bool {
        let mut state = self.state.lock();
        let is_due = state.holder.is_none() && ticket.wrapping_sub(state.turn) < 1 << 31;
        if is_due {
            (state.holder, state.turn) = (Some(place), ticket.wrapping_add(1));
        }
        is_due
    }

    pub(crate) fn changes(&self, since: u64) -> Reply {
        let state = self.state.lock();
        let mut newer = state.by_version.range(since.saturating_add(1)..);
        let mut version = since;
        let change = |(&reached, &page)| {
            version = reached;
            let seal = state.pages.get(&page).filter(|_| self.form == Form::Vericrypt);
            Change(page, seal.map(|(_, seal)| seal.clone()).unwrap_or_default())
        };
        let changes = newer.by_ref().take(MOST_CHANGES).map(change).collect();
        Reply::Changes { changes, version, more: newer.next().is_some() }
    }

    pub(crate) fn read(&self, first: usize, count: usize) -> Vec<u8> {
        let (state, mut bytes) = (self.state.lock(), Vec::with_capacity(count * PAGE));
        for page in first..first + count {
            bytes.extend_from_slice(state.pages.get(&page).map_or(&[0; PAGE], |(_, it)| &it[..]));
        }
        bytes
    }

    /// Takes the holder's changes and its lock in one step, and returns the new version.
    pub(crate) fn publish(&self, changes: BTreeMap<usize, Vec<u8>>) -> u64 {
        let State { holder, version, pages, by_version, .. } = &mut *self.state.lock();
        for (page, content) in changes {
            *version += 1;
            by_version.insert(*version, page);
            if let Some((old, _)) = pages.insert(page, (*version, content)) {
                by_version.remove(&old);
            }
        }
        *holder = None;
        *version
    }

    /// Frees the lock of a handle that is gone: here first, or the next ticket would be refused.
    pub(crate) fn bury(&self, place: u32) {
        self.state.lock().holder.take_if(|holder| *holder == place);
        self.tickets.bury(place);
    }
}
