//! Reads stubs. OpenSSL offers every key file to every decoder, so whatever is not a stub is passed
//! over without an error.
//!
//! It takes two steps, as for any PEM file, because `OSSL_STORE` looks only for decoders that yield
//! DER. The first finds the block and hands it on as it is, and the second makes the key.

use std::ffi::{CStr, c_int};

use protocol::keys::{Claim, Stub};
use secret::KeyKind;
use zeroize::Zeroizing;

use super::abi::{Algorithm, Callback, Dispatch, PRIVATE_KEY, Param, dispatch};
use super::key::{EC, ED25519, Family, Key, PrivateHalf, RSA};
use super::libcrypto::Raw;
use super::{Provider, answer, job};
use crate::boundary::{Error, Result, borrow};

macro_rules! functions {
    ($decode:expr) => {
        dispatch! { 1 => new, 2 => free, 10 => does_selection, 11 => $decode }
    };
}

const STRUCTURE: &CStr = c"PhoenixKey";
const SECOND_STEP: &CStr = c"provider=phoenix,input=der,structure=PhoenixKey";

pub(super) const ALGORITHMS: &[Algorithm] = &[
    Algorithm::new(c"DER", c"provider=phoenix,input=pem", functions!(find_block)),
    Algorithm::new(EC, SECOND_STEP, functions!(make_key)),
    Algorithm::new(RSA, SECOND_STEP, functions!(make_key)),
    Algorithm::new(ED25519, SECOND_STEP, functions!(make_key)),
    Algorithm::END,
];

/// Several times an RSA-4096 stub with the longest path.
const LONGEST_BLOCK: usize = 64 << 10;
const KEY_OBJECT: c_int = 2;

impl Provider {
    /// Reads one PEM block, as OpenSSL's own decoder does, and returns it if it is a stub.
    unsafe fn next_stub(&self, file: Raw) -> Result<Option<(Stub, Vec<u8>)>> {
        let opening = format!("-----BEGIN {}-----", Stub::LABEL);
        // The line may be a part of an ordinary private key.
        let mut buffer = Zeroizing::new([0; 256]);
        let mut block = Vec::new();
        loop {
            // SAFETY: the buffer has that size.
            let length = unsafe { (self.read_line)(file, buffer.as_mut_ptr(), 256) };
            let line = &buffer[..usize::try_from(length).unwrap_or(0)];
            let holds = |words: &[u8]| memchr::memmem::find(line, words).is_some();
            if !block.is_empty() || holds(opening.as_bytes()) {
                block.extend_from_slice(line);
            }
            if line.is_empty() || holds(b"-----END ") || block.len() > LONGEST_BLOCK {
                break;
            }
        }
        if block.is_empty() {
            return Ok(None);
        }
        // `OSSL_STORE` drops the errors of the second step.
        self.settings.as_ref().map_err(Error::clone)?;
        let stub = job::run(|_| Stub::parse(&block).map_err(Error::invalid))?;
        Ok(Some((stub, block)))
    }

    /// A keyserver that is down or unwilling does not stop the server from starting: the first
    /// signature will say what is wrong.
    fn locate(&self, stub: &Stub) -> Result<PrivateHalf> {
        let settings = self.settings.as_ref().map_err(Error::clone)?;
        let (keyserver, id) = (settings.keyserver_of(stub), stub.id());
        let pass = job::run(|pause| keyserver.call_once(&Claim(id), pause));
        Ok(PrivateHalf { keyserver, id, pass: pass.ok().flatten() })
    }
}

fn family_of(stub: &Stub) -> Result<Family> {
    let unknown = || Error::invalid("the stub is for an unknown kind of key");
    KeyKind::of(&stub.public_key).map(Family::from).ok_or_else(unknown)
}

extern "C" fn new(provider: *mut Provider) -> *mut Provider {
    provider
}

extern "C" fn free(_: *mut Provider) {}

/// Staying out of the way of certificates' keys, which a server may decode for each client.
extern "C" fn does_selection(_: Raw, selection: c_int) -> c_int {
    (selection == 0 || selection & PRIVATE_KEY != 0).into()
}

unsafe extern "C" fn find_block(
    provider: *const Provider,
    file: Raw,
    _selection: c_int,
    found: Callback,
    with: Raw,
    _ask_passphrase: Raw,
    _: Raw,
) -> c_int {
    // SAFETY: our provider, OpenSSL's file, and a list that outlives the callback.
    answer(|| unsafe {
        let Some((stub, block)) = borrow(provider, "provider")?.next_stub(file)? else {
            return Ok(true);
        };
        let object = [
            Param::of(c"type", Param::INTEGER, &KEY_OBJECT),
            Param::text(c"data-type", family_of(&stub)?.name()),
            Param::text(c"data-structure", STRUCTURE),
            Param::of(c"data", Param::BYTES, &block[..]),
            Param::END,
        ];
        Ok(found(object.as_ptr(), with) > 0)
    })
}

unsafe extern "C" fn make_key(
    provider: *const Provider,
    file: Raw,
    _selection: c_int,
    found: Callback,
    with: Raw,
    _ask_passphrase: Raw,
    _: Raw,
) -> c_int {
    // SAFETY: as above.
    answer(|| unsafe {
        let provider = borrow(provider, "provider")?;
        let Some((stub, _)) = provider.next_stub(file)? else { return Ok(true) };
        let key = Key::new(family_of(&stub)?, &stub.public_key, provider.locate(&stub)?)?;
        let object = [
            Param::of(c"type", Param::INTEGER, &KEY_OBJECT),
            Param::text(c"data-type", key.family.name()),
            Param::of(c"reference", Param::BYTES, &key),
            Param::END,
        ];
        Ok(found(object.as_ptr(), with) > 0)
    })
}
