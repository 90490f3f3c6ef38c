//! Memory that `/proc/PID/mem`, a core dump and swap do not show: Linux's `memfd_secret`.
//!
//! After [`open`], all that AWS-LC allocates is there, and so is what Rust allocates inside
//! [`within`]. All other memory is wiped when it is freed. This needs [`Allocator`] as the global
//! allocator. What does not fit goes to ordinary memory, and [`overflowed`] says so.

#![allow(unsafe_code, reason = "it is an allocator")]

mod arena;
mod hooks;

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::io;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering};

pub use arena::overflowed;

/// Until [`open`], it is `A` and nothing more.
#[derive(Debug)]
pub struct Allocator<A>(pub A);

static OPEN: AtomicBool = AtomicBool::new(false);

thread_local!(static INSIDE: Cell<bool> = const { Cell::new(false) });

/// More stack than a signature or the parsing of a key uses.
const STACK: usize = 32 << 10;

/// Fails if the kernel gives no secret memory. Freed memory and stacks are wiped even then.
///
/// # Safety
/// Call it once, before anything in this process has used AWS-LC.
pub unsafe fn open() -> io::Result<()> {
    OPEN.store(true, Ordering::Relaxed);
    arena::open()?;
    // SAFETY: the caller's promise.
    unsafe { hooks::install() }
}

/// Runs `work` with its allocations in the vault, and then wipes the stack that it used.
pub fn within<T>(work: impl FnOnce() -> T) -> T {
    /// In a frame of its own, which the wipe can reach.
    #[inline(never)]
    fn apart<T>(work: impl FnOnce() -> T) -> T {
        work()
    }
    let outer = INSIDE.replace(true);
    let done = apart(work);
    INSIDE.set(outer);
    wipe_stack::<STACK>();
    done
}

/// Wipes what finished calls left in the `BYTES` of stack beyond the caller's frame.
#[inline(never)]
pub fn wipe_stack<const BYTES: usize>() {
    let mut stack = MaybeUninit::<[u8; BYTES]>::uninit();
    // SAFETY: the array is this function's own.
    unsafe { wipe(stack.as_mut_ptr().cast(), BYTES) }
}

/// # Safety
/// The bytes must be the caller's to write.
unsafe fn wipe(start: *mut u8, length: usize) {
    // SAFETY: the caller's promise.
    unsafe { libc::explicit_bzero(start.cast(), length) }
}

#[inline]
fn is_open() -> bool {
    OPEN.load(Ordering::Relaxed)
}

/// Room in the vault, if this thread asks for that and there is some.
#[inline]
fn inside(layout: Layout) -> Option<*mut u8> {
    let wanted = is_open() && INSIDE.get() && layout.align() <= arena::ALIGNMENT;
    if wanted { arena::take(layout.size()) } else { None }
}

// SAFETY: each block comes from the arena or from `A`, and its address says which gets it back.
unsafe impl<A: GlobalAlloc> GlobalAlloc for Allocator<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        inside(layout).unwrap_or_else(|| unsafe { self.0.alloc(layout) })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise. The arena's blocks are zeroed already.
        inside(layout).unwrap_or_else(|| unsafe { self.0.alloc_zeroed(layout) })
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block is the caller's, has this size, and goes back to where it came from.
        unsafe {
            if is_open() {
                wipe(block, layout.size());
                if arena::holds(block) {
                    return arena::give_back(block, layout.size());
                }
            }
            self.0.dealloc(block, layout);
        }
    }

    #[inline]
    unsafe fn realloc(&self, old: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller vouches for the old block, and for the size with its alignment.
        unsafe {
            if !is_open() {
                return self.0.realloc(old, layout, size);
            }
            // `A` would leave the old block as it is.
            let new = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !new.is_null() {
                new.copy_from_nonoverlapping(old, layout.size().min(size));
                self.dealloc(old, layout);
            }
            new
        }
    }
}
