//! AWS-LC's allocations. It frees without a size, so each block starts with its own.

use std::ffi::{c_char, c_int, c_void};
use std::io;
use std::ptr::null_mut;

use crate::{arena, wipe};

/// Keeps the alignment that `malloc` gives.
const PREFIX: usize = 16;

/// # Safety
/// AWS-LC has allocated nothing, and no other thread is using it.
pub(crate) unsafe fn install() -> io::Result<()> {
    // SAFETY: the three keep `malloc`'s contract, and will see only their own blocks.
    match unsafe { aws_lc_sys::CRYPTO_set_mem_functions(Some(allocate), Some(resize), Some(free)) }
    {
        1 => Ok(()),
        _ => Err(io::Error::other("AWS-LC already has an allocator")),
    }
}

unsafe extern "C" fn allocate(size: usize, _: *const c_char, _: c_int) -> *mut c_void {
    let Some(whole) = size.checked_add(PREFIX) else { return null_mut() };
    // SAFETY: either block is aligned and has room for the prefix.
    unsafe {
        let block = arena::take(whole).unwrap_or_else(|| libc::malloc(whole).cast());
        if block.is_null() {
            return null_mut();
        }
        block.cast::<usize>().write(whole);
        block.add(PREFIX).cast()
    }
}

/// AWS-LC deals with a null pointer itself, here and in [`free`].
unsafe extern "C" fn resize(
    old: *mut c_void,
    size: usize,
    file: *const c_char,
    line: c_int,
) -> *mut c_void {
    // SAFETY: `old` came from `allocate`, and no more is copied than both blocks hold.
    unsafe {
        let new = allocate(size, file, line);
        if !new.is_null() {
            let before = old.byte_sub(PREFIX).cast::<usize>().read() - PREFIX;
            new.cast::<u8>().copy_from_nonoverlapping(old.cast(), before.min(size));
            free(old, file, line);
        }
        new
    }
}

unsafe extern "C" fn free(content: *mut c_void, _: *const c_char, _: c_int) {
    // SAFETY: it came from `allocate`, and its address says from which of the two sources.
    unsafe {
        let block = content.cast::<u8>().sub(PREFIX);
        let whole = block.cast::<usize>().read();
        wipe(block, whole);
        if arena::holds(block) { arena::give_back(block, whole) } else { libc::free(block.cast()) }
    }
}
