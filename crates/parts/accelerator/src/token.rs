//! All the calls into a vendor's module.

use std::num::NonZeroU16;
use std::path::PathBuf;

use cryptoki::context::{CInitializeArgs, CInitializeFlags, Pkcs11};
use cryptoki::error::{Error, RvError};
use cryptoki::mechanism::elliptic_curve::{EcKdf, Ecdh1DeriveParams};
use cryptoki::mechanism::rsa::{PkcsMgfType, PkcsPssParams};
use cryptoki::mechanism::{Mechanism, MechanismType};
use cryptoki::object::{Attribute, AttributeType, KeyType, ObjectClass, ObjectHandle};
use cryptoki::session::{Session, UserType};
use cryptoki::slot::Slot;
use cryptoki::types::AuthPin;
use notation::{Size, printable};
use parking_lot::Mutex;
use secret::{Digest, Secret};
use serde::{Deserialize, Serialize};

use crate::calls::{Hash, Method, Wrapped};

/// The `[keyserver.accelerator]` table. It is the host's, and says only where a device is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub module: PathBuf,
    /// The token's label. It may be left out if there is only one.
    pub token: Option<String>,
    /// With none, the device must need no login, or ask for the PIN itself.
    pub pin_file: Option<PathBuf>,
    /// How many signatures the device works on at once.
    #[serde(default = "count::<16>")]
    pub sessions: NonZeroU16,
    /// How many keys it holds at once.
    #[serde(default = "count::<1024>")]
    pub keys: NonZeroU16,
}

/// A token on which the user is logged in.
#[derive(Debug)]
pub struct Token {
    /// Loaded keys last as long as the session that made them, which is this one.
    keeper: Mutex<Session>,
    module: Pkcs11,
    slot: Slot,
}

/// The key pair by which a device is pinned.
#[derive(Debug)]
pub(crate) struct Identity {
    private: ObjectHandle,
    pub(crate) point: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
pub enum TokenError {
    #[error("cannot load the module {}: {cause}", path.display())]
    Module { path: PathBuf, cause: String },
    #[error(
        "the module {} did not start; check its own configuration, and this user's access to it: {cause}",
        path.display()
    )]
    Start { path: PathBuf, cause: String },
    #[error("cannot read the PIN from {}: {cause}", path.display())]
    PinFile { path: PathBuf, cause: std::io::Error },
    #[error("the token refuses the login: {0}")]
    Login(RvError),
    #[error("`token` must be the label of exactly one token; the module has {0}")]
    Which(String),
    #[error("the token has no identity; make one with `phoenix accelerator identity`")]
    NoIdentity,
    #[error("the token's objects named {LABEL:?} are not one P-256 pair that was made inside it")]
    BadIdentity,
    #[error("the token does not keep the key from being extracted")]
    Extractable,
    #[error("{0}")]
    Pkcs11(#[from] Error),
}

const LABEL: &str = "phoenix identity";
/// The curve's object identifier, in DER.
const P256: &[u8] = b"\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07";
const POINT: usize = 65;
/// For a key that stays inside the token, and is gone with the session.
const KEPT_INSIDE: [Attribute; 4] = [
    Attribute::Token(false),
    Attribute::Private(true),
    Attribute::Sensitive(true),
    Attribute::Extractable(false),
];

fn count<const N: u16>() -> NonZeroU16 {
    NonZeroU16::new(N).unwrap_or(NonZeroU16::MIN)
}

impl Settings {
    pub fn new(module: PathBuf, token: Option<String>, pin_file: Option<PathBuf>) -> Self {
        Self { module, token, pin_file, sessions: count::<16>(), keys: count::<1024>() }
    }

    /// With its paths taken as relative to the `file` that it was read from.
    pub fn resolved(self, file: &notation::ConfigFile) -> Self {
        let pin_file = self.pin_file.map(|path| file.resolve(path));
        Self { module: file.resolve(self.module), pin_file, ..self }
    }

    /// The first line of `pin_file`. It is read apart, so that this can precede the sandbox.
    pub fn read_pin(&self) -> Result<Option<Secret>, TokenError> {
        let Some(path) = &self.pin_file else { return Ok(None) };
        let failed = |cause| TokenError::PinFile { path: path.clone(), cause };
        let text =
            notation::decode_text(&notation::file::read(path, Size::kib(4)).map_err(failed)?);
        // An empty one would use up one of the token's few attempts.
        let pin = text.split(['\r', '\n']).map(str::trim).find(|line| !line.is_empty());
        let pin = pin.ok_or_else(|| failed(std::io::Error::other("the file is empty")))?;
        Ok(Some(Secret::new(pin.into())))
    }
}

impl Token {
    /// Runs the vendor's code in this process.
    pub fn open(settings: &Settings, pin: Option<&Secret>) -> Result<Self, TokenError> {
        let path = &settings.module;
        let module = Pkcs11::new(path)
            .map_err(|error| TokenError::Module { path: path.clone(), cause: error.to_string() })?;
        module
            .initialize(CInitializeArgs::new(CInitializeFlags::OS_LOCKING_OK))
            .map_err(|error| TokenError::Start { path: path.clone(), cause: error.to_string() })?;
        let mut tokens = Vec::new();
        for slot in module.get_slots_with_initialized_token()? {
            tokens.push((slot, module.get_token_info(slot)?));
        }
        let is_meant = |label: &str| settings.token.as_ref().is_none_or(|wanted| wanted == label);
        let meant: Vec<_> = tokens.iter().filter(|(_, info)| is_meant(info.label())).collect();
        let [&(slot, ref info)] = meant[..] else {
            let labels: Vec<_> = tokens.iter().map(|(_, it)| format!("{:?}", it.label())).collect();
            let labels = if labels.is_empty() { "none".into() } else { labels.join(", ") };
            return Err(TokenError::Which(printable(&labels)));
        };
        let keeper = module.open_rw_session(slot)?;
        if info.login_required() {
            let pin = pin.map(|pin| AuthPin::from(&*String::from_utf8_lossy(pin.expose())));
            match keeper.login(UserType::User, pin.as_ref()) {
                Ok(()) | Err(Error::Pkcs11(RvError::UserAlreadyLoggedIn, _)) => {}
                Err(error) => {
                    return Err(match error.into() {
                        TokenError::Pkcs11(Error::Pkcs11(cause, _)) if !is_outage(cause) => {
                            TokenError::Login(cause)
                        }
                        other => other,
                    });
                }
            }
        }
        Ok(Self { keeper: keeper.into(), module, slot })
    }

    /// The identity to pin, and whether it had to be made first.
    pub fn ensure_identity(&self) -> Result<(Digest, bool), TokenError> {
        let is_new = matches!(self.identity(), Err(TokenError::NoIdentity));
        if is_new {
            let both = [Attribute::Token(true), Attribute::Label(LABEL.into())];
            let public = [Attribute::EcParams(P256.into()), Attribute::Derive(true)];
            let private = [
                Attribute::Derive(true),
                Attribute::Sign(false),
                Attribute::Decrypt(false),
                Attribute::Unwrap(false),
            ];
            let public = [&both[..], &public].concat();
            let private = [&both[..], &KEPT_INSIDE[1..], &private].concat();
            self.keeper.lock().generate_key_pair(&Mechanism::EccKeyPairGen, &public, &private)?;
        }
        Ok((Digest::of(&self.identity()?.point), is_new))
    }

    pub(crate) fn identity(&self) -> Result<Identity, TokenError> {
        let keeper = self.keeper.lock();
        let find =
            |class| keeper.find_objects(&[Attribute::Class(class), Attribute::Label(LABEL.into())]);
        let halves = (find(ObjectClass::PUBLIC_KEY)?, find(ObjectClass::PRIVATE_KEY)?);
        let (public, private) = match (&halves.0[..], &halves.1[..]) {
            ([], []) => return Err(TokenError::NoIdentity),
            (&[public], &[private]) => (public, private),
            _ => return Err(TokenError::BadIdentity),
        };
        let born_inside = [Attribute::NeverExtractable(true), Attribute::AlwaysSensitive(true)];
        // Most modules put the point in an OCTET STRING, and some do not.
        match &keeper.get_attributes(public, &[AttributeType::EcPoint])?[..] {
            [Attribute::EcPoint(point)]
                if matches!(point.len().checked_sub(POINT), Some(0 | 2))
                    && has(&keeper, private, &born_inside)? =>
            {
                Ok(Identity { private, point: point[point.len() - POINT..].to_vec() })
            }
            _ => Err(TokenError::BadIdentity),
        }
    }

    pub(crate) fn session(&self) -> Result<Session, TokenError> {
        Ok(self.module.open_ro_session(self.slot)?)
    }

    /// The device works out the wrapping key and unwraps inside itself.
    pub(crate) fn load(&self, own: &Identity, key: &Wrapped) -> Result<ObjectHandle, TokenError> {
        let keeper = self.keeper.lock();
        let agree = Mechanism::Ecdh1Derive(Ecdh1DeriveParams::new(EcKdf::null(), &key.throwaway));
        let only_unwraps = [
            Attribute::Class(ObjectClass::SECRET_KEY),
            Attribute::KeyType(KeyType::AES),
            Attribute::ValueLen(32.into()),
            Attribute::Unwrap(true),
            Attribute::Wrap(false),
            Attribute::Encrypt(false),
            Attribute::Decrypt(false),
        ];
        let only_signs = [
            Attribute::Class(ObjectClass::PRIVATE_KEY),
            Attribute::KeyType(if key.is_rsa { KeyType::RSA } else { KeyType::EC }),
            Attribute::Sign(true),
            Attribute::Decrypt(false),
            Attribute::Unwrap(false),
        ];
        let template = [&KEPT_INSIDE[..], &only_unwraps].concat();
        let shared = keeper.derive_key(&agree, own.private, &template)?;
        let template = [&KEPT_INSIDE[..], &only_signs].concat();
        let loaded = keeper
            .unwrap_key(&Mechanism::AesKeyWrapPad, shared, &key.padded, &template)
            .or_else(|_| keeper.unwrap_key(&Mechanism::AesKeyWrap, shared, &key.filled, &template));
        let _ = keeper.destroy_object(shared);
        let loaded = loaded?;
        match has(&keeper, loaded, &KEPT_INSIDE[2..]) {
            Ok(true) => Ok(loaded),
            other => {
                let _ = keeper.destroy_object(loaded);
                other.and(Err(TokenError::Extractable))
            }
        }
    }

    pub(crate) fn destroy(&self, key: ObjectHandle) {
        let _ = self.keeper.lock().destroy_object(key);
    }
}

pub(crate) fn sign(
    session: &Session,
    key: ObjectHandle,
    method: Method,
    digest: &[u8],
) -> Result<Vec<u8>, TokenError> {
    let facts = |hash| match hash {
        Hash::Sha256 => (MechanismType::SHA256, PkcsMgfType::MGF1_SHA256, 32_u8, 1),
        Hash::Sha384 => (MechanismType::SHA384, PkcsMgfType::MGF1_SHA384, 48, 2),
        Hash::Sha512 => (MechanismType::SHA512, PkcsMgfType::MGF1_SHA512, 64, 3),
    };
    Ok(match method {
        Method::Ecdsa => session.sign(&Mechanism::Ecdsa, key, digest),
        Method::Pss(hash) => {
            let (hash_alg, mgf, length, _) = facts(hash);
            let salted =
                PkcsPssParams { hash_alg, mgf, s_len: std::ffi::c_ulong::from(length).into() };
            session.sign(&Mechanism::RsaPkcsPss(salted), key, digest)
        }
        Method::Pkcs1(hash) => {
            // DigestInfo (RFC 8017, 9.2). The three hashes differ in the last arc of their OID.
            let (_, _, length, arc) = facts(hash);
            let nist = b"\x30\x0d\x06\x09\x60\x86\x48\x01\x65\x03\x04\x02";
            let info = [&[0x30, 17 + length][..], nist, &[arc, 5, 0, 4, length], digest].concat();
            session.sign(&Mechanism::RsaPkcs, key, &info)
        }
    }?)
}

fn has(session: &Session, object: ObjectHandle, wanted: &[Attribute]) -> Result<bool, TokenError> {
    let kinds: Vec<_> = wanted.iter().map(Attribute::attribute_type).collect();
    Ok(session.get_attributes(object, &kinds)? == wanted)
}

impl TokenError {
    /// Trying again would only use up the token's attempts, and lock it.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Login(_))
    }

    /// The device was reset or removed, and has to be opened again.
    pub(crate) fn is_outage(&self) -> bool {
        matches!(self, Self::Pkcs11(Error::Pkcs11(cause, _)) if is_outage(*cause))
    }

    pub(crate) fn is_forgotten_key(&self) -> bool {
        use RvError::{KeyHandleInvalid, ObjectHandleInvalid};
        matches!(self, Self::Pkcs11(Error::Pkcs11(KeyHandleInvalid | ObjectHandleInvalid, _)))
    }
}

fn is_outage(cause: RvError) -> bool {
    matches!(
        cause,
        RvError::CryptokiNotInitialized
            | RvError::DeviceError
            | RvError::DeviceRemoved
            | RvError::SessionClosed
            | RvError::SessionHandleInvalid
            | RvError::TokenNotPresent
            | RvError::UserNotLoggedIn
    )
}
