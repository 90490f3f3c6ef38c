//! What a VM's initrd holds, beside the kernel's modules. None of it is the operator's to choose.

use std::path::Path;

use boot::{Role, layout};
use image::Cargo;
use manifest::Manifest;
use notation::ConfigFile;
use owner::OwnerKeys;
use secret::{Key, Secret, Signer};
use serde_json::json;
use startup::{Description, Protection};

use crate::commands::run::file::ConclaveFile;
use crate::config::Tables;
use crate::failure::Failure;
use crate::state::State;

pub(super) struct Contents {
    pub(super) role: Role,
    pub(super) cargo: Cargo,
    /// Only if the file names the time servers, whose keys are part of it.
    pub(super) manifest: Option<Manifest>,
}

impl Contents {
    pub(super) fn gather(path: &Path, state: &State) -> Result<Self, Failure> {
        let (role, mut cargo) = (Role::of(&ConfigFile::read(path)?)?, Cargo::new()?);
        let (manifest, time) = match role {
            Role::Edge => (Manifest::edge(), Tables::read(path)?.1.time),
            Role::Provisioner => (Manifest::provisioner(), Tables::read(path)?.1.time),
            Role::Programs => {
                let file = ConclaveFile::read(path)?;
                let listing = file.listing(&OwnerKeys::open(&state.home())?, state)?;
                // The initrd's own measurement vouches for the files. A seal by the builder's key
                // would keep anyone else from building the same bytes.
                let anyone = Signer::from_seed(&Key::try_from(Secret::new(vec![0; 32]))?);
                let files = cargo.add_files(listing, &anyone, None)?;
                cargo.add(layout::FIXED, fixed(&file.description)?.as_bytes())?;
                (Manifest::programs(files), file.time)
            }
        };
        Ok(Self { role, cargo, manifest: time.map(|time| manifest.with_time(time.trust)) })
    }
}

/// What `phoenix run` needs as the host: each port, and each folder that is not encrypted.
fn fixed(description: &Description) -> Result<String, Failure> {
    let port = |(port, _)| json!({ "port": port, "listen": format!("0.0.0.0:{port}") });
    let ports: Vec<_> = description.listeners().into_iter().map(port).collect();
    let plain = description.volumes.iter().filter(|it| it.protection == Protection::Plain);
    let plain: Vec<_> = plain.map(|volume| volume.name.get_ref()).collect();
    let volume =
        |name| json!({ "name": name, "path": format!("/plain/{name}"), "protection": "plain" });
    Ok(toml::to_string(&json!({
        "conclave": { "name": description.name, "archive": Cargo::ARCHIVE },
        "member": [{ "name": description.name, "command": ["-"], "expose": ports, "volumes": plain }],
        "volume": plain.iter().map(volume).collect::<Vec<_>>(),
    }))?)
}
