//! A host that lies about time and chance. It preloads `host.c` into the commands that it is given
//! and into all that they start, so the machine's own clock is never touched.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::Command;

use super::{Setup, run};

pub struct LyingHost {
    library: PathBuf,
    /// The struct of that name in `host.c`, as 64-bit words.
    dials: File,
}

const SECONDS_BACK: u64 = 0;
const FROZEN: u64 = 1;
const FIXED_RANDOM: u64 = 2;
const NO_JITTER: u64 = 3;
const CLOCK_LIES: u64 = 4;
const RANDOM_LIES: u64 = 8;

impl LyingHost {
    /// It tells the truth until a dial is turned.
    pub fn new(setup: &Setup) -> Self {
        let [library, dials] = ["host.so", "host.dials"].map(|name| setup.path(name));
        setup.write("host.c", include_str!("host.c")).write("host.dials", [0; 128]);
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-U_FORTIFY_SOURCE", &format!("-DDIALS={dials:?}")]);
        run(compiler.arg(setup.path("host.c")).arg("-o").arg(&library).arg("-ldl")).success();
        Self { library, dials: fs::OpenOptions::new().read(true).write(true).open(dials).unwrap() }
    }

    /// The same folder, with every command run on this host.
    pub fn under(&self, setup: &Setup) -> Setup {
        setup.clone().env("LD_PRELOAD", self.library.display())
    }

    pub fn set_clock_back(&self, seconds: u64) {
        self.turn(SECONDS_BACK, seconds);
    }

    /// Both the wall clock and the monotonic one.
    pub fn freeze_clocks(&self) {
        self.turn(FROZEN, 1);
    }

    /// `getrandom`, `getentropy` and `/dev/urandom` give only zeros.
    pub fn fix_randomness(&self) {
        self.turn(FIXED_RANDOM, 1);
    }

    /// Not for members, whose sandbox hides the device that this fakes.
    pub fn turn_off_jitter(&self) {
        self.turn(NO_JITTER, 1);
    }

    pub fn has_lied_about_time(&self) -> bool {
        self.has_reached_all(CLOCK_LIES)
    }

    pub fn has_lied_about_chance(&self) -> bool {
        self.has_reached_all(RANDOM_LIES)
    }

    /// The command itself, the provisioner, the keyserver and the edge.
    fn has_reached_all(&self, counts: u64) -> bool {
        let mut bytes = [0; 32];
        self.dials.read_exact_at(&mut bytes, 8 * counts).unwrap();
        bytes.chunks(8).all(|count| count != [0; 8])
    }

    fn turn(&self, dial: u64, value: u64) {
        self.dials.write_all_at(&value.to_ne_bytes(), 8 * dial).unwrap();
    }
}
