//! A scratch folder with a config in it, and the commands that run there.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use fixtures::Leaf;
use tempfile::TempDir;

use super::{Finished, Origin, Phoenix, run};

/// Clones share the folder, so a test can start Phoenix again on the same state.
#[derive(Clone)]
pub struct Setup {
    folder: Arc<TempDir>,
    binary: PathBuf,
    edge: String,
    environment: Vec<(String, String)>,
    user: Option<u32>,
}

/// A `[[site]]` table. More of its keys can be appended.
pub fn site(domain: &str, origin: &Origin) -> String {
    format!("[[site]]\ndomains = ['{domain}']\norigin = '{}'\n", origin.url())
}

impl Setup {
    pub fn new() -> Self {
        Self {
            folder: Arc::new(tempfile::tempdir().unwrap()),
            binary: env!("CARGO_BIN_EXE_phoenix").into(),
            edge: String::new(),
            environment: Vec::new(),
            user: None,
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn state(&self) -> PathBuf {
        self.path("state")
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> &Self {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
        self
    }

    /// Writes `NAME.crt` and `NAME.key`, and returns the lines of a site that name them.
    pub fn write_leaf(&self, name: &str, leaf: &Leaf) -> String {
        self.write(&format!("{name}.crt"), &leaf.cert_pem);
        self.write(&format!("{name}.key"), &leaf.key_pem);
        format!("cert = '{name}.crt'\nkey = '{name}.key'\n")
    }

    /// Writes `phoenix.toml`: three lines of `[edge]`, those from [`Self::edge`], then `sites`.
    pub fn write_config(&self, sites: &str) -> &Self {
        let edge = &self.edge;
        self.write(
            "phoenix.toml",
            format!("[edge]\nlisten = '127.0.0.1:0'\nworkers = 2\n{edge}{sites}"),
        )
    }

    /// Adds a line to `[edge]`.
    pub fn edge(mut self, line: &str) -> Self {
        self.edge += &format!("{line}\n");
        self
    }

    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.environment.push((name.to_owned(), value.to_string()));
        self
    }

    /// Runs a copy of the binary with `suffix` appended, which changes its measurement.
    pub fn copy_binary(mut self, suffix: &str) -> Self {
        let copy = self.path(&format!("phoenix{suffix}"));
        // A file that this process had open for writing could be inherited by another test's
        // child for a moment, and could not be executed until then.
        let script = r#"cp "$1" "$2" && printf %s "$3" >> "$2""#;
        run(Command::new("sh").args(["-c", script, "sh"]).arg(&self.binary).arg(&copy).arg(suffix))
            .success();
        self.binary = copy;
        self
    }

    /// Needs root.
    pub fn user(mut self, id: u32) -> Self {
        std::os::unix::fs::chown(self.folder.path(), Some(id), Some(id)).unwrap();
        self.user = Some(id);
        // The checkout may be closed to that user.
        self.copy_binary("")
    }

    /// `phoenix ARGUMENTS`, in the scratch folder, which is also its home.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.program(&self.binary);
        command.args(arguments);
        command
    }

    /// Any program, with the same folder, environment and user.
    pub fn program(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(self.folder.path()).env_clear();
        command.env("HOME", self.folder.path()).env("PATH", std::env::var_os("PATH").unwrap());
        command.envs(self.environment.iter().cloned());
        if let Some(id) = self.user {
            command.uid(id).gid(id);
        }
        command
    }

    /// Prints the page at the URL that is added, once it has loaded. It reaches only loopback.
    pub fn chromium(&self) -> Option<Command> {
        let mut chromium = self.program(fixtures::tool("chromium")?.get_program());
        chromium.args([
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--host-resolver-rules=MAP localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            "--user-data-dir=profile",
            "--dump-dom",
        ]);
        if rustix::process::geteuid().is_root() {
            chromium.arg("--no-sandbox");
        }
        Some(chromium)
    }

    /// A command that ends by itself.
    pub fn run(&self, arguments: &[&str]) -> Finished {
        run(&mut self.command(arguments))
    }

    /// `phoenix up` with these sites.
    pub fn up(&self, sites: &str) -> Phoenix {
        self.write_config(sites).up_with(&["phoenix.toml"])
    }

    /// `phoenix up --state state ARGUMENTS`.
    pub fn up_with(&self, arguments: &[&str]) -> Phoenix {
        Phoenix::start(self, self.command(&[&["up", "--state", "state"], arguments].concat()))
    }
}
