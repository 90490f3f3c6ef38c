//! Promise 5: a secret goes only to a peer with fresh, bound evidence that its policy accepts.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use clock::{Clock, Time};
use futures_util::future::BoxFuture;
use manifest::{Manifest, Role, Sandbox};
use notation::Size;
use secret::{Digest, Key, Signer};
use serde::{Deserialize, Serialize};
use tee::{Evidence, PlatformKind, Policy, Refusal, Sim};
use tokio::io::{AsyncWriteExt, duplex};

use super::handshake::Message;
use super::tls::Side;
use crate::*;

const NOW: Time = Time::EPOCH;
const EXECUTABLE: &[u8] = b"the executable";

/// A `sim` root, with a policy for its unchanged provisioner and conclave.
struct Host {
    root: Key,
    policy: Policy,
    provisioner_key: Signer,
}

type Dialled = Result<(AttestedStream, AttestedPeer), HandshakeError>;
type Accepted = Result<(AttestedStream, Peer), HandshakeError>;

fn identity(executable: &[u8], manifest: &Manifest) -> Digest {
    Sim::identity_of(&Digest::of(executable), &manifest.canonical_bytes())
}

fn credential(sim: Sim, role: Role) -> Credential {
    Credential::attested(PlatformAttester::new(Arc::new(sim), role), None)
}

impl Host {
    fn new() -> Self {
        let root = Key::generate();
        let provisioner = identity(EXECUTABLE, &Manifest::provisioner());
        let conclave = identity(EXECUTABLE, &Manifest::edge());
        let policy = Policy::sim(Sim::public_root(&root), provisioner, conclave);
        Self { root, policy, provisioner_key: Signer::generate() }
    }

    fn sim(&self, executable: &[u8], manifest: &Manifest) -> Sim {
        Sim::new(self.root.clone(), identity(executable, manifest))
    }

    fn provisioner(&self) -> Credential {
        let sim = Arc::new(self.sim(EXECUTABLE, &Manifest::provisioner()));
        let attester = PlatformAttester::new(sim, Role::Provisioner);
        Credential::attested(attester, Some(self.provisioner_key.clone()))
    }

    fn member(&self, role: Role) -> Credential {
        credential(self.sim(EXECUTABLE, &Manifest::edge()), role)
    }

    /// What the policy says to a keyserver that runs on `sim`.
    async fn admit(&self, sim: Sim) -> Result<Admitted, Refusal> {
        let keyserver = credential(sim, Role::Keyserver);
        match meet(&keyserver, None, &self.provisioner()).await.1.unwrap().1 {
            Peer::Attested(peer) => peer.admit(&self.policy, NOW),
            Peer::Owner(_) => panic!("a keyserver passed as an owner"),
        }
    }
}

async fn meet(
    dialler: &Credential,
    policy: Option<&Policy>,
    listener: &Credential,
) -> (Dialled, Accepted) {
    let ((near, far), clock) = (duplex(1 << 16), Clock::host());
    tokio::join!(dial(near, dialler, policy, &clock), accept(far, listener, &clock))
}

/// Returns the refusal, having checked that the refused side was told.
fn refusal<A, B>(
    refuser: Result<A, HandshakeError>,
    refused: Result<B, HandshakeError>,
) -> Refusal {
    match (refuser.err(), refused.err()) {
        (Some(HandshakeError::Refused(refusal)), Some(HandshakeError::RefusedByPeer(reason))) => {
            assert_eq!(reason, refusal.to_string());
            refusal
        }
        other => panic!("not a refusal: {other:?}"),
    }
}

fn field(refusal: Refusal) -> &'static str {
    let Refusal::Policy { field, .. } = refusal else { panic!("{refusal}") };
    field
}

#[derive(Serialize, Deserialize)]
struct Audit(Nonce);

impl Call for Audit {
    const METHOD: &str = "audit";
    type Reply = Proof;
}

#[tokio::test]
async fn an_owner_and_a_provisioner_learn_each_others_keys() {
    let (mut host, owner) = (Host::new(), Signer::generate());
    host.policy.provisioner[0].key = Some(host.provisioner_key.public_key());
    let own = Credential::Owner(owner.clone());
    let (dialled, accepted) = meet(&own, Some(&host.policy), &host.provisioner()).await;
    assert_eq!(dialled.unwrap().1.key(), Some(host.provisioner_key.public_key()));
    assert!(matches!(accepted.unwrap().1, Peer::Owner(peer) if peer.key() == owner.public_key()));
}

#[tokio::test]
async fn a_changed_executable_or_manifest_is_refused() {
    let host = Host::new();
    host.admit(host.sim(EXECUTABLE, &Manifest::edge())).await.unwrap();
    let mut members = Manifest::edge().members().to_vec();
    members[0].sandbox = Sandbox::Isolated;
    let manifest = Manifest::new(members).unwrap();
    for sim in [host.sim(b"another", &Manifest::edge()), host.sim(EXECUTABLE, &manifest)] {
        assert_eq!(field(host.admit(sim).await.unwrap_err()), "identity");
    }
}

#[tokio::test]
async fn an_owner_refuses_a_changed_provisioner() {
    let (host, owner) = (Host::new(), Credential::Owner(Signer::generate()));
    let changed = credential(host.sim(b"another", &Manifest::provisioner()), Role::Provisioner);
    let (dialled, accepted) = meet(&owner, Some(&host.policy), &changed).await;
    assert_eq!(field(refusal(dialled, accepted)), "identity");
}

#[tokio::test]
async fn sim_or_debug_that_the_policy_does_not_name_is_refused() {
    let mut host = Host::new();
    let sim = host.sim(EXECUTABLE, &Manifest::edge());
    assert_eq!(field(host.admit(sim.clone().in_debug_mode()).await.unwrap_err()), "debug");
    let foreign = Host::new().sim(EXECUTABLE, &Manifest::edge());
    assert_eq!(field(host.admit(foreign).await.unwrap_err()), "root");
    host.policy.conclave[0].platform = PlatformKind::Tdx;
    assert_eq!(field(host.admit(sim).await.unwrap_err()), "platform");
}

#[tokio::test]
async fn the_wrong_role_is_refused() {
    let host = Host::new();
    let (dialled, accepted) = meet(&host.member(Role::Edge), None, &host.provisioner()).await;
    let reason = refusal(accepted, dialled).to_string();
    assert_eq!(
        reason,
        "the peer's role is edge, but keyserver or provisioner or fsserver is wanted"
    );
    for impostor in [host.member(Role::Keyserver), Credential::Owner(Signer::generate())] {
        let (dialled, accepted) = meet(&host.member(Role::Keyserver), None, &impostor).await;
        assert!(matches!(refusal(dialled, accepted), Refusal::Role { .. }));
    }
}

#[tokio::test]
async fn replayed_evidence_is_refused() {
    /// Gives the first evidence that it got for ever after.
    #[derive(Debug)]
    struct Replay(PlatformAttester, OnceLock<Evidence>);

    impl Attester for Replay {
        fn attest(&self, binding: Digest) -> BoxFuture<'_, Result<Evidence, String>> {
            Box::pin(async move {
                let fresh = self.0.attest(binding).await?;
                Ok(self.1.get_or_init(|| fresh).clone())
            })
        }
    }

    let host = Host::new();
    let sim = Arc::new(host.sim(EXECUTABLE, &Manifest::edge()));
    let replay = Replay(PlatformAttester::new(sim, Role::Keyserver), OnceLock::new());
    let keyserver = Credential::attested(replay, None);
    meet(&keyserver, None, &host.provisioner()).await.1.unwrap();
    let (dialled, accepted) = meet(&keyserver, None, &host.provisioner()).await;
    assert_eq!(refusal(accepted, dialled), Refusal::Unbound);
}

#[tokio::test]
async fn relayed_evidence_is_refused() {
    let (host, clock) = (Host::new(), Clock::host());
    let ((dialler, front), (back, listener)) = (duplex(1 << 16), duplex(1 << 16));
    // The host ends TLS towards each side, and passes on what they say unchanged.
    tokio::spawn(async move {
        let mut front = AttestedStream::start(front, Side::Listener, &Clock::host()).await?;
        let mut back = AttestedStream::start(back, Side::Dialler, &Clock::host()).await?;
        tokio::io::copy_bidirectional(&mut front, &mut back).await
    });
    let (keyserver, provisioner) = (host.member(Role::Keyserver), host.provisioner());
    let (dialled, accepted) = tokio::join!(
        dial(dialler, &keyserver, None, &clock),
        accept(listener, &provisioner, &clock)
    );
    assert_eq!(refusal(dialled, accepted), Refusal::Unbound);
}

#[tokio::test]
async fn a_proof_holds_only_for_its_connection_side_and_keys() {
    let (host, nonce) = (Host::new(), Nonce::generate());
    let (keyserver, provisioner) = (host.member(Role::Keyserver), host.provisioner());
    let connect = async || {
        let (dialled, accepted) = meet(&keyserver, None, &provisioner).await;
        (dialled.unwrap().0, accepted.unwrap().0)
    };
    let ((near, far), (elsewhere, _open)) = (connect().await, connect().await);
    let verify =
        |at: &Session, proof: &Proof| at.verify(proof, &nonce, &[Role::Provisioner], NOW).err();

    let proof = far.session().prove(&provisioner, &nonce).await.unwrap();
    assert_eq!(verify(near.session(), &proof), None);
    assert_eq!(verify(far.session(), &proof), Some(Refusal::Unbound));
    // Even with the prover's TLS key, another connection has another exporter.
    let same_keys =
        Session { exporter: elsewhere.session().exporter.clone(), ..near.session().clone() };
    assert_eq!(verify(&same_keys, &proof), Some(Refusal::Unbound));

    let (key, _) = proof.key.unwrap();
    let unsigned = Proof { key: Some((key, Signer::generate().sign("", b""))), ..proof.clone() };
    assert_eq!(verify(near.session(), &unsigned), Some(Refusal::KeyNotProved("identity")));
    let as_owner = Proof { evidence: None, ..proof };
    assert_eq!(verify(near.session(), &as_owner), Some(Refusal::KeyNotProved("owner")));

    let signed = far.session().prove(&Credential::Owner(Signer::generate()), &nonce).await.unwrap();
    assert_eq!(verify(near.session(), &signed), None);
    assert_eq!(verify(elsewhere.session(), &signed), Some(Refusal::KeyNotProved("owner")));
}

#[tokio::test]
async fn an_audit_on_the_open_channel_needs_a_new_proof() {
    let host = Host::new();
    let provisioner = host.provisioner();
    let (dialled, accepted) = meet(&host.member(Role::Keyserver), None, &provisioner).await;
    let (near, far) = (dialled.unwrap().0, accepted.unwrap().0);
    let (verifier, prover) = (near.session().clone(), far.session().clone());
    tokio::spawn(serve(far, Size::kib(64), move |request| {
        let (prover, own) = (prover.clone(), provisioner.clone());
        request.answer(move |Audit(nonce)| async move {
            prover.prove(&own, &nonce).await.map_err(|error| error.to_string())
        })
    }));
    let (client, nonce) = (Client::new(near, Size::kib(64)), Nonce::generate());
    let proof = client.call(&Audit(nonce), Duration::from_secs(30)).await.unwrap();
    verifier.verify(&proof, &nonce, &[Role::Provisioner], NOW).unwrap();
    let stale = verifier.verify(&proof, &Nonce::generate(), &[Role::Provisioner], NOW);
    assert_eq!(stale.unwrap_err(), Refusal::Unbound);
}

#[tokio::test]
async fn a_dialler_cannot_skip_its_proof_or_send_much_before_it() {
    let (provisioner, clock) = (Host::new().provisioner(), Clock::host());
    for oversized in [false, true] {
        let (near, far) = duplex(1 << 16);
        let (_open, accepted) = tokio::join!(
            async {
                let mut stream = AttestedStream::start(near, Side::Dialler, &clock).await.unwrap();
                Message::Challenge(Nonce::generate()).send(&mut stream).await.unwrap();
                if oversized {
                    stream.write_u32(1 << 20).await.unwrap();
                }
                Message::Accepted.send(&mut stream).await.unwrap();
                stream
            },
            accept(far, &provisioner, &clock)
        );
        let cause = if oversized { "but the limit is 128KiB" } else { "out of turn" };
        let error = accepted.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
