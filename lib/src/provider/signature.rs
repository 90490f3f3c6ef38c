//! Signatures: the keyserver makes them, and the default provider checks them.

use std::ffi::{CStr, CString, c_char, c_int};
use std::{mem, ptr};

use protocol::keys::{Input, Sign};

use super::abi::{Algorithm, Dispatch, Param, dispatch};
use super::key::{ED25519, Family, Key, RSA};
use super::libcrypto::{Owned, Raw, check, libcrypto, own_context};
use super::{answer, create, duplicate, job, release};
use crate::boundary::{self, Error, Output, Result, borrow, borrow_mut};
use crate::message::Message;

#[derive(Clone, Default)]
struct Operation {
    key: Option<Key>,
    digest: Option<CString>,
    pss: bool,
    /// Bytes, or one of OpenSSL's negative codes.
    salt: Option<c_int>,
    mask_digest: Option<CString>,
    message: Message,
}

const FUNCTIONS: &[Dispatch] = dispatch! {
    1 => new,
    2 => sign_digest_init,
    3 => sign_digest,
    8 => sign_init,
    9 => update,
    10 => sign_final,
    11 => sign,
    12 => verify_init,
    13 => update,
    14 => verify_final,
    15 => verify,
    16 => release::<Operation>,
    17 => duplicate::<Operation>,
    18 => get_params,
    19 => known_params,
    20 => set_params,
    21 => known_params,
};

pub(super) const ALGORITHMS: &[Algorithm] = &[
    Algorithm::new(c"ECDSA", c"provider=phoenix", FUNCTIONS),
    Algorithm::new(RSA, c"provider=phoenix", FUNCTIONS),
    Algorithm::new(ED25519, c"provider=phoenix", FUNCTIONS),
    Algorithm::END,
];

const PADDINGS: &[(&str, c_int)] = &[("pkcs1", PKCS1), ("pss", PSS)];
const PKCS1: c_int = 1;
const PSS: c_int = 6;
const SALTS: &[(&str, c_int)] =
    &[("digest", AS_DIGEST), ("auto", -2), ("max", -3), ("auto-digestmax", UP_TO_DIGEST)];
const AS_DIGEST: c_int = -1;
const UP_TO_DIGEST: c_int = -4;

impl Operation {
    /// With no key, it starts again on the last one.
    unsafe fn start(&mut self, digest: *const c_char, key: *const Key) {
        // SAFETY: each is NULL or what its type says.
        let (digest, key) = unsafe { (boundary::c_string(digest, "digest").ok(), key.as_ref()) };
        if let Some(key) = key {
            *self = Self { key: Some(key.clone()), ..Self::default() };
        }
        self.digest = digest.filter(|name| !name.is_empty()).map(Into::into).or(self.digest.take());
        self.message = Message::default();
    }

    unsafe fn set(&mut self, params: *const Param<'_>) -> Result {
        // SAFETY: OpenSSL's list.
        for (name, param) in unsafe { Param::each(params) } {
            let bad = || Error::invalid(format_args!("unsupported {}", name.escape_ascii()));
            let text = || param.as_text().and_then(|text| CString::new(text).ok()).ok_or_else(bad);
            match name {
                b"digest" => self.digest = Some(text()?),
                b"mgf1-digest" => self.mask_digest = Some(text()?),
                b"saltlen" => self.salt = Some(number(param, SALTS).ok_or_else(bad)?),
                b"pad-mode" => match number(param, PADDINGS) {
                    Some(padding @ (PKCS1 | PSS)) => self.pss = padding == PSS,
                    _ => return Err(bad()),
                },
                _ => {}
            }
        }
        Ok(())
    }

    fn key(&self) -> Result<&Key> {
        self.key.as_ref().ok_or_else(|| Error::invalid("the operation has no key"))
    }

    /// TLS's number for what was asked (RFC 8446, 4.2.3).
    fn scheme(&self) -> Result<u16> {
        let family = self.key()?.family;
        if family == Family::Ed25519 {
            let bad = || Error::invalid("Ed25519 takes no digest");
            return self.digest.is_none().then_some(0x0807).ok_or_else(bad);
        }
        let (hash, length) = hash(self.digest.as_deref().unwrap_or(c"SHA256"))?;
        match (family, self.pss) {
            (Family::Rsa, true) => {
                let mask = self.mask_digest.as_deref().map(self::hash).transpose()?;
                let fits = |salt| [length, AS_DIGEST, UP_TO_DIGEST].contains(&salt);
                let usual = mask.is_none_or(|mask| mask.0 == hash) && self.salt.is_none_or(fits);
                let bad = || Error::invalid("PSS needs one digest throughout, and a salt as long");
                usual.then_some(0x0800 | hash).ok_or_else(bad)
            }
            (Family::Rsa, false) => Ok(hash << 8 | 1),
            _ => Ok(hash << 8 | 3),
        }
    }

    /// With nowhere to put the signature, it gives only the greatest length.
    unsafe fn sign(
        &self,
        (signature, length, room): (*mut u8, *mut usize, usize),
        input: impl FnOnce(u16) -> Result<Input>,
    ) -> Result<bool> {
        // SAFETY: OpenSSL's place for the length.
        let length = unsafe { borrow_mut(length, "length") }?;
        if signature.is_null() {
            *length = self.longest_signature()?;
            return Ok(true);
        }
        *length = room;
        // SAFETY: there is that much room.
        let output = unsafe { Output::new(signature, length, "signature") }?;
        let (key, scheme) = (self.key()?, self.scheme()?);
        let private = key.private.as_ref().ok_or_else(|| Error::invalid("the key is public"))?;
        let sign = Sign { key: private.id, scheme, input: input(scheme)?, pass: private.pass };
        output.write(&job::run(|pause| private.keyserver.call(&sign, pause))?).map(|()| true)
    }

    fn longest_signature(&self) -> Result<usize> {
        // SAFETY: the key is alive.
        let size = unsafe { (libcrypto().EVP_PKEY_get_size)(self.key()?.public()?) };
        usize::try_from(size).map_err(Error::invalid)
    }

    /// An `EVP_MD_CTX` of the default provider, for the same key and settings.
    fn verifier(&self) -> Result<Owned> {
        let (library, key, salt) = (libcrypto(), self.key()?, self.salt.unwrap_or(AS_DIGEST));
        let mut params = Vec::new();
        if self.pss {
            params.push(Param::text(c"pad-mode", c"pss"));
            params.push(Param::of(c"saltlen", Param::INTEGER, &salt));
            params
                .extend(self.mask_digest.as_deref().map(|name| Param::text(c"mgf1-digest", name)));
        }
        params.push(Param::END);
        let digest = self.digest.as_deref().map_or(ptr::null(), CStr::as_ptr);
        // SAFETY: the new context is ours, and takes a reference of its own to the key.
        unsafe {
            let verifier = (library.EVP_MD_CTX_new)();
            let verifier = Owned::new(verifier, library.EVP_MD_CTX_free, c"EVP_MD_CTX_new")?;
            let started = (library.EVP_DigestVerifyInit_ex)(
                verifier.raw(),
                ptr::null_mut(),
                digest,
                own_context()?,
                ptr::null(),
                key.public()?,
                params.as_ptr(),
            );
            check(started, c"EVP_DigestVerifyInit_ex").map(|()| verifier)
        }
    }
}

/// TLS's number for a digest, and the digest's length.
fn hash(name: &CStr) -> Result<(u16, c_int)> {
    let name = name.to_string_lossy().to_ascii_uppercase();
    match ["SHA2-", "SHA-", "SHA"].iter().find_map(|prefix| name.strip_prefix(prefix)) {
        Some("256") => Ok((4, 32)),
        Some("384") => Ok((5, 48)),
        Some("512") => Ok((6, 64)),
        _ => Err(Error::invalid(format_args!("keys sign with SHA-256, -384 or -512, not {name}"))),
    }
}

/// OpenSSL passes these as integers, as digits, or by name.
fn number(param: &Param<'_>, names: &[(&str, c_int)]) -> Option<c_int> {
    let Some(text) = param.as_text() else {
        let mut number = 0;
        // SAFETY: both are references.
        return (unsafe { (libcrypto().OSSL_PARAM_get_int)(param, &mut number) } > 0)
            .then_some(number);
    };
    names.iter().find(|(name, _)| *name == text).map(|named| named.1).or(text.parse().ok())
}

extern "C" fn new(_: Raw, _properties: *const c_char) -> *mut Operation {
    create(|| Ok(Operation::default()))
}

/// libssl calls this to learn which digests it may agree to.
unsafe extern "C" fn sign_init(
    operation: *mut Operation,
    digest: *const c_char,
    key: *const Key,
    params: *const Param<'_>,
) -> c_int {
    // SAFETY: the operation came from `create`, as all below did.
    unsafe {
        match verify_init(operation, digest, key, params) {
            0 => 0,
            _ => answer(|| borrow(operation, "operation")?.scheme().map(|_| true)),
        }
    }
}

unsafe extern "C" fn verify_init(
    operation: *mut Operation,
    digest: *const c_char,
    key: *const Key,
    params: *const Param<'_>,
) -> c_int {
    // SAFETY: an operation, and OpenSSL's arguments as they came.
    answer(|| unsafe {
        let operation = borrow_mut(operation, "operation")?;
        operation.start(digest, key);
        operation.set(params).map(|()| true)
    })
}

unsafe extern "C" fn update(operation: *mut Operation, data: *const u8, length: usize) -> c_int {
    // SAFETY: an operation, and that many bytes.
    answer(|| unsafe {
        let operation = borrow_mut(operation, "operation")?;
        let (data, mut message) =
            (boundary::bytes(data, length, "data")?, mem::take(&mut operation.message));
        // A caller that carries on after an error must not get a signature over a part.
        message.extend(data, || operation.scheme()).inspect_err(|_| operation.key = None)?;
        operation.message = message;
        Ok(true)
    })
}

unsafe extern "C" fn sign_final(
    operation: *const Operation,
    signature: *mut u8,
    length: *mut usize,
    room: usize,
) -> c_int {
    // SAFETY: an operation, and OpenSSL's arguments as they came.
    answer(|| unsafe {
        let operation = borrow(operation, "operation")?;
        operation.sign((signature, length, room), |_| Ok(operation.message.clone().into()))
    })
}

unsafe extern "C" fn sign(
    operation: *const Operation,
    signature: *mut u8,
    length: *mut usize,
    room: usize,
    message: *const u8,
    message_length: usize,
) -> c_int {
    // SAFETY: an operation, and buffers with their lengths.
    answer(|| unsafe {
        let input = |scheme| {
            Message::input_of(boundary::bytes(message, message_length, "message")?, scheme)
        };
        borrow(operation, "operation")?.sign((signature, length, room), input)
    })
}

unsafe extern "C" fn sign_digest_init(
    operation: *mut Operation,
    key: *const Key,
    params: *const Param<'_>,
) -> c_int {
    // SAFETY: OpenSSL's arguments as they came.
    unsafe { sign_init(operation, ptr::null(), key, params) }
}

unsafe extern "C" fn sign_digest(
    operation: *const Operation,
    signature: *mut u8,
    length: *mut usize,
    room: usize,
    digest: *const u8,
    digest_length: usize,
) -> c_int {
    // SAFETY: an operation, and buffers with their lengths.
    answer(|| unsafe {
        let mut operation = borrow(operation, "operation")?.clone();
        if operation.digest.is_none() && !signature.is_null() {
            // To RSA, no digest means padding with no DigestInfo. ECDSA needs only the length.
            if operation.key()?.family != Family::Ec {
                return Err(Error::invalid("name the digest that was used"));
            }
            operation.digest = CString::new(format!("SHA{}", digest_length.saturating_mul(8))).ok();
        }
        let input = |_| {
            Ok(Input::Digest(boundary::bytes(digest, digest_length, "digest")?.to_vec().into()))
        };
        operation.sign((signature, length, room), input)
    })
}

unsafe extern "C" fn verify_final(
    operation: *const Operation,
    signature: *const u8,
    length: usize,
) -> c_int {
    // SAFETY: an operation, and OpenSSL's arguments as they came.
    answer(|| unsafe {
        let message = borrow(operation, "operation")?.message.whole()?;
        Ok(verify(operation, signature, length, message.as_ptr(), message.len()) == 1)
    })
}

unsafe extern "C" fn verify(
    operation: *const Operation,
    signature: *const u8,
    length: usize,
    message: *const u8,
    message_length: usize,
) -> c_int {
    // SAFETY: an operation, and buffers that are passed on as they came.
    answer(|| unsafe {
        let (verifier, verify) =
            (borrow(operation, "operation")?.verifier()?, libcrypto().EVP_DigestVerify);
        Ok(verify(verifier.raw(), signature, length, message, message_length) == 1)
    })
}

/// What a certificate or a request needs is the algorithm's DER, which the default provider knows.
unsafe extern "C" fn get_params(operation: *const Operation, params: *mut Param<'_>) -> c_int {
    // SAFETY: an operation, and a list that is passed on as it came.
    answer(|| unsafe {
        let (library, verifier) = (libcrypto(), borrow(operation, "operation")?.verifier()?);
        let settings = (library.EVP_MD_CTX_get_pkey_ctx)(verifier.raw());
        Ok((library.EVP_PKEY_CTX_get_params)(settings, params) > 0)
    })
}

unsafe extern "C" fn set_params(operation: *mut Operation, params: *const Param<'_>) -> c_int {
    // SAFETY: an operation, and OpenSSL's list.
    answer(|| unsafe { borrow_mut(operation, "operation")?.set(params).map(|()| true) })
}

extern "C" fn known_params(_operation: Raw, _provider: Raw) -> *const Param<'static> {
    const PARAMS: &[Param<'_>] = &[
        Param::declare(c"algorithm-id", Param::BYTES),
        Param::declare(c"digest", Param::TEXT),
        Param::declare(c"mgf1-digest", Param::TEXT),
        Param::declare(c"pad-mode", Param::TEXT),
        Param::declare(c"saltlen", Param::TEXT),
        Param::END,
    ];
    PARAMS.as_ptr()
}
