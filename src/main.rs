//! The `phoenix` command: one module a command in `commands`, and in `members` the processes that
//! init starts. `commands::up` shows how they all fit together.

mod commands;
mod config;
mod enclave;
mod failure;
mod front;
mod host;
mod listen;
mod live;
mod members;
mod output;
mod signals;
mod state;
mod tenancy;
mod time;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use commands::{
    attach, check, conclave, doctor, edge, evidence, fleet, image, key, keyserver, owner,
    provisioner, router, run, server, site, timeserver, trust, up, verify, volume, waf,
};
use failure::Failure;
use state::{Keeper, State};

/// A request makes dozens of small allocations, and the C library's take a tenth of its time.
#[global_allocator]
static ALLOCATOR: vault::Allocator<reuse::Allocator<mimalloc::MiMalloc>> =
    vault::Allocator(reuse::Allocator(mimalloc::MiMalloc));

/// A keyless CDN: TLS, cache and firewall inside trusted execution environments
#[derive(Debug, Parser)]
#[command(name = "phoenix", version, after_help = "Start with `phoenix up`.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// The folder for all that Phoenix keeps [default: under $XDG_STATE_HOME/phoenix]
    #[arg(long, global = true, value_name = "DIR")]
    state: Option<PathBuf>,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run everything on this machine: a demo site, one origin, or the sites in a file
    Up(up::Arguments),
    /// Check a config file and all the files that it names, and change nothing
    Check(check::Arguments),
    /// Make this machine trust the local CA
    Trust(trust::Arguments),
    /// An owner's keys
    #[command(subcommand)]
    Owner(owner::Command),
    /// An owner's sites
    #[command(subcommand)]
    Site(site::Command),
    /// Check that a connection to a site ends inside code that a policy accepts
    Verify(verify::Arguments),
    /// Keep a fleet's sites, and lease them to attested edges
    Provisioner(server::Arguments),
    /// Serve a fleet's sites
    Edge(server::Arguments),
    /// Send visitors to edges by the name that they ask for, without ending their TLS
    Router(router::Arguments),
    /// Run a fleet, as its operator
    Fleet(fleet::Arguments),
    /// Hold keys for other servers on this machine, and sign for them
    Keyserver(keyserver::Arguments),
    /// A keyserver's keys
    Key(key::Arguments),
    /// Keep files in a folder of a host that is not trusted
    #[command(subcommand)]
    Volume(volume::Command),
    /// Run unmodified programs in a conclave
    Run(run::Arguments),
    /// Read and write the console of a program in a conclave
    Attach(attach::Arguments),
    /// An owner's conclaves of unmodified programs
    #[command(subcommand)]
    Conclave(conclave::Command),
    /// Pack a conclave into an image
    #[command(subcommand)]
    Image(image::Command),
    /// Keep locks and shared memory for the programs on this machine
    Memserver(commands::memserver::Arguments),
    /// A PKCS#11 device that signs for a keyserver
    #[command(subcommand)]
    Accelerator(commands::accelerator::Command),
    /// Serve signed time, by Roughtime
    Timeserver(timeserver::Arguments),
    /// Say what this machine offers, and what is missing
    Doctor(doctor::Arguments),
    /// Work with evidence from a TEE
    #[command(subcommand)]
    Evidence(evidence::Command),
    /// Try firewall rules
    #[command(subcommand)]
    Waf(waf::Command),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Write a man page for each command
    Manual {
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
    /// What a conclave is made of. Only Phoenix itself runs these.
    #[command(subcommand, hide = true)]
    Internal(members::Process),
}

fn main() -> ExitCode {
    if boot::is_init() {
        commands::boot::run();
    }
    let Cli { command, state } = Cli::parse();
    let keeper = match &command {
        Command::Provisioner(_) => Keeper::Provisioner,
        Command::Edge(_) => Keeper::Edge,
        Command::Keyserver(_) => Keeper::Keyserver,
        Command::Key(arguments) => arguments.keeper(),
        Command::Volume(_) => Keeper::Volume,
        Command::Memserver(_) => Keeper::Memserver,
        Command::Owner(command) => command.keeper(),
        Command::Attach(arguments) if arguments.address.is_some() => Keeper::Owner,
        Command::Run(_) | Command::Attach(_) => Keeper::Run,
        Command::Site(_) | Command::Fleet(_) | Command::Trust(_) => Keeper::Owner,
        Command::Conclave(_) | Command::Image(_) => Keeper::Owner,
        _ => Keeper::Up,
    };
    let state = || State::locate(state, keeper);
    let done = match command {
        Command::Up(arguments) => state().and_then(|state| block_on(up::run(arguments, state))),
        Command::Check(arguments) => check::run(&arguments),
        Command::Trust(arguments) => state().and_then(|state| trust::run(&arguments, &state)),
        Command::Owner(command) => state().and_then(|state| block_on(owner::run(command, &state))),
        Command::Site(command) => state().and_then(|state| block_on(site::run(command, &state))),
        Command::Provisioner(arguments) => {
            state().and_then(|state| block_on(provisioner::run(arguments, state)))
        }
        Command::Edge(arguments) => state().and_then(|state| block_on(edge::run(arguments, state))),
        Command::Router(arguments) => block_on(router::run(arguments)),
        Command::Fleet(arguments) => {
            state().and_then(|state| block_on(fleet::run(arguments, &state)))
        }
        Command::Keyserver(arguments) => {
            state().and_then(|state| block_on(keyserver::run(arguments, state)))
        }
        Command::Key(arguments) => state().and_then(|state| block_on(key::run(arguments, &state))),
        Command::Volume(command) => {
            state().and_then(|state| block_on(volume::run(command, &state)))
        }
        Command::Run(arguments) => state().and_then(|state| block_on(run::run(arguments, state))),
        Command::Attach(arguments) => {
            state().and_then(|state| block_on(attach::run(arguments, &state)))
        }
        Command::Conclave(command) => {
            state().and_then(|state| block_on(conclave::run(command, &state)))
        }
        Command::Image(command) => state().and_then(|state| image::run(command, &state)),
        Command::Verify(arguments) => block_on(verify::run(arguments)),
        Command::Memserver(arguments) => {
            state().and_then(|state| block_on(commands::memserver::run(arguments, state)))
        }
        Command::Timeserver(arguments) => {
            state().and_then(|state| block_on(timeserver::run(arguments, state)))
        }
        Command::Doctor(arguments) => block_on(doctor::run(arguments)),
        Command::Accelerator(command) => commands::accelerator::run(command),
        Command::Evidence(command) => evidence::run(command),
        Command::Waf(command) => waf::run(&command),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "phoenix", &mut script);
            output::print(String::from_utf8_lossy(&script).trim_end());
            Ok(())
        }
        Command::Manual { out } => commands::manual::run(Cli::command(), &out),
        Command::Internal(process) => return members::run(process),
    };
    exit_status(done)
}

fn exit_status(done: Result<(), Failure>) -> ExitCode {
    match done {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(),
    }
}

/// Runs `work` on this thread, and does not wait for what it leaves behind.
fn block_on(work: impl Future<Output = Result<(), Failure>>) -> Result<(), Failure> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let done = runtime.block_on(work);
    runtime.shutdown_background();
    done
}
