//! Key pairs in a keyserver. A pair is named by its public key, and no call returns the other half.

use std::ffi::{OsStr, c_char};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, PathBuf};
use std::time::Duration;

use channel::Routing;
use protocol::keys::{Address, Delete, Generate, KeyId, List, Rules, Sign, Stub};
use secret::KeyKind;

use super::status::Status;
use crate::boundary::{self, Error, Output, Result, borrow, borrow_mut, guard};
use crate::link::{DEFAULT_TIMEOUT, Target};
use crate::message::Message;

/// Enough for a signature by any key.
pub const PHOENIX_SIGNATURE_MAX: usize = 512;

/// TLS's numbers for signature schemes. Either curve takes any of the three hashes. A PSS salt is as
/// long as the hash.
pub const PHOENIX_ECDSA_SHA256: u16 = 0x0403;
pub const PHOENIX_ECDSA_SHA384: u16 = 0x0503;
pub const PHOENIX_ECDSA_SHA512: u16 = 0x0603;
pub const PHOENIX_ED25519: u16 = 0x0807;
pub const PHOENIX_RSA_PKCS1_SHA256: u16 = 0x0401;
pub const PHOENIX_RSA_PKCS1_SHA384: u16 = 0x0501;
pub const PHOENIX_RSA_PKCS1_SHA512: u16 = 0x0601;
pub const PHOENIX_RSA_PSS_SHA256: u16 = 0x0804;
pub const PHOENIX_RSA_PSS_SHA384: u16 = 0x0805;
pub const PHOENIX_RSA_PSS_SHA512: u16 = 0x0806;

/// Threads and forked children may share one. It connects when it needs to, and again after the
/// keyserver restarts.
#[derive(Debug)]
pub struct Keyserver(pub(crate) Target);

/// A SubjectPublicKeyInfo, as in a certificate.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct PublicKey {
    pub length: usize,
    pub der: [u8; 1024],
}

/// The search for an RSA key's primes has no fixed length.
const GENERATE_TIMEOUT: Duration = Duration::from_secs(120);
const LONGEST_STUB_FILE: u64 = 1 << 20;

/// `path` is the keyserver's state folder, its socket, or the stub of any of its keys. A stub also
/// works for a user who cannot enter the folder. A `timeout_ms` of 0 means 10 seconds a call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_keyserver_open(
    path: *const c_char,
    timeout_ms: u32,
    out: *mut *mut Keyserver,
) -> Status {
    let open = || {
        // SAFETY: the header's rules, here and below.
        let path = unsafe { path_from(path) }?;
        let address = match (path.is_file(), path.is_dir()) {
            (true, _) => read_stub(path)?.address,
            (_, true) => Address::new(&path.join("keyserver.sock")),
            _ => Address::new(&path),
        };
        let timeout = Some(Duration::from_millis(timeout_ms.into())).filter(|time| !time.is_zero());
        let timeout = timeout.unwrap_or(DEFAULT_TIMEOUT);
        Ok(Keyserver(Target { address, timeout, routing: Routing::Auto }))
    };
    // SAFETY: the header's rules.
    guard(|| unsafe { boundary::hand_out(out, open) })
}

/// How later calls and sessions reach the keyserver: "auto", which is the default, "socket" or
/// "ring". No other thread may use the handle meanwhile.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_keyserver_set_calls(
    keyserver: *mut Keyserver,
    calls: *const c_char,
) -> Status {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let routing = boundary::text(calls, "calls")?.parse().map_err(Error::invalid)?;
        borrow_mut(keyserver, "keyserver")?.0.routing = routing;
        Ok(())
    })
}

/// Takes NULL too. Its sessions stay open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_keyserver_close(keyserver: *mut Keyserver) {
    // SAFETY: the header's rules.
    unsafe { boundary::release(keyserver) }
}

/// Makes a pair that only this user may use, and returns once it is on the disk. `kind` is "p256",
/// "p384", "ed25519", "rsa2048", "rsa3072" or "rsa4096". `purpose` is "tls-server", "tls-client",
/// "sessions" or "any".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_key_generate(
    keyserver: *const Keyserver,
    kind: *const c_char,
    purpose: *const c_char,
    out: *mut PublicKey,
) -> Status {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let (target, out) = (&borrow(keyserver, "keyserver")?.0, borrow_mut(out, "out")?);
        let kind = boundary::text(kind, "kind")?.parse();
        let kind = kind.map_err(|cause| Error::invalid(format_args!("`kind`: {cause}")))?;
        let purpose = boundary::text(purpose, "purpose")?.parse();
        let purpose =
            purpose.map_err(|cause| Error::invalid(format_args!("`purpose`: {cause}")))?;
        let rules = Rules { purposes: vec![purpose], ..Rules::default() };
        let patient = Target { timeout: target.timeout.max(GENERATE_TIMEOUT), ..target.clone() };
        *out = PublicKey::of(&patient.call_once(&Generate { kind, rules }, None)?)?;
        Ok(())
    })
}

/// The keys that this user may use, or for an administrator all of them. `count` is in keys; start
/// with 0 to learn how many there are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_key_list(
    keyserver: *const Keyserver,
    keys: *mut PublicKey,
    count: *mut usize,
) -> Status {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let output = Output::new(keys, count, "keys")?;
        let listed = borrow(keyserver, "keyserver")?.0.call(&List, None)?;
        output
            .write(&listed.iter().map(|key| PublicKey::of(&key.stub)).collect::<Result<Vec<_>>>()?)
    })
}

/// Returns once the pair is gone from the disk.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_key_delete(
    keyserver: *const Keyserver,
    key: *const PublicKey,
) -> Status {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        borrow(keyserver, "keyserver")?.0.call_once(&Delete(borrow(key, "key")?.id()?), None)
    })
}

/// Hashes and signs `message`, if the key's purpose allows it. An ECDSA signature is in DER.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_key_sign(
    keyserver: *const Keyserver,
    key: *const PublicKey,
    scheme: u16,
    message: *const u8,
    message_length: usize,
    signature: *mut u8,
    signature_length: *mut usize,
) -> Status {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let output = Output::new(signature, signature_length, "signature")?;
        let input =
            Message::input_of(boundary::bytes(message, message_length, "message")?, scheme)?;
        let sign = Sign { key: borrow(key, "key")?.id()?, scheme, input, pass: None };
        output.write(&borrow(keyserver, "keyserver")?.0.call(&sign, None)?)
    })
}

/// The scheme that suits a key best, or 0 if it is no key. It asks no keyserver.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_key_scheme(key: *const PublicKey) -> u16 {
    // SAFETY: the header's rules.
    let kind = || unsafe { borrow(key, "key") }?.kind();
    boundary::catch(|| Ok(kind()?.schemes()[0].into())).unwrap_or(0)
}

/// The public key in a stub file, such as `phoenix key generate` prints. It asks no keyserver.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_key_from_stub(path: *const c_char, out: *mut PublicKey) -> Status {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        *borrow_mut(out, "out")? = PublicKey::of(&read_stub(path_from(path)?)?)?;
        Ok(())
    })
}

/// A key's stub as PEM, with no NUL, for a server that uses the OpenSSL provider.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_key_to_stub(
    keyserver: *const Keyserver,
    key: *const PublicKey,
    pem: *mut u8,
    pem_length: *mut usize,
) -> Status {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let (output, id) = (Output::new(pem, pem_length, "pem")?, borrow(key, "key")?.id()?);
        let listed = borrow(keyserver, "keyserver")?.0.call(&List, None)?;
        let found = listed.iter().find(|key| key.stub.id() == id);
        let missing = || Error::new(Status::NotFound, "this user has no such key");
        output.write(found.ok_or_else(missing)?.stub.to_pem().as_bytes())
    })
}

impl PublicKey {
    fn of(stub: &Stub) -> Result<Self> {
        let mut key = Self { length: stub.public_key.len(), der: [0; _] };
        let room = key.der.get_mut(..key.length);
        room.ok_or_else(|| Error::invalid("the key is too long"))?
            .copy_from_slice(&stub.public_key);
        Ok(key)
    }

    fn kind(&self) -> Result<KeyKind> {
        let kind = self.der.get(..self.length).and_then(KeyKind::of);
        kind.ok_or_else(|| Error::invalid("`key` is not a public key that Phoenix supports"))
    }

    pub(crate) fn id(&self) -> Result<KeyId> {
        self.kind().map(|_| KeyId::of(&self.der[..self.length]))
    }
}

/// Absolute, because a daemon leaves its folder.
pub(super) unsafe fn path_from(path: *const c_char) -> Result<PathBuf> {
    // SAFETY: the caller's promise.
    let path = OsStr::from_bytes(unsafe { boundary::c_string(path, "path") }?.to_bytes());
    path::absolute(path).map_err(|cause| Error::invalid(format_args!("`path`: {cause}")))
}

fn read_stub(path: PathBuf) -> Result<Stub> {
    let (name, mut text) = (path.display(), Vec::new());
    File::open(&path)
        .and_then(|file| file.take(LONGEST_STUB_FILE).read_to_end(&mut text))
        .map_err(|cause| Error::new(Status::Failed, format_args!("cannot read {name}: {cause}")))?;
    Stub::parse(&text).map_err(|cause| Error::invalid(format_args!("{name}: {cause}")))
}
