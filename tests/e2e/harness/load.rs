//! Visitors who keep asking while a test does something else.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use fixtures::{PATIENCE, eventually};

use super::{Client, Connection, Http, Request};

/// Each visitor asks for `/` until the load is finished or dropped, and expects status 200.
#[derive(Default)]
pub struct Load {
    stopped: Arc<AtomicBool>,
    visitors: Vec<Visitor>,
    /// On top of the usual pause.
    rest: Duration,
}

struct Visitor {
    asked: Arc<AtomicUsize>,
    failures: JoinHandle<Vec<String>>,
}

/// Leaves the cores to the other tests.
const PAUSE: Duration = Duration::from_millis(2);

impl Load {
    /// For a long test: each visitor asks a few times a second.
    pub fn gentle() -> Self {
        Self { stopped: Arc::default(), visitors: Vec::new(), rest: 75 * PAUSE }
    }

    /// Adds one HTTP/1.1 and one HTTP/2 visitor who never reconnect.
    pub fn on_open_connections(mut self, client: &Client) -> Self {
        for http in Http::BOTH {
            let mut connection = client.connect(http);
            self.add(move || ask(&mut connection));
        }
        self
    }

    /// Adds one of each who connect anew for every request.
    pub fn on_new_connections(mut self, client: &Client) -> Self {
        for http in Http::BOTH {
            let client = client.clone();
            self.add(move || ask(&mut client.try_connect(http).map_err(|e| format!("{e:?}"))?));
        }
        self
    }

    /// Waits until every visitor has asked a few more times.
    pub fn advance(&self) {
        let counts = || self.visitors.iter().map(|visitor| visitor.asked.load(Ordering::SeqCst));
        let before: Vec<usize> = counts().collect();
        let moved = || counts().zip(&before).all(|(now, before)| now >= before + 5);
        eventually("more requests", || moved().then_some(()));
    }

    /// Returns what went wrong.
    pub fn finish(mut self) -> Vec<String> {
        self.advance();
        self.stopped.store(true, Ordering::SeqCst);
        self.visitors.drain(..).flat_map(|visitor| visitor.failures.join().unwrap()).collect()
    }

    fn add(&mut self, mut ask: impl FnMut() -> Result<(), String> + Send + 'static) {
        let asked = Arc::new(AtomicUsize::new(0));
        let (count, stopped, start) = (asked.clone(), self.stopped.clone(), Instant::now());
        let pause = PAUSE + self.rest;
        let failures = thread::spawn(move || {
            let mut failures = Vec::new();
            while !stopped.load(Ordering::SeqCst) && start.elapsed() < 10 * PATIENCE {
                failures.extend(ask().err());
                count.fetch_add(1, Ordering::SeqCst);
                thread::sleep(pause);
            }
            failures
        });
        self.visitors.push(Visitor { asked, failures });
    }
}

fn ask(connection: &mut Connection) -> Result<(), String> {
    match connection.try_send(Request::get("/")) {
        Ok(response) if response.status() == 200 => Ok(()),
        Ok(response) => Err(response.line),
        Err(error) => Err(format!("{error:?}")),
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.stopped.store(true, Ordering::SeqCst);
    }
}
