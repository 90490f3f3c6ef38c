//! Runs the image's one command, and turns the power button into SIGTERM.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::thread;

use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};

use crate::{Role, context, layout};

/// The end of a `struct input_event`: `EV_KEY`, `KEY_POWER`, and down.
const PRESSED: [u8; 8] = [1, 0, 116, 0, 1, 0, 0, 0];

/// Returns how the command ended.
pub(crate) fn run(role: Role, settings: &Path) -> io::Result<String> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("phoenix").arg(role.command()).arg(settings).args(["--state", layout::STATE]);
    let child = Pid::from_child(&command.env_clear().spawn().map_err(context("start phoenix"))?);
    for mut button in power_buttons() {
        thread::Builder::new().name("power button".into()).spawn(move || {
            let mut event = [0; 24];
            while button.read_exact(&mut event).is_ok() {
                if event.ends_with(&PRESSED) {
                    _ = kill_process(child, Signal::TERM);
                }
            }
        })?;
    }
    loop {
        // Every orphan ends up here too.
        let ended = rustix::io::retry_on_intr(|| wait(WaitOptions::empty()))?;
        if let Some((_, status)) = ended.filter(|(pid, _)| *pid == child) {
            let status = status.exit_status().or(status.terminating_signal().map(|n| 128 + n));
            return Ok(format!("the {role} ended with status {}", status.unwrap_or(-1)));
        }
    }
}

fn power_buttons() -> impl Iterator<Item = File> {
    let inputs = fs::read_dir("/sys/class/input").into_iter().flatten().flatten();
    let is_button = |input: &fs::DirEntry| {
        fs::read(input.path().join("device/name")).is_ok_and(|name| name == b"Power Button\n")
    };
    inputs.filter(is_button).flat_map(|it| File::open(Path::new("/dev/input").join(it.file_name())))
}
