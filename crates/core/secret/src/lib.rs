//! Secrets, and the few ways in which Phoenix uses AWS-LC on them.
//!
//! [`Secret`] is the one type for secret bytes. [`Key`] derives and encrypts, [`Signer`] signs,
//! and [`TlsKey`] and [`Certificate`] come from the files that users bring.

mod bytes;
mod certificate;
mod digest;
mod key;
pub mod pem;
mod recipient;
mod signer;
mod tls_key;

pub use bytes::{Secret, exposed, fill_random, random};
pub use certificate::{Certificate, CertificateError};
pub use digest::{Digest, DigestError};
pub use key::{Key, NotAuthentic};
pub use recipient::Recipient;
pub use signer::{PublicKey, PublicKeyError, Signature, Signer};
pub use tls_key::{KeyError, KeyKind, TlsKey};
