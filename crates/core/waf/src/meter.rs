//! Counts the work that a request causes, and lends it the automata's caches.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use regex_automata::hybrid::dfa::{Cache, DFA};

use crate::pattern::Pattern;

/// The most memory that one thread's caches for one rule set may take.
const MAX_CACHED: usize = 64 << 20;
const SHELVES: usize = 64;
const MAX_SHELVED: usize = 8;
/// How many patterns that came from macros a thread keeps. They have the lowest numbers.
pub(crate) const COMPUTED_PATTERNS: usize = 8;

/// The allowance of work or memory ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Exhausted;

/// Where a meter gets its caches.
#[derive(Clone, Copy)]
pub(crate) enum Shelf {
    /// The thread's own, so that workers never meet at a lock.
    Own,
    /// For long jobs, whose threads come and go, and would each start cold.
    Common,
}

/// A unit of work is about what it takes to pass one byte through an automaton.
pub(crate) struct Meter<'a> {
    left: usize,
    home: &'a Caches,
    shelf: Shelf,
    borrowed: Option<CacheSet>,
}

impl<'a> Meter<'a> {
    pub(crate) fn new(home: &'a Caches, allowance: usize) -> Self {
        Self { left: allowance, home, shelf: Shelf::Own, borrowed: None }
    }

    pub(crate) fn using(mut self, shelf: Shelf) -> Self {
        self.shelf = shelf;
        self
    }

    pub(crate) fn left(&self) -> usize {
        self.left
    }

    #[inline]
    pub(crate) fn spend(&mut self, work: usize) -> Result<(), Exhausted> {
        self.left = self.left.checked_sub(work).ok_or(Exhausted)?;
        Ok(())
    }

    /// Compiles a pattern, unless this thread has met it lately. One that is broken counts as too
    /// much work: the rule must not pass for that.
    pub(crate) fn pattern(&mut self, source: &[u8]) -> Result<Arc<Pattern>, Exhausted> {
        let set = self.home.lend(self.shelf, &mut self.borrowed);
        if let Some(pattern) = set.patterns.iter().find(|p| p.source.as_bytes() == source) {
            return Ok(pattern.clone());
        }
        self.left = self.left.checked_sub(20_000 + 500 * source.len()).ok_or(Exhausted)?;
        if set.patterns.len() == COMPUTED_PATTERNS {
            set.patterns.clear();
            for cache in set.caches.iter_mut().take(2 * COMPUTED_PATTERNS).filter_map(Option::take)
            {
                set.size -= cache.memory_usage();
            }
        }
        let source = str::from_utf8(source).map_err(|_| Exhausted)?;
        let pattern =
            Arc::new(Pattern::new(source, false, set.patterns.len()).map_err(|_| Exhausted)?);
        set.patterns.push(pattern.clone());
        self.spend(pattern.size()).map(|()| pattern)
    }

    /// Calls `search` with the cache that has this number, and with the work that is left.
    #[inline]
    pub(crate) fn with_cache<T>(
        &mut self,
        number: usize,
        dfa: &DFA,
        search: impl FnOnce(&mut Cache, &mut usize) -> Result<T, Exhausted>,
    ) -> Result<T, Exhausted> {
        let set = self.home.lend(self.shelf, &mut self.borrowed);
        if set.size > MAX_CACHED {
            (set.caches, set.size) = (Vec::new(), 0);
        }
        if set.caches.len() <= number {
            set.caches.resize_with(number + 1, || None);
        }
        let before = set.caches[number].as_ref().map_or(0, |cache| cache.memory_usage());
        let cache = set.caches[number].get_or_insert_with(|| dfa.create_cache().into());
        let found = search(cache, &mut self.left);
        let after = cache.memory_usage();
        set.size = set.size + after - before;
        self.spend(after.saturating_sub(before) / 8)?;
        found
    }
}

impl Drop for Meter<'_> {
    fn drop(&mut self) {
        if let Some(set) = self.borrowed.take() {
            let mut shelf = self.home.shelf(self.shelf).lock();
            if shelf.len() < MAX_SHELVED {
                shelf.push(set);
            }
        }
    }
}

/// One rule set's caches. The last shelf is the common one.
#[derive(Debug)]
pub(crate) struct Caches(Box<[Padded; SHELVES + 1]>);

#[derive(Debug, Default)]
#[repr(align(64))]
struct Padded(Mutex<Vec<CacheSet>>);

#[derive(Debug, Default)]
struct CacheSet {
    caches: Vec<Option<Box<Cache>>>,
    size: usize,
    patterns: Vec<Arc<Pattern>>,
}

impl Caches {
    #[inline]
    fn lend<'a>(&self, shelf: Shelf, borrowed: &'a mut Option<CacheSet>) -> &'a mut CacheSet {
        borrowed.get_or_insert_with(|| self.shelf(shelf).lock().pop().unwrap_or_default())
    }

    fn shelf(&self, shelf: Shelf) -> &Mutex<Vec<CacheSet>> {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local! {
            static OWN: usize = THREADS.fetch_add(1, Ordering::Relaxed) % SHELVES;
        }
        match shelf {
            Shelf::Own => &self.0[OWN.with(|own| *own)].0,
            Shelf::Common => &self.0[SHELVES].0,
        }
    }
}

impl Default for Caches {
    fn default() -> Self {
        Self(Box::new(std::array::from_fn(|_| Padded::default())))
    }
}
