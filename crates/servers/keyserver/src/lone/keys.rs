//! The keys that are held, and who may do what with them.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once, OnceLock};
use std::time::{Duration, Instant};

use clock::{Clock, Time};
use notation::log;
use parking_lot::RwLock;
use protocol::keys::{
    Address, Input, KeyId, KeyType, Listed, Pass, Principal, Purpose, Refusal, Rules, Stub,
};
use secret::{Digest, Key, Secret, Signer, TlsKey};

use super::Caller;
use super::key_pair::KeyPair;
use super::offload::{Accelerator, Offloaded};
use super::store::{Open, Store};
use crate::handshake;

/// Any thread may use it. Signing takes place on the calling one.
#[derive(Debug)]
pub struct Keys {
    address: Address,
    pub(super) clock: Clock,
    store: Option<Store>,
    admins: RwLock<Vec<Principal>>,
    own: RwLock<HashMap<KeyId, Arc<Held>>>,
    pub(super) leased: RwLock<HashMap<KeyId, Arc<Held>>>,
    /// There is a provisioner, and it has not been heard from.
    pub(super) awaits_leases: AtomicBool,
    started: Instant,
    pub(super) accelerator: OnceLock<Accelerator>,
}

#[derive(Debug)]
pub(crate) struct Held {
    pub(crate) key: Arc<KeyPair>,
    pub(crate) rules: Rules,
    /// If the rules name a device.
    pub(super) offloaded: Option<Arc<Offloaded>>,
    /// The site's domain, and the lease's end.
    pub(super) lease: Option<(String, Time)>,
    /// Depends on the private key alone, so passes outlive a restart.
    passes: Key,
}

const MOST_KEYS: usize = 10_000;
const MOST_CALLERS: usize = 128;
/// How long after a start a call waits for keys that are on their way.
const FIRST_KEYS: Duration = Duration::from_secs(3);

impl Keys {
    /// Loads what `store` has, if it is open. With none, keys can only be held or leased.
    pub fn new(address: Address, clock: Clock, store: Option<Store>) -> Arc<Self> {
        let (admins, own, leased, awaits_leases, accelerator) = Default::default();
        let started = Instant::now();
        let keys = Self {
            address,
            clock,
            store,
            admins,
            own,
            leased,
            awaits_leases,
            started,
            accelerator,
        };
        keys.load();
        Arc::new(keys)
    }

    pub fn set_admins(&self, admins: Vec<Principal>) {
        *self.admins.write() = admins;
    }

    /// Serves a key from memory, without storing it.
    pub fn hold(&self, key: &TlsKey, rules: Rules) -> Result<Stub, Refusal> {
        Ok(self.insert(Held::load(key, rules)?))
    }

    /// The keyserver's lasting identity, once its store is open.
    pub fn identity(&self) -> Option<Signer> {
        self.store().ok()?.opened().ok().map(|store| store.identity())
    }

    pub(crate) fn find(&self, id: KeyId) -> Option<Arc<Held>> {
        let own = self.own.read().get(&id).cloned();
        own.or_else(|| self.leased.read().get(&id).cloned())
    }

    /// Signs if the key's purposes allow it. Who is asking has been judged before.
    pub(crate) fn sign(&self, held: &Held, scheme: u16, input: &Input) -> Result<Vec<u8>, Refusal> {
        let allows = |purpose: &Purpose| match (purpose, input) {
            (Purpose::Any, _) => true,
            (Purpose::TlsServer, Input::Message(it)) => handshake::is_foreign_server_message(it),
            (Purpose::TlsClient, Input::Message(it)) => handshake::is_client_message(it),
            (Purpose::Sessions, _) | (_, Input::Digest(_)) => false,
        };
        if !held.rules.purposes.iter().any(allows) {
            return Err(Refusal::Purpose);
        }
        self.sign_anything(held, scheme, input)
    }

    /// Whatever the key's purposes are. It blocks while a device signs.
    pub(super) fn sign_anything(
        &self,
        held: &Held,
        scheme: u16,
        input: &Input,
    ) -> Result<Vec<u8>, Refusal> {
        self.check_lease(held)?;
        match &held.offloaded {
            Some(key) => key.sign_blocking(self.accelerator()?, scheme, input),
            None => held.key.sign(scheme, input),
        }
    }

    pub(super) fn check_lease(&self, held: &Held) -> Result<(), Refusal> {
        let Some((_, end)) = held.lease else { return Ok(()) };
        match self.clock.spend() {
            Ok(now) if now < end => Ok(()),
            Ok(_) => Err(Refusal::Unavailable("the key's lease has ended".into())),
            Err(stale) => Err(Refusal::Unavailable(stale.to_string())),
        }
    }

    /// The key, and as whom the caller may use it.
    pub(super) fn grant(
        &self,
        caller: &Caller,
        id: KeyId,
        pass: Option<&Pass>,
    ) -> Result<(Arc<Held>, Principal), Refusal> {
        let held = match self.find(id) {
            Some(held) => held,
            None => {
                let missing =
                    if self.is_admin(caller) { Refusal::UnknownKey } else { Refusal::Denied };
                let settled = self.settle(|| self.find(id).is_some());
                self.find(id).ok_or(settled.err().unwrap_or(missing))?
            }
        };
        let by_pass = || pass.filter(|pass| held.honours(pass)).map(|pass| pass.of);
        let principal = caller.among(&held.rules.callers).or_else(by_pass);
        Ok((held.clone(), principal.ok_or(Refusal::Denied)?))
    }

    pub(super) fn is_admin(&self, caller: &Caller) -> bool {
        caller.among(&self.admins.read()).is_some()
    }

    /// Whether anything here names the caller.
    pub(super) fn knows(&self, caller: &Caller) -> bool {
        let names = |held: &Arc<Held>| caller.among(&held.rules.callers).is_some();
        self.is_admin(caller)
            || self.own.read().values().any(names)
            || self.leased.read().values().any(names)
    }

    /// In the order of their public keys.
    pub(super) fn list(&self, shown: impl Fn(&Rules) -> bool) -> Vec<Listed> {
        let mut all = self.leased.read().clone();
        all.extend(self.own.read().clone());
        let listed = all.values().filter(|held| shown(&held.rules)).map(|held| Listed {
            stub: self.stub(held),
            rules: held.rules.clone(),
            leased_for: held.lease.as_ref().map(|(domain, _)| domain.clone()),
        });
        let mut listed: Vec<_> = listed.collect();
        listed.sort_by(|a, b| a.stub.public_key.cmp(&b.stub.public_key));
        listed
    }

    pub(super) fn generate(&self, kind: KeyType, rules: Rules) -> Result<Stub, Refusal> {
        let key = KeyPair::generate(kind);
        self.import(&key.map_err(|_| Refusal::Unavailable("no key could be made".into()))?, rules)
    }

    pub(super) fn import(&self, key: &TlsKey, rules: Rules) -> Result<Stub, Refusal> {
        let held = Held::load(key, rules)?;
        self.keep(&self.open_store()?, held)
    }

    pub(super) fn allow(&self, id: KeyId, rules: Rules) -> Result<(), Refusal> {
        let store = self.open_store()?;
        self.keep(&store, Held::new(self.stored(id)?.key.clone(), rules, None)).map(drop)
    }

    pub(super) fn delete(&self, id: KeyId) -> Result<(), Refusal> {
        let store = self.open_store()?;
        store.remove(&self.stored(id)?.key.public_key)?;
        self.own.write().remove(&id);
        Ok(())
    }

    pub(super) fn stored(&self, id: KeyId) -> Result<Arc<Held>, Refusal> {
        match self.find(id).ok_or(Refusal::UnknownKey)? {
            held if held.lease.is_none() => Ok(held),
            _ => {
                Err(Refusal::Invalid("the key is leased, so only its site's owner decides".into()))
            }
        }
    }

    pub(super) fn store(&self) -> Result<&Store, Refusal> {
        self.store.as_ref().ok_or_else(|| Refusal::Invalid("this keyserver stores no keys".into()))
    }

    /// Takes in what an open store has.
    pub(super) fn load(&self) {
        if let Some(store) = self.store.as_ref().and_then(|store| store.opened().ok()) {
            self.load_from(&store);
        }
    }

    pub(super) fn load_from(&self, store: &Open<'_>) {
        store.read_each(|key, rules| self.hold(&key, rules).map(drop));
    }

    /// Just after a start, waits until `enough` or until all keys are here. Says why some are not.
    pub(super) fn settle(&self, enough: impl Fn() -> bool) -> Result<(), Refusal> {
        loop {
            let mut pending = self.store.as_ref().and_then(|store| store.opened().err());
            if self.awaits_leases.load(Ordering::Acquire) {
                let cause = "the keyserver has not reached its provisioner yet";
                pending.get_or_insert(Refusal::Unavailable(cause.into()));
            }
            match pending {
                Some(refusal) if self.started.elapsed() > FIRST_KEYS => return Err(refusal),
                Some(_) if !enough() => std::thread::sleep(Duration::from_millis(10)),
                _ => return Ok(()),
            }
        }
    }

    /// One change at a time has it, so that memory and the disk agree.
    fn open_store(&self) -> Result<Open<'_>, Refusal> {
        let store = self.store()?;
        let _ = self.settle(|| store.opened().is_ok());
        store.opened()
    }

    fn keep(&self, store: &Open<'_>, held: Held) -> Result<Stub, Refusal> {
        let is_new = !self.own.read().contains_key(&KeyId::of(&held.key.public_key));
        if is_new && self.own.read().len() >= MOST_KEYS {
            return Err(Refusal::Invalid(format!("a keyserver stores at most {MOST_KEYS} keys")));
        }
        if held.rules.callers.len().max(held.rules.purposes.len()) > MOST_CALLERS {
            let cause = format!("a key names at most {MOST_CALLERS} users and groups");
            return Err(Refusal::Invalid(cause));
        }
        if held.offloaded.is_some() && held.key.kind == secret::KeyKind::Ed25519 {
            return Err(Refusal::Invalid(accelerator::DeviceError::Unsupported.to_string()));
        }
        store.write(&held.key, &held.rules)?;
        Ok(self.insert(held))
    }

    fn insert(&self, held: Held) -> Stub {
        let stub = self.stub(&held);
        self.own.write().insert(stub.id(), Arc::new(held));
        warn_of_overflow();
        stub
    }

    fn stub(&self, held: &Held) -> Stub {
        Stub { public_key: held.key.public_key.clone(), address: self.address.clone() }
    }
}

pub(super) fn warn_of_overflow() {
    static WARNED: Once = Once::new();
    if vault::overflowed() {
        WARNED.call_once(|| {
            log("keyserver: secret memory is full, so some keys are in ordinary memory; \
                 raise `ulimit -l`");
        });
    }
}

impl Held {
    pub(super) fn new(key: Arc<KeyPair>, rules: Rules, lease: Option<(String, Time)>) -> Self {
        let passes = vault::within(|| {
            let hash = Digest::of_parts("phoenix passes 1", &[key.der.as_ref().expose()]);
            Key::try_from(Secret::new(hash.0.into())).expect("a digest is as long as a key")
        });
        let offloaded = rules.device.map(|pinned| Offloaded::new(pinned, &key));
        Self { key, rules, offloaded, lease, passes }
    }

    fn load(key: &TlsKey, rules: Rules) -> Result<Self, Refusal> {
        let key = KeyPair::load(key).map_err(|error| Refusal::Invalid(error.to_string()))?;
        Ok(Self::new(Arc::new(key), rules, None))
    }

    pub(super) fn pass(&self, of: Principal) -> Option<Pass> {
        let (kind, id) = match of {
            Principal::User(id) => ("user", id),
            Principal::Group(id) => ("group", id),
        };
        let tag = self.passes.derive("phoenix pass", &[kind.as_bytes(), &id.to_be_bytes()]);
        let pass = Pass { of, tag: tag.expose().try_into().ok()? };
        (self.rules.heirs && self.rules.callers.contains(&of)).then_some(pass)
    }

    fn honours(&self, pass: &Pass) -> bool {
        let is_same = aws_lc_rs::constant_time::verify_slices_are_equal;
        self.pass(pass.of).is_some_and(|ours| is_same(&ours.tag, &pass.tag).is_ok())
    }
}
