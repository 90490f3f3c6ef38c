//! The secret pages, cut into blocks with a free list for each size. Nothing here may allocate.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, c_int};

pub(crate) const ALIGNMENT: usize = 32;
/// Blocks come in steps of [`ALIGNMENT`] up to this size, and in steps of this size from there.
const SMALL: usize = 1 << 10;
/// Keys are far smaller. This holds a TLS record, and a link's buffer.
const LARGEST: usize = 32 << 10;
const SIZES: usize = SMALL / ALIGNMENT + LARGEST / SMALL;
/// Only address space. The limit on locked memory decides how much of it gets pages.
const SPAN: usize = 1 << 30;
/// Small, because that limit may be shared with the user's other processes.
const STEP: usize = 128 << 10;

static BASE: AtomicPtr<u8> = AtomicPtr::new(null_mut());
/// How much from there is ours. A refused `mmap` can leave a hole in the reserved addresses beyond,
/// which the kernel may then give to another allocator.
static MAPPED: AtomicUsize = AtomicUsize::new(0);
static PAGES: Mutex<Pages> = Mutex::new(Pages { file: None, mapped: 0, used: 0 });
static FREE: [Mutex<Free>; SIZES] = [const { Mutex::new(Free(null_mut())) }; SIZES];
static OVERFLOWED: AtomicBool = AtomicBool::new(false);

struct Pages {
    /// Gone once the kernel has refused more.
    file: Option<OwnedFd>,
    mapped: usize,
    used: usize,
}

/// The first free block. Each is zeroed but for its first word, which points to the next.
struct Free(*mut u8);

// SAFETY: a free block belongs to whoever has its list's lock.
unsafe impl Send for Free {}

/// Whether something went to ordinary memory because the vault was full.
pub fn overflowed() -> bool {
    OVERFLOWED.load(Ordering::Relaxed)
}

pub(crate) fn open() -> io::Result<()> {
    // SAFETY: it takes only flags.
    let made = unsafe { libc::syscall(libc::SYS_memfd_secret, libc::O_CLOEXEC) };
    let made = c_int::try_from(made).ok().filter(|&it| it >= 0);
    // SAFETY: the descriptor is new.
    let file = unsafe { OwnedFd::from_raw_fd(made.ok_or_else(io::Error::last_os_error)?) };
    let file = std::fs::File::from(file);
    // A longer one would be SIGXFSZ.
    let longest = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
    file.set_len(longest.unwrap_or(u64::MAX).min(SPAN as u64))?;
    let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    // SAFETY: the kernel picks the place, so nothing is replaced.
    let base = unsafe { libc::mmap(null_mut(), SPAN, libc::PROT_NONE, flags, -1, 0) };
    if base == MAP_FAILED {
        return Err(io::Error::last_os_error());
    }
    BASE.store(base.cast(), Ordering::Release);
    let mut pages = lock(&PAGES);
    pages.file = Some(file.into());
    pages.grow().ok_or_else(|| io::Error::from_raw_os_error(libc::ENOMEM))
}

/// A zeroed block.
pub(crate) fn take(size: usize) -> Option<*mut u8> {
    let (list, size) = class(size)?;
    let mut free = lock(&FREE[list]);
    let block = free.0;
    if block.is_null() {
        drop(free);
        return lock(&PAGES).cut(size);
    }
    // SAFETY: the block is free, aligned and larger than a word.
    free.0 = unsafe { block.cast::<*mut u8>().replace(null_mut()) };
    Some(block)
}

/// # Safety
/// The block came from [`take`] with this size, is zeroed, and is no longer used.
pub(crate) unsafe fn give_back(block: *mut u8, size: usize) {
    let Some((list, _)) = class(size) else { return };
    let mut free = lock(&FREE[list]);
    // SAFETY: the caller's promise.
    unsafe { block.cast::<*mut u8>().write(free.0) };
    free.0 = block;
}

pub(crate) fn holds(block: *mut u8) -> bool {
    let mapped = MAPPED.load(Ordering::Acquire);
    block.addr().wrapping_sub(BASE.load(Ordering::Acquire).addr()) < mapped
}

/// The free list for a request, and the size of its blocks.
fn class(size: usize) -> Option<(usize, usize)> {
    let (first, step) = match size {
        0..=SMALL => (0, ALIGNMENT),
        _ if size <= LARGEST => (SMALL / ALIGNMENT, SMALL),
        _ => return None,
    };
    let steps = size.div_ceil(step).max(1);
    Some((first + steps - 1, steps * step))
}

impl Pages {
    fn cut(&mut self, size: usize) -> Option<*mut u8> {
        if self.used + size > self.mapped && self.grow().is_none() {
            OVERFLOWED.store(self.mapped > 0, Ordering::Relaxed);
            return None;
        }
        self.used += size;
        Some(BASE.load(Ordering::Acquire).wrapping_add(self.used - size))
    }

    fn grow(&mut self) -> Option<()> {
        let file = self.file.take().filter(|_| self.mapped < SPAN)?;
        let start = BASE.load(Ordering::Acquire).wrapping_add(self.mapped);
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, MAP_SHARED | MAP_FIXED);
        let offset = self.mapped.try_into().ok()?;
        // SAFETY: these addresses were reserved, and are in no block yet.
        unsafe {
            if libc::mmap(start.cast(), STEP, access, flags, file.as_raw_fd(), offset) == MAP_FAILED
            {
                return None;
            }
            // Touching a page that the kernel will not give is SIGBUS. If it does the touching
            // itself, that is only an error.
            for page in (0..STEP).step_by(4096).map(|at| start.add(at)) {
                if libc::syscall(libc::SYS_getrandom, page, 1usize, 0) != 1 {
                    return None;
                }
                page.write(0);
            }
        }
        (self.file, self.mapped) = (Some(file), self.mapped + STEP);
        MAPPED.store(self.mapped, Ordering::Release);
        Some(())
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_size_has_one_list_whose_blocks_hold_it() {
        let mut sizes = [None; SIZES];
        for size in 0..=LARGEST {
            let (list, block) = class(size).unwrap();
            assert!(block >= size && block % ALIGNMENT == 0 && block > 0);
            assert_eq!(*sizes[list].get_or_insert(block), block);
        }
        assert_eq!(class(LARGEST + 1), None);
    }

    #[test]
    fn an_address_that_was_only_reserved_is_not_the_vaults() {
        // Where the kernel refuses, all addresses are of that kind.
        let block = open().ok().and_then(|()| take(1));
        assert!(block.is_none_or(holds));
        assert!(!holds(BASE.load(Ordering::Acquire).wrapping_add(STEP)));
    }
}
