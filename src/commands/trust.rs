//! `phoenix trust`: makes this machine's programs and browsers trust the local CA, or stop.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, io};

use notation::file::{self, Readers};
use owner::LocalCa;

use crate::failure::Failure;
use crate::output::{log, print, shell_path};
use crate::state::State;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// Take the CA out again
    #[arg(long)]
    remove: bool,
    /// Change the system whose root folder is DIR, such as an image, and leave this one alone
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
}

/// Where each family of distributions keeps added CAs, and the program that reads them in.
const SYSTEM_STORES: [(&str, &str); 4] = [
    ("usr/local/share/ca-certificates", "update-ca-certificates"),
    ("etc/pki/ca-trust/source/anchors", "update-ca-trust"),
    ("etc/ca-certificates/trust-source/anchors", "update-ca-trust"),
    ("etc/pki/trust/anchors", "update-ca-certificates"),
];

/// Browsers keep their own stores in the home folder: in these folders, or one in each profile.
const BROWSER_FOLDERS: [&str; 6] = [
    ".pki",
    ".local/share/pki",
    ".mozilla/firefox",
    ".config/mozilla/firefox",
    "snap/chromium/current/.pki",
    "snap/firefox/common/.mozilla/firefox",
];

pub(crate) fn run(arguments: &Arguments, state: &State) -> Result<(), Failure> {
    let Some(ca) = LocalCa::find(&state.home())? else {
        let folder = state.path().display();
        return Err(Failure::new(format!("{folder} has no local CA; `phoenix up` makes one")));
    };
    if arguments.root.is_none() {
        for store in browser_stores() {
            match change_browser(&store, &ca, arguments.remove) {
                Ok(()) => report(&ca, &store, arguments.remove),
                Err(cause) => log(format!("{} is unchanged: {cause}", store.display())),
            }
        }
    }
    change_system(arguments, &ca, state)
}

fn change_system(arguments: &Arguments, ca: &LocalCa, state: &State) -> Result<(), Failure> {
    let root = arguments.root.as_deref().unwrap_or(Path::new("/"));
    let mut stores = SYSTEM_STORES.iter().map(|(folder, refresh)| (root.join(folder), refresh));
    let Some((folder, refresh)) = stores.find(|(folder, _)| folder.is_dir()) else {
        let (root, ca) = (root.display(), state.ca_file());
        let cause = format!("{root} has no known trust store; add {} by hand", ca.display());
        return Err(Failure::new(cause));
    };
    let path = folder.join(ca.name().to_lowercase().replace(' ', "-") + ".crt");
    let changed = match arguments.remove {
        false => file::replace(&path, ca.certificate().to_pem().as_bytes(), Readers::Anyone),
        true if path.exists() => fs::remove_file(&path),
        true => Ok(()),
    };
    changed.map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => Failure::new(format!(
            "the system's trust store needs root; run: sudo {} trust{} --state {}",
            shell_path(&env::current_exe().unwrap_or("phoenix".into())),
            if arguments.remove { " --remove" } else { "" },
            shell_path(state.path()),
        )),
        _ => Failure::new(format!("cannot change {}: {error}", path.display())),
    })?;
    match arguments.root {
        Some(_) => log(format!("run {refresh} inside {} to finish", root.display())),
        None => execute(&mut Command::new(refresh), &[]).map_err(Failure::new)?,
    }
    report(ca, &path, arguments.remove);
    Ok(())
}

fn browser_stores() -> Vec<PathBuf> {
    let Some(home) = env::home_dir() else { return Vec::new() };
    let listings = BROWSER_FOLDERS.iter().filter_map(|folder| fs::read_dir(home.join(folder)).ok());
    let folders = listings.flatten().flatten().map(|entry| entry.path());
    folders.filter(|folder| folder.join("cert9.db").is_file()).collect()
}

fn change_browser(store: &Path, ca: &LocalCa, remove: bool) -> Result<(), String> {
    let certutil = |action: &[&str], input: &[u8]| {
        let mut command = Command::new("certutil");
        command.arg("-d").arg(format!("sql:{}", store.display())).args(["-n", ca.name()]);
        execute(command.args(action), input)
    };
    let changed = match remove {
        false => certutil(&["-A", "-a", "-t", "C,,"], ca.certificate().to_pem().as_bytes()),
        true if certutil(&["-L"], &[]).is_ok() => certutil(&["-D"], &[]),
        true => Ok(()),
    };
    changed.map_err(|cause| format!("{cause}; certutil is in libnss3-tools or nss-tools"))
}

fn execute(command: &mut Command, input: &[u8]) -> Result<(), String> {
    let program = command.get_program().to_string_lossy().into_owned();
    let mut run = || {
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut child = command.spawn()?;
        child.stdin.take().map_or(Ok(()), |mut stdin| io::Write::write_all(&mut stdin, input))?;
        child.wait_with_output()
    };
    let output = run().map_err(|error| format!("cannot run {program}: {error}"))?;
    if output.status.success() {
        return Ok(());
    }
    let said = String::from_utf8_lossy(&output.stderr);
    Err(format!("{program} failed: {}", notation::printable(said.trim())))
}

fn report(ca: &LocalCa, place: &Path, removed: bool) {
    let change = if removed { "is no longer in" } else { "is now in" };
    print(format!("phoenix: {} {change} {}", ca.name(), place.display()));
}
