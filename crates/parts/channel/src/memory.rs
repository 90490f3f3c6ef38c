//! Memory that another process, or the host, may change at any moment; and memory that a fork wipes.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::null_mut;
use std::slice;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::fs::{
    MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, fstatfs, ftruncate,
    memfd_create,
};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

/// It is reached only as atomic words, so each value is copied once and can then be checked.
#[derive(Debug)]
pub struct SharedMemory {
    start: *mut c_void,
    words: usize,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for SharedMemory {}
// SAFETY: every access is atomic.
unsafe impl Sync for SharedMemory {}

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;

impl SharedMemory {
    /// A file of zeros, for both sides to [`map`](Self::map). `name` shows in `/proc`.
    pub fn create(name: &str, words: usize) -> io::Result<OwnedFd> {
        let file = memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&file, words as u64 * 8)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    }

    /// Refuses a file that could shrink or run out of huge pages, since
    /// touching that would raise SIGBUS.
    pub fn map(file: impl AsFd, words: usize) -> io::Result<Self> {
        let is_safe = fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK))
            && fstatfs(&file)?.f_type == TMPFS_MAGIC
            && usize::try_from(fstat(&file)?.st_size).ok() == words.checked_mul(8);
        if !is_safe {
            return Err(io::Error::other("the shared memory is not sealed at the agreed size"));
        }
        // SAFETY: a new mapping, at an address that the kernel chooses.
        let start = unsafe { mmap(null_mut(), words * 8, ACCESS, MapFlags::SHARED, &file, 0) }?;
        Ok(Self { start, words })
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, has this length, and lasts as long as `self`.
        unsafe { slice::from_raw_parts(self.start.cast(), self.words) }
    }

    /// The first half of a word, for a futex. Use that word in no other way.
    pub fn half(&self, word: usize) -> &AtomicU32 {
        // SAFETY: it lies within a word of the mapping, which is aligned for it.
        unsafe { AtomicU32::from_ptr(self.words()[word].as_ptr().cast()) }
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: nothing borrows from the mapping any more.
        _ = unsafe { munmap(self.start, self.words * 8) };
    }
}

/// A number that differs between a process and each of its ancestors. Unlike a pid it costs no
/// system call, and is not used again.
pub(crate) fn generation() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    static CURRENT: OnceLock<Option<&AtomicU64>> = OnceLock::new();
    let Some(current) = CURRENT.get_or_init(wiped_on_fork) else {
        return std::process::id().into();
    };
    if current.load(Relaxed) == 0 {
        _ = current.compare_exchange(0, LAST.fetch_add(1, Relaxed) + 1, Relaxed, Relaxed);
    }
    current.load(Relaxed)
}

fn wiped_on_fork() -> Option<&'static AtomicU64> {
    // SAFETY: a new page, which is zero and is never unmapped.
    unsafe {
        let page = mmap_anonymous(null_mut(), 8, ACCESS, MapFlags::PRIVATE).ok()?;
        madvise(page, 8, Advice::LinuxWipeOnFork).ok()?;
        Some(AtomicU64::from_ptr(page.cast()))
    }
}
