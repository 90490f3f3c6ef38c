//! Signed time, for the commands that run outside a conclave.

use std::net::{Ipv4Addr, UdpSocket};
use std::thread;

use clock::Clock;
use conclave::Setup;
use manifest::Manifest;
use owner::Home;
use roughtime::{Follower, Server, Table};

use crate::failure::Failure;
use crate::output::log;

/// The time servers of a command that is its own owner and starts conclaves.
pub(crate) struct Timing {
    pub(crate) clock: Clock,
    servers: Table,
    configured: bool,
}

/// Someone is waiting for the command, so it gives up soon.
const TRIES: u32 = 2;

/// The time that the owner's conclaves go by. An owner who has named no time server trusts their
/// own machine's clock.
pub(crate) fn owners_clock(home: &Home) -> Result<Clock, Failure> {
    clock(home.time_servers()?)
}

pub(crate) fn clock(servers: Option<Table>) -> Result<Clock, Failure> {
    let Some(Table { trust, addresses }) = servers else { return Ok(Clock::host()) };
    let follower = Follower {
        work: trust.signatures(),
        trust,
        addresses: Box::new(move || addresses.clone()),
        log: Box::new(|line| log(line)),
    };
    Ok(roughtime::follow(follower, TRIES)?)
}

/// Answers on `socket` until the process ends.
pub(crate) fn serve(server: Server, socket: UdpSocket) -> Result<(), Failure> {
    let thread = thread::Builder::new().name("timeserver".into());
    Ok(thread.spawn(move || server.serve(&socket, &Clock::host())).map(drop)?)
}

impl Timing {
    /// With no table, starts a time server on loopback. Leaves word of the servers in `home`, for
    /// the owner's other commands.
    pub(crate) fn start(table: Option<Table>, home: &Home) -> Result<Self, Failure> {
        let configured = table.is_some();
        let servers = table.map_or_else(|| Self::own_server(home), Ok)?;
        home.set_time_servers(&servers)?;
        Ok(Self { clock: owners_clock(home)?, servers, configured })
    }

    /// For a conclave on the owner's own machine. It leaves their choice of servers as it is.
    pub(crate) fn of_owner(home: &Home) -> Result<Self, Failure> {
        let table = home.time_servers()?;
        let (configured, clock) = (table.is_some(), clock(table.clone())?);
        Ok(Self { clock, servers: table.map_or_else(|| Self::own_server(home), Ok)?, configured })
    }

    fn own_server(home: &Home) -> Result<Table, Failure> {
        let server = Server::new(&home.time_key()?);
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
        let table = Table::single(server.public_key(), socket.local_addr()?);
        serve(server, socket).map(|()| table)
    }

    /// The keys and the quorum, which are measured.
    pub(crate) fn measure(&self, manifest: Manifest) -> Manifest {
        manifest.with_time(self.servers.trust.clone())
    }

    /// The addresses, which are not. Every member's setup needs them, also on a reload.
    pub(crate) fn add_to(&self, setup: Setup) -> Setup {
        Setup { time_servers: self.servers.addresses.clone(), ..setup }
    }

    pub(crate) fn reload(&self, table: Option<&Table>) {
        if table != self.configured.then_some(&self.servers) {
            log("[time] changes only with a restart; all else is reloaded");
        }
    }
}
