//! The few types of OpenSSL's provider interface, from `core.h` and `core_dispatch.h`.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::marker::PhantomData;
use std::{iter, ptr, slice};

/// An entry in a table of functions. Its number says what the signature is.
#[repr(C)]
pub(super) struct Dispatch {
    id: c_int,
    function: *const c_void,
}

#[repr(C)]
pub(super) struct Algorithm {
    names: *const c_char,
    properties: *const c_char,
    functions: *const Dispatch,
    description: *const c_char,
}

/// A named value, or the place for one. A list of them ends with [`Param::END`].
#[repr(C)]
pub(super) struct Param<'a> {
    name: *const c_char,
    kind: c_uint,
    data: *mut c_void,
    size: usize,
    returned: usize,
    borrowed: PhantomData<&'a [u8]>,
}

pub(super) type Callback = unsafe extern "C" fn(*const Param<'_>, *mut c_void) -> c_int;

/// The parts of a key that a call is about.
pub(super) const PRIVATE_KEY: c_int = 0x01;
pub(super) const PUBLIC_KEY: c_int = 0x02;

macro_rules! dispatch {
    ($($id:literal => $function:expr),* $(,)?) => {
        &[$(Dispatch::new($id, $function as *const std::ffi::c_void),)* Dispatch::END]
    };
}
pub(super) use dispatch;

impl Dispatch {
    pub(super) const END: Self = Self::new(0, ptr::null());

    pub(super) const fn new(id: c_int, function: *const c_void) -> Self {
        Self { id, function }
    }

    /// `table` has an end.
    pub(super) unsafe fn find(table: *const Self, id: c_int) -> Option<*const c_void> {
        // SAFETY: the walk stops at the end.
        let entries = (0..).map(|index| unsafe { &*table.add(index) });
        let entry = entries.take_while(|entry| entry.id != 0).find(|entry| entry.id == id);
        entry.map(|entry| entry.function)
    }
}

impl Algorithm {
    pub(super) const END: Self = Self {
        names: ptr::null(),
        properties: ptr::null(),
        functions: ptr::null(),
        description: ptr::null(),
    };

    pub(super) const fn new(
        names: &'static CStr,
        properties: &'static CStr,
        functions: &'static [Dispatch],
    ) -> Self {
        Self {
            names: names.as_ptr(),
            properties: properties.as_ptr(),
            functions: functions.as_ptr(),
            description: c"A key in a Phoenix keyserver".as_ptr(),
        }
    }
}

impl<'a> Param<'a> {
    pub(super) const INTEGER: c_uint = 1;
    pub(super) const UNSIGNED: c_uint = 2;
    pub(super) const TEXT: c_uint = 4;
    pub(super) const BYTES: c_uint = 5;
    pub(super) const TEXT_POINTER: c_uint = 6;

    pub(super) const END: Self = Self { name: ptr::null(), ..Self::declare(c"", 0) };

    /// For a list of what may be asked for or set.
    pub(super) const fn declare(name: &'static CStr, kind: c_uint) -> Self {
        let (name, data) = (name.as_ptr(), ptr::null_mut());
        Self { name, kind, data, size: 0, returned: usize::MAX, borrowed: PhantomData }
    }

    /// For OpenSSL to read.
    pub(super) fn of<T: ?Sized>(name: &'static CStr, kind: c_uint, value: &'a T) -> Self {
        let data = ptr::from_ref(value).cast_mut().cast();
        Self { data, size: size_of_val(value), ..Self::declare(name, kind) }
    }

    pub(super) fn text(name: &'static CStr, value: &'a CStr) -> Self {
        Self { size: value.count_bytes(), ..Self::of(name, Self::TEXT, value) }
    }

    /// For OpenSSL to point at a string of its own.
    pub(super) fn text_pointer(name: &'static CStr, place: &'a mut *const c_char) -> Self {
        Self { data: ptr::from_mut(place).cast(), ..Self::declare(name, Self::TEXT_POINTER) }
    }

    /// `list` is NULL or has an end, and its entries are valid for `'a`.
    pub(super) unsafe fn each(list: *const Self) -> impl Iterator<Item = (&'a [u8], &'a Self)> {
        let mut next = list;
        iter::from_fn(move || {
            // SAFETY: the walk stops at the end, and each entry before it has a name.
            unsafe {
                let param = next.as_ref().filter(|param| !param.name.is_null())?;
                next = next.add(1);
                Some((CStr::from_ptr(param.name).to_bytes(), param))
            }
        })
    }

    pub(super) fn as_text(&self) -> Option<&'a str> {
        let is_text = self.kind == Self::TEXT && !self.data.is_null();
        // SAFETY: `size` counts the bytes at `data`.
        let bytes =
            is_text.then(|| unsafe { slice::from_raw_parts(self.data.cast(), self.size) })?;
        str::from_utf8(bytes).ok()?.split('\0').next()
    }
}
