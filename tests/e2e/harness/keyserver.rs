//! A running `phoenix keyserver`, whose state folder is `state`.

use std::ops::{Deref, DerefMut};
use std::path::PathBuf;

use fixtures::{Leaf, PATIENCE, eventually};
use protocol::keys::{Client, Stub};
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};

use super::{Finished, Phoenix, Setup};

pub struct Keyserver(Phoenix);

impl Keyserver {
    pub fn start(setup: &Setup) -> Self {
        Self::with_arguments(setup, &[])
    }

    /// With these lines of `[keyserver]`, in `keyserver.toml`.
    pub fn with_table(setup: &Setup, lines: &str) -> Self {
        setup.write("keyserver.toml", format!("[keyserver]\n{lines}\n"));
        Self::with_arguments(setup, &["keyserver.toml"])
    }

    fn with_arguments(setup: &Setup, arguments: &[&str]) -> Self {
        let command = setup.command(&[&["keyserver", "--state", "state"], arguments].concat());
        let phoenix = Phoenix::spawn(setup, command);
        phoenix.line_after("phoenix: ready");
        Self(phoenix)
    }

    /// `phoenix key WORDS`, whether or not a keyserver runs.
    pub fn key_in(setup: &Setup, words: &str) -> Finished {
        setup.run(&[vec!["key", "--state", "state"], words.split_whitespace().collect()].concat())
    }

    pub fn key(&self, words: &str) -> Finished {
        Self::key_in(&self.setup, words)
    }

    /// Runs `key WORDS`, and writes the stub that it prints to `NAME.stub`.
    #[track_caller]
    pub fn stub(&self, name: &str, words: &str) -> Stub {
        let pem = self.key(words).success();
        self.setup.write(&format!("{name}.stub"), &pem);
        Stub::parse(pem.as_bytes()).unwrap()
    }

    /// Leaves `NAME.crt` and `NAME.stub`, and no key file.
    #[track_caller]
    pub fn import(&self, name: &str, leaf: &Leaf, flags: &str) -> Stub {
        self.setup.write_leaf(name, leaf);
        let stub = self.stub(name, &format!("import {name}.key {flags}"));
        std::fs::remove_file(self.setup.path(&format!("{name}.key"))).unwrap();
        stub
    }

    pub fn openssl_cnf(&self) -> PathBuf {
        self.setup.state().join("openssl.cnf")
    }

    /// Sends SIGKILL to all its processes, and waits until they are gone.
    pub fn kill(mut self) {
        let processes = self.process().descendants();
        self.process().kill_tree();
        self.wait();
        eventually("its end", || processes.iter().all(|it| !it.is_running()).then_some(()));
    }

    pub fn caller(stub: &Stub) -> Client {
        Client::connect(&stub.address, PATIENCE).unwrap()
    }

    /// A connection that the kernel reports as this user's, whose group has the same number.
    /// Needs root.
    pub fn caller_as(stub: &Stub, user: u32, other_groups: &[u32]) -> Client {
        let connect = || {
            let groups: Vec<Gid> = other_groups.iter().copied().map(Gid::from_raw).collect();
            set_thread_groups(&groups).unwrap();
            set_thread_gid(Gid::from_raw(user)).unwrap();
            set_thread_uid(Uid::from_raw(user)).unwrap();
            Self::caller(stub)
        };
        std::thread::scope(|scope| scope.spawn(connect).join().unwrap())
    }
}

impl Deref for Keyserver {
    type Target = Phoenix;

    fn deref(&self) -> &Phoenix {
        &self.0
    }
}

impl DerefMut for Keyserver {
    fn deref_mut(&mut self) -> &mut Phoenix {
        &mut self.0
    }
}
