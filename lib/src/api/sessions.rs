//! One side of a TLS 1.2 connection with ECDHE and AES-GCM. The key exchange, the PRF and the records
//! happen in the keyserver, so the caller never has a session key. examples/tls12/server.c shows the
//! order of the calls.

use std::fmt;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{Algorithm, SHA256, SHA384, digest};
use protocol::keys::session::{Derive, Finished, Open, Seal, SessionId, Side, Start};
use protocol::keys::{Client, KeyId, Sign, session};

use super::keys::{Keyserver, PublicKey};
use super::status::Status;
use crate::boundary::{self, Error, Output, Result, borrow, borrow_mut, bytes, guard};
use crate::message::Message;

/// TLS's numbers for groups.
pub const PHOENIX_GROUP_P256: u16 = 23;
pub const PHOENIX_GROUP_P384: u16 = 24;
pub const PHOENIX_GROUP_X25519: u16 = 29;

/// TLS's numbers for cipher suites.
pub const PHOENIX_ECDHE_ECDSA_AES128_GCM: u16 = 0xc02b;
pub const PHOENIX_ECDHE_ECDSA_AES256_GCM: u16 = 0xc02c;
pub const PHOENIX_ECDHE_RSA_AES128_GCM: u16 = 0xc02f;
pub const PHOENIX_ECDHE_RSA_AES256_GCM: u16 = 0xc030;

/// Sizes in bytes. A record's fragment is its plaintext and the overhead.
pub const PHOENIX_FINISHED_SIZE: usize = 12;
pub const PHOENIX_PLAINTEXT_MAX: usize = 16384;
pub const PHOENIX_RANDOM_SIZE: usize = 32;
pub const PHOENIX_RECORD_OVERHEAD: usize = 24;
pub const PHOENIX_SHARE_MAX: usize = 97;

const _: () = assert!(PHOENIX_PLAINTEXT_MAX == session::RECORD_LIMIT);
const _: () = assert!(PHOENIX_RECORD_OVERHEAD == session::RECORD_OVERHEAD);
const LONGEST_TRANSCRIPT: usize = 1 << 20;

/// For one thread at a time, in the process that started it. It has a connection of its own, and
/// does not outlive the keyserver.
pub struct Session {
    client: Client,
    id: SessionId,
    key: KeyId,
    is_server: bool,
    share: Vec<u8>,
    transcript: Vec<u8>,
    /// The suite's, once the keys are derived.
    hash: Option<&'static Algorithm>,
}

/// Makes an ephemeral key pair in `group`. `key` is a key that this user may use: a server's own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_session_start(
    keyserver: *const Keyserver,
    key: *const PublicKey,
    is_server: bool,
    group: u16,
    out: *mut *mut Session,
) -> Status {
    // SAFETY: the header's rules, here and below.
    guard(|| unsafe {
        boundary::hand_out(out, || {
            let key = borrow(key, "key")?.id()?;
            let mut client = borrow(keyserver, "keyserver")?.0.connect()?;
            let started = client.call(&Start { key, side: side(is_server), group, pass: None })?;
            let (id, share) = (started.session, started.share.into_vec());
            Ok(Session { client, id, key, is_server, share, transcript: Vec::new(), hash: None })
        })
    })
}

/// Makes the keyserver forget the session. Takes NULL too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_session_close(session: *mut Session) {
    // SAFETY: the header's rules.
    unsafe { boundary::release(session) }
}

/// The ephemeral public key, as it goes in this side's key exchange message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_session_share(
    session: *const Session,
    share: *mut u8,
    share_length: *mut usize,
) -> Status {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        Output::new(share, share_length, "share")?.write(&borrow(session, "session")?.share)
    })
}

/// Signs with the session's key. A server passes both randoms and then its ServerECDHParams, which
/// is all that a key with the purpose "sessions" signs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_session_sign(
    session: *mut Session,
    scheme: u16,
    message: *const u8,
    message_length: usize,
    signature: *mut u8,
    signature_length: *mut usize,
) -> Status {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let session = borrow_mut(session, "session")?;
        let output = Output::new(signature, signature_length, "signature")?;
        let input = Message::input_of(bytes(message, message_length, "message")?, scheme)?;
        output.write(&session.client.call(&Sign { key: session.key, scheme, input, pass: None })?)
    })
}

/// Adds a handshake message, sent or received and with its header, to the transcript: 1 MiB in all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_session_transcribe(
    session: *mut Session,
    message: *const u8,
    message_length: usize,
) -> Status {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let transcript = &mut borrow_mut(session, "session")?.transcript;
        if message_length > LONGEST_TRANSCRIPT - transcript.len() {
            return Err(Error::invalid("the transcript would be longer than 1 MiB"));
        }
        transcript.extend_from_slice(bytes(message, message_length, "message")?);
        Ok(())
    })
}

/// Agrees on the master secret and derives the keys. It works once. With `extended` it is the
/// extended master secret of RFC 7627, and the transcript must end with ClientKeyExchange.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_session_derive(
    session: *mut Session,
    suite: u16,
    client_random: *const u8,
    server_random: *const u8,
    peer_share: *const u8,
    peer_share_length: usize,
    extended: bool,
) -> Status {
    // SAFETY: the header's rules, by which a random has 32 bytes.
    guard(|| unsafe {
        let session = borrow_mut(session, "session")?;
        let hash = match suite {
            PHOENIX_ECDHE_ECDSA_AES128_GCM | PHOENIX_ECDHE_RSA_AES128_GCM => &SHA256,
            PHOENIX_ECDHE_ECDSA_AES256_GCM | PHOENIX_ECDHE_RSA_AES256_GCM => &SHA384,
            _ => return Err(Error::invalid("`suite` is not ECDHE with AES-GCM")),
        };
        if peer_share_length > PHOENIX_SHARE_MAX {
            return Err(Error::invalid("`peer_share` is too long"));
        }
        session.client.call(&Derive {
            session: session.id,
            suite,
            peer_share: bytes(peer_share, peer_share_length, "peer_share")?.to_vec().into(),
            client_random: *borrow(client_random.cast(), "client_random")?,
            server_random: *borrow(server_random.cast(), "server_random")?,
            session_hash: extended
                .then(|| digest(hash, &session.transcript).as_ref().to_vec().into()),
        })?;
        session.hash = Some(hash);
        Ok(())
    })
}

/// Writes the PHOENIX_FINISHED_SIZE bytes that this side sends after the transcript so far.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_session_finish(
    session: *mut Session,
    verify_data: *mut u8,
) -> Status {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let (session, mut size) = (borrow_mut(session, "session")?, PHOENIX_FINISHED_SIZE);
        let output = Output::new(verify_data, &mut size, "verify_data")?;
        output.write(&session.verify_data(session.is_server)?)
    })
}

/// Checks the body of the peer's Finished message, before that is added to the transcript. On
/// PHOENIX_NOT_AUTHENTIC the handshake was tampered with: close the session.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_session_check_finished(
    session: *mut Session,
    verify_data: *const u8,
    verify_data_length: usize,
) -> Status {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let session = borrow_mut(session, "session")?;
        let received = bytes(verify_data, verify_data_length, "verify_data")?;
        verify_slices_are_equal(&session.verify_data(!session.is_server)?, received)
            .map_err(|_| Error::new(Status::NotAuthentic, "the peer saw another handshake"))
    })
}

/// Encrypts this side's next record, and gives what follows the record's header. The keyserver
/// counts records and makes the nonce from the count. The two buffers may overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_session_seal(
    session: *mut Session,
    content_type: u8,
    plaintext: *const u8,
    plaintext_length: usize,
    fragment: *mut u8,
    fragment_length: *mut usize,
) -> Status {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let Session { client, id, .. } = borrow_mut(session, "session")?;
        if plaintext_length > PHOENIX_PLAINTEXT_MAX {
            return Err(Error::invalid("a record holds at most 16384 bytes"));
        }
        let mut output = Output::new(fragment, fragment_length, "fragment")?;
        output.require(plaintext_length + PHOENIX_RECORD_OVERHEAD)?;
        let plaintext = bytes(plaintext, plaintext_length, "plaintext")?.to_vec().into();
        output.write(&client.call(&Seal { session: *id, content_type, plaintext })?)
    })
}

/// Decrypts the peer's next record. One that is changed, repeated or out of order gives
/// PHOENIX_NOT_AUTHENTIC and ends the session. The two buffers may overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phoenix_session_open(
    session: *mut Session,
    content_type: u8,
    fragment: *const u8,
    fragment_length: usize,
    plaintext: *mut u8,
    plaintext_length: *mut usize,
) -> Status {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let Session { client, id, .. } = borrow_mut(session, "session")?;
        if fragment_length > PHOENIX_PLAINTEXT_MAX + PHOENIX_RECORD_OVERHEAD {
            return Err(Error::invalid("the fragment is longer than any record's"));
        }
        let mut output = Output::new(plaintext, plaintext_length, "plaintext")?;
        output.require(fragment_length.saturating_sub(PHOENIX_RECORD_OVERHEAD))?;
        let fragment = bytes(fragment, fragment_length, "fragment")?.to_vec().into();
        output.write(&client.call(&Open { session: *id, content_type, fragment })?)
    })
}

impl Session {
    fn verify_data(&mut self, of_server: bool) -> Result<Vec<u8>> {
        let hash = self.hash.ok_or_else(|| Error::invalid("the keys are not derived yet"))?;
        let transcript_hash = digest(hash, &self.transcript).as_ref().to_vec().into();
        let finished = Finished { session: self.id, side: side(of_server), transcript_hash };
        Ok(self.client.call(&finished)?.into_vec())
    }
}

fn side(is_server: bool) -> Side {
    if is_server { Side::Server } else { Side::Client }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("id", &self.id).finish_non_exhaustive()
    }
}
