//! The flags that say who may use a key, and for what.

use std::path::PathBuf;

use notation::{ConfigError, ConfigFile};
use protocol::keys::{Edges, Principal, Purpose, Rules};
use secret::{Digest, PublicKey};

use crate::commands::keyserver::{group, user};
use crate::failure::Failure;

#[derive(Debug, clap::Args)]
pub(super) struct RuleFlags {
    /// A user who may use it, by name or number; may be repeated [default: you]
    #[arg(long, value_name = "USER", value_parser = user)]
    user: Vec<Principal>,
    /// A group whose members may use it; may be repeated
    #[arg(long, value_name = "GROUP", value_parser = group)]
    group: Vec<Principal>,
    /// What it signs: tls-server, tls-client, sessions or any; may be repeated
    #[arg(long = "for", value_name = "PURPOSE", default_value = "tls-server")]
    purposes: Vec<Purpose>,
    /// Refuse a server's workers too, unless their own user or group is named
    #[arg(long)]
    no_heirs: bool,
    /// Sign on the PKCS#11 device for which `accelerator identity` prints this
    #[arg(long, value_name = "IDENTITY")]
    device: Option<Digest>,
    /// Sign for the edges that this trust policy accepts, in keyless mode
    #[arg(long, value_name = "FILE", requires = "owner")]
    edges: Option<PathBuf>,
    /// An owner for whose sites those edges may use it; may be repeated
    #[arg(long, value_name = "KEY", requires = "edges")]
    owner: Vec<PublicKey>,
}

impl RuleFlags {
    pub(super) fn rules(&self) -> Result<Rules, Failure> {
        let mut callers = [&self.user[..], &self.group].concat();
        if callers.is_empty() {
            callers.push(Principal::User(rustix::process::geteuid().as_raw()));
        }
        let (purposes, heirs) = (self.purposes.clone(), !self.no_heirs);
        Ok(Rules { callers, purposes, heirs, device: self.device, edges: self.edges()? })
    }

    fn edges(&self) -> Result<Option<Edges>, ConfigError> {
        let Some(path) = &self.edges else { return Ok(None) };
        let policy: tee::Policy = ConfigFile::read(path)?.parse()?;
        if policy.conclave.is_empty() {
            return Err(ConfigError::in_file(
                path,
                "it has no [[conclave]], so it accepts no edge",
            ));
        }
        Ok(Some(Edges { owners: self.owner.clone(), policy }))
    }
}
