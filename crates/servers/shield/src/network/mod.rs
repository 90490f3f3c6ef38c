//! The network shield. The programs share a namespace that has only loopback, so nothing gets in or
//! out but through a declared port: relayed with TLS added, or on a socket that the shield lends.

mod call;
mod epoll;
mod gate;
mod routes;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use gate::{Gate, Way};
use notation::log;
use rustix::thread::UnshareFlags;
use startup::{Destination, Guard, Name, Plan, Program, Wrapping};
use tokio::runtime::{Builder, Handle};
use tokio::sync::{oneshot, watch};
use tokio::task::{JoinError, JoinHandle};
use tokio::time::timeout;

use crate::context;
use crate::relay::Relay;

pub(crate) struct Network {
    /// Its threads, and all that they start, are in the programs' namespace.
    inside: Handle,
    gates: BTreeMap<Name, Arc<Gate>>,
    /// The exposed ports on which no program listens yet.
    silent: watch::Sender<BTreeSet<u16>>,
    lends_sockets: bool,
}

/// Where the relays to the outside listen. Only the shield may connect a socket to it.
const RELAYS: Ipv4Addr = Ipv4Addr::new(127, 77, 0, 1);

/// After this long, the log names the ports that the conclave still waits for.
const SLOW_START: Duration = Duration::from_secs(10);

impl Network {
    pub(crate) async fn open(
        plan: &Plan,
        mut listeners: BTreeMap<u16, Vec<TcpListener>>,
        relay: Relay,
    ) -> io::Result<Self> {
        let inside = enter().await.map_err(context("make the programs' network"))?;
        let (outside, relay) = (Handle::current(), Arc::new(relay));
        let exposed = || plan.programs.iter().flat_map(|program| &program.expose).map(|it| it.port);
        let silent = watch::Sender::new(exposed().collect());
        let (mut gates, mut lends_sockets) = (BTreeMap::new(), false);
        for program in &plan.programs {
            let (mut own, mut ways) = (BTreeMap::new(), BTreeMap::new());
            for exposure in &program.expose {
                let port = exposure.port;
                let missing =
                    || io::Error::other(format!("the host's file does not expose port {port}"));
                let mut sockets = listeners.remove(&port).ok_or_else(missing)?;
                if !matches!(exposure.guard, Guard::Passed) {
                    let _inside = inside.enter();
                    relay.inward(exposure, std::mem::take(&mut sockets))?;
                } else if repeats_a_family(&sockets) {
                    let cause = format!(
                        "port {port} is passed through, so it has one IPv4 and one IPv6 address at most"
                    );
                    return Err(io::Error::other(cause));
                }
                lends_sockets |= !sockets.is_empty();
                own.insert(port, sockets);
            }
            for (index, destination) in program.connect.iter().enumerate() {
                let way = if matches!(destination.wrapping, Wrapping::Passed) {
                    lends_sockets = true;
                    Way::Direct(destination.clone())
                } else {
                    let (relay, destination, outside) =
                        (relay.clone(), destination.clone(), outside.clone());
                    Way::Relayed(
                        inside
                            .spawn(async move { relay.outward(destination, RELAYS, outside) })
                            .await??,
                    )
                };
                ways.insert(SocketAddr::new(inner_address(program, index), destination.port), way);
            }
            let others = exposed().filter(|port| !own.contains_key(port)).collect();
            let (outside, silent) = (outside.clone(), silent.clone());
            gates.insert(
                program.name.clone(),
                Arc::new(Gate { own, others, ways, outside, silent }),
            );
        }
        Ok(Self { inside, gates, silent, lends_sockets })
    }

    pub(crate) async fn start_thread(
        &self,
        name: &str,
        work: impl FnOnce() + Send + 'static,
    ) -> io::Result<()> {
        let thread = std::thread::Builder::new().name(name.into());
        self.inside.spawn(async move { thread.spawn(work).map(drop) }).await?
    }

    /// Answers a program's socket calls until its last process has ended.
    pub(crate) fn answer(&self, member: &Name, calls: OwnedFd) {
        let gate = self.gates[member].clone();
        block_in(&self.inside, move || gate.answer(calls).unwrap_or_else(log));
    }

    /// Whether any program will hold a socket of the host's network.
    pub(crate) fn lends_sockets(&self) -> bool {
        self.lends_sockets
    }

    pub(crate) fn is_listening(&self) -> bool {
        self.silent.borrow().is_empty()
    }

    pub(crate) async fn listening(&self) {
        let mut silent = self.silent.subscribe();
        if timeout(SLOW_START, silent.wait_for(BTreeSet::is_empty)).await.is_err() {
            for port in self.silent.borrow().iter() {
                log(format_args!(
                    "no program listens on port {port} yet; check the port, and if it is passed \
                     through, that the program takes the family of the address in `listen`"
                ));
            }
            _ = silent.wait_for(BTreeSet::is_empty).await;
        }
    }
}

fn repeats_a_family(sockets: &[TcpListener]) -> bool {
    let families = sockets.iter().flat_map(TcpListener::local_addr).map(|it| it.is_ipv4());
    families.collect::<BTreeSet<_>>().len() < sockets.len()
}

/// Runs `work` in the network namespace of `runtime`. A new thread inherits that of the thread which
/// asks for it, so the runtime has to ask.
fn block_in<T: Send + 'static>(
    runtime: &Handle,
    work: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<Result<T, JoinError>> {
    runtime.spawn(async move { tokio::task::spawn_blocking(work).await })
}

async fn enter() -> io::Result<Handle> {
    let (reply, entered) = oneshot::channel();
    std::thread::Builder::new().name("network".into()).spawn(move || {
        let entered = crate::cell::unshare(UnshareFlags::NEWNET).and_then(|()| routes::set_up());
        let runtime = entered
            .and_then(|()| Builder::new_multi_thread().thread_name("relay").enable_all().build());
        // It lasts as long as the process.
        _ = reply.send(runtime.map(|runtime| Box::leak(Box::new(runtime)).handle().clone()));
    })?;
    entered.await.map_err(io::Error::other)?
}

/// A program's `/etc/hosts`. It has no DNS, which could carry data out.
pub(crate) fn hosts(conclave: &Name, program: &Program) -> String {
    let named = program.connect.iter().enumerate().filter(|(_, it)| literal(it).is_none());
    let lines = named.map(|(index, it)| format!("{} {}\n", inner_address(program, index), it.host));
    let is_taken = program.connect.iter().any(|it| it.host.eq_ignore_ascii_case(conclave));
    lines.collect::<String>()
        + &format!("127.0.0.1 localhost {}\n", if is_taken { "" } else { conclave })
}

/// What a program dials for one of its destinations. Names get addresses of RFC 2544's range.
fn inner_address(program: &Program, index: usize) -> IpAddr {
    let destination = &program.connect[index];
    let first =
        program.connect.iter().position(|other| other.host == destination.host).unwrap_or(index);
    literal(destination).unwrap_or([198, 18, 0, u8::try_from(first + 1).unwrap_or(u8::MAX)].into())
}

fn literal(destination: &Destination) -> Option<IpAddr> {
    let own = (destination.host == "localhost").then_some(Ipv4Addr::LOCALHOST.into());
    own.or(destination.host.parse().ok())
}
