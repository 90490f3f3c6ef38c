//! Starts the programs, passes signals to them, starts them again if they ask, and reports their end.

use std::future::pending;
use std::io;
use std::time::Duration;

use channel::Post;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use notation::log;
use rustix::process::Signal;
use startup::{Plan, Program, Restart};
use tokio::sync::{broadcast, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::cell::{Cell, Running};
use crate::console::Consoles;
use crate::network::Network;
use crate::{News, Signalled};

struct Supervisor<'a> {
    cell: &'a Cell,
    network: &'a Network,
    consoles: &'a Consoles,
    signals: broadcast::Sender<Signal>,
    /// The signal with which the programs are to be stopped, once there is one.
    stop: watch::Sender<Option<Signal>>,
}

/// How long a program may take to stop before it is killed.
const GRACE: Duration = Duration::from_secs(30);
/// A program that lived less than this waits as long before its next start.
const PAUSE: Duration = Duration::from_secs(1);
/// The host may send these and no others.
const PASSED: [Signal; 4] = [Signal::HUP, Signal::USR1, Signal::USR2, Signal::WINCH];
const STOPPING: [Signal; 3] = [Signal::TERM, Signal::INT, Signal::QUIT];

/// Returns the status of the first program that failed, which stops the rest, or 0 when all have ended.
pub(crate) async fn all(
    plan: &Plan,
    cell: &Cell,
    network: &Network,
    consoles: &Consoles,
    parent: &Post,
    started: impl FnOnce(),
) -> io::Result<u8> {
    let (signals, stop) = (broadcast::Sender::new(64), watch::Sender::new(None));
    let supervisor = Supervisor { cell, network, consoles, signals, stop };
    let mut lives = FuturesUnordered::new();
    for program in &plan.programs {
        lives.push(supervisor.keep(program, supervisor.start(program).await?));
    }
    started();
    // At once if possible, so that it comes before the end of even the shortest program.
    let was_listening = network.is_listening();
    if was_listening {
        parent.send(&News::Ready, &[]).await?;
    }
    let announcing = async {
        if !was_listening {
            network.listening().await;
            _ = parent.send(&News::Ready, &[]).await;
        }
        pending().await
    };
    let ending = async {
        let mut first = 0;
        while let Some(status) = lives.next().await.transpose()? {
            if first == 0 && status != 0 {
                first = status;
                supervisor.ask_to_stop(Signal::TERM);
            }
        }
        Ok(first)
    };
    tokio::select! {
        status = ending => status,
        error = supervisor.obey(parent) => Err(error),
        never = announcing => never,
    }
}

impl Supervisor<'_> {
    async fn start(&self, program: &Program) -> io::Result<Running> {
        let streams = self.consoles.of(&program.name).streams();
        let (running, calls) =
            self.cell.start(program, streams, self.network.lends_sockets()).await?;
        self.network.answer(&program.name, calls);
        Ok(running)
    }

    async fn keep(&self, program: &Program, mut running: Running) -> io::Result<u8> {
        loop {
            let (name, born) = (&program.name, Instant::now());
            let status = self.follow(&running).await?;
            let again = match program.restart {
                Restart::Never => false,
                Restart::OnFailure => status != 0,
                Restart::Always => true,
            };
            match (status, self.stop.borrow().is_some()) {
                (_, true) => {}
                (0, _) if program.expose.is_empty() => {}
                (0, _) => log(format_args!(
                    "{name} ended by itself; if it went to the background, tell it not to"
                )),
                _ => log(format_args!(
                    "{name} ended with status {status}; `phoenix attach {name}` shows its output"
                )),
            }
            let pause = if born.elapsed() < PAUSE { PAUSE } else { Duration::ZERO };
            if !again || timeout(pause, self.stopping()).await.is_ok() {
                self.consoles.of(name).end(status).await;
                return Ok(status);
            }
            log(format_args!("starting {name} again"));
            running = self.start(program).await?;
        }
    }

    async fn follow(&self, running: &Running) -> io::Result<u8> {
        let mut signals = self.signals.subscribe();
        let passing = async {
            loop {
                signals.recv().await.into_iter().for_each(|signal| running.signal(signal));
            }
        };
        let stopping = async {
            running.signal(self.stopping().await);
            sleep(GRACE).await;
            running.signal(Signal::KILL);
            pending().await
        };
        tokio::select! {
            status = running.wait() => status,
            never = passing => never,
            never = stopping => never,
        }
    }

    async fn obey(&self, parent: &Post) -> io::Error {
        loop {
            let number = match parent.receive().await {
                Ok((Signalled(number), _)) => number,
                Err(error) => return error,
            };
            match Signal::from_named_raw(number) {
                Some(signal) if STOPPING.contains(&signal) => self.ask_to_stop(signal),
                Some(signal) if PASSED.contains(&signal) => _ = self.signals.send(signal),
                _ => {}
            }
        }
    }

    fn ask_to_stop(&self, signal: Signal) {
        self.stop.send_modify(|stop| _ = stop.get_or_insert(signal));
    }

    async fn stopping(&self) -> Signal {
        let mut stop = self.stop.subscribe();
        stop.wait_for(Option::is_some).await.ok().and_then(|it| *it).unwrap_or(Signal::KILL)
    }
}
