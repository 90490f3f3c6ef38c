//! One local caller's calls, whatever carries them.

use std::collections::HashMap;
use std::sync::Arc;

use channel::Call;
use protocol::keys::session::{Close, Derive, Finished, Open, Seal, SessionId, Start, Started};
use protocol::keys::{
    Claim, Delete, Generate, Input, KeyId, List, Listed, Pass, Principal, Purpose, Refusal,
    Request, Sign, Stub,
};
use serde_bytes::ByteBuf;

use super::Keys;
use super::keys::Held;
use super::session::Session;

/// Who is calling, by the kernel's word.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caller {
    pub user: u32,
    pub groups: Vec<u32>,
}

/// Dropping it ends its sessions.
#[derive(Debug)]
pub struct Connection {
    keys: Arc<Keys>,
    caller: Caller,
    welcome: bool,
    /// Each with the key and the pass by which it was allowed.
    sessions: HashMap<SessionId, (Session, KeyId, Option<Pass>)>,
    last_session: u64,
}

const MOST_SESSIONS: usize = 1024;

impl Caller {
    pub(super) fn among(&self, named: &[Principal]) -> Option<Principal> {
        named.iter().copied().find(|principal| match principal {
            Principal::User(user) => *user == self.user,
            Principal::Group(group) => self.groups.contains(group),
        })
    }
}

impl Connection {
    pub fn new(keys: Arc<Keys>, caller: Caller) -> Self {
        let welcome = keys.knows(&caller);
        Self { keys, caller, welcome, sessions: HashMap::new(), last_session: 0 }
    }

    /// Whether the caller was named somewhere when it came, or has since been allowed something.
    pub fn is_welcome(&self) -> bool {
        self.welcome
    }

    /// Runs one call on this thread, and appends its reply to `reply`.
    pub fn answer(&mut self, message: &[u8], reply: &mut Vec<u8>) {
        let request = Request::new(message);
        match request.method() {
            Sign::METHOD => request.answer(reply, |call| self.sign(&call)),
            Seal::METHOD => request.answer(reply, |call: Seal| {
                self.in_session(call.session, |it| it.seal(call.content_type, &call.plaintext))
            }),
            Open::METHOD => request.answer(reply, |call: Open| {
                self.in_session(call.session, |it| it.open(call.content_type, call.fragment))
            }),
            Start::METHOD => request.answer(reply, |call| self.start(&call)),
            Derive::METHOD => request
                .answer(reply, |call: Derive| self.in_session(call.session, |it| it.derive(&call))),
            Finished::METHOD => request.answer(reply, |call: Finished| {
                self.in_session(call.session, |it| it.finished(call.side, &call.transcript_hash))
            }),
            Close::METHOD => request.answer(reply, |Close(session)| {
                self.sessions.remove(&session).map(drop).ok_or(Refusal::UnknownSession)
            }),
            Claim::METHOD => request.answer(reply, |Claim(key)| {
                self.grant(key, None).map(|(held, principal)| held.pass(principal))
            }),
            List::METHOD => request.answer(reply, |List| self.list()),
            Generate::METHOD => request.answer(reply, |call| self.generate(call)),
            Delete::METHOD => request.answer(reply, |Delete(key)| self.as_admin()?.delete(key)),
            other => {
                let cause = format!("there is no method `{}` here", notation::printable(other));
                request.refuse(reply, Refusal::Invalid(cause));
            }
        }
    }

    fn grant(
        &mut self,
        key: KeyId,
        pass: Option<&Pass>,
    ) -> Result<(Arc<Held>, Principal), Refusal> {
        self.keys.grant(&self.caller, key, pass).inspect(|_| self.welcome = true)
    }

    fn as_admin(&self) -> Result<&Keys, Refusal> {
        if self.keys.is_admin(&self.caller) { Ok(&self.keys) } else { Err(Refusal::Denied) }
    }

    fn sign(&mut self, call: &Sign) -> Result<ByteBuf, Refusal> {
        let (held, _) = self.grant(call.key, call.pass.as_ref())?;
        let is_for_session = |message| {
            held.rules.purposes.contains(&Purpose::Sessions)
                && self.sessions.values().any(|(session, ..)| session.is_key_exchange(message))
        };
        let signature = match &call.input {
            Input::Message(message) if is_for_session(message) => {
                self.keys.sign_anything(&held, call.scheme, &call.input)
            }
            _ => self.keys.sign(&held, call.scheme, &call.input),
        };
        Ok(signature?.into())
    }

    fn list(&self) -> Result<Vec<Listed>, Refusal> {
        let (settled, all) = (self.keys.settle(|| false), self.keys.is_admin(&self.caller));
        let listed = self.keys.list(|rules| all || self.caller.among(&rules.callers).is_some());
        if listed.is_empty() { settled.map(|()| listed) } else { Ok(listed) }
    }

    fn generate(&self, Generate { kind, mut rules }: Generate) -> Result<Stub, Refusal> {
        if rules.callers.is_empty() {
            rules.callers.push(Principal::User(self.caller.user));
        }
        self.as_admin()?.generate(kind, rules)
    }

    fn start(&mut self, call: &Start) -> Result<Started, Refusal> {
        let (held, _) = self.grant(call.key, call.pass.as_ref())?;
        self.keys.check_lease(&held)?;
        if self.sessions.len() >= MOST_SESSIONS {
            let cause = format!("a connection has at most {MOST_SESSIONS} sessions");
            return Err(Refusal::Unavailable(cause));
        }
        let (session, share) = vault::within(|| Session::start(call.side, call.group))?;
        self.last_session += 1;
        let id = SessionId(self.last_session);
        self.sessions.insert(id, (session, call.key, call.pass));
        Ok(Started { session: id, share })
    }

    /// A session works only while its caller may use its key.
    fn in_session<T>(
        &mut self,
        id: SessionId,
        work: impl FnOnce(&mut Session) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let (session, key, pass) = self.sessions.get_mut(&id).ok_or(Refusal::UnknownSession)?;
        self.keys.check_lease(&self.keys.grant(&self.caller, *key, pass.as_ref())?.0)?;
        let done = vault::within(|| work(session));
        if session.has_ended() {
            self.sessions.remove(&id);
        }
        done
    }
}
