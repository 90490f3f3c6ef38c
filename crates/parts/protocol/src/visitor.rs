//! The evidence that an edge shows to a visitor who asks.

use notation::{Format, FormatError, Size};
use rustls::{ConnectionCommon, ProtocolVersion};
use secret::{Digest, PublicKey};
use serde::{Deserialize, Serialize};
use tee::Evidence;

/// Asked for with `GET`, and `?nonce=` with 64 hexadecimal digits.
pub const PATH: &str = "/.well-known/phoenix/evidence";
pub const MEDIA_TYPE: &str = "application/vnd.phoenix.evidence";

/// Believe none of it until the evidence is known to hold [`Exporter::binding`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proof {
    pub owner: PublicKey,
    /// The hash of the document that the owner signed.
    pub site: Digest,
    pub evidence: Evidence,
}

/// A value that only the two ends of one TLS session share.
#[derive(Debug)]
pub struct Exporter([u8; 32]);

const FORMAT: Format = Format::new("edge's proof", 1);

impl Proof {
    /// Room for evidence with its certificates and revocation lists.
    pub const LIMIT: Size = Size::kib(512);

    pub fn encode(&self) -> Vec<u8> {
        FORMAT.encode(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        FORMAT.decode(bytes)
    }
}

impl Exporter {
    /// Only for TLS 1.3. In 1.2 a proxy can give two sessions the same secret (RFC 7627, 1).
    pub fn of<Side>(session: &ConnectionCommon<Side>, nonce: &Digest) -> Option<Self> {
        session.protocol_version().filter(|&version| version == ProtocolVersion::TLSv1_3)?;
        let label = b"EXPORTER-phoenix-visitor-evidence";
        session.export_keying_material([0; 32], label, Some(&nonce.0)).ok().map(Self)
    }

    /// Anyone can obtain this evidence, so its label keeps it from counting on an attested channel.
    pub fn binding(&self, owner: &PublicKey, site: &Digest) -> Digest {
        Digest::of_parts("phoenix visitor evidence 1", &[&self.0, &owner.0, &site.0])
    }
}
