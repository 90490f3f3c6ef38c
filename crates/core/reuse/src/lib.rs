//! Gives a busy thread back the memory that it has just freed.
//!
//! mimalloc goes through a whole page of blocks before it uses a freed one again, so a request's
//! small allocations wander over more memory than a core's cache holds. Inside [`during`], and with
//! [`Allocator`] as the global allocator, the block that was freed last is the next to be used.

#![allow(unsafe_code, reason = "it is an allocator")]

#[cfg(test)]
mod tests;

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::ptr::null_mut;

/// For use as the global allocator alone. Outside [`during`] it only rounds sizes up, as mimalloc would.
#[derive(Debug)]
pub struct Allocator<A>(pub A);

/// Room for the largest TLS record.
const LARGEST: usize = 20 * 1024;
const ALIGNMENT: usize = 16;
const CLASSES: usize = class_of(LARGEST) + 1;
/// What a thread keeps of each size. In all that is under 4 MiB.
const MAX_BLOCKS: usize = 128;
const MAX_BYTES: usize = 160 * 1024;

/// The freed blocks of one size. Each begins with the address of the one before.
struct Stack {
    top: Cell<*mut u8>,
    room: Cell<usize>,
}

thread_local! {
    static STACKS: [Stack; CLASSES] =
        const { [const { Stack { top: Cell::new(null_mut()), room: Cell::new(0) } }; CLASSES] };
}

/// Runs `work`, and keeps what this thread frees meanwhile for its next allocations.
pub fn during<T>(work: impl FnOnce() -> T) -> T {
    struct Keeping;
    impl Drop for Keeping {
        fn drop(&mut self) {
            // SAFETY: only the global allocator fills the stacks, and with no room it passes on.
            release(|block, layout| unsafe { std::alloc::dealloc(block, layout) });
        }
    }
    open();
    let _keeping = Keeping;
    work()
}

fn open() {
    STACKS.with(|stacks| {
        for (class, stack) in stacks.iter().enumerate() {
            stack.room.set(MAX_BLOCKS.min(MAX_BYTES / layout_of(class).size()));
        }
    });
}

fn release(free: impl Fn(*mut u8, Layout)) {
    STACKS.with(|stacks| {
        for (class, stack) in stacks.iter().enumerate() {
            while let Some(block) = stack.pop() {
                stack.room.set(0);
                free(block, layout_of(class));
            }
            stack.room.set(0);
        }
    });
}

impl Stack {
    #[inline]
    fn pop(&self) -> Option<*mut u8> {
        let block = self.top.get();
        if block.is_null() {
            return None;
        }
        // SAFETY: `push` wrote this, and the block has been the stack's since.
        self.top.set(unsafe { block.cast::<*mut u8>().read() });
        self.room.set(self.room.get() + 1);
        Some(block)
    }

    /// Returns whether there was room.
    ///
    /// # Safety
    /// The block must have this stack's layout, and be the caller's to give up.
    #[inline]
    unsafe fn push(&self, block: *mut u8) -> bool {
        let Some(room) = self.room.get().checked_sub(1) else { return false };
        // SAFETY: each class is large enough for an address, and aligned for one.
        unsafe { block.cast::<*mut u8>().write(self.top.replace(block)) };
        self.room.set(room);
        true
    }
}

/// Steps of 16 bytes up to 128, then four steps to each doubling.
#[inline]
const fn class_of(size: usize) -> usize {
    let last = size.saturating_sub(1);
    let shift = (last | 64).ilog2() as usize - 2;
    4 * (shift - 4) + (last >> shift)
}

#[inline]
fn layout_of(class: usize) -> Layout {
    let size = if class < 8 { (class + 1) * 16 } else { (class % 4 + 5) << (class / 4 + 3) };
    // SAFETY: the alignment is a power of two, and the size is at most `LARGEST`.
    unsafe { Layout::from_size_align_unchecked(size, ALIGNMENT) }
}

#[inline]
fn class_for(layout: Layout) -> Option<usize> {
    (layout.size() <= LARGEST && layout.align() <= ALIGNMENT).then(|| class_of(layout.size()))
}

// SAFETY: on every thread, a block with a class comes from `A` and goes back to it with that class's
// layout. So any such block fits any request of its class.
unsafe impl<A: GlobalAlloc> GlobalAlloc for Allocator<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let class = class_for(layout);
        let kept = class.and_then(|class| STACKS.with(|stacks| stacks[class].pop()));
        // SAFETY: the caller's promise, and no class has the size 0.
        kept.unwrap_or_else(|| unsafe { self.0.alloc(class.map_or(layout, layout_of)) })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe { self.0.alloc_zeroed(class_for(layout).map_or(layout, layout_of)) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let class = class_for(layout);
        // SAFETY: the block is the caller's, and was made with its class's layout.
        unsafe {
            if !class.is_some_and(|class| STACKS.with(|stacks| stacks[class].push(block))) {
                self.0.dealloc(block, class.map_or(layout, layout_of));
            }
        }
    }

    #[inline]
    unsafe fn realloc(&self, old: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller vouches for the old block, and for the size with its alignment.
        unsafe {
            let wanted = Layout::from_size_align_unchecked(size, layout.align());
            match (class_for(layout), class_for(wanted)) {
                (None, None) => self.0.realloc(old, layout, size),
                (from, to) if from == to => old,
                _ => {
                    let new = self.alloc(wanted);
                    if !new.is_null() {
                        new.copy_from_nonoverlapping(old, layout.size().min(size));
                        self.dealloc(old, layout);
                    }
                    new
                }
            }
        }
    }
}
