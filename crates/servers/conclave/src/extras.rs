//! More processes of a role than the manifest's one, which come and go while the conclave runs.
//!
//! They die with init, as all members do.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use channel::Post;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use manifest::Role;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::Setup;
use crate::message::ToParent;
use crate::supervise::{Members, Seat};

#[derive(Default)]
pub(crate) struct Extras(Mutex<BTreeMap<(Role, String), Arc<Seat>>>);

/// Takes the parent's orders about extras, without making its next letter wait.
pub(crate) struct Chores<'a> {
    members: &'a Members,
    queue: mpsc::UnboundedSender<Chore>,
}

enum Chore {
    Supervise(Arc<Seat>, String),
    Stop(Arc<Seat>, Duration),
}

impl Extras {
    pub(crate) fn get(&self, role: Role, name: String) -> Option<Arc<Seat>> {
        self.0.lock().get(&(role, name)).cloned()
    }

    pub(crate) fn of(&self, role: Role) -> Vec<Arc<Seat>> {
        self.0.lock().values().filter(|seat| seat.role() == role).cloned().collect()
    }
}

impl<'a> Chores<'a> {
    /// The future does the work, and never ends.
    pub(crate) fn new(members: &'a Members, parent: &'a Post) -> (Self, impl Future<Output = ()>) {
        let (queue, mut queued) = mpsc::unbounded_channel::<Chore>();
        let work = async move {
            let mut running = FuturesUnordered::new();
            loop {
                tokio::select! {
                    Some(chore) = queued.recv() => running.push(chore.run(members, parent)),
                    Some(()) = running.next() => {}
                    else => std::future::pending::<()>().await,
                }
            }
        };
        (Self { members, queue }, work)
    }

    pub(crate) fn set(&self, role: Role, name: String, setup: Arc<Setup>) {
        if let Some(extra) = self.members.extras.get(role, name.clone()) {
            extra.reload(setup);
        } else if let Some(model) = self.members.seat(role) {
            let extra = Arc::new(model.extra(name.clone(), setup));
            self.members.extras.0.lock().insert((role, name.clone()), extra.clone());
            _ = self.queue.send(Chore::Supervise(extra, name));
        }
    }

    pub(crate) fn dismiss(&self, role: Role, name: String, grace: Duration) {
        if let Some(extra) = self.members.extras.0.lock().remove(&(role, name)) {
            _ = self.queue.send(Chore::Stop(extra, grace));
        }
    }
}

impl Chore {
    async fn run(self, members: &Members, parent: &Post) {
        match self {
            Self::Stop(seat, grace) => seat.stop(grace).await,
            Self::Supervise(seat, name) => {
                let mut supervising = std::pin::pin!(members.supervise(&seat));
                tokio::select! {
                    _ = &mut supervising => return,
                    () = seat.was_ready() => {}
                }
                let ready = ToParent::ExtraReady(seat.role(), name);
                _ = tokio::join!(supervising, parent.send(&ready, &[]));
            }
        }
    }
}
