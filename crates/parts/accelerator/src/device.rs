//! The keyserver's side. It trusts nothing that the driver says.

use std::fmt;
use std::sync::Arc;

use aws_lc_rs::digest::{Algorithm, SHA256, SHA384, SHA512, digest};
use channel::{CallError, Client, Stream};
use rustls::SignatureScheme;
use secret::{Digest, Secret};
use tokio::runtime::Handle;
use x509_cert::der::Encode;
use x509_cert::der::asn1::UintRef;

use crate::calls::{DEADLINE, FRAME_LIMIT, Forget, Hash, Identify, Method, Sign, Wrapped};
use crate::wrap::wrap;

/// A link to a driver. Clones share it, and it reconnects by itself.
#[derive(Clone, Debug)]
pub struct Device {
    client: Client,
    runtime: Handle,
}

/// A device that has shown the identity which a key's owner pinned. Only this can wrap a key.
#[derive(Debug)]
pub struct PinnedDevice<'a> {
    device: &'a Device,
    point: Vec<u8>,
}

/// A key that is wrapped for a device. Dropping it takes it out of the device.
#[derive(Debug)]
pub struct DeviceKey {
    device: Device,
    wrapped: Arc<Wrapped>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DeviceError {
    #[error("the device's identity is {found}, but the key is pinned to {pinned}")]
    NotPinned { found: Digest, pinned: Digest },
    #[error("a device takes only RSA, P-256 and P-384 keys")]
    Unsupported,
    #[error("the key does not sign with that scheme")]
    Scheme,
    #[error("the device gave a malformed {0}")]
    Malformed(&'static str),
    #[error("the device: {0}")]
    Call(#[from] CallError),
}

impl Device {
    /// The link runs on the current runtime. `connect` must bound its own time.
    pub fn new<S, E, F>(connect: impl FnMut() -> F + Send + 'static) -> Self
    where
        S: Stream,
        E: fmt::Display,
        F: Future<Output = Result<S, E>> + Send,
    {
        Self { client: Client::reconnecting(FRAME_LIMIT, connect), runtime: Handle::current() }
    }

    /// A device that only claims to have the `pinned` identity passes, and then cannot unwrap.
    pub async fn check(&self, pinned: Digest) -> Result<PinnedDevice<'_>, DeviceError> {
        let point = self.client.call(&Identify, DEADLINE).await?.into_vec();
        match Digest::of(&point) {
            found if found == pinned => Ok(PinnedDevice { device: self, point }),
            found => Err(DeviceError::NotPinned { found, pinned }),
        }
    }
}

impl PinnedDevice<'_> {
    /// `der` is PKCS#8, PKCS#1 or SEC1.
    pub fn wrap(&self, der: &Secret) -> Result<DeviceKey, DeviceError> {
        let wrapped = wrap(&self.point, der.expose())?.into();
        Ok(DeviceKey { device: self.device.clone(), wrapped })
    }
}

impl DeviceKey {
    /// Any number of these may be under way at once. The device sees only the message's hash.
    pub async fn sign(
        &self,
        scheme: SignatureScheme,
        message: &[u8],
    ) -> Result<Vec<u8>, DeviceError> {
        self.sign_digest(scheme, digest(self.method(scheme)?.1, message).as_ref()).await
    }

    pub async fn sign_digest(
        &self,
        scheme: SignatureScheme,
        digest: &[u8],
    ) -> Result<Vec<u8>, DeviceError> {
        let (method, hash) = self.method(scheme)?;
        if digest.len() != hash.output_len() {
            return Err(DeviceError::Scheme);
        }
        let digest = digest.to_vec().into();
        let call = Sign { key: self.wrapped.clone(), method, digest };
        let signature = self.device.client.call(&call, DEADLINE).await?.into_vec();
        match (method, signature.len()) {
            (Method::Ecdsa, 64 | 96) => ecdsa_der(&signature),
            (Method::Pkcs1(_) | Method::Pss(_), 256..=512) => Some(signature),
            _ => None,
        }
        .ok_or(DeviceError::Malformed("signature"))
    }

    /// As in TLS 1.2, an ECDSA scheme names only the hash.
    fn method(&self, scheme: SignatureScheme) -> Result<(Method, &'static Algorithm), DeviceError> {
        Ok(match (self.wrapped.is_rsa, scheme) {
            (false, SignatureScheme::ECDSA_NISTP256_SHA256) => (Method::Ecdsa, &SHA256),
            (false, SignatureScheme::ECDSA_NISTP384_SHA384) => (Method::Ecdsa, &SHA384),
            (false, SignatureScheme::ECDSA_NISTP521_SHA512) => (Method::Ecdsa, &SHA512),
            (true, SignatureScheme::RSA_PKCS1_SHA256) => (Method::Pkcs1(Hash::Sha256), &SHA256),
            (true, SignatureScheme::RSA_PKCS1_SHA384) => (Method::Pkcs1(Hash::Sha384), &SHA384),
            (true, SignatureScheme::RSA_PKCS1_SHA512) => (Method::Pkcs1(Hash::Sha512), &SHA512),
            (true, SignatureScheme::RSA_PSS_SHA256) => (Method::Pss(Hash::Sha256), &SHA256),
            (true, SignatureScheme::RSA_PSS_SHA384) => (Method::Pss(Hash::Sha384), &SHA384),
            (true, SignatureScheme::RSA_PSS_SHA512) => (Method::Pss(Hash::Sha512), &SHA512),
            _ => return Err(DeviceError::Scheme),
        })
    }
}

impl Drop for DeviceKey {
    fn drop(&mut self) {
        let (client, call) = (self.device.client.clone(), Forget(self.wrapped.name()));
        // If the link is lost, so is the driver, and the device drops what that had loaded.
        self.device.runtime.spawn(async move { client.call(&call, DEADLINE).await });
    }
}

/// PKCS#11 gives r and s side by side, and TLS wants a sequence of two integers (RFC 8422, 5.4).
fn ecdsa_der(fixed: &[u8]) -> Option<Vec<u8>> {
    let (r, s) = fixed.split_at(fixed.len() / 2);
    [UintRef::new(r).ok()?, UintRef::new(s).ok()?].to_der().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ecdsa_signature_loses_leading_zeros_and_stays_positive() {
        assert_eq!(ecdsa_der(&[0, 1, 0x80, 0]).unwrap(), [0x30, 8, 2, 1, 1, 2, 3, 0, 0x80, 0]);
    }
}
