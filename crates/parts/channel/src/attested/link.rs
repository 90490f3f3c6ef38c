//! The attested channel between the shields of two conclaves.
//!
//! Evidence names code, and anyone may run that code with a configuration of their own. So each side
//! also proves the key that only its owner's conclaves are given.

use clock::Clock;
use manifest::Role;
use tee::Policy;

use super::credential::Credential;
use super::handshake::{HandshakeError, accept_judging, dial_judging};
use super::peer::Peer;
use super::tls::AttestedStream;
use crate::Stream;

pub async fn dial_link(
    stream: impl Stream,
    own: &Credential,
    policy: &Policy,
    clock: &Clock,
) -> Result<AttestedStream, HandshakeError> {
    let judge = |peer| judge(&peer, own, policy, clock);
    Ok(dial_judging(stream, own, Role::Shield, judge, clock).await?.0)
}

pub async fn accept_link(
    stream: impl Stream,
    own: &Credential,
    policy: &Policy,
    clock: &Clock,
) -> Result<AttestedStream, HandshakeError> {
    let judge = |peer| judge(&peer, own, policy, clock);
    Ok(accept_judging(stream, own, &[Role::Shield], judge, clock).await?.0)
}

fn judge(
    peer: &Peer,
    own: &Credential,
    policy: &Policy,
    clock: &Clock,
) -> Result<(), HandshakeError> {
    let (Peer::Attested(peer), Credential::Attested { key: Some(ours), .. }) = (peer, own) else {
        return Err(HandshakeError::Foreign);
    };
    if peer.key() != Some(ours.public_key()) {
        return Err(HandshakeError::Foreign);
    }
    Ok(policy.check_conclave(peer.claims(), clock.now())?)
}
