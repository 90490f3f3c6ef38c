//! The first messages inside TLS. Either side may send `Refused` in place of its next one.
//!
//! ```text
//! dialler                      listener
//! Challenge  ---------------->
//!            <----------------  Challenge, Proof
//! Proof      ---------------->
//!            <----------------  Accepted
//! ```

use std::io;
use std::time::Duration;

use clock::Clock;
use manifest::Role;
use notation::{Format, FormatError, Size, printable};
use secret::PublicKey;
use serde::{Deserialize, Serialize};
use tee::{Policy, Refusal};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::credential::Credential;
use super::peer::{Admitted, AttestedPeer, Peer, wrong_role};
use super::session::{Nonce, Proof};
use super::tls::{AttestedStream, Side};
use crate::Stream;

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    /// We refused the peer, and told it why.
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the peer refused us: {0}")]
    RefusedByPeer(String),
    #[error("the peer's identity is {0}, which is not the pinned one")]
    NotPinned(PublicKey),
    #[error("the peer is another owner's conclave")]
    Foreign,
    #[error("cannot get evidence: {0}")]
    Attester(String),
    #[error("cannot judge the peer's evidence: {0}")]
    Time(#[from] clock::StaleTime),
    #[error("the handshake failed: {0}")]
    Io(#[from] io::Error),
    #[error(transparent)]
    Format(#[from] FormatError),
    #[error("the peer sent a handshake message of {0} bytes, but the limit is {LIMIT}")]
    TooLarge(u32),
    #[error("the peer sent a handshake message out of turn")]
    OutOfTurn,
    #[error("the handshake took more than {DEADLINE:?}")]
    Deadline,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Message {
    Challenge(Nonce),
    Proof(Box<Proof>),
    Accepted,
    Refused(String),
}

const FORMAT: Format = Format::new("handshake message", 1);
/// Room for evidence with its certificates and revocation lists.
const LIMIT: Size = Size::kib(128);
const DEADLINE: Duration = Duration::from_secs(20);
const LONGEST_REASON: usize = 1024;

/// Opens a channel to a provisioner.
///
/// With a `policy`, a provisioner that it does not admit is refused before it learns who dialled.
/// A keyserver has none yet, and asks each site's policy afterwards.
pub async fn dial(
    stream: impl Stream,
    own: &Credential,
    policy: Option<&Policy>,
    clock: &Clock,
) -> Result<(AttestedStream, AttestedPeer), HandshakeError> {
    let judge = |peer| match peer {
        Peer::Attested(peer) => {
            policy.map(|policy| peer.admit(policy, clock.now())).transpose()?;
            Ok(peer)
        }
        Peer::Owner(_) => Err(wrong_role("owner", Role::Provisioner).into()),
    };
    dial_judging(stream, own, Role::Provisioner, judge, clock).await
}

/// Opens a channel to a keyserver that runs on its own, if `policy` admits it.
pub async fn dial_keyserver(
    stream: impl Stream,
    own: &Credential,
    policy: &Policy,
    clock: &Clock,
) -> Result<(AttestedStream, Admitted), HandshakeError> {
    let judge = |peer| match peer {
        Peer::Attested(peer) => Ok(peer.admit(policy, clock.now())?),
        Peer::Owner(_) => Err(wrong_role("owner", Role::Keyserver).into()),
    };
    dial_judging(stream, own, Role::Keyserver, judge, clock).await
}

/// Opens a channel to a listener on an owner's premises, which proves one of the keys in `pins`.
/// Any other is refused before it learns who dialled.
pub async fn dial_pinned(
    stream: impl Stream,
    own: &Credential,
    pins: &[PublicKey],
    clock: &Clock,
) -> Result<AttestedStream, HandshakeError> {
    let judge = |peer| match peer {
        Peer::Owner(peer) if pins.contains(&peer.key()) => Ok(()),
        Peer::Owner(peer) => Err(HandshakeError::NotPinned(peer.key())),
        Peer::Attested(peer) => Err(wrong_role(peer.role(), "an owner's keyserver").into()),
    };
    Ok(dial_judging(stream, own, Role::Keyserver, judge, clock).await?.0)
}

pub(super) async fn dial_judging<P>(
    stream: impl Stream,
    own: &Credential,
    role: Role,
    judge: impl FnOnce(Peer) -> Result<P, HandshakeError>,
    clock: &Clock,
) -> Result<(AttestedStream, P), HandshakeError> {
    let handshake = async {
        let mut stream = AttestedStream::start(stream, Side::Dialler, clock).await?;
        let peer = prove_second(&mut stream, own, role, judge, clock).await;
        conclude(stream, peer).await
    };
    timeout(DEADLINE, handshake).await.map_err(|_| HandshakeError::Deadline)?
}

/// The listener's side: takes a channel from an owner, a keyserver or a replica, and says which it is.
pub async fn accept(
    stream: impl Stream,
    own: &Credential,
    clock: &Clock,
) -> Result<(AttestedStream, Peer), HandshakeError> {
    let roles = [Role::Keyserver, Role::Provisioner, Role::Fsserver];
    accept_judging(stream, own, &roles, Ok, clock).await
}

/// For a keyserver that has no init: takes a channel from an edge that `policy` accepts.
pub async fn accept_edge(
    stream: impl Stream,
    own: &Credential,
    policy: &Policy,
    clock: &Clock,
) -> Result<AttestedStream, HandshakeError> {
    let judge = |peer| match peer {
        Peer::Attested(peer) => Ok(policy.check_conclave(peer.claims(), clock.now())?),
        Peer::Owner(_) => Err(wrong_role("owner", Role::Edge).into()),
    };
    Ok(accept_judging(stream, own, &[Role::Edge], judge, clock).await?.0)
}

pub(super) async fn accept_judging<P>(
    stream: impl Stream,
    own: &Credential,
    roles: &[Role],
    judge: impl FnOnce(Peer) -> Result<P, HandshakeError>,
    clock: &Clock,
) -> Result<(AttestedStream, P), HandshakeError> {
    let handshake = async {
        let mut stream = AttestedStream::start(stream, Side::Listener, clock).await?;
        let peer = prove_first(&mut stream, own, roles, judge, clock).await;
        conclude(stream, peer).await
    };
    timeout(DEADLINE, handshake).await.map_err(|_| HandshakeError::Deadline)?
}

async fn prove_second<P>(
    stream: &mut AttestedStream,
    own: &Credential,
    role: Role,
    judge: impl FnOnce(Peer) -> Result<P, HandshakeError>,
    clock: &Clock,
) -> Result<P, HandshakeError> {
    let ours = Nonce::generate();
    Message::Challenge(ours).send(stream).await?;
    let theirs = Message::receive(stream).await?.challenge()?;
    let proof = Message::receive(stream).await?.proof()?;
    let peer = judge(stream.session().verify(&proof, &ours, &[role], clock.spend()?)?)?;
    let proof = stream.session().prove(own, &theirs).await?;
    Message::Proof(proof.into()).send(stream).await?;
    match Message::receive(stream).await? {
        Message::Accepted => Ok(peer),
        _ => Err(HandshakeError::OutOfTurn),
    }
}

async fn prove_first<P>(
    stream: &mut AttestedStream,
    own: &Credential,
    roles: &[Role],
    judge: impl FnOnce(Peer) -> Result<P, HandshakeError>,
    clock: &Clock,
) -> Result<P, HandshakeError> {
    let theirs = Message::receive(stream).await?.challenge()?;
    let (ours, proof) = (Nonce::generate(), stream.session().prove(own, &theirs).await?);
    // In one write, or the second would wait for a delayed acknowledgement of the first.
    let messages = [Message::Challenge(ours), Message::Proof(proof.into())];
    write(stream, &messages.map(Message::encode).concat()).await?;
    let proof = Message::receive(stream).await?.proof()?;
    let peer = judge(stream.session().verify(&proof, &ours, roles, clock.spend()?)?)?;
    Message::Accepted.send(stream).await?;
    Ok(peer)
}

/// Tells the peer why there is no channel, if it can still hear.
async fn conclude<P>(
    mut stream: AttestedStream,
    peer: Result<P, HandshakeError>,
) -> Result<(AttestedStream, P), HandshakeError> {
    match peer {
        Ok(peer) => Ok((stream, peer)),
        Err(error @ (HandshakeError::RefusedByPeer(_) | HandshakeError::Io(_))) => Err(error),
        Err(error) => {
            _ = Message::Refused(error.to_string()).send(&mut stream).await;
            Err(error)
        }
    }
}

impl Message {
    pub(super) async fn send(self, stream: &mut AttestedStream) -> io::Result<()> {
        write(stream, &self.encode()).await
    }

    /// Reads no further than the message, because calls may follow at once.
    pub(super) async fn receive(stream: &mut AttestedStream) -> Result<Self, HandshakeError> {
        let length = stream.read_u32().await?;
        if u64::from(length) > LIMIT.0 {
            return Err(HandshakeError::TooLarge(length));
        }
        let mut bytes = vec![0; length as usize];
        stream.read_exact(&mut bytes).await?;
        match FORMAT.decode(&bytes)? {
            Self::Refused(reason) => {
                let reason = &reason[..reason.floor_char_boundary(LONGEST_REASON)];
                Err(HandshakeError::RefusedByPeer(printable(reason)))
            }
            message => Ok(message),
        }
    }

    pub(super) fn challenge(self) -> Result<Nonce, HandshakeError> {
        let Self::Challenge(nonce) = self else { return Err(HandshakeError::OutOfTurn) };
        Ok(nonce)
    }

    pub(super) fn proof(self) -> Result<Proof, HandshakeError> {
        let Self::Proof(proof) = self else { return Err(HandshakeError::OutOfTurn) };
        Ok(*proof)
    }

    fn encode(self) -> Vec<u8> {
        let body = FORMAT.encode(&self);
        let length = u32::try_from(body.len()).unwrap_or(u32::MAX);
        [&length.to_be_bytes(), &body[..]].concat()
    }
}

async fn write(stream: &mut AttestedStream, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}
