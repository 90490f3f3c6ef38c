//! Local callers. Each connection has a thread, so a call is one read, the work and one write.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use channel::unix::Credentials;
use channel::{Line, LinkError};
use notation::{Size, log};
use parking_lot::Mutex;
use protocol::keys::MESSAGE_LIMIT;
use tokio::net::UnixListener;

use super::{Caller, Connection, Keys};

/// A message of 1 MiB, and what goes with it.
const CALL_LIMIT: Size = Size::kib(1025);
const MOST_CONNECTIONS: usize = 8192;
/// So that one user's leak leaves room for the others.
const MOST_OF_ONE_USER: usize = MOST_CONNECTIONS / 2;
const MOST_STRANGERS: usize = 256;

/// Who is connected. Anyone may connect, and a worker with a pass is a stranger until its first
/// call. So strangers have places of their own, and a new one takes an old one's.
#[derive(Default)]
struct Door {
    guests: HashMap<u32, usize>,
    /// In the order of their arrival, each with its user.
    strangers: BTreeMap<u64, (u32, UnixStream)>,
    arrivals: u64,
}

/// A connection's place, until it is dropped.
struct Place {
    door: Arc<Mutex<Door>>,
    user: u32,
    /// Its number among the strangers, while it is one.
    stranger: Option<u64>,
}

/// Answers everyone who connects to one of `listeners`.
pub async fn serve_callers(keys: &Arc<Keys>, listeners: Vec<UnixListener>) -> Infallible {
    let door = Arc::default();
    let accept = async |listener: UnixListener| {
        let mut failing = false;
        loop {
            let admitted = listener.accept().await.and_then(|(it, _)| admit(keys, &door, it));
            if let Err(error) = &admitted {
                if !failing {
                    log(format!("keyserver: cannot take a connection: {error}"));
                }
                // Without a descriptor to spare, `accept` would fail again at once.
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            failing = admitted.is_err();
        }
    };
    let _: Vec<()> = futures_util::future::join_all(listeners.into_iter().map(&accept)).await;
    std::future::pending().await
}

/// Answers a caller that is connected already, as `user`.
pub fn serve_one(keys: &Arc<Keys>, stream: UnixStream, user: u32) -> io::Result<()> {
    seat(keys, &Arc::default(), stream, Caller { user, groups: Vec::new() })
}

fn admit(keys: &Arc<Keys>, door: &Arc<Mutex<Door>>, it: tokio::net::UnixStream) -> io::Result<()> {
    let stream = it.into_std()?;
    let Credentials { uid: user, gid, mut groups, .. } = Credentials::of(&stream)?;
    groups.push(gid);
    seat(keys, door, stream, Caller { user, groups })
}

fn seat(
    keys: &Arc<Keys>,
    door: &Arc<Mutex<Door>>,
    stream: UnixStream,
    caller: Caller,
) -> io::Result<()> {
    let (user, connection) = (caller.user, Connection::new(keys.clone(), caller));
    let stranger = match connection.is_welcome() {
        true => door.lock().seat_guest(user).map(|()| None)?,
        false => Some(door.lock().seat_stranger(user, stream.try_clone()?)),
    };
    let place = Place { door: door.clone(), user, stranger };
    let serve = move || drop(serve(connection, stream, place));
    std::thread::Builder::new().name("caller".into()).spawn(serve).map(drop)
}

fn serve(
    mut connection: Connection,
    stream: UnixStream,
    mut place: Place,
) -> Result<(), LinkError> {
    let (mut line, mut reply) = (Line::new(stream, MESSAGE_LIMIT)?, Vec::new());
    line.limit_incoming(CALL_LIMIT);
    loop {
        reply.clear();
        line.allow_ring(place.stranger.is_none());
        connection.answer(&line.receive(None)?, &mut reply);
        if place.stranger.is_some() && connection.is_welcome() {
            place.promote()?;
        }
        line.reply(&reply)?;
    }
}

impl Door {
    fn seat_guest(&mut self, user: u32) -> io::Result<()> {
        if self.guests.values().sum::<usize>() >= MOST_CONNECTIONS {
            return Err(io::Error::other(format!("there are {MOST_CONNECTIONS} already")));
        }
        let own = self.guests.entry(user).or_default();
        if *own >= MOST_OF_ONE_USER {
            return Err(io::Error::other(format!("user {user} has {MOST_OF_ONE_USER} already")));
        }
        *own += 1;
        Ok(())
    }

    /// If there is no room, the user with the most places loses their oldest.
    fn seat_stranger(&mut self, user: u32, stream: UnixStream) -> u64 {
        if self.strangers.len() >= MOST_STRANGERS {
            let mut places = HashMap::<u32, (usize, u64)>::new();
            for (&number, (user, _)) in &self.strangers {
                places.entry(*user).or_insert((0, number)).0 += 1;
            }
            let oldest = places.into_values().max_by_key(|&(count, oldest)| (count, !oldest));
            if let Some((_, stream)) = oldest.and_then(|(_, it)| self.strangers.remove(&it)) {
                let _ = stream.shutdown(Shutdown::Both);
            }
        }
        self.arrivals += 1;
        self.strangers.insert(self.arrivals, (user, stream));
        self.arrivals
    }
}

impl Place {
    fn promote(&mut self) -> io::Result<()> {
        let mut door = self.door.lock();
        door.seat_guest(self.user)?;
        self.stranger.take().map(|number| door.strangers.remove(&number));
        Ok(())
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut door = self.door.lock();
        match self.stranger {
            Some(number) => drop(door.strangers.remove(&number)),
            None => drop(door.guests.entry(self.user).and_modify(|count| *count -= 1)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_crowd_of_one_user_pushes_out_only_its_own() {
        let mut door = Door::default();
        let mut arrive = |user| {
            let (theirs, ours) = UnixStream::pair().unwrap();
            theirs.set_nonblocking(true).unwrap();
            door.seat_stranger(user, ours);
            theirs
        };
        let (mut worker, mut first) = (arrive(33), arrive(666));
        (0..MOST_STRANGERS).for_each(|_| drop(arrive(666)));
        assert_eq!(first.read(&mut [0]).unwrap(), 0);
        assert_eq!(worker.read(&mut [0]).unwrap_err().kind(), io::ErrorKind::WouldBlock);
        assert_eq!(door.strangers.len(), MOST_STRANGERS);
    }

    #[test]
    fn one_user_cannot_take_every_place() {
        let mut door = Door::default();
        assert_eq!((0..MOST_CONNECTIONS).filter(|_| door.seat_guest(1).is_ok()).count(), 4096);
        assert_eq!((0..MOST_CONNECTIONS).filter(|_| door.seat_guest(2).is_ok()).count(), 4096);
        assert!(door.seat_guest(3).is_err());
    }
}
