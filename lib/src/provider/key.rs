//! Key management. OpenSSL sees an ordinary key whose private half cannot be exported, and so comes
//! to us for signatures.

use std::ffi::{CStr, c_char, c_int, c_long};
use std::ptr;
use std::sync::Arc;

use protocol::keys::{KeyId, Pass};
use secret::KeyKind;

use super::abi::{Algorithm, Callback, Dispatch, PRIVATE_KEY, PUBLIC_KEY, Param, dispatch};
use super::libcrypto::{Owned, Raw, check, libcrypto, own_context};
use super::{answer, create, release};
use crate::boundary::{Error, Result, borrow, borrow_mut};
use crate::link::Target;

#[derive(Clone)]
pub(super) struct Key {
    pub(super) family: Family,
    /// Missing between `new` and `import`.
    public: Option<Arc<PublicHalf>>,
    /// Missing from a certificate's key, which OpenSSL imports to compare it with a stub's.
    pub(super) private: Option<Arc<PrivateHalf>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Family {
    Ec,
    Rsa,
    Ed25519,
}

/// An `EVP_PKEY` of the default provider.
struct PublicHalf(Owned);

// SAFETY: it is never changed, and OpenSSL lets threads share a key that they only read.
unsafe impl Send for PublicHalf {}
// SAFETY: as above.
unsafe impl Sync for PublicHalf {}

/// Where the private half is.
pub(super) struct PrivateHalf {
    pub(super) keyserver: Target,
    pub(super) id: KeyId,
    /// Claimed when the stub was read, for workers that later run as another user.
    pub(super) pass: Option<Pass>,
}

pub(super) const EC: &CStr = c"EC:id-ecPublicKey:1.2.840.10045.2.1";
pub(super) const RSA: &CStr = c"RSA:rsaEncryption:1.2.840.113549.1.1.1";
pub(super) const ED25519: &CStr = c"ED25519:1.3.101.112";

macro_rules! functions {
    ($family:expr, $($more:tt)*) => {{
        extern "C" fn new(_: Raw) -> *mut Key {
            create(|| Ok(Key { family: $family, public: None, private: None }))
        }
        dispatch! {
            1 => new,
            8 => load,
            10 => release::<Key>,
            11 => get_params,
            12 => public_params,
            21 => has,
            23 => matches,
            40 => import,
            41 => transferred_params,
            42 => export,
            43 => transferred_params,
            44 => dup,
            $($more)*
        }
    }};
}

pub(super) const ALGORITHMS: &[Algorithm] = &[
    Algorithm::new(EC, c"provider=phoenix", functions!(Family::Ec, 20 => ec_operation_name)),
    Algorithm::new(RSA, c"provider=phoenix", functions!(Family::Rsa,)),
    Algorithm::new(ED25519, c"provider=phoenix", functions!(Family::Ed25519,)),
    Algorithm::END,
];

const PUBLIC_PARAMS: &[Param<'_>] = &[
    Param::declare(c"bits", Param::INTEGER),
    Param::declare(c"security-bits", Param::INTEGER),
    Param::declare(c"max-size", Param::INTEGER),
    Param::declare(c"default-digest", Param::TEXT),
    Param::declare(c"mandatory-digest", Param::TEXT),
    Param::declare(c"group", Param::TEXT),
    Param::declare(c"encoding", Param::TEXT),
    Param::declare(c"point-format", Param::TEXT),
    Param::declare(c"encoded-pub-key", Param::BYTES),
    Param::declare(c"pub", Param::BYTES),
    Param::declare(c"n", Param::UNSIGNED),
    Param::declare(c"e", Param::UNSIGNED),
    Param::END,
];

impl Key {
    pub(super) fn new(family: Family, spki: &[u8], private: PrivateHalf) -> Result<Self> {
        let (library, context, mut der) = (libcrypto(), own_context()?, spki.as_ptr());
        let length = c_long::try_from(spki.len()).map_err(Error::invalid)?;
        // SAFETY: `der` has that length, and the key that it returns is ours.
        let public = unsafe {
            let raw =
                (library.d2i_PUBKEY_ex)(ptr::null_mut(), &mut der, length, context, ptr::null());
            Owned::new(raw, library.EVP_PKEY_free, c"reading the stub's public key")?
        };
        Ok(Self {
            family,
            public: Some(Arc::new(PublicHalf(public))),
            private: Some(private.into()),
        })
    }

    /// An `EVP_PKEY` that lives as long as `self`.
    pub(super) fn public(&self) -> Result<Raw> {
        Ok(self.public.as_ref().ok_or_else(|| Error::invalid("the key is empty"))?.0.raw())
    }
}

impl Family {
    pub(super) fn name(self) -> &'static CStr {
        match self {
            Self::Ec => c"EC",
            Self::Rsa => c"RSA",
            Self::Ed25519 => c"ED25519",
        }
    }
}

impl From<KeyKind> for Family {
    fn from(kind: KeyKind) -> Self {
        match kind {
            KeyKind::P256 | KeyKind::P384 => Self::Ec,
            KeyKind::Rsa => Self::Rsa,
            KeyKind::Ed25519 => Self::Ed25519,
        }
    }
}

unsafe extern "C" fn load(reference: *const Key, size: usize) -> *mut Key {
    create(|| match size == size_of::<Key>() {
        // SAFETY: only our decoder makes references to this provider's keys, and it is still running.
        true => unsafe { borrow(reference, "reference") }.cloned(),
        false => Err(Error::invalid("the reference is not to a stub")),
    })
}

unsafe extern "C" fn dup(key: *const Key, selection: c_int) -> *mut Key {
    create(|| {
        // SAFETY: it came from `create`, as all keys below did.
        let mut key = unsafe { borrow(key, "key") }?.clone();
        key.private.take_if(|_| selection & PRIVATE_KEY == 0);
        Ok(key)
    })
}

unsafe extern "C" fn has(key: *const Key, selection: c_int) -> c_int {
    let has = |key: &Key| match selection & PRIVATE_KEY {
        0 => key.public.is_some(),
        _ => key.private.is_some(),
    };
    // SAFETY: it is NULL or a key.
    unsafe { key.as_ref() }.is_some_and(has).into()
}

unsafe extern "C" fn matches(one: *const Key, other: *const Key, selection: c_int) -> c_int {
    answer(|| {
        let compare = match selection & (PRIVATE_KEY | PUBLIC_KEY) {
            0 => libcrypto().EVP_PKEY_parameters_eq,
            _ => libcrypto().EVP_PKEY_eq,
        };
        // SAFETY: both are keys.
        Ok(unsafe { compare(borrow(one, "key")?.public()?, borrow(other, "key")?.public()?) } == 1)
    })
}

unsafe extern "C" fn get_params(key: *const Key, params: *mut Param<'_>) -> c_int {
    // SAFETY: a key, and a list that is passed on as it came.
    answer(|| unsafe {
        Ok((libcrypto().EVP_PKEY_get_params)(borrow(key, "key")?.public()?, params) > 0)
    })
}

/// Refuses an ordinary private key in silence, and OpenSSL then uses that key's own provider.
unsafe extern "C" fn import(key: *mut Key, selection: c_int, params: *const Param<'_>) -> c_int {
    // SAFETY: a key that no one shares yet, and a list that is passed on as it came.
    answer(|| unsafe {
        if Param::each(params).any(|(name, _)| matches!(name, b"priv" | b"d")) {
            return Ok(false);
        }
        let (library, key) = (libcrypto(), borrow_mut(key, "key")?);
        let name = key.family.name().as_ptr();
        let maker = (library.EVP_PKEY_CTX_new_from_name)(own_context()?, name, ptr::null());
        let maker = Owned::new(maker, library.EVP_PKEY_CTX_free, c"EVP_PKEY_CTX_new_from_name")?;
        check((library.EVP_PKEY_fromdata_init)(maker.raw()), c"EVP_PKEY_fromdata_init")?;
        let mut public = ptr::null_mut();
        let made = (library.EVP_PKEY_fromdata)(maker.raw(), &mut public, selection, params);
        let public = Owned::new(public, library.EVP_PKEY_free, c"EVP_PKEY_fromdata")?;
        check(made, c"EVP_PKEY_fromdata")?;
        (key.public, key.private) = (Some(Arc::new(PublicHalf(public))), None);
        Ok(true)
    })
}

/// Refuses in silence too, because OpenSSL asks for the private half before every signature.
unsafe extern "C" fn export(key: *const Key, selection: c_int, to: Callback, with: Raw) -> c_int {
    // SAFETY: a key, and a callback that is passed on as it came.
    answer(|| unsafe {
        let key = borrow(key, "key")?;
        let is_refused = selection & PRIVATE_KEY != 0 && key.private.is_some();
        Ok(!is_refused && (libcrypto().EVP_PKEY_export)(key.public()?, selection, to, with) > 0)
    })
}

extern "C" fn public_params(_: Raw) -> *const Param<'static> {
    PUBLIC_PARAMS.as_ptr()
}

extern "C" fn transferred_params(_selection: c_int) -> *const Param<'static> {
    PUBLIC_PARAMS.as_ptr()
}

extern "C" fn ec_operation_name(operation: c_int) -> *const c_char {
    const KEY_EXCHANGE: c_int = 11;
    if operation == KEY_EXCHANGE { c"ECDH" } else { c"ECDSA" }.as_ptr()
}
