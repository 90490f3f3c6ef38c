//! The VM's one network interface.

pub(crate) mod dhcp;
mod netlink;

use std::net::IpAddr;
use std::path::Path;
use std::str::FromStr;
use std::{fmt, fs, io, thread};

use ipnet::IpNet;
use notation::log;
use serde::{Deserialize, Serialize};

use crate::machine::await_device;
use crate::{context, layout};

/// With no address, DHCP gives one, and all else that is missing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Network {
    pub addresses: Vec<Address>,
    pub gateways: Vec<IpAddr>,
    pub dns: Vec<IpAddr>,
    pub mtu: Option<u16>,
}

/// An IP address, with the length of its network's prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address(IpNet);

#[derive(Clone, Debug)]
struct Interface {
    name: String,
    index: u32,
    mac: [u8; 6],
}

const LOOPBACK: u32 = 1;

impl Network {
    pub(crate) fn bring_up(&self) -> io::Result<()> {
        let interface =
            await_device("there is no network card that the image has a driver for", || {
                let cards = fs::read_dir("/sys/class/net")?.flatten();
                Ok(cards.filter_map(|card| Interface::read(&card.path())).min_by_key(|it| it.index))
            })?;
        // An edge that is given no name takes this one.
        let mac: String = interface.mac.iter().map(|byte| format!("{byte:02x}")).collect();
        rustix::system::sethostname(format!("vm-{mac}").as_bytes())?;
        netlink::raise(LOOPBACK, None)?;
        netlink::raise(interface.index, None)?;
        if !self.addresses.is_empty() {
            return self.apply(&interface);
        }
        let lease = dhcp::lease(&interface, None)?;
        self.with(&lease).apply(&interface)?;
        let network = self.clone();
        let renewing = move || network.keep(&interface, lease);
        thread::Builder::new().name("dhcp".into()).spawn(renewing).map(drop)
    }

    /// While no server answers, the VM keeps the address that it has.
    fn keep(&self, interface: &Interface, mut lease: dhcp::Reply) -> ! {
        let mut pause = lease.renew_after();
        loop {
            thread::sleep(pause);
            let renewed = dhcp::lease(interface, Some(lease.address.addr())).and_then(|new| {
                if new.address != lease.address {
                    _ = netlink::remove_address(interface.index, lease.address.into());
                }
                if self.with(&new) != self.with(&lease) {
                    self.with(&new).apply(interface)?;
                }
                Ok(new)
            });
            match renewed {
                Ok(new) => (pause, lease) = (new.renew_after(), new),
                Err(error) => {
                    log(format!("cannot renew the address: {error}"));
                    pause = dhcp::SHORTEST_PAUSE;
                }
            }
        }
    }

    fn with(&self, lease: &dhcp::Reply) -> Self {
        let or = |given: &[IpAddr], leased: &[std::net::Ipv4Addr]| match given {
            [] => leased.iter().map(|&address| address.into()).collect(),
            _ => given.to_vec(),
        };
        Self {
            addresses: vec![Address(lease.address.into())],
            gateways: or(&self.gateways, lease.router.as_slice()),
            dns: or(&self.dns, &lease.dns),
            mtu: self.mtu.or(lease.mtu),
        }
    }

    fn apply(&self, Interface { name, index, .. }: &Interface) -> io::Result<()> {
        netlink::raise(*index, self.mtu).map_err(context("set the MTU"))?;
        for address in &self.addresses {
            netlink::add_address(*index, address.0).map_err(context(format!("add {address}")))?;
            log(format!("{name} has {address}"));
        }
        for gateway in &self.gateways {
            netlink::route_all(*index, *gateway).map_err(context(format!("route by {gateway}")))?;
        }
        let servers: String = self.dns.iter().map(|it| format!("nameserver {it}\n")).collect();
        Path::new(layout::RESOLVER).parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(layout::RESOLVER, servers)
    }
}

impl Interface {
    /// `None` for loopback and tunnels, which have no device.
    fn read(folder: &Path) -> Option<Self> {
        let text = |name| fs::read_to_string(folder.join(name)).ok();
        let mac = text("address").filter(|_| folder.join("device").exists())?;
        let mac = mac.trim().split(':').map(|byte| u8::from_str_radix(byte, 16).ok());
        Some(Self {
            name: folder.file_name()?.to_str()?.into(),
            index: text("ifindex")?.trim().parse().ok()?,
            mac: mac.collect::<Option<Vec<_>>>()?.try_into().ok()?,
        })
    }
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let advice = "write an address with the length of its prefix, such as 192.0.2.5/24";
        text.trim().parse().map(Self).map_err(|_| advice)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

notation::serde_as_text!(Address);
