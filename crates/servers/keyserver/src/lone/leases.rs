//! Keys that are leased from a provisioner. They are served in the place of an edge.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use channel::Attester;
use protocol::feed::{Applied, Mirror};
use protocol::keys::{KeyId, Principal, Purpose, Rules};
use secret::Digest;
use tokio::sync::watch;

use super::key_pair::KeyPair;
use super::keys::{Held, warn_of_overflow};
use super::{DEEP_STACK, Keys, Settings};
use crate::Keyserver;

/// Keeps the leased keys current, and follows changes to the settings.
///
/// Give it a thread, and run it [`discreetly`](super::discreetly).
pub fn lease(
    keys: Arc<Keys>,
    mut settings: watch::Receiver<Settings>,
    attester: Arc<dyn Attester>,
) -> impl Future<Output = Infallible> {
    let first = settings.borrow_and_update().leasing.clone();
    // Before the future runs, so that no caller is told that a key is gone which is on its way.
    keys.awaits_leases.store(!first.sources.is_empty(), Ordering::Release);
    let (keyserver, leasing) = (Keyserver::new(keys.clock.clone()), watch::Sender::new(first));
    async move {
        let latest = settings.clone();
        let refresh = || refresh(&keys, &keyserver, &latest.borrow().lessees);
        let reloads = async {
            while settings.changed().await.is_ok() {
                let new = settings.borrow_and_update().leasing.clone();
                keys.awaits_leases.fetch_and(!new.sources.is_empty(), Ordering::Release);
                leasing.send_replace(new);
                refresh();
            }
            std::future::pending().await
        };
        let changes = async {
            let (reader, mut mirror) = (keyserver.board.reader(), Mirror::default());
            loop {
                let changes = reader.next(mirror.watch(), |_| Ok(Arc::new(()))).await;
                if let Some(revision) = mirror.apply(changes, |_, end| Ok(end)).revision {
                    refresh();
                    keys.awaits_leases.store(false, Ordering::Release);
                    reader.applied(Applied { revision, problems: Vec::new() });
                }
            }
        };
        tokio::select! {
            never = keyserver.follow(leasing.subscribe(), attester) => never,
            never = reloads => never,
            never = changes => never,
        }
    }
}

/// A key signs only for the side that its certificate is for, as in an edge's keyserver.
fn refresh(keys: &Keys, keyserver: &Keyserver, lessees: &[Principal]) {
    let hash = |key: &secret::TlsKey| Digest::of(key.as_ref().expose());
    let before = keys.leased.read().clone();
    let loaded: HashMap<_, _> = before.values().map(|it| (hash(&it.key.der), &it.key)).collect();
    let mut leases = keyserver.board.look(|all| all.values().cloned().collect::<Vec<_>>());
    // Where sites share a key, the longest lease counts.
    leases.sort_by_key(|lease| lease.end);
    let mut leased = HashMap::new();
    for lease in leases {
        let (grant, content) = (lease.secrets.grant(), &lease.site.content);
        for key in &grant.keys {
            let known = loaded.get(&hash(&key.0)).copied().cloned();
            let Some(key) = known.or_else(|| KeyPair::load(&key.0).ok().map(Arc::new)) else {
                continue;
            };
            let id = KeyId::of(&key.public_key);
            let mut served = content.chains.iter().chain(grant.edge.managed.chains());
            let as_server = served.any(|chain| chain.key_id() == id);
            let as_client = content.client_chain.iter().any(|chain| chain.key_id() == id);
            let sides = [(as_server, Purpose::TlsServer), (as_client, Purpose::TlsClient)];
            let purposes = sides.into_iter().filter_map(|(is, it)| is.then_some(it)).collect();
            let rules = Rules { callers: lessees.to_vec(), purposes, ..Rules::default() };
            let domain = content.domains.first().map(ToString::to_string).unwrap_or_default();
            leased.insert(id, Arc::new(Held::new(key, rules, Some((domain, lease.end)))));
        }
    }
    *keys.leased.write() = leased;
    warn_of_overflow();
    // The agent runs on this thread too, and has just decoded keys.
    vault::wipe_stack::<DEEP_STACK>();
}
