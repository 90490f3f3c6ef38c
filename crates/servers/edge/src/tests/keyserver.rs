//! A keyserver that speaks the real protocol on socket pairs, and that a test can stop or stall.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use channel::{Call, LocalStream, Request, Response};
use clock::Time;
use fixtures::{Leaf, PATIENCE};
use parking_lot::Mutex;
use protocol::feed::{Applied, Board, Lease, Reader, Watch};
use protocol::keyserver::{EdgeSecrets, Keyserver, Sign};
use rustls::sign::SigningKey;
use secret::{Key, TlsKey};
use site::{KeyId, SiteId, VerifiedSite};
use tokio::runtime::Handle;
use tokio::sync::{RwLock, RwLockWriteGuard, watch};

pub(super) struct FakeKeyserver {
    runtime: Handle,
    board: Arc<Board<EdgeSecrets>>,
    keys: Mutex<HashMap<KeyId, Arc<dyn SigningKey>>>,
    running: watch::Sender<bool>,
    signing: RwLock<()>,
    signatures: AtomicUsize,
    links: AtomicUsize,
    refused_links: AtomicUsize,
}

impl FakeKeyserver {
    pub(super) fn new(runtime: Handle) -> Arc<Self> {
        Arc::new(Self {
            runtime,
            board: Board::new(),
            keys: Mutex::default(),
            running: watch::Sender::new(true),
            signing: RwLock::new(()),
            signatures: 0.into(),
            links: 0.into(),
            refused_links: 0.into(),
        })
    }

    pub(super) fn client(self: &Arc<Self>) -> Keyserver {
        let server = self.clone();
        Keyserver::new(move || std::future::ready(server.clone().link()))
    }

    fn link(self: Arc<Self>) -> io::Result<LocalStream> {
        let mut running = self.running.subscribe();
        if !*running.borrow_and_update() {
            self.refused_links.fetch_add(1, Ordering::Relaxed);
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        self.links.fetch_add(1, Ordering::Relaxed);
        let (theirs, ours) = LocalStream::pair()?;
        self.runtime.clone().spawn(async move {
            let reader = self.board.reader();
            tokio::select! {
                biased;
                _ = running.changed() => {}
                _ = channel::serve(ours, protocol::FRAME_LIMIT, |request| self.answer(&reader, request)) => {}
            }
        });
        Ok(theirs)
    }

    async fn answer(&self, reader: &Reader<EdgeSecrets>, request: Request) -> Response {
        match request.method() {
            Sign::METHOD => request.answer(|call| self.sign(call)).await,
            Applied::METHOD => request.answer_now(|applied| {
                reader.applied(applied);
                Ok(())
            }),
            _ => {
                let release = |lease: &Lease<EdgeSecrets>| Ok(lease.secrets.clone());
                let next = |watch: Watch<EdgeSecrets>| async move {
                    Ok(reader.next(watch, release).await)
                };
                request.answer(next).await
            }
        }
    }

    async fn sign(&self, call: Sign) -> Result<<Sign as Call>::Reply, String> {
        self.signatures.fetch_add(1, Ordering::Relaxed);
        let _turn = self.signing.read().await;
        let signer = self.keys.lock()[&call.key].choose_scheme(&[call.scheme.into()]).unwrap();
        Ok(signer.sign(&call.message).unwrap().into())
    }

    pub(super) fn lease(&self, site: VerifiedSite, leaves: &[Leaf], end: Time) {
        for (chain, leaf) in site.content.chains.iter().zip(leaves) {
            let key = TlsKey::read_all(leaf.key_pem.as_bytes()).unwrap()[0].load().unwrap();
            self.keys.lock().insert(chain.key_id(), key);
        }
        let held = self.board.get(&site.id()).map(|lease| lease.secrets);
        let secrets = held.unwrap_or_else(|| {
            EdgeSecrets {
                key: Key::generate(),
                log_key: Key::generate(),
                managed: Default::default(),
            }
            .into()
        });
        self.post(|leases| {
            drop(leases.insert(
                site.id(),
                Lease { site: site.into(), secrets, end, purges: Arc::default() },
            ))
        });
    }

    pub(super) fn renew(&self, site: SiteId, end: Time) {
        self.post(|leases| leases.get_mut(&site).unwrap().end = end);
    }

    pub(super) fn remove(&self, site: SiteId) {
        self.post(|leases| drop(leases.remove(&site)));
    }

    /// Returns once the edge says that the change is live.
    fn post(&self, change: impl FnOnce(&mut HashMap<SiteId, Lease<EdgeSecrets>>)) {
        let outcome =
            self.runtime.block_on(self.board.outcome(self.board.post(change), 1, PATIENCE));
        assert!(outcome.live == 1 && outcome.problems.is_empty(), "{outcome:?}");
    }

    /// Offers a site whose key it lacks, and returns why the edge refuses it, if it does.
    pub(super) fn offer(&self, lease: Lease<EdgeSecrets>) -> Option<String> {
        let revision = self.board.post(|leases| drop(leases.insert(lease.site.id(), lease)));
        let outcome = self.runtime.block_on(self.board.outcome(revision, 1, PATIENCE));
        assert_eq!(outcome.live, 1);
        outcome.problems.into_iter().next().map(|problem| problem.cause)
    }

    pub(super) fn leased(&self, site: SiteId) -> Lease<EdgeSecrets> {
        self.board.get(&site).unwrap()
    }

    pub(super) fn set_running(&self, running: bool) {
        self.running.send_replace(running);
    }

    /// Nothing is signed until the result is dropped.
    pub(super) fn pause(&self) -> RwLockWriteGuard<'_, ()> {
        self.signing.blocking_write()
    }

    /// How many have been asked for.
    pub(super) fn signatures(&self) -> usize {
        self.signatures.load(Ordering::Relaxed)
    }

    pub(super) fn links(&self) -> usize {
        self.links.load(Ordering::Relaxed)
    }

    pub(super) fn refused_links(&self) -> usize {
        self.refused_links.load(Ordering::Relaxed)
    }
}
