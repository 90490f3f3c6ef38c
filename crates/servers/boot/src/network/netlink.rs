//! The four requests that set an interface up (rtnetlink(7)).

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use libc::{IFA_ADDRESS, IFA_LOCAL, IFLA_MTU, RTA_GATEWAY, RTA_OIF};
use libc::{RT_SCOPE_UNIVERSE, RT_TABLE_MAIN, RTN_UNICAST, RTPROT_STATIC};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

/// `NLM_F_REQUEST` and `NLM_F_ACK`.
const ASK: u16 = 0x005;
/// With `NLM_F_REPLACE` and `NLM_F_CREATE`.
const SET: u16 = 0x505;
const UP: [u8; 4] = 1_u32.to_ne_bytes();
/// `IFA_F_NODAD`, so that a listener can bind an IPv6 address at once.
const AT_ONCE: u8 = 2;
/// `RTNH_F_ONLINK`: clouds give an address with no network around it.
const ON_LINK: [u8; 4] = 4_u32.to_ne_bytes();

pub(super) fn raise(index: u32, mtu: Option<u16>) -> io::Result<()> {
    let mtu = mtu.map_or(Vec::new(), |mtu| attribute(IFLA_MTU, &u32::from(mtu).to_ne_bytes()));
    request(libc::RTM_NEWLINK, ASK, &[&[0; 4], &index.to_ne_bytes(), &UP, &UP, &mtu])
}

pub(super) fn add_address(index: u32, address: IpNet) -> io::Result<()> {
    change_address(libc::RTM_NEWADDR, SET, index, address)
}

pub(super) fn remove_address(index: u32, address: IpNet) -> io::Result<()> {
    change_address(libc::RTM_DELADDR, ASK, index, address)
}

pub(super) fn route_all(index: u32, gateway: IpAddr) -> io::Result<()> {
    let ((family, octets), index) = (split(gateway), attribute(RTA_OIF, &index.to_ne_bytes()));
    let head = [family, 0, 0, 0, RT_TABLE_MAIN, RTPROT_STATIC, RT_SCOPE_UNIVERSE, RTN_UNICAST];
    // An IPv6 router's link-local address needs no such word, and may not have it.
    let is_local = matches!(gateway, IpAddr::V6(address) if address.is_unicast_link_local());
    let flags = if is_local { [0; 4] } else { ON_LINK };
    request(libc::RTM_NEWROUTE, SET, &[&head, &flags, &attribute(RTA_GATEWAY, &octets), &index])
}

fn change_address(kind: u16, flags: u16, index: u32, address: IpNet) -> io::Result<()> {
    let (family, octets) = split(address.addr());
    let head = [family, address.prefix_len(), AT_ONCE, RT_SCOPE_UNIVERSE];
    let [local, peer] = [IFA_LOCAL, IFA_ADDRESS].map(|kind| attribute(kind, &octets));
    request(kind, flags, &[&head, &index.to_ne_bytes(), &local, &peer])
}

/// `AF_INET` or `AF_INET6`, and the bytes.
fn split(address: IpAddr) -> (u8, Vec<u8>) {
    match address {
        IpAddr::V4(address) => (2, address.octets().into()),
        IpAddr::V6(address) => (10, address.octets().into()),
    }
}

/// Each value here has 4 or 16 bytes, and so needs no padding.
fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = u16::try_from(4 + value.len()).unwrap_or(u16::MAX);
    [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat()
}

fn request(kind: u16, flags: u16, parts: &[&[u8]]) -> io::Result<()> {
    let body = parts.concat();
    let length = u32::try_from(16 + body.len()).map_err(io::Error::other)?.to_ne_bytes();
    let message = [&length[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body].concat();
    let (family, mut reply) = (AddressFamily::NETLINK, [0; 512]);
    let socket = rustix::net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    rustix::net::send(&socket, &message, SendFlags::empty())?;
    rustix::net::recv(&socket, &mut reply, RecvFlags::empty())?;
    match i32::from_ne_bytes([reply[16], reply[17], reply[18], reply[19]]) {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(code.saturating_neg())),
    }
}
