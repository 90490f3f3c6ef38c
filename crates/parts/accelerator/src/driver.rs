//! The process beside the device. PKCS#11 calls block, so each that is in flight has a session and
//! a thread of its own.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use channel::{Call, Request, Response, Stream};
use cryptoki::object::ObjectHandle;
use cryptoki::session::Session;
use parking_lot::Mutex;
use secret::Digest;
use serde_bytes::ByteBuf;
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;

use crate::calls::{DEADLINE, FRAME_LIMIT, Forget, Identify, Sign, Wrapped};
use crate::token::{self, Identity};
use crate::{DeviceError, Settings, Token, TokenError};

#[derive(Debug)]
pub struct Driver {
    pub(crate) token: Arc<Token>,
    identity: Identity,
    idle: Mutex<Vec<Session>>,
    turns: Semaphore,
    pub(crate) loaded: Mutex<HashMap<Digest, Arc<Object>>>,
    most_keys: usize,
    /// Held while a key goes in, so that a crowd of calls loads it once.
    loading: Mutex<()>,
    uses: AtomicU64,
    /// Why the device has to be opened again.
    outage: watch::Sender<Option<String>>,
}

/// A key in the device. It is destroyed once it is off the list and its last signature is made.
#[derive(Debug)]
pub(crate) struct Object {
    pub(crate) handle: ObjectHandle,
    token: Arc<Token>,
    last_use: AtomicU64,
    /// The device has dropped it, and may give its handle to another key.
    forgotten: AtomicBool,
}

/// A call into the module cannot be cancelled, so one that takes this long ends the process.
const HUNG: Duration = Duration::from_secs(30);

impl Driver {
    pub fn new(token: Token, settings: &Settings) -> Result<Arc<Self>, TokenError> {
        let identity = token.identity()?;
        // A device may allow fewer sessions than were asked for.
        let more = (1..settings.sessions.get()).map_while(|_| token.session().ok());
        let idle: Vec<_> = [token.session()?].into_iter().chain(more).collect();
        Ok(Arc::new(Self {
            token: token.into(),
            identity,
            turns: Semaphore::new(idle.len()),
            idle: idle.into(),
            loaded: Mutex::default(),
            most_keys: settings.keys.get().into(),
            loading: Mutex::default(),
            uses: AtomicU64::new(0),
            outage: watch::Sender::default(),
        }))
    }

    pub fn identity(&self) -> Digest {
        Digest::of(&self.identity.point)
    }

    /// Answers a keyserver until it hangs up. After an error the process must end, and another
    /// take its place: the keyserver then repeats the calls that were under way.
    pub async fn serve(self: &Arc<Self>, link: impl Stream) -> Result<(), String> {
        let mut outage = self.outage.subscribe();
        tokio::select! {
            ended = channel::serve(link, FRAME_LIMIT, |request| self.answer(request)) => {
                ended.map_err(|error| error.to_string())
            }
            Ok(cause) = outage.wait_for(Option::is_some) => Err(cause.clone().unwrap_or_default()),
        }
    }

    async fn answer(self: &Arc<Self>, request: Request) -> Response {
        match request.method() {
            Identify::METHOD => {
                request.answer_now(|Identify| Ok(self.identity.point.clone().into()))
            }
            Sign::METHOD => request.answer(|call| self.sign(call)).await,
            Forget::METHOD => {
                let forget = |Forget(name)| {
                    self.in_session(move |this, _| {
                        let object = this.loaded.lock().remove(&name);
                        drop(object);
                        Ok(())
                    })
                };
                request.answer(forget).await
            }
            _ => request.unknown(),
        }
    }

    async fn sign(self: &Arc<Self>, call: Sign) -> Result<ByteBuf, String> {
        // Only for the sake of the message: another device could not unwrap the key.
        let (found, pinned) = (self.identity(), call.key.device);
        if found != pinned {
            return Err(DeviceError::NotPinned { found, pinned }.to_string());
        }
        let work = move |this: &Self, session: &Session| {
            let sign = || {
                let object = this.object(&call.key)?;
                let signed = token::sign(session, object.handle, call.method, &call.digest);
                if signed.as_ref().is_err_and(TokenError::is_forgotten_key) {
                    object.forgotten.store(true, Ordering::Relaxed);
                }
                signed
            };
            sign().or_else(|error| if error.is_forgotten_key() { sign() } else { Err(error) })
        };
        Ok(self.in_session(work).await?.into())
    }

    async fn in_session<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self, &Session) -> Result<T, TokenError> + Send + 'static,
    ) -> Result<T, String> {
        // By the deadline its caller has given up.
        let turn = timeout(DEADLINE, self.turns.acquire()).await.ok().and_then(Result::ok);
        // The thread gives the turn back, since it goes on if this future is dropped.
        turn.ok_or("the device is not keeping up")?.forget();
        let this = self.clone();
        let running = tokio::task::spawn_blocking(move || {
            let session = this.idle.lock().pop().expect("there is a session for each turn");
            let done = work(&this, &session);
            this.idle.lock().push(session);
            this.turns.add_permits(1);
            done
        });
        let cause = match timeout(HUNG, running).await {
            Ok(Ok(Err(error))) if error.is_outage() => error.to_string(),
            Ok(Ok(done)) => return done.map_err(|error| error.to_string()),
            Ok(Err(_)) => "a call into the module failed".to_owned(),
            Err(_) => format!("the device has not answered for {HUNG:?}"),
        };
        self.outage.send_replace(Some(cause));
        std::future::pending().await
    }

    /// Loads the key unless the device has it.
    fn object(&self, key: &Wrapped) -> Result<Arc<Object>, TokenError> {
        let (name, now) = (key.name(), self.uses.fetch_add(1, Ordering::Relaxed));
        let present = || {
            let object = self.loaded.lock().get(&name).cloned()?;
            object.last_use.fetch_max(now, Ordering::Relaxed);
            (!object.forgotten.load(Ordering::Relaxed)).then_some(object)
        };
        if let Some(object) = present() {
            return Ok(object);
        }
        let _one = self.loading.lock();
        if let Some(object) = present() {
            return Ok(object);
        }
        drop(self.make_room(&name));
        let (handle, token) = (self.token.load(&self.identity, key)?, self.token.clone());
        let object =
            Arc::new(Object { handle, token, last_use: now.into(), forgotten: false.into() });
        let mut loaded = self.loaded.lock();
        for earlier in loaded.values().filter(|earlier| earlier.handle == handle) {
            earlier.forgotten.store(true, Ordering::Relaxed);
        }
        loaded.insert(name, object.clone());
        Ok(object)
    }

    /// Returns the key that has to go, to be destroyed with no lock held.
    fn make_room(&self, name: &Digest) -> Option<Arc<Object>> {
        let mut loaded = self.loaded.lock();
        if loaded.contains_key(name) || loaded.len() < self.most_keys {
            return loaded.remove(name);
        }
        let oldest = loaded.iter().min_by_key(|(_, it)| it.last_use.load(Ordering::Relaxed));
        let oldest = *oldest?.0;
        loaded.remove(&oldest)
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        if !*self.forgotten.get_mut() {
            self.token.destroy(self.handle);
        }
    }
}
