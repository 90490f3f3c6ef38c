//! What a command that keeps running does about signals.

use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::failure::Failure;
use crate::output::{log, print};

/// SIGTERM and SIGINT.
pub(crate) struct Stop([Signal; 2]);

/// Takes over all three, before anything is started. The second value is SIGHUP.
pub(crate) fn listen() -> Result<(Stop, Signal), Failure> {
    let stop = Stop([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]);
    Ok((stop, signal(SignalKind::hangup())?))
}

pub(crate) fn report_reload(reloaded: Result<(), Failure>) {
    match reloaded {
        Ok(()) => print("phoenix: reloaded"),
        Err(failure) => log(format!("{failure}\nphoenix: reload failed")),
    }
}

impl Stop {
    pub(crate) async fn asked(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }

    /// Returns `None` if a stop is asked for before `work` is done.
    pub(crate) async fn unless_asked<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            done = work => Some(done),
            () = self.asked() => None,
        }
    }

    /// A second signal cuts `stopping` short.
    pub(crate) async fn finish(
        mut self,
        stopping: impl Future<Output = Result<(), Failure>>,
    ) -> Result<(), Failure> {
        let cut_short = || Err(Failure::new("stopped at once, as asked a second time"));
        self.unless_asked(stopping).await.unwrap_or_else(cut_short)
    }
}
