//! A volume in a scratch folder, and its mounts.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use super::{Finished, Phoenix, Setup, run};

/// It is `vol` in its setup's folder, and is mounted on `mnt`.
pub struct Volume {
    pub setup: Setup,
}

/// Dropping it is a crash, after which the folder is unmounted.
pub struct Mounted {
    pub phoenix: Phoenix,
    folder: Unmount,
}

/// Unmounts its folder when it is dropped.
pub struct Unmount(pub PathBuf);

impl Volume {
    /// `phoenix volume create vol ARGUMENTS`.
    pub fn create(arguments: &[&str]) -> Self {
        Self::create_in(Setup::new(), arguments)
    }

    pub fn create_in(setup: Setup, arguments: &[&str]) -> Self {
        let volume = Self { setup };
        volume.run("create", arguments).success();
        volume
    }

    /// `phoenix volume VERB vol ARGUMENTS`.
    pub fn command(&self, verb: &str, arguments: &[&str]) -> Command {
        self.setup.command(&[&["--state", "state", "volume", verb, "vol"], arguments].concat())
    }

    pub fn run(&self, verb: &str, arguments: &[&str]) -> Finished {
        run(&mut self.command(verb, arguments))
    }

    pub fn mount(&self, arguments: &[&str]) -> Mounted {
        let folder = Unmount(self.setup.path("mnt"));
        let command = self.command("mount", &[&["mnt"], arguments].concat());
        let phoenix = Phoenix::spawn(&self.setup, command);
        phoenix.line_after("phoenix: ready on ");
        Mounted { phoenix, folder }
    }

    /// The host's file.
    pub fn blocks(&self) -> PathBuf {
        self.setup.path("vol/blocks")
    }

    #[track_caller]
    pub fn assert_sound(&self) {
        super::assert_contains(&self.run("check", &[]).success(), "vol is sound");
    }
}

impl Mounted {
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.0.join(name)
    }

    /// Sends SIGTERM, and expects a clean end that leaves nothing mounted.
    pub fn stop(mut self) {
        self.phoenix.stop();
        assert!(!self.folder.is_mounted());
    }
}

impl Unmount {
    pub fn is_mounted(&self) -> bool {
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
        mounts.contains(&format!(" {} ", self.0.display()))
    }
}

impl Drop for Unmount {
    fn drop(&mut self) {
        if self.is_mounted() {
            run(Command::new("umount").args(["--lazy", "--no-canonicalize"]).arg(&self.0));
        }
    }
}
