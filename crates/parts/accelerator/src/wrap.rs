//! Wrapping a key with mechanisms that PKCS#11 devices have: ECDH on P-256, then AES key wrap.

use aws_lc_rs::agreement::{ECDH_P256, PrivateKey, UnparsedPublicKey, agree};
use aws_lc_rs::encoding::{AsDer, Pkcs8V1Der};
use aws_lc_rs::key_wrap::{AES_256, AesKek, KeyWrap, KeyWrapPadded};
use aws_lc_rs::signature::{
    ECDSA_P256_SHA256_ASN1_SIGNING, ECDSA_P384_SHA384_ASN1_SIGNING, EcdsaKeyPair, RsaKeyPair,
};
use secret::{Digest, Secret};

use crate::DeviceError;
use crate::calls::Wrapped;

/// `point` is the public half of the device's identity.
///
/// The shared secret is the wrapping key as it is (`CKD_NULL`), because many devices have no
/// derivation for it. Each is used for this one key.
pub(crate) fn wrap(point: &[u8], der: &[u8]) -> Result<Wrapped, DeviceError> {
    let (is_rsa, pkcs8) = pkcs8(der).ok_or(DeviceError::Unsupported)?;
    let pkcs8 = pkcs8.expose();
    let zeros = &[0; 8][..pkcs8.len().next_multiple_of(8) - pkcs8.len()];
    let whole_blocks = Secret::new([pkcs8, zeros].concat());
    let wrap = || {
        let own = PrivateKey::generate(&ECDH_P256).ok()?;
        let device = UnparsedPublicKey::new(&ECDH_P256, point);
        let shared = agree(&own, device, (), |it| Ok(Secret::new(it.to_vec()))).ok()?;
        let cipher = || AesKek::new(&AES_256, shared.expose()).ok();
        let mut room = vec![0; pkcs8.len() + 16];
        Some(Wrapped {
            device: Digest::of(point),
            is_rsa,
            throwaway: own.compute_public_key().ok()?.as_ref().to_vec().into(),
            padded: cipher()?.wrap_with_padding(pkcs8, &mut room).ok()?.to_vec().into(),
            filled: cipher()?.wrap(whole_blocks.expose(), &mut room).ok()?.to_vec().into(),
        })
    };
    wrap().ok_or(DeviceError::Malformed("identity"))
}

/// Whether it is RSA, and the key in the one form that `C_UnwrapKey` takes.
fn pkcs8(der: &[u8]) -> Option<(bool, Secret)> {
    if let Ok(key) = RsaKeyPair::from_pkcs8(der).or_else(|_| RsaKeyPair::from_der(der)) {
        let encoded: Pkcs8V1Der<'_> = key.as_der().ok()?;
        return Some((true, Secret::new(encoded.as_ref().to_vec())));
    }
    let mut curves = [&ECDSA_P256_SHA256_ASN1_SIGNING, &ECDSA_P384_SHA384_ASN1_SIGNING].into_iter();
    let key = curves.find_map(|curve| EcdsaKeyPair::from_private_key_der(curve, der).ok())?;
    Some((false, Secret::new(key.to_pkcs8v1().ok()?.as_ref().to_vec())))
}
