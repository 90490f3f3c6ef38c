//! The memserver: named locks and segments, which live while a handle to them is open.
//!
//! Each connection is one handle and has a thread. `session` answers its calls, `table` finds its
//! segment, and `shared` is what the handles of one segment agree on.

mod session;
mod shared;
mod table;
#[cfg(test)]
mod tests;

use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use channel::Line;
use channel::unix::Credentials;
use notation::Size;
use segment::Refusal;
use segment::protocol::{FORMAT, MESSAGE_LIMIT, MOST_HANDLES, Reply};
use serde::{Deserialize, Serialize};

use crate::table::Table;

#[derive(Debug)]
pub struct Memserver {
    users: Vec<u32>,
    table: Arc<Table>,
    /// Each connection's thread has a clone, which counts it.
    connections: Arc<()>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    /// Who may connect. Each of them may open any segment.
    pub users: Vec<u32>,
    /// For the sizes of all segments together.
    pub memory: Size,
}

impl Memserver {
    pub fn new(Settings { users, memory }: Settings) -> Self {
        Self { users, table: Arc::new(Table::new(memory)), connections: Arc::default() }
    }

    /// Returns only if `listener`, which must be a blocking one, is shut down.
    pub fn serve(&self, listener: &UnixListener) -> io::Error {
        loop {
            match listener.accept() {
                Ok((caller, _)) => {
                    // A caller for whom there is no thread sees its connection close.
                    let thread = thread::Builder::new().name("handle".into()).stack_size(256 << 10);
                    _ = self.admit(caller).map(|answer| thread.spawn(answer));
                }
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => return error,
                // With no descriptor to spare, it would fail again at once.
                Err(_) => thread::sleep(Duration::from_millis(10)),
            }
        }
    }

    /// Refuses a caller, or returns the work of answering it.
    pub fn admit(&self, caller: UnixStream) -> Option<impl FnOnce() + Send + use<>> {
        let user = Credentials::of(&caller).ok()?.uid;
        let mut line = Line::new(caller, MESSAGE_LIMIT).ok()?;
        let refusal = if self.users.contains(&user) {
            (Arc::strong_count(&self.connections) > MOST_HANDLES).then_some(Refusal::Crowded)
        } else {
            Some(Refusal::Stranger(user))
        };
        if let Some(refusal) = refusal {
            _ = line.reply(&FORMAT.encode(&Reply::Refused(refusal)));
            return None;
        }
        let (table, counted) = (self.table.clone(), self.connections.clone());
        Some(move || {
            let _counted = counted;
            _ = session::run(&table, line);
        })
    }
}
