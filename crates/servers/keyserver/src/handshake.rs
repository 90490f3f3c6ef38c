//! Tells the messages that TLS signs from all others, so that an edge which was broken
//! into cannot have a site's key sign a certificate request, a revocation or a token.

use aws_lc_rs::agreement::{
    Algorithm, ECDH_P256, ECDH_P384, ECDH_P521, ParsedPublicKey, UnparsedPublicKey,
};

const SERVER_CONTEXT: &[u8] = b"TLS 1.3, server CertificateVerify\0";
const CLIENT_CONTEXT: &[u8] = b"TLS 1.3, client CertificateVerify\0";

pub(crate) fn is_server_message(message: &[u8]) -> bool {
    is_certificate_verify(message, SERVER_CONTEXT) || is_server_key_exchange(message)
}

/// Other TLS libraries also offer X448 and P-521. Not DHE, whose long values are the caller's to
/// choose, and could spell a certificate request.
pub(crate) fn is_foreign_server_message(message: &[u8]) -> bool {
    match message.get(64..) {
        Some([3, 0, 30, 56, point @ ..]) => point.len() == 56,
        Some([3, 0, 25, share @ ..]) => is_point(&ECDH_P521, share),
        _ => is_server_message(message),
    }
}

/// TLS 1.3 only: in 1.2 a client signs a transcript, which can hold anything.
pub(crate) fn is_client_message(message: &[u8]) -> bool {
    is_certificate_verify(message, CLIENT_CONTEXT)
}

/// RFC 8446, 4.4.3: 64 spaces, the context, and a SHA-256 or SHA-384 hash of the transcript.
fn is_certificate_verify(message: &[u8], context: &[u8]) -> bool {
    let hash = message.strip_prefix(&[b' '; 64]).and_then(|rest| rest.strip_prefix(context));
    hash.is_some_and(|hash| matches!(hash.len(), 32 | 48))
}

/// RFC 8422, 5.4: both randoms, then a named curve (X25519, P-256 or P-384) and a point on it.
fn is_server_key_exchange(message: &[u8]) -> bool {
    match message.get(64..) {
        Some([3, 0, 29, 32, point @ ..]) => point.len() == 32,
        Some([3, 0, 23, share @ ..]) => is_point(&ECDH_P256, share),
        Some([3, 0, 24, share @ ..]) => is_point(&ECDH_P384, share),
        _ => false,
    }
}

/// A length, and an uncompressed point. It must be on the curve: as many bytes of the caller's
/// choice could hold the signing key's public half, and so complete a certificate request.
fn is_point(curve: &'static Algorithm, share: &[u8]) -> bool {
    let [length, point @ ..] = share else { return false };
    point.len() == usize::from(*length)
        && point.starts_with(&[4])
        && ParsedPublicKey::try_from(UnparsedPublicKey::new(curve, point)).is_ok()
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) fn certificate_verify() -> Vec<u8> {
        [&[b' '; 64], SERVER_CONTEXT, &[9; 32]].concat()
    }

    pub(crate) fn client_certificate_verify() -> Vec<u8> {
        [&[b' '; 64], CLIENT_CONTEXT, &[9; 32]].concat()
    }

    pub(crate) fn key_exchange(group: u8, curve: &'static Algorithm) -> Vec<u8> {
        let private = aws_lc_rs::agreement::PrivateKey::generate(curve).unwrap();
        let point = private.compute_public_key().unwrap();
        let length = point.as_ref().len().try_into().unwrap();
        [&[9; 64][..], &[3, 0, group, length], point.as_ref()].concat()
    }

    #[test]
    fn a_key_exchange_passes_only_with_a_point_of_its_curve() {
        for (group, curve) in [(23, &ECDH_P256), (24, &ECDH_P384), (25, &ECDH_P521)] {
            let mut message = key_exchange(group, curve);
            assert!(is_foreign_server_message(&message));
            assert!(!is_foreign_server_message(&[&message[..], b"x"].concat()));
            *message.last_mut().unwrap() ^= 1;
            assert!(!is_foreign_server_message(&message));
        }
    }

    #[test]
    fn a_handshake_message_passes_only_whole_and_with_nothing_added() {
        let key_exchange = [&[9; 64][..], &[3, 0, 29, 32], &[9; 32]].concat();
        for message in [certificate_verify(), key_exchange] {
            assert!(is_server_message(&message));
            assert!(!is_server_message(&[&message[..], b"x"].concat()));
            assert!((0..message.len()).all(|cut| !is_server_message(&message[..cut])));
        }
    }

    #[test]
    fn a_site_key_cannot_be_used_to_log_in_as_a_client() {
        assert!(!is_server_message(&client_certificate_verify()));
    }
}
