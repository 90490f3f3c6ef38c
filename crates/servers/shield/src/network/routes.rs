//! Brings loopback up in a new namespace, and makes every address a local one (rtnetlink(7)).
//!
//! The shield can then connect to a program from the client's own address, so that the program
//! learns it in the usual way.

use std::io;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const NEW_LINK: u16 = 16;
const NEW_ROUTE: u16 = 24;
const REQUEST_AND_ACK: u16 = 0x5;
const CREATE: u16 = 0x400;
const LOOPBACK: u32 = 1;
const UP: u32 = 1;
const OUTPUT_INTERFACE: u16 = 4;

pub(super) fn set_up() -> io::Result<()> {
    ask(NEW_LINK, 0, &[0, LOOPBACK, UP, UP].map(u32::to_ne_bytes).concat())?;
    let route = |family: u8| {
        // A default route in the local table: set at boot, with the host as scope, of local type.
        let head = [family, 0, 0, 0, 255, 3, 254, 2, 0, 0, 0, 0];
        let interface =
            [&8u16.to_ne_bytes()[..], &OUTPUT_INTERFACE.to_ne_bytes(), &LOOPBACK.to_ne_bytes()];
        ask(NEW_ROUTE, CREATE, &[&head[..], &interface.concat()].concat())
    };
    // The kernel may have no IPv6.
    _ = route(10);
    route(2)
}

fn ask(kind: u16, flags: u16, body: &[u8]) -> io::Result<()> {
    let socket = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        None,
    )?;
    let length = u32::try_from(16 + body.len()).map_err(io::Error::other)?.to_ne_bytes();
    let message =
        [&length[..], &kind.to_ne_bytes(), &(flags | REQUEST_AND_ACK).to_ne_bytes(), &[0; 8], body];
    rustix::net::send(&socket, &message.concat(), SendFlags::empty())?;
    let mut reply = [0; 20];
    rustix::net::recv(&socket, &mut reply, RecvFlags::empty())?;
    let [.., a, b, c, d] = reply;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        error => Err(io::Error::from_raw_os_error(-error)),
    }
}
