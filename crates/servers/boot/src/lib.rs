//! Process 1 of a VM image: brings the machine up, runs one command, and powers off.
//!
//! [`run`] shows the steps in order. All that the host supplies comes through a [`ConfigDisk`], and
//! `settings.rs` decides what of it may count.

mod config;
mod disks;
mod machine;
mod network;
mod settings;
mod supervise;

use std::fmt::Display;
use std::path::Path;
use std::{fs, io, panic, process};

pub use config::ConfigDisk;
pub use network::dhcp::Reply as DhcpReply;
pub use network::{Address, Network};
use notation::log;
pub use settings::Role;

/// Where the image keeps what [`run`] needs. All of it is measured.
pub mod layout {
    /// What the kernel starts: a link to the executable.
    pub const INIT: &str = "/init";
    pub const ROLE: &str = "/.phoenix/role";
    /// For unmodified programs, the part of their `conclave.toml` that the host cannot choose.
    pub const FIXED: &str = "/.phoenix/fixed.toml";
    pub const MODULES: &str = "/.phoenix/modules";
    pub const FOLDERS: [&str; 6] = ["/dev", "/mnt", "/proc", "/run", STATE, "/sys"];
    /// In a folder of its own, so that members' sandboxes let them read it after it has changed.
    pub const RESOLVER: &str = "/run/network/resolv.conf";
    /// The data disk.
    pub const STATE: &str = "/state";
}

/// Whether the kernel started this process from an image. A container's process 1 has another name.
pub fn is_init() -> bool {
    process::id() == 1 && std::env::args_os().next().is_some_and(|name| name == layout::INIT)
}

/// `announce` gets the settings' file before the command does.
pub fn run(announce: fn(Role, &Path) -> Result<(), String>) -> ! {
    match panic::catch_unwind(|| serve(announce)) {
        Ok(Ok(ending)) => log(format!("{ending}; powering off")),
        Ok(Err(error)) => log(format!("{error}; powering off")),
        Err(_) => log("powering off"),
    }
    machine::power_off()
}

fn serve(announce: fn(Role, &Path) -> Result<(), String>) -> io::Result<String> {
    machine::mount_all()?;
    machine::load_modules()?;
    machine::lock_down()?;
    let role: Role = fs::read_to_string(layout::ROLE)?.parse().map_err(io::Error::other)?;
    let config = disks::read_config()?;
    let file = config.install(role).map_err(context("use the config disk"))?;
    disks::mount_data()?;
    config.network.bring_up().map_err(context("bring up the network"))?;
    announce(role, &file).map_err(io::Error::other)?;
    supervise::run(role, &file)
}

fn context<E: Display>(doing: impl Display) -> impl FnOnce(E) -> io::Error {
    move |error| io::Error::other(format!("cannot {doing}: {error}"))
}
