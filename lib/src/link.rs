//! Connections to keyservers, in a process that may fork, change its user or close our descriptors
//! at any time.

use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use channel::{Call, Routing};
use protocol::keys::{Address, Client, ClientError, Refusal};
use rustix::process::{Pid, Uid, geteuid, getpid};

use crate::api::status::Status;
use crate::boundary::{Error, Result};

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// A keyserver, and how to call it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Target {
    pub(crate) address: Address,
    pub(crate) timeout: Duration,
    pub(crate) routing: Routing,
}

/// Takes the place of blocking: returns when the descriptor may be readable, or at the deadline.
pub(crate) type Yield<'a> = Option<&'a dyn Fn(BorrowedFd<'_>, Instant) -> Result>;

struct Link {
    target: Target,
    client: Client,
    /// The keyserver knows a connection by who made it, and a reply reaches only one process.
    maker: (Pid, Uid),
    /// A daemon closes descriptors wholesale, and our number may then name one of its own files.
    inode: Option<(u64, u64)>,
}

/// Connections between calls. No one waits for a slot, so a fork while another thread holds one
/// costs the child that slot and nothing more.
static IDLE: [Mutex<Option<Box<Link>>>; 128] = [const { Mutex::new(None) }; 128];

impl Target {
    pub(crate) fn connect(&self) -> Result<Client> {
        Ok(Client::connect(&self.address, self.timeout)?.with_routing(self.routing))
    }

    /// For a call that may run twice: it is made again on a new connection if a kept one turns out
    /// to be dead. It never waits for a keyserver that is down, since that would stall a worker.
    pub(crate) fn call<C: Call>(&self, call: &C, pause: Yield<'_>) -> Result<C::Reply> {
        let mut kept = self.take_idle();
        loop {
            let is_new = kept.is_none();
            let mut link = kept.take().map_or_else(|| Link::new(self), Ok)?;
            match self.exchange(&mut link.client, call, pause)? {
                Err(ClientError::Lost(_)) if !is_new => {}
                outcome @ (Ok(_) | Err(ClientError::Refused(_))) => {
                    link.keep();
                    return Ok(outcome?);
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// On a connection of its own.
    pub(crate) fn call_once<C: Call>(&self, call: &C, pause: Yield<'_>) -> Result<C::Reply> {
        Ok(self.exchange(&mut self.connect()?, call, pause)??)
    }

    /// The outer error is from `pause`.
    fn exchange<C: Call>(
        &self,
        client: &mut Client,
        call: &C,
        pause: Yield<'_>,
    ) -> Result<std::result::Result<C::Reply, ClientError>> {
        let Some(pause) = pause else { return Ok(client.call(call)) };
        let deadline = Instant::now() + self.timeout;
        if let Err(error) = client.send(call) {
            return Ok(Err(error));
        }
        let mut is_late = false;
        loop {
            match client.try_receive::<C>().transpose() {
                Some(outcome) => return Ok(outcome),
                None if is_late => return Ok(Err(ClientError::TimedOut)),
                None => pause(client.as_fd(), deadline)?,
            }
            is_late = Instant::now() >= deadline;
        }
    }

    fn take_idle(&self) -> Option<Box<Link>> {
        let caller = (getpid(), geteuid());
        IDLE.iter().find_map(|slot| {
            let is_due = |link: &mut Box<Link>| link.maker != caller || link.target == *self;
            let link = slot.try_lock().ok()?.take_if(is_due)?;
            if link.inode.is_none() || link.inode != inode(&link.client) {
                mem::forget(link);
                return None;
            }
            Some(link).filter(|link| link.maker == caller)
        })
    }
}

impl Link {
    fn new(target: &Target) -> Result<Box<Self>> {
        let (maker, client) = ((getpid(), geteuid()), target.connect()?);
        Ok(Box::new(Self { target: target.clone(), maker, inode: inode(&client), client }))
    }

    fn keep(self: Box<Self>) {
        let mut slots = IDLE.iter().filter_map(|slot| slot.try_lock().ok());
        if let Some(mut slot) = slots.find(|slot| slot.is_none()) {
            *slot = Some(self);
        }
    }
}

fn inode(client: &Client) -> Option<(u64, u64)> {
    rustix::fs::fstat(client).ok().map(|stat| (stat.st_dev, stat.st_ino))
}

impl From<ClientError> for Error {
    fn from(error: ClientError) -> Self {
        let status = match &error {
            ClientError::Unreachable { .. } | ClientError::Lost(_) => Status::Unreachable,
            ClientError::TimedOut => Status::TimedOut,
            ClientError::Format(_) | ClientError::Refused(Refusal::Unavailable(_)) => {
                Status::Failed
            }
            ClientError::Refused(Refusal::Denied | Refusal::Purpose) => Status::Denied,
            ClientError::Refused(Refusal::UnknownKey | Refusal::UnknownSession) => Status::NotFound,
            ClientError::Refused(Refusal::BadRecord) => Status::NotAuthentic,
            ClientError::Refused(_) => Status::Invalid,
        };
        Self::new(status, error)
    }
}
