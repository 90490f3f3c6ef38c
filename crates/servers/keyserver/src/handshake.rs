//! Tells the messages that TLS signs from all others, so that an edge which was broken
//! into cannot have a site's key sign a certificate request, a revocation or a token.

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
        Some([3, 0, 25, 133, 4, point @ ..]) => point.len() == 132,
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
        Some([3, 0, 23, 65, 4, point @ ..]) => point.len() == 64,
        Some([3, 0, 24, 97, 4, point @ ..]) => point.len() == 96,
        _ => false,
    }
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
