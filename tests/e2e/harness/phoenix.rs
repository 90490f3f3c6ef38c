//! A running `phoenix up`.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};

use fixtures::eventually;
use rustix::process::Signal;

use super::{Client, Message, Origin, Process, Setup, site};

/// Dropping it kills all its processes, and shows their output if the test has failed.
pub struct Phoenix {
    pub setup: Setup,
    pub address: SocketAddr,
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Phoenix {
    /// The built-in site, as `localhost`.
    pub fn demo() -> Self {
        Setup::new().up_with(&["--listen", "127.0.0.1:0"])
    }

    /// One site, `localhost`, in front of `origin`.
    pub fn proxy(origin: &Origin) -> Self {
        Self::proxy_with(origin, "")
    }

    /// The same, with more lines of its `[[site]]`.
    pub fn proxy_with(origin: &Origin, lines: &str) -> Self {
        Setup::new().up(&(site("localhost", origin) + lines))
    }

    /// Returns once `command` has printed its ready line.
    pub fn start(setup: &Setup, command: Command) -> Self {
        let mut phoenix = Self::spawn(setup, command);
        let url = phoenix.line_after("phoenix: ready on ");
        let url = url.split(' ').next().unwrap().trim_end_matches('/');
        phoenix.address.set_port(url.rsplit(':').next().unwrap().parse().unwrap());
        phoenix
    }

    pub fn spawn(setup: &Setup, mut command: Command) -> Self {
        static RUNS: AtomicUsize = AtomicUsize::new(0);
        let run = RUNS.fetch_add(1, Ordering::Relaxed);
        let [stdout, stderr] =
            ["stdout", "stderr"].map(|name| setup.path(&format!("{name}-{run}")));
        let append = |path| File::options().create(true).append(true).open(path).unwrap();
        command.stdin(Stdio::null()).stdout(append(&stdout)).stderr(append(&stderr));
        let child = command.spawn().unwrap();
        let address = SocketAddr::from(([127, 0, 0, 1], 0));
        Self { setup: setup.clone(), address, child, stdout, stderr }
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stdout).unwrap()).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap()).into_owned()
    }

    /// Waits for a line of standard output that holds `words`, and returns the rest of it.
    pub fn line_after(&self, words: &str) -> String {
        eventually(&format!("a line with {words:?}"), || {
            let running = self.process().is_running();
            let stdout = self.stdout();
            let rest = stdout.split_once(words).and_then(|(_, rest)| rest.split_once('\n'));
            assert!(rest.is_some() || running, "phoenix ended before it printed {words:?}");
            rest.map(|(rest, _)| rest.to_owned())
        })
    }

    pub fn url(&self, path: &str) -> String {
        format!("https://localhost:{}{path}", self.address.port())
    }

    /// The local CA's certificate.
    pub fn ca(&self) -> PathBuf {
        self.setup.state().join("ca.pem")
    }

    /// A visitor of `domain` who trusts the local CA, if there is one.
    pub fn visitor(&self, domain: &str) -> Client {
        Client::new(self.address, domain)
            .trusting(&fs::read_to_string(self.ca()).unwrap_or_default())
    }

    /// A visitor of `localhost`.
    pub fn client(&self) -> Client {
        self.visitor("localhost")
    }

    /// One request to `localhost`, on a new HTTP/1.1 connection.
    #[track_caller]
    pub fn get(&self, path: &str) -> Message {
        self.client().get(path)
    }

    pub fn process(&self) -> Process {
        Process::of(&self.child)
    }

    /// Waits until a member has this role.
    pub fn member(&self, role: &str) -> Process {
        let has_role = |process: &Process| process.role().is_some_and(|found| found == role);
        eventually(&format!("the {role}"), || {
            self.process().descendants().into_iter().find(has_role)
        })
    }

    /// Replaces the sites in `phoenix.toml`, sends SIGHUP, and says whether they were taken.
    pub fn reload(&self, sites: &str) -> bool {
        self.setup.write_config(sites);
        self.hang_up()
    }

    /// Sends SIGHUP, and says whether the config was taken.
    pub fn hang_up(&self) -> bool {
        let counts = || {
            let taken = self.stdout().matches("phoenix: reloaded").count();
            (taken, self.stderr().matches("phoenix: reload failed").count())
        };
        let before = counts();
        self.process().signal(Signal::HUP);
        eventually("the reload", || Some(counts()).filter(|now| *now != before)).0 > before.0
    }

    /// Sends SIGTERM and expects a clean end.
    pub fn stop(&mut self) {
        self.process().signal(Signal::TERM);
        assert_eq!(self.wait().code(), Some(0));
    }

    /// Sends SIGKILL to all its processes, and waits until their ports and files are free.
    pub fn kill(self) {
        let members = self.process().descendants();
        drop(self);
        // The first thread may be gone while the others still hold the descriptors.
        let has_ended = |it: &Process| {
            let threads = fs::read_dir(format!("/proc/{}/task", it.pid));
            !it.is_running() && threads.map_or(0, Iterator::count) <= 1
        };
        eventually("the members to end", || members.iter().all(has_ended).then_some(()));
    }

    pub fn wait(&mut self) -> ExitStatus {
        eventually("phoenix to end", || self.child.try_wait().unwrap())
    }
}

impl Drop for Phoenix {
    fn drop(&mut self) {
        // Once the child is reaped, its number may be someone else's.
        if matches!(self.child.try_wait(), Ok(None)) {
            self.process().kill_tree();
            let _ = self.child.wait();
        }
        if std::thread::panicking() {
            eprintln!("-- phoenix's stdout\n{}-- its stderr\n{}", self.stdout(), self.stderr());
        } else {
            assert!(!self.stderr().contains("panicked"), "{}", self.stderr());
        }
    }
}
