//! The host's own libcrypto, found when it loads us. Linking to one would tie the C API to OpenSSL,
//! and could bring a second copy into the process.

use std::ffi::{CStr, c_char, c_int, c_long, c_void};
use std::mem::{self, MaybeUninit};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;

use super::abi::{Callback, Param};
use crate::api::status::Status;
use crate::boundary::{Error, Result};

/// A pointer to one of OpenSSL's objects.
pub(super) type Raw = *mut c_void;
type Text = *const c_char;
type Cleanup = unsafe extern "C" fn(Raw, *const c_void, c_int, Raw);

/// An object that is freed on drop.
pub(super) struct Owned(NonNull<c_void>, unsafe extern "C" fn(Raw));

macro_rules! functions {
    ($($name:ident: $signature:ty,)*) => {
        #[allow(non_snake_case, reason = "OpenSSL's names")]
        pub(super) struct Libcrypto {
            $(pub(super) $name: $signature,)*
        }

        impl Libcrypto {
            unsafe fn resolve(library: Raw) -> Option<Self> {
                Some(Self {
                    // SAFETY: the name ends with a NUL, and the signature is that of OpenSSL 3.
                    $($name: unsafe {
                        let name = concat!(stringify!($name), "\0").as_ptr().cast();
                        mem::transmute::<Raw, Option<$signature>>(libc::dlsym(library, name))?
                    },)*
                })
            }
        }
    };
}

functions! {
    ASYNC_WAIT_CTX_get_fd: unsafe extern "C" fn(Raw, *const c_void, *mut c_int, *mut Raw) -> c_int,
    ASYNC_WAIT_CTX_set_wait_fd:
        unsafe extern "C" fn(Raw, *const c_void, c_int, Raw, Cleanup) -> c_int,
    ASYNC_get_current_job: extern "C" fn() -> Raw,
    ASYNC_get_wait_ctx: unsafe extern "C" fn(Raw) -> Raw,
    ASYNC_pause_job: extern "C" fn() -> c_int,
    ERR_new: extern "C" fn(),
    ERR_set_debug: unsafe extern "C" fn(Text, c_int, Text),
    ERR_set_error: unsafe extern "C" fn(c_int, c_int, Text, ...),
    EVP_DigestVerify: unsafe extern "C" fn(Raw, *const u8, usize, *const u8, usize) -> c_int,
    EVP_DigestVerifyInit_ex:
        unsafe extern "C" fn(Raw, *mut Raw, Text, Raw, Text, Raw, *const Param<'_>) -> c_int,
    EVP_MD_CTX_free: unsafe extern "C" fn(Raw),
    EVP_MD_CTX_get_pkey_ctx: unsafe extern "C" fn(Raw) -> Raw,
    EVP_MD_CTX_new: extern "C" fn() -> Raw,
    EVP_PKEY_CTX_free: unsafe extern "C" fn(Raw),
    EVP_PKEY_CTX_get_params: unsafe extern "C" fn(Raw, *mut Param<'_>) -> c_int,
    EVP_PKEY_CTX_new_from_name: unsafe extern "C" fn(Raw, Text, Text) -> Raw,
    EVP_PKEY_eq: unsafe extern "C" fn(Raw, Raw) -> c_int,
    EVP_PKEY_export: unsafe extern "C" fn(Raw, c_int, Callback, Raw) -> c_int,
    EVP_PKEY_free: unsafe extern "C" fn(Raw),
    EVP_PKEY_fromdata: unsafe extern "C" fn(Raw, *mut Raw, c_int, *const Param<'_>) -> c_int,
    EVP_PKEY_fromdata_init: unsafe extern "C" fn(Raw) -> c_int,
    EVP_PKEY_get_params: unsafe extern "C" fn(Raw, *mut Param<'_>) -> c_int,
    EVP_PKEY_get_size: unsafe extern "C" fn(Raw) -> c_int,
    EVP_PKEY_parameters_eq: unsafe extern "C" fn(Raw, Raw) -> c_int,
    OSSL_LIB_CTX_new: extern "C" fn() -> Raw,
    OSSL_PARAM_get_int: unsafe extern "C" fn(*const Param<'_>, *mut c_int) -> c_int,
    OSSL_PARAM_locate: unsafe extern "C" fn(*mut Param<'_>, Text) -> Raw,
    OSSL_PARAM_set_int: unsafe extern "C" fn(Raw, c_int) -> c_int,
    OSSL_PARAM_set_utf8_ptr: unsafe extern "C" fn(Raw, Text) -> c_int,
    d2i_PUBKEY_ex: unsafe extern "C" fn(*mut Raw, *mut *const u8, c_long, Raw, Text) -> Raw,
}

static LIBCRYPTO: OnceLock<(usize, Libcrypto)> = OnceLock::new();

/// Binds to the library that holds `function`. False if that does not export OpenSSL's functions,
/// or if another copy of OpenSSL came first.
pub(super) fn bind(function: *const c_void) -> bool {
    let mut found = MaybeUninit::uninit();
    // SAFETY: `dladdr` fills in `found` unless it returns 0. The handle is never closed, so the
    // functions stay valid. A program that has OpenSSL built in has no handle, and NULL means it.
    let (base, resolved) = unsafe {
        if libc::dladdr(function, found.as_mut_ptr()) == 0 {
            return false;
        }
        let found = found.assume_init();
        let library = libc::dlopen(found.dli_fname, libc::RTLD_NOW | libc::RTLD_NOLOAD);
        (found.dli_fbase.addr(), Libcrypto::resolve(library))
    };
    resolved.is_some_and(|resolved| LIBCRYPTO.get_or_init(|| (base, resolved)).0 == base)
}

pub(super) fn libcrypto() -> &'static Libcrypto {
    &LIBCRYPTO.get().expect("the provider has started").1
}

/// A library context with only the default provider, in which work on a public key cannot come back
/// to us. It lasts as long as the process, because keys can outlive the provider that made them.
pub(super) fn own_context() -> Result<Raw> {
    static CONTEXT: OnceLock<usize> = OnceLock::new();
    let address = CONTEXT.get_or_init(|| (libcrypto().OSSL_LIB_CTX_new)().expose_provenance());
    let context: Raw = ptr::with_exposed_provenance_mut(*address);
    if context.is_null() { Err(failure(c"OSSL_LIB_CTX_new")) } else { Ok(context) }
}

/// Adds to the thread's error queue, which servers copy to their logs.
pub(super) fn raise(error: &Error) {
    const PROVIDER_ROUTINES: c_int = 57;
    const OPERATION_FAILED: c_int = 263 | 3 << 18;
    let (library, text) = (libcrypto(), error.text.as_ptr());
    (library.ERR_new)();
    // SAFETY: all are strings, and the format takes one.
    unsafe {
        (library.ERR_set_debug)(c"libphoenix".as_ptr(), 0, c"provider".as_ptr());
        (library.ERR_set_error)(PROVIDER_ROUTINES, OPERATION_FAILED, c"phoenix: %s".as_ptr(), text);
    }
}

pub(super) fn check(outcome: c_int, function: &CStr) -> Result {
    if outcome > 0 { Ok(()) } else { Err(failure(function)) }
}

fn failure(function: &CStr) -> Error {
    Error::new(Status::Failed, format_args!("{} failed", function.to_string_lossy()))
}

impl Owned {
    /// `raw` is NULL, or is ours to pass to `free`.
    pub(super) unsafe fn new(raw: Raw, free: unsafe extern "C" fn(Raw), by: &CStr) -> Result<Self> {
        Ok(Self(NonNull::new(raw).ok_or_else(|| failure(by))?, free))
    }

    pub(super) fn raw(&self) -> Raw {
        self.0.as_ptr()
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: `new`'s promise.
        unsafe { self.1(self.raw()) }
    }
}
