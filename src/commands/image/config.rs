//! `phoenix image config`: the disk from which a VM takes its operator's settings.

use std::net::IpAddr;
use std::path::PathBuf;

use boot::{Address, ConfigDisk, Network, Role};
use notation::{ConfigError, ConfigFile, file};
use protocol::fleet::word;

use crate::commands::run::file::ConclaveFile;
use crate::config::Tables;
use crate::failure::Failure;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// A phoenix.toml or a conclave.toml
    file: PathBuf,
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// The VM's address, such as 192.0.2.5/24; may be repeated [default: by DHCP]
    #[arg(long, value_name = "ADDR/BITS")]
    address: Vec<Address>,
    /// The default route; may be repeated, for IPv4 and IPv6
    #[arg(long, value_name = "ADDR")]
    gateway: Vec<IpAddr>,
    /// A name server; may be repeated
    #[arg(long, value_name = "ADDR")]
    dns: Vec<IpAddr>,
    #[arg(long, value_name = "BYTES")]
    mtu: Option<u16>,
}

pub(super) fn run(arguments: Arguments) -> Result<(), Failure> {
    let Arguments { file: path, out, address: addresses, gateway: gateways, dns, mtu } = arguments;
    let file = ConfigFile::read(&path)?;
    // Here an error can name its line, and costs no boot.
    let lacking = match Role::of(&file)? {
        Role::Programs => ConclaveFile::read(&path).map(|_| None)?,
        _ => match Tables::read(&path)?.1 {
            Tables { provisioner: Some(table), .. } => {
                table.operator_key.is_none().then_some("[provisioner] needs `operator_key`")
            }
            Tables { edge, .. } => {
                for text in edge.name.iter().chain(edge.labels.iter()) {
                    word(text).map_err(|cause| ConfigError::in_file(&path, cause))?;
                }
                (edge.provisioners.is_none() || edge.join_token.is_none())
                    .then_some("[edge] needs `provisioners` and a `join_token`")
            }
        },
    };
    if let Some(cause) = lacking {
        return Err(ConfigError::in_file(&path, cause).into());
    }
    let disk = ConfigDisk::gather(&file, Network { addresses, gateways, dns, mtu })?.encode()?;
    file::replace(&out, &disk, file::Readers::User)
        .map_err(|error| Failure::new(format!("cannot write {}: {error}", out.display())))
}
