//! The flags that say who may use a key, and for what.

use protocol::keys::{Principal, Purpose, Rules};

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
}

impl RuleFlags {
    pub(super) fn rules(&self) -> Result<Rules, Failure> {
        let mut callers = [&self.user[..], &self.group].concat();
        if callers.is_empty() {
            callers.push(Principal::User(rustix::process::geteuid().as_raw()));
        }
        let (purposes, heirs) = (self.purposes.clone(), !self.no_heirs);
        Ok(Rules { callers, purposes, heirs, ..Rules::default() })
    }
}
