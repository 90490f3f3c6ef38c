//! Init's side of each member: starting it, answering it, and starting it again.

use std::future::pending;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use channel::{Attester, Call, LocalStream, PlatformAttester, Post, Request, Response, serve};
use manifest::{Entry, Manifest, Role};
use notation::{log, printable};
use tee::Platform;
use tokio::sync::{Mutex, mpsc, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::Setup;
use crate::extras::Extras;
use crate::message::{Attest, CALL_LIMIT, FromMember, GetSealingKey, SealingKey, ToMember};
use crate::names::{self, LookUp};
use crate::process::spawn;

pub(crate) struct Members {
    pub(crate) manifest: Manifest,
    pub(crate) platform: Arc<dyn Platform>,
    /// In the manifest's order.
    pub(crate) seats: Vec<Seat>,
    pub(crate) extras: Extras,
}

/// What lasts from one process of a member to the next.
pub(crate) struct Seat {
    entry: Entry,
    /// Set for an extra.
    name: Option<String>,
    setup: watch::Sender<Arc<Setup>>,
    order: watch::Sender<Order>,
    progress: watch::Sender<Progress>,
    /// New links wait here while the member restarts.
    callers: mpsc::Sender<(Role, UnixStream)>,
    waiting_callers: Mutex<mpsc::Receiver<(Role, UnixStream)>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Order {
    Run,
    Stop(Duration),
    Kill,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    was_ready: bool,
    /// The present process, unlike a former one.
    is_ready: bool,
    ended: bool,
}

const MOST_WAITING_CALLERS: usize = 4096;
/// A process that lives longer than this is not part of a crash loop.
const HEALTHY: Duration = Duration::from_secs(5);
/// Between the end of a member's socket and the end of its process.
const LAST_BREATH: Duration = Duration::from_secs(1);

impl Members {
    pub(crate) fn seat(&self, role: Role) -> Option<&Seat> {
        self.seats.iter().find(|seat| seat.entry.role == role)
    }

    pub(crate) fn kill(&self) {
        for seat in &self.seats {
            seat.order.send_replace(Order::Kill);
        }
    }

    /// Keeps one member running until it is told to stop. If it ends before it was ever ready, all
    /// the others are killed, and this returns why. An extra is always started again.
    pub(crate) async fn supervise(&self, seat: &Seat) -> Result<(), String> {
        let (role, mut short_lives) = (seat.entry.role, 0);
        let result = loop {
            let born = Instant::now();
            let cause = self.live(seat).await.unwrap_or_else(|error| error.to_string());
            seat.progress.send_modify(|progress| progress.is_ready = false);
            if *seat.order.borrow() != Order::Run {
                break Ok(());
            }
            if !seat.progress.borrow().was_ready && seat.name.is_none() {
                self.kill();
                break Err(format!("the {role} could not start: {cause}"));
            }
            let whose = seat.name.as_ref().map(|name| format!(" of {name}")).unwrap_or_default();
            log(format_args!("the {role}{whose} ended ({cause}); starting it again"));
            short_lives = if born.elapsed() < HEALTHY { short_lives + 1 } else { 0 };
            if timeout(pause(short_lives), seat.told(|order| order != Order::Run)).await.is_ok() {
                break Ok(());
            }
        };
        seat.progress.send_modify(|progress| progress.ended = true);
        result
    }

    /// Runs one process to its end, and says why it ended.
    async fn live(&self, seat: &Seat) -> io::Result<String> {
        let role = seat.entry.role;
        let (calls, their_calls) = UnixStream::pair()?;
        let calls = LocalStream::new(calls)?;
        let (mut child, post) = spawn(&["member", role.as_str()])?;
        let answering = serve(calls, CALL_LIMIT, |request| self.answer(&seat.entry, request));
        let talking = async {
            // A failed write means that the member is gone. Its last words may still be unread.
            _ = tokio::join!(seat.inform(&post, their_calls, &self.manifest), answering);
            pending().await
        };
        let reason = tokio::select! {
            biased;
            () = seat.overdue() => child.start_kill().ok().and(None),
            reason = self.listen(seat, &post) => reason,
            never = talking => never,
        };
        if timeout(LAST_BREATH, child.wait()).await.is_err() {
            _ = child.start_kill();
        }
        let status = child.wait().await?;
        Ok(reason.unwrap_or_else(|| status.to_string()))
    }

    /// Returns when the member hangs up, with the reason that it gave, if any.
    async fn listen(&self, seat: &Seat, post: &Post) -> Option<String> {
        loop {
            _ = match post.receive().await.ok()?.0 {
                FromMember::Failed(reason) => return Some(printable(&reason)),
                FromMember::Ready => {
                    seat.progress.send_modify(|now| (now.was_ready, now.is_ready) = (true, true));
                    continue;
                }
                FromMember::Connect(number, callee, extra) => {
                    match self.connect(seat.entry.role, callee, extra) {
                        Ok(socket) => {
                            post.send(&ToMember::Connected(number), &[socket.as_fd()]).await
                        }
                        Err(cause) => post.send(&ToMember::NotConnected(number, cause), &[]).await,
                    }
                }
            };
        }
    }

    fn connect(
        &self,
        caller: Role,
        callee: Role,
        extra: Option<String>,
    ) -> Result<UnixStream, String> {
        let seat = self.seat(callee).filter(|_| self.manifest.allows(caller, callee));
        let seat = seat
            .ok_or_else(|| format!("the manifest does not let the {caller} call the {callee}"))?;
        let missing = || format!("there is no {callee} of that name");
        let extra =
            extra.map(|name| self.extras.get(callee, name).ok_or_else(missing)).transpose()?;
        let seat = extra.as_deref().unwrap_or(seat);
        let (near, far) = UnixStream::pair().map_err(|error| error.to_string())?;
        let queued = seat.callers.try_send((caller, far));
        queued.map(|()| near).map_err(|_| format!("the {callee} is not taking new links"))
    }

    /// `caller` is the process at the other end of the socket, whatever it says.
    async fn answer(&self, caller: &Entry, request: Request) -> Response {
        let role = caller.role;
        match request.method() {
            Attest::METHOD => {
                let attester = PlatformAttester::new(self.platform.clone(), role);
                request.answer(|Attest(binding)| attester.attest(binding)).await
            }
            GetSealingKey::METHOD => request.answer_now(|GetSealingKey { by_signer }| {
                let key = match by_signer {
                    true => self.platform.signers_sealing_key(role.as_str()),
                    false => self.platform.sealing_key(role.as_str()),
                };
                Ok(key.map_err(|error| error.to_string())?.map(SealingKey))
            }),
            LookUp::METHOD => {
                request.answer(|call| names::delegate(role, caller.sandbox, call)).await
            }
            _ => request.unknown(),
        }
    }
}

impl Seat {
    pub(crate) fn new(entry: Entry, setup: Arc<Setup>) -> Self {
        let (callers, waiting_callers) = mpsc::channel(MOST_WAITING_CALLERS);
        Self {
            entry,
            name: None,
            setup: watch::Sender::new(setup),
            order: watch::Sender::new(Order::Run),
            progress: watch::Sender::default(),
            callers,
            waiting_callers: Mutex::new(waiting_callers),
        }
    }

    /// A seat for one more process like this one.
    pub(crate) fn extra(&self, name: String, setup: Arc<Setup>) -> Self {
        Self { name: Some(name), ..Self::new(self.entry.clone(), setup) }
    }

    pub(crate) fn role(&self) -> Role {
        self.entry.role
    }

    pub(crate) async fn was_ready(&self) {
        _ = self.progress.subscribe().wait_for(|progress| progress.was_ready).await;
    }

    pub(crate) fn reload(&self, setup: Arc<Setup>) {
        if *self.order.borrow() == Order::Run {
            self.setup.send_replace(setup);
        }
    }

    /// A process that is not yet ready has no work to finish.
    pub(crate) async fn stop(&self, grace: Duration) {
        let drains = self.progress.borrow().is_ready && *self.order.borrow() == Order::Run;
        self.order.send_replace(if drains { Order::Stop(grace) } else { Order::Kill });
        // Not a reload: the member hears of it through `Stop`.
        self.setup.send_if_modified(|setup| {
            Setup::close_listeners(setup);
            false
        });
        _ = self.progress.subscribe().wait_for(|progress| progress.ended).await;
    }

    /// Sends the member all that it did not ask for.
    async fn inform(&self, post: &Post, calls: UnixStream, manifest: &Manifest) -> io::Result<()> {
        let start = ToMember::Start(self.entry.sandbox, manifest.clone());
        post.send(&start, &[calls.as_fd()]).await?;
        drop(calls);
        let (mut setups, mut orders) = (self.setup.subscribe(), self.order.subscribe());
        let mut callers = self.waiting_callers.lock().await;
        setups.mark_changed();
        orders.mark_changed();
        loop {
            tokio::select! {
                biased;
                Ok(()) = setups.changed() => {
                    let setup = setups.borrow_and_update().clone();
                    let (packed, sockets) = setup.pack();
                    post.send(&ToMember::Setup(packed), &sockets.all()).await?;
                }
                Ok(()) = orders.changed() => {
                    let Order::Stop(grace) = *orders.borrow_and_update() else { continue };
                    post.send(&ToMember::Stop(grace), &[]).await?;
                }
                Some((role, socket)) = callers.recv() => {
                    post.send(&ToMember::Caller(role), &[socket.as_fd()]).await?;
                }
            }
        }
    }

    /// Returns when the process must be killed.
    async fn overdue(&self) {
        let Order::Stop(grace) = self.told(|order| order != Order::Run).await else { return };
        tokio::select! {
            _ = self.told(|order| order == Order::Kill) => {}
            () = sleep(grace) => {
                log(format_args!("the {} did not stop within {grace:?}; killing it", self.entry.role));
            }
        }
    }

    async fn told(&self, wanted: impl Fn(Order) -> bool) -> Order {
        let mut orders = self.order.subscribe();
        orders.wait_for(|&order| wanted(order)).await.map_or(Order::Kill, |order| *order)
    }
}

/// Before a restart, after this many short lives in a row.
fn pause(short_lives: u64) -> Duration {
    match short_lives {
        ..=3 => Duration::ZERO,
        4..=7 => Duration::from_millis(100 << (short_lives - 4)),
        _ => Duration::from_secs(1),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_crash_loop_delays_a_restart() {
        let pauses = [0, 3, 4, 7, 8, u64::MAX].map(|lives| pause(lives).as_millis());
        assert_eq!(pauses, [0, 0, 100, 800, 1000, 1000]);
    }
}
