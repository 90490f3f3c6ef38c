//! The network between two of the test's processes: it records, and can stall.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use socket2::Socket;

/// Clones share what has been seen.
#[derive(Clone, Default)]
pub struct Relay(Arc<(Mutex<State>, Condvar)>);

#[derive(Default)]
struct State {
    target: Option<SocketAddr>,
    stalled: bool,
    seen: Vec<u8>,
}

impl Relay {
    /// Returns the address at which it takes connections for [`Self::point_at`].
    pub fn listen(&self, ip: &str) -> SocketAddr {
        let listener = TcpListener::bind((ip, 0)).unwrap();
        let (address, relay) = (listener.local_addr().unwrap(), self.clone());
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let target = relay.0.0.lock().unwrap().target;
                if let Some(Ok(far)) = target.map(TcpStream::connect) {
                    let _ = near.set_nodelay(true).and(far.set_nodelay(true));
                    relay.join(near, far);
                }
            }
        });
        address
    }

    /// With `None`, it hangs up on new connections.
    pub fn point_at(&self, target: Option<SocketAddr>) {
        self.0.0.lock().unwrap().target = target;
    }

    pub fn join(&self, one: impl Into<Socket>, other: impl Into<Socket>) {
        let (one, other) = (Arc::new(one.into()), Arc::new(other.into()));
        for (from, to) in [(one.clone(), other.clone()), (other, one)] {
            let relay = self.clone();
            thread::spawn(move || relay.carry(&from, &to));
        }
    }

    pub fn stall(&self, stalled: bool) {
        self.0.0.lock().unwrap().stalled = stalled;
        self.0.1.notify_all();
    }

    /// All that has passed, in both directions.
    pub fn seen(&self) -> Vec<u8> {
        self.0.0.lock().unwrap().seen.clone()
    }

    fn carry(&self, mut from: &Socket, mut to: &Socket) {
        let (mut buffer, (state, changed)) = (vec![0; 1 << 16], &*self.0);
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let bytes = &buffer[..length];
            changed.wait_while(state.lock().unwrap(), |it| it.stalled).unwrap().seen.extend(bytes);
            if to.write_all(bytes).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    }
}
