//! `phoenix image oci`: a container image of unmodified programs.

use std::path::{Path, PathBuf};

use image::Cargo;
use owner::OwnerKeys;
use startup::Keys;
use toml::{Table, Value};

use crate::commands::run::file::{ConclaveFile, STARTUP};
use crate::failure::Failure;
use crate::output::print;
use crate::state::State;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    file: PathBuf,
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Leave the files readable, so that the image can take more layers before it is encrypted
    #[arg(long)]
    sign_only: bool,
}

pub(super) fn run(arguments: &Arguments, state: &State) -> Result<(), Failure> {
    let Arguments { file, out, sign_only } = arguments;
    let cargo = cargo(file, state, !sign_only)?;
    let entry_point = [Cargo::PROGRAM, "run", Cargo::CONFIG, "--state", "/state"];
    let digest = image::oci::write(&cargo.0, &entry_point, out)
        .map_err(|error| Failure::new(format!("cannot write {}: {error}", out.display())))?;
    print(digest);
    Ok(())
}

fn cargo(path: &Path, state: &State, is_encrypted: bool) -> Result<Cargo, Failure> {
    let (file, owner, mut cargo) =
        (ConclaveFile::read(path)?, OwnerKeys::open(&state.home())?, Cargo::new()?);
    let key = Keys::derive(&owner.conclave_root(), &file.description.name).image;
    let digest = cargo.add_files(
        file.listing(&owner, state)?,
        owner.signer(),
        is_encrypted.then_some(&key),
    )?;
    if file.conclave.provisioners.is_none() {
        let startup = file.description.startup(&owner.conclave_root(), true)?.encode();
        cargo.add(
            &format!("{}.{STARTUP}", Cargo::ARCHIVE),
            &key.encrypt(&digest.0, startup.expose()),
        )?;
    }
    let half = hosts_half(file.description.file.parse()?, &file.description.name);
    cargo.add(Cargo::CONFIG, toml::to_string(&half)?.as_bytes())?;
    Ok(cargo)
}

/// Keeps names and addresses, by a list of what may stay: the registry and the engine can read it.
fn hosts_half(mut file: Table, name: &str) -> Table {
    let keep = |table: &mut Table, keys: &[&str]| table.retain(|key, _| keys.contains(&key));
    let is_plain =
        |volume: &Value| volume.get("protection").and_then(Value::as_str) == Some("plain");
    let mut plain = Vec::new();
    if let Some(Value::Array(volumes)) = file.get_mut("volume") {
        volumes.retain(is_plain);
        for volume in volumes.iter_mut().filter_map(Value::as_table_mut) {
            keep(volume, &["name", "path", "protection"]);
            plain.extend(volume.get("name").cloned());
        }
    }
    for member in tables(file.get_mut("member")) {
        keep(member, &["name", "expose", "volumes"]);
        member.insert("command".into(), vec!["-"].into());
        tables(member.get_mut("expose")).for_each(|exposure| keep(exposure, &["port", "listen"]));
        let used = match member.remove("volumes") {
            Some(Value::Array(names)) => names,
            one => one.into_iter().collect(),
        };
        member.insert(
            "volumes".into(),
            Value::Array(used.into_iter().filter(|it| plain.contains(it)).collect()),
        );
    }
    for conclave in tables(Some(file.entry("conclave").or_insert(Table::new().into()))) {
        keep(conclave, &["platform", "provisioners", "id", "console"]);
        conclave.extend([("name".into(), name.into()), ("archive".into(), "files".into())]);
    }
    file
}

/// A table, or each of a list.
fn tables(value: Option<&mut Value>) -> impl Iterator<Item = &mut Table> {
    let values = match value {
        Some(Value::Array(values)) => &mut values[..],
        Some(one) => std::slice::from_mut(one),
        None => &mut [],
    };
    values.iter_mut().filter_map(Value::as_table_mut)
}
