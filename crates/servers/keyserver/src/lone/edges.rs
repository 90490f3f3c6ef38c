//! Keyless mode on the owner's premises: attested edges call from afar to have handshakes signed.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use channel::{AttestedPeer, Call, Credential, Nonce, Peer, Request, Response, Session, Stream};
use clock::Time;
use manifest::Role;
use notation::log;
use parking_lot::Mutex;
use protocol::fleet::Challenge;
use protocol::keyless::{CheckKeys, FRAME_LIMIT, Reattest, SignHandshake};
use protocol::keys::{Input, KeyId, Purpose};
use secret::{PublicKey, Signer};
use serde_bytes::ByteBuf;
use tokio::net::TcpListener;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep};

use super::Keys;
use super::keys::Held;
use crate::handshake;

/// One edge's link.
struct Link {
    keys: Arc<Keys>,
    session: Session,
    /// The edge as its last evidence showed it, and when that was asked for.
    standing: Mutex<(AttestedPeer, Time)>,
    challenge: Mutex<Option<(Nonce, Time)>>,
    /// Anyone can make evidence, so a caller is a stranger until a key's policy has accepted it.
    stranger: Mutex<Option<OwnedSemaphorePermit>>,
    last_accepted: Mutex<Instant>,
}

const MOST_LINKS: usize = 4096;
const MOST_STRANGERS: usize = 1024;
const STRANGER_PATIENCE: Duration = Duration::from_secs(10);
/// An edge checks its keys every few seconds. One that has not for this long is gone, or refused.
const SILENCE: Duration = Duration::from_secs(120);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Answers the edges that connect to one of `listeners`. Signatures are made on the current
/// runtime's threads, so give it as many as there are cores.
pub async fn serve_edges(keys: &Arc<Keys>, listeners: Vec<TcpListener>) -> Infallible {
    let [links, strangers] = [MOST_LINKS, MOST_STRANGERS].map(|n| Arc::new(Semaphore::new(n)));
    let accept = async |listener: TcpListener| {
        let mut failing = false;
        loop {
            let admitted = listener.accept().await.and_then(|(stream, _)| {
                let places = [&links, &strangers].map(|it| it.clone().try_acquire_owned());
                let [Ok(link), Ok(stranger)] = places else {
                    return Err(io::Error::other("there are too many already"));
                };
                stream.set_nodelay(true)?;
                let keys = keys.clone();
                let identity = keys.identity().ok_or(io::Error::other("the store is locked"))?;
                tokio::spawn(async move {
                    serve_edge(keys, identity, stream, stranger).await;
                    drop(link);
                });
                Ok(())
            });
            if let Err(error) = &admitted {
                if !failing {
                    log(format!("keyserver: cannot take an edge's connection: {error}"));
                }
                sleep(ACCEPT_PAUSE).await;
            }
            failing = admitted.is_err();
        }
    };
    let _: Vec<()> = futures_util::future::join_all(listeners.into_iter().map(&accept)).await;
    std::future::pending().await
}

/// The edge learns why it is refused, and tells the site's owner.
async fn serve_edge(
    keys: Arc<Keys>,
    identity: Signer,
    stream: impl Stream,
    stranger: OwnedSemaphorePermit,
) {
    let (own, asked) = (Credential::Owner(identity), keys.clock.now());
    let (stream, peer) = match channel::accept(stream, &own, &keys.clock).await {
        Ok((stream, Peer::Attested(peer))) if peer.role() == Role::Keyserver => (stream, peer),
        _ => return,
    };
    let link = Arc::new(Link {
        keys,
        session: stream.session().clone(),
        standing: Mutex::new((peer, asked)),
        challenge: Mutex::default(),
        stranger: Mutex::new(Some(stranger)),
        last_accepted: Mutex::new(Instant::now()),
    });
    let unwelcome = async {
        sleep(STRANGER_PATIENCE).await;
        while link.stranger.lock().is_none() && link.last_accepted.lock().elapsed() < SILENCE {
            sleep(STRANGER_PATIENCE).await;
        }
    };
    tokio::select! {
        _ = channel::serve(stream, FRAME_LIMIT, |request| link.answer(request)) => {}
        () = unwelcome => {}
    }
}

impl Link {
    async fn answer(self: &Arc<Self>, request: Request) -> Response {
        match request.method() {
            SignHandshake::METHOD => request.answer(|call| self.sign(call)).await,
            CheckKeys::METHOD => request.answer_now(|CheckKeys { owner, keys }| {
                if keys.len() > CheckKeys::MOST {
                    return Err(format!("ask about at most {} keys at once", CheckKeys::MOST));
                }
                let now = self.now()?;
                Ok(keys.into_iter().map(|key| self.grant(&owner, key, now).err()).collect())
            }),
            Challenge::METHOD => request.answer_now(|Challenge| {
                Ok(self.challenge.lock().insert((Nonce::generate(), self.keys.clock.now())).0)
            }),
            Reattest::METHOD => request.answer_now(|call| self.reattest(&call)),
            _ => request.unknown(),
        }
    }

    async fn sign(&self, call: SignHandshake) -> Result<ByteBuf, String> {
        let SignHandshake { owner, key, scheme, message } = call;
        let held = self.grant(&owner, key, self.now()?)?;
        // Whatever else the key may sign for callers on this machine.
        if !handshake::is_server_message(&message) {
            return Err("edges get signatures only of a TLS server's handshake messages".into());
        }
        let (keys, input) = (self.keys.clone(), Input::Message(message));
        // A task of its own, so that one edge's burst is spread over the cores.
        let signed = tokio::spawn(async move {
            match &held.offloaded {
                Some(key) => key.sign(keys.accelerator()?, scheme, &input).await,
                None => keys.sign_anything(&held, scheme, &input),
            }
        });
        let signed = signed.await.map_err(|_| "signing failed")?;
        signed.map(ByteBuf::from).map_err(|refusal| refusal.to_string())
    }

    /// The rules are read for each call, so a change binds open links too.
    fn grant(&self, owner: &PublicKey, key: KeyId, now: Time) -> Result<Arc<Held>, String> {
        let held = self.keys.find(key).ok_or("it does not hold the certificate's key")?;
        let edges = held.rules.edges.as_ref().ok_or("the key's rules name no edges")?;
        let admitted = self.standing.lock().0.admit(&edges.policy, now);
        admitted
            .map_err(|refusal| format!("the key's policy does not accept the edge: {refusal}"))?;
        if !edges.owners.contains(owner) {
            return Err(format!("the key's rules do not name the site's owner, {owner}"));
        }
        if !held.rules.purposes.iter().any(|it| matches!(it, Purpose::TlsServer | Purpose::Any)) {
            return Err(format!("the key is not for {}", Purpose::TlsServer));
        }
        self.stranger.lock().take();
        *self.last_accepted.lock() = Instant::now();
        Ok(held)
    }

    /// The time, unless the edge's evidence is too old by then.
    fn now(&self) -> Result<Time, String> {
        let now = self.keys.clock.spend().map_err(|stale| stale.to_string())?;
        if now - self.standing.lock().1 > Reattest::LASTS {
            return Err("the edge's evidence is too old".into());
        }
        Ok(now)
    }

    fn reattest(&self, Reattest(proof): &Reattest) -> Result<(), String> {
        let (nonce, asked) = self.challenge.lock().take().ok_or("ask for a challenge first")?;
        let peer = self.session.verify(proof, &nonce, &[Role::Keyserver], self.keys.clock.now());
        let Peer::Attested(peer) = peer.map_err(|refusal| refusal.to_string())? else {
            return Err("there is no evidence in that".into());
        };
        *self.standing.lock() = (peer, asked);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use channel::{Client, PlatformAttester};
    use clock::Clock;
    use protocol::keys::{Address, Edges, Rules};
    use secret::{Digest, Key};
    use site::Site;
    use tee::{Policy, Sim};

    use super::*;
    use crate::far::attest_again;
    use crate::handshake::tests::{certificate_verify, client_certificate_verify};

    const PATIENCE: Duration = Duration::from_secs(60);

    /// A keyserver with one key that signs anything for local callers, and an edge that it accepts.
    struct Pair {
        client: Client,
        session: Session,
        credential: Credential,
        owner: PublicKey,
        key: KeyId,
    }

    impl Pair {
        async fn new(role: Role, clock: Clock) -> Self {
            let (root, build, owner) = (Key::generate(), Digest::of(b"edge"), Signer::generate());
            let policy = Policy::sim(Sim::public_root(&root), build, build);
            let (_, key) = Site::sample(&owner, "a.test", Policy::default());
            let edges = Some(Edges { owners: vec![owner.public_key()], policy });
            let keys = Keys::new(Address::new("k".as_ref()), clock.clone(), None);
            let rules = Rules { purposes: vec![Purpose::Any], edges, ..Rules::default() };
            let key = keys.hold(&key.0, rules).unwrap().id();
            let ((near, far), identity) = (tokio::io::duplex(1 << 16), Signer::generate());
            let place = Arc::new(Semaphore::new(1)).try_acquire_owned().unwrap();
            let pins = [identity.public_key()];
            tokio::spawn(serve_edge(keys, identity, far, place));
            let attester = PlatformAttester::new(Arc::new(Sim::new(root, build)), role);
            let credential = Credential::attested(attester, None);
            let stream = channel::dial_pinned(near, &credential, &pins, &clock).await.unwrap();
            let (session, client) = (stream.session().clone(), Client::new(stream, FRAME_LIMIT));
            Self { client, session, credential, owner: owner.public_key(), key }
        }

        async fn sign(&self, message: Vec<u8>) -> Result<ByteBuf, String> {
            let Self { owner, key, .. } = *self;
            let call = SignHandshake { owner, key, scheme: 0x0403, message: message.into() };
            self.client.call(&call, PATIENCE).await.map_err(|error| error.to_string())
        }
    }

    #[tokio::test]
    async fn an_edge_gets_only_a_servers_handshake_signed_whatever_else_the_key_is_for() {
        let pair = Pair::new(Role::Keyserver, Clock::host()).await;
        pair.sign(certificate_verify()).await.unwrap();
        for message in [b"a certificate request".to_vec(), client_certificate_verify()] {
            assert!(pair.sign(message).await.unwrap_err().contains("only of a TLS server's"));
        }
    }

    #[tokio::test]
    async fn a_provisioner_that_the_policy_accepts_is_still_no_edge() {
        let pair = Pair::new(Role::Provisioner, Clock::host()).await;
        pair.sign(certificate_verify()).await.unwrap_err();
    }

    #[tokio::test]
    async fn an_edge_signs_only_for_as_long_as_it_keeps_giving_fresh_evidence() {
        let (clock, advance) = Clock::manual(Time::from_secs(1000));
        let pair = Pair::new(Role::Keyserver, clock).await;
        pair.sign(certificate_verify()).await.unwrap();
        let nonce = pair.client.call(&Challenge, PATIENCE).await.unwrap();
        let old = Reattest(pair.session.prove(&pair.credential, &nonce).await.unwrap());
        advance(Reattest::LASTS + Duration::from_secs(1));
        pair.client.call(&Challenge, PATIENCE).await.unwrap();
        pair.client.call(&old, PATIENCE).await.unwrap_err();
        assert!(pair.sign(certificate_verify()).await.unwrap_err().contains("too old"));
        attest_again(&pair.client, &pair.session, &pair.credential).await.unwrap();
        pair.sign(certificate_verify()).await.unwrap();
    }
}
