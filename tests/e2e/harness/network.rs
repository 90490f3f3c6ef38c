//! Several hosts on one machine, each in a network namespace, with no way out to any other network.
//!
//! Two bridges join them. Servers talk to each other and to owners on the inner one, and visitors,
//! origins and the CA are on the outer one. The test's thread, and all that it starts, is on the
//! switch that has both.

use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;

use fixtures::{eventually, tool};
use rustix::process::Signal;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::{Haystack, Phoenix, Setup, canary, run};

/// The namespaces have no names, so they end with their last process.
pub struct Network {
    home: File,
    switch: File,
    hosts: Vec<(String, File)>,
}

/// Every packet that passes the switch.
pub struct Capture(Phoenix);

impl Network {
    /// The switch's address on the outer bridge.
    pub const OUTSIDE: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 1);

    /// Moves the calling thread to the switch, until the network is dropped.
    pub fn new(hosts: &[String]) -> Option<Self> {
        tool("ip").filter(|_| fixtures::root("make network namespaces"))?;
        let home = File::open("/proc/thread-self/ns/net").unwrap();
        let hosts = hosts.iter().map(|name| (name.clone(), namespace())).collect();
        let network = Self { home, switch: namespace(), hosts };
        enter(&network.switch);
        ip("link set lo up");
        for (side, net) in [("in", 1), ("out", 2)] {
            // A bridge with no address of its own takes another whenever a port leaves.
            ip(&format!("link add name {side}side address 02:00:00:00:00:0{net} up type bridge"));
            ip(&format!("address add 10.0.{net}.1/24 dev {side}side"));
            for (place, (name, host)) in network.hosts.iter().enumerate() {
                let host = format!("/proc/{}/fd/{}", std::process::id(), host.as_raw_fd());
                ip(&format!(
                    "link add name {side}{place} master {side}side up \
                     type veth peer name {side}side netns {host}"
                ));
                network.on(name, || {
                    ip(&format!("address add {}/24 dev {side}side", network.address(net, name)));
                    ip(&format!("link set {side}side up"));
                    ip("link set lo up");
                });
            }
        }
        Some(network)
    }

    pub fn inside(&self, host: &str) -> Ipv4Addr {
        self.address(1, host)
    }

    pub fn outside(&self, host: &str) -> Ipv4Addr {
        self.address(2, host)
    }

    /// What `start` starts runs on that host.
    pub fn on<T>(&self, host: &str, start: impl FnOnce() -> T) -> T {
        enter(&self.hosts[self.place(host)].1);
        let started = start();
        enter(&self.switch);
        started
    }

    /// Its packets on the inner bridge vanish, with no error to either side.
    pub fn cut_off(&self, host: &str) {
        ip(&format!("link set in{} nomaster", self.place(host)));
    }

    pub fn rejoin(&self, host: &str) {
        ip(&format!("link set in{} master inside", self.place(host)));
    }

    pub fn capture(&self, setup: &Setup) -> Option<Capture> {
        let mut tcpdump = setup.program(tool("tcpdump")?.get_program());
        tcpdump.args(["-n", "-i", "any", "-Z", "root", "-B", "32768", "-w", "capture", "tcp"]);
        let tcpdump = Phoenix::spawn(setup, tcpdump);
        eventually("tcpdump", || tcpdump.stderr().contains("listening on").then_some(()));
        Some(Capture(tcpdump))
    }

    fn address(&self, net: u8, host: &str) -> Ipv4Addr {
        Ipv4Addr::new(10, 0, net, 10 + u8::try_from(self.place(host)).unwrap())
    }

    fn place(&self, host: &str) -> usize {
        self.hosts.iter().position(|(name, _)| name == host).unwrap()
    }
}

impl Capture {
    pub fn finish(mut self) -> Haystack {
        self.0.process().signal(Signal::TERM);
        self.0.wait();
        Haystack::files([self.0.setup.path("capture")])
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        enter(&self.home);
    }
}

fn namespace() -> File {
    let name = format!("phoenix-{}", canary());
    ip(&format!("netns add {name}"));
    let namespace = File::open(format!("/run/netns/{name}"));
    ip(&format!("netns delete {name}"));
    namespace.unwrap()
}

fn enter(namespace: &File) {
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
}

#[track_caller]
fn ip(line: &str) {
    run(Command::new(fixtures::find_tool("ip").unwrap()).args(line.split(' '))).success();
}
