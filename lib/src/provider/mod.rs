//! The OpenSSL 3 provider.
//!
//! [`decoder`] turns a stub into a [`key`], whose [`signature`]s the keyserver makes. Whatever needs
//! only the public half is left to OpenSSL's default provider. Each `extern "C"` function here has
//! the signature that `core_dispatch.h` gives for its number, and relies on OpenSSL for valid
//! pointers.

mod abi;
mod decoder;
mod job;
mod key;
mod libcrypto;
mod settings;
mod signature;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::{mem, ptr};

use abi::{Algorithm, Dispatch, Param, dispatch};
use libcrypto::{Raw, libcrypto};
use settings::Settings;

use crate::boundary::{self, Result};

/// One for each library context that loads us.
struct Provider {
    /// OpenSSL says nothing of a provider that fails to start, so an error waits for the first stub.
    settings: Result<Settings>,
    read_line: ReadLine,
}

type ReadLine = unsafe extern "C" fn(Raw, *mut u8, c_int) -> c_int;
type GetSettings = unsafe extern "C" fn(Raw, *mut Param<'_>) -> c_int;

const FUNCTIONS: &[Dispatch] = dispatch! {
    1024 => release::<Provider>,
    1025 => gettable_params,
    1026 => get_params,
    1027 => query_operation,
};

/// Touches no socket, so a server can start before its keyserver does.
#[unsafe(no_mangle)]
unsafe extern "C" fn OSSL_provider_init(
    handle: Raw,
    core: *const Dispatch,
    functions: *mut *const Dispatch,
    provider: *mut *mut Provider,
) -> c_int {
    const CORE_GET_PARAMS: c_int = 2;
    const BIO_GETS: c_int = 49;
    // SAFETY: the core's table has an end.
    let found =
        unsafe { Dispatch::find(core, CORE_GET_PARAMS).zip(Dispatch::find(core, BIO_GETS)) };
    // Without libcrypto there is no error queue to say why.
    let Some((get_settings, read_line)) = found.filter(|found| libcrypto::bind(found.0)) else {
        return 0;
    };
    // SAFETY: the core's functions have the signatures that their numbers promise.
    answer(|| unsafe {
        let get_settings = mem::transmute::<*const c_void, GetSettings>(get_settings);
        let read_line = mem::transmute::<*const c_void, ReadLine>(read_line);

        let setting = |name| {
            let mut value: *const c_char = ptr::null();
            get_settings(handle, [Param::text_pointer(name, &mut value), Param::END].as_mut_ptr());
            boundary::c_string(value, "setting").ok()
        };
        let settings = Settings::read(setting);
        *functions = FUNCTIONS.as_ptr();
        boundary::hand_out(provider, || Ok(Provider { settings, read_line })).map(|()| true)
    })
}

extern "C" fn query_operation(_: Raw, operation: c_int, _no_cache: Raw) -> *const Algorithm {
    match operation {
        10 => key::ALGORITHMS.as_ptr(),
        12 => signature::ALGORITHMS.as_ptr(),
        21 => decoder::ALGORITHMS.as_ptr(),
        _ => ptr::null(),
    }
}

extern "C" fn gettable_params(_: Raw) -> *const Param<'static> {
    const PARAMS: &[Param<'_>] = &[
        Param::declare(c"name", Param::TEXT_POINTER),
        Param::declare(c"version", Param::TEXT_POINTER),
        Param::declare(c"status", Param::INTEGER),
        Param::END,
    ];
    PARAMS.as_ptr()
}

unsafe extern "C" fn get_params(_: Raw, params: *mut Param<'_>) -> c_int {
    answer(|| {
        let library = libcrypto();
        let version = crate::api::status::phoenix_version();
        // SAFETY: the strings are static, and only entries that were found are set.
        unsafe {
            let find = |name: &CStr| {
                Some((library.OSSL_PARAM_locate)(params, name.as_ptr())).filter(|p| !p.is_null())
            };
            let text = |name, value| {
                find(name).is_none_or(|param| (library.OSSL_PARAM_set_utf8_ptr)(param, value) > 0)
            };
            Ok(text(c"name", c"Phoenix keyserver".as_ptr())
                && text(c"version", version)
                && find(c"status").is_none_or(|param| (library.OSSL_PARAM_set_int)(param, 1) > 0))
        }
    })
}

/// The whole body of a function that tells OpenSSL yes or no.
fn answer(body: impl FnOnce() -> Result<bool>) -> c_int {
    boundary::catch(body).inspect_err(libcrypto::raise).unwrap_or(false).into()
}

/// The whole body of a function that gives OpenSSL a new object, or NULL.
fn create<T>(body: impl FnOnce() -> Result<T>) -> *mut T {
    let made = boundary::catch(body).inspect_err(libcrypto::raise);
    made.map_or(ptr::null_mut(), |made| Box::into_raw(Box::new(made)))
}

unsafe extern "C" fn duplicate<T: Clone>(object: *const T) -> *mut T {
    // SAFETY: it came from `create`.
    create(|| unsafe { boundary::borrow(object, "object") }.cloned())
}

unsafe extern "C" fn release<T>(object: *mut T) {
    // SAFETY: it came from `create`, and OpenSSL frees it once.
    unsafe { boundary::release(object) }
}
