//! A waker that belongs to a connection and not to a task.
//!
//! hyper's halves talk through channels. When one task polls both, each message would wake that
//! same task and make it poll the visitor's connection again for nothing. A relay notes such a
//! wake-up, and passes it on only to a task that is really waiting.

use std::mem;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use parking_lot::Mutex;

pub(crate) struct Relay {
    signal: Arc<Signal>,
    waker: Waker,
}

struct Signal(Mutex<State>);

enum State {
    Quiet,
    Woken,
    Awaited(Waker),
}

impl Relay {
    /// It starts out woken, so that what it watches gets a first poll.
    pub(crate) fn new() -> Self {
        let signal = Arc::new(Signal(Mutex::new(State::Woken)));
        Self { waker: Waker::from(signal.clone()), signal }
    }

    pub(crate) fn context(&self) -> Context<'_> {
        Context::from_waker(&self.waker)
    }

    /// Whether it was woken since the last call. Forgets the task that waited.
    pub(crate) fn take_woken(&self) -> bool {
        matches!(mem::replace(&mut *self.signal.0.lock(), State::Quiet), State::Woken)
    }

    /// Passes the next wake-up to `task`, or returns false if there already was one.
    pub(crate) fn wait(&self, task: &Waker) -> bool {
        let mut state = self.signal.0.lock();
        if matches!(*state, State::Woken) {
            return false;
        }
        *state = State::Awaited(task.clone());
        true
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let before = mem::replace(&mut *self.0.lock(), State::Woken);
        if let State::Awaited(task) = before {
            task.wake();
        }
    }
}
