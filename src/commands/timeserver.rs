//! `phoenix timeserver`: signs this machine's time for whoever asks.

use std::net::{TcpListener, UdpSocket};
use std::thread;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use clock::Clock;
use roughtime::Server;
use tokio::signal::unix::{SignalKind, signal};

use crate::failure::Failure;
use crate::output::print;
use crate::state::State;
use crate::time;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// Where to answer, over UDP; may be repeated
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:2002")]
    listen: Vec<edge::Address>,
    /// Where to answer over TCP too; may be repeated
    #[arg(long, value_name = "ADDR")]
    tcp: Vec<edge::Address>,
}

pub(crate) async fn run(arguments: Arguments, state: State) -> Result<(), Failure> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    // There is nothing to reload, but SIGHUP must not end it.
    let _reload = signal(SignalKind::hangup())?;

    let bind = |address: &edge::Address| {
        UdpSocket::bind(address.0)
            .map_err(|error| Failure::new(format!("cannot listen on {address} (UDP): {error}")))
    };
    let sockets = arguments.listen.iter().map(bind).collect::<Result<Vec<_>, _>>()?;
    let (seed, mut addresses) = (state.home().time_key()?, Vec::new());
    for socket in sockets {
        addresses.push(socket.local_addr()?.to_string());
        time::serve(Server::new(&seed), socket)?;
    }
    for address in &arguments.tcp {
        let listener = TcpListener::bind(address.0)
            .map_err(|error| Failure::new(format!("cannot listen on {address} (TCP): {error}")))?;
        addresses.push(format!("tcp://{}", listener.local_addr()?));
        let (server, thread) =
            (Server::new(&seed), thread::Builder::new().name("timeserver".into()));
        thread.spawn(move || server.serve_tcp(&listener, &Clock::host()))?;
    }
    let key = Server::new(&seed).public_key();
    print(format!(
        "phoenix: ready on {}\nkey = \"{key}\"  # in Base64: {}",
        addresses.join(" "),
        STANDARD.encode(key.0)
    ));
    tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}
