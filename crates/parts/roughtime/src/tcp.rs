//! Roughtime over TCP, for networks that pass no UDP. A connection carries one exchange.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use clock::{Clock, Interval};
use roughenough_protocol::request::MAX_REQUEST_SIZE;

use crate::{Query, Server};

/// Before an address in `[time]`.
pub(crate) const SCHEME: &str = "tcp://";
/// A mark of eight bytes, and the length of what follows.
const HEAD: usize = 12;
const TO_CONNECT: Duration = Duration::from_millis(1500);
const TO_READ: Duration = Duration::from_secs(3);
const MOST_CONNECTIONS: usize = 256;

pub(crate) fn exchange(query: &Query, servers: &[SocketAddr]) -> Result<Interval, String> {
    let mut cause = "the name has no address".into();
    for server in servers {
        let reply = TcpStream::connect_timeout(server, TO_CONNECT).and_then(|mut stream| {
            stream.write_all(query.packet())?;
            read_packet(&mut stream)
        });
        cause = match reply.map(|reply| query.check(&reply)) {
            Ok(Ok(signed)) => return Ok(signed),
            Ok(Err(error)) => error.to_string(),
            Err(error) => error.to_string(),
        };
    }
    Err(cause)
}

impl Server {
    /// Answers on a blocking listener, for good.
    pub fn serve_tcp(self, listener: &TcpListener, clock: &Clock) -> ! {
        let server = Arc::new(Mutex::new(self));
        loop {
            match listener.accept() {
                Ok(_) if Arc::strong_count(&server) > MOST_CONNECTIONS => {}
                Ok((mut stream, _)) => {
                    let (server, clock) = (server.clone(), clock.clone());
                    _ = thread::Builder::new().name("time reply".into()).spawn(move || {
                        let request = read_packet(&mut stream).ok()?;
                        let reply = server.lock().ok()?.answer(&request, clock.now())?;
                        stream.write_all(&reply).ok()
                    });
                }
                Err(_) => thread::sleep(Duration::from_millis(10)),
            }
        }
    }
}

fn read_packet(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let (start, mut packet, mut filled) = (Instant::now(), vec![0; HEAD], 0);
    while filled < packet.len() {
        let left = TO_READ.checked_sub(start.elapsed()).ok_or(ErrorKind::TimedOut)?;
        stream.set_read_timeout(Some(left))?;
        filled += match stream.read(&mut packet[filled..]) {
            Ok(0) => return Err(io::Error::other("no reply; check its address and its key")),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(ErrorKind::TimedOut)?,
            read => read?,
        };
        if let (HEAD, &[.., a, b, c, d]) = (filled, &packet[..]) {
            let length = u32::from_le_bytes([a, b, c, d]) as usize;
            if length > MAX_REQUEST_SIZE - HEAD {
                return Err(io::Error::other("the packet is too long"));
            }
            packet.resize(HEAD + length, 0);
        }
    }
    Ok(packet)
}
