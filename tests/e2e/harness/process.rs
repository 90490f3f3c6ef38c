//! The processes that a test started, as `/proc` shows them.

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

/// The start time tells it from a later process with the same number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process {
    pub pid: i32,
    started: u64,
}

struct Stat {
    process: Process,
    parent: i32,
    ended: bool,
}

/// What a command printed.
#[derive(Debug)]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Scanners and browsers take long on a busy machine.
const LONGEST_COMMAND: Duration = Duration::from_secs(600);

impl Process {
    pub fn of(child: &Child) -> Self {
        Stat::read(child.id().cast_signed()).expect("the child has not been reaped").process
    }

    pub fn is_running(self) -> bool {
        Stat::read(self.pid).is_some_and(|stat| stat.process == self && !stat.ended)
    }

    pub fn signal(self, signal: Signal) {
        if self.is_running() {
            let _ = kill_process(Pid::from_raw(self.pid).unwrap(), signal);
        }
    }

    /// Sends SIGSTOP and waits for every thread, because each runs on until it is told.
    pub fn freeze(self) {
        self.signal(Signal::STOP);
        fixtures::eventually("the process to stop", || {
            let mut threads = fs::read_dir(format!("/proc/{}/task", self.pid)).unwrap().flatten();
            let stat = |thread: fs::DirEntry| fs::read_to_string(thread.path().join("stat"));
            threads.all(|thread| stat(thread).is_ok_and(|stat| stat.contains(") T "))).then_some(())
        });
    }

    pub fn kill_tree(self) {
        let descendants = self.descendants();
        [self].into_iter().chain(descendants).for_each(|process| process.signal(Signal::KILL));
    }

    pub fn parent(self) -> Self {
        Stat::read(Stat::read(self.pid).unwrap().parent).unwrap().process
    }

    /// Those that still run, parents first.
    pub fn descendants(self) -> Vec<Self> {
        let pids = fs::read_dir("/proc").unwrap().flatten();
        let pids = pids.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let all: Vec<Stat> = pids.filter_map(Stat::read).filter(|stat| !stat.ended).collect();
        let mut found = vec![self];
        let mut next = 0;
        while let Some(&parent) = found.get(next) {
            found.extend(
                all.iter().filter(|stat| stat.parent == parent.pid).map(|stat| stat.process),
            );
            next += 1;
        }
        found.split_off(1)
    }

    /// A member's role, or `init`.
    pub fn role(self) -> Option<String> {
        match self.read("cmdline").split('\0').skip(1).collect::<Vec<_>>()[..] {
            ["internal", "member", role, ..] | ["internal", role, ..] => Some(role.to_owned()),
            _ => None,
        }
    }

    /// A file of `/proc/PID`, or nothing if it cannot be read.
    pub fn read(self, name: &str) -> String {
        let bytes = fs::read(format!("/proc/{}/{name}", self.pid)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The first number on a line of `/proc/PID/status`, such as `VmHWM`, which is in KiB.
    pub fn status(self, field: &str) -> u64 {
        let status = self.read("status");
        let (_, rest) = status.split_once(&format!("\n{field}:")).unwrap();
        rest.split_whitespace().next().unwrap().parse().unwrap()
    }
}

impl Stat {
    fn read(pid: i32) -> Option<Self> {
        let text = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let fields: Vec<&str> = text.rsplit_once(") ")?.1.split(' ').collect();
        Some(Self {
            process: Process { pid, started: fields.get(19)?.parse().ok()? },
            parent: fields[1].parse().ok()?,
            ended: matches!(fields[0], "Z" | "X"),
        })
    }
}

/// Runs a command with no input to its end.
#[track_caller]
pub fn run(command: &mut Command) -> Finished {
    let files = [(); 2].map(|()| tempfile::tempfile().unwrap());
    let [stdout, stderr] = files.each_ref().map(|file| file.try_clone().unwrap());
    let mut child = command.stdin(Stdio::null()).stdout(stdout).stderr(stderr).spawn().unwrap();
    let start = Instant::now();
    while child.try_wait().unwrap().is_none() {
        if start.elapsed() > LONGEST_COMMAND {
            Process::of(&child).kill_tree();
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    let [stdout, stderr] = files.map(|mut file: File| {
        let mut bytes = Vec::new();
        file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    });
    Finished { code: child.wait().unwrap().code(), stdout, stderr }
}

impl Finished {
    /// Expects status 0, and returns standard output.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    /// Expects this status, and returns standard error.
    #[track_caller]
    pub fn failure(self, code: i32) -> String {
        assert_eq!(self.code, Some(code), "{}{}", self.stdout, self.stderr);
        self.stderr
    }
}
