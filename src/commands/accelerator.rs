//! `phoenix accelerator identity`, and the process in which a keyserver's PKCS#11 module runs.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Write};
use std::num::NonZeroU16;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use accelerator::{Driver, Settings, Token};
use channel::LocalStream;
use protocol::keys::Address;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use tokio::io::AsyncReadExt;
use tokio::process::Child;
use tokio::time::{sleep, timeout};

use crate::failure::Failure;
use crate::output::{log, print, print_json};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Print the identity by which keys are pinned to a PKCS#11 token, and make it if there is none
    Identity {
        #[command(flatten)]
        device: Device,
        /// Print the result as JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(Clone, Debug, clap::Args)]
pub(crate) struct Device {
    /// The vendor's PKCS#11 library
    #[arg(long, value_name = "FILE")]
    module: PathBuf,
    /// The token's label, if there are several
    #[arg(long, value_name = "LABEL")]
    token: Option<String>,
    /// A file with the user's PIN
    #[arg(long, value_name = "FILE")]
    pin_file: Option<PathBuf>,
}

/// Of `phoenix internal accelerator`.
#[derive(Clone, Debug, clap::Args)]
pub(crate) struct DriverArguments {
    #[command(flatten)]
    device: Device,
    #[arg(long)]
    sessions: Option<NonZeroU16>,
    #[arg(long)]
    keys: Option<NonZeroU16>,
    #[arg(long)]
    hide: Vec<PathBuf>,
}

/// A driver, as the keyserver's parent sees it. Dropping it ends the process.
pub(crate) struct Supervised {
    settings: Settings,
    socket: PathBuf,
    hidden: Vec<PathBuf>,
    child: Child,
}

const OPEN_DEADLINE: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// The driver's exit status once the token has refused its PIN.
const LOGIN_REFUSED: i32 = 2;

pub(crate) fn run(Command::Identity { device, json }: Command) -> Result<(), Failure> {
    let settings = Settings::from(device);
    let (identity, made) =
        Token::open(&settings, settings.read_pin()?.as_ref())?.ensure_identity()?;
    if json {
        return print_json(&serde_json::json!({ "identity": identity, "made": made }));
    }
    if made {
        log("the token had no identity, so one was made inside it");
    }
    print(identity);
    Ok(())
}

/// Standard input is the link to the keyserver, and standard output tells the parent when the
/// device is open.
pub(crate) fn drive(arguments: DriverArguments) -> Result<(), Failure> {
    let DriverArguments { device, sessions, keys, hide } = arguments;
    let usual = Settings::from(device);
    let (sessions, keys) = (sessions.unwrap_or(usual.sessions), keys.unwrap_or(usual.keys));
    let settings = Settings { sessions, keys, ..usual };
    let link = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    link.peer_addr().map_err(|_| Failure::usage("only phoenix itself runs this command"))?;
    let mut parent = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    // A module may read and print as it likes.
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    rustix::stdio::dup2_stdout(io::stderr())?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;

    let named = |error: &dyn std::fmt::Display| format!("accelerator: {error}");
    let pin = settings.read_pin().map_err(|error| Failure::new(named(&error)))?;
    if !accelerator::confine(&hide)? {
        log(named(&"Landlock is not available, so the module can read the state folder"));
    }
    let opened = Token::open(&settings, pin.as_ref()).and_then(|it| Driver::new(it, &settings));
    let driver = opened.map_err(|error| match error.is_final() {
        true => Failure::usage(named(&error)),
        false => Failure::new(named(&error)),
    })?;
    log(named(&format_args!("using the device {}", driver.identity())));
    parent.write_all(b"\n")?;
    crate::block_on(async {
        driver.serve(LocalStream::new(link)?).await.map_err(|error| Failure::new(named(&error)))
    })
}

impl Supervised {
    /// Returns once the device is open. `socket` is where the keyserver waits for its driver, and
    /// the module cannot read the `hidden` folders.
    pub(crate) async fn start(
        settings: Settings,
        socket: PathBuf,
        hidden: Vec<PathBuf>,
    ) -> Result<Self, Failure> {
        let mut child = spawn(&settings, &socket, &hidden)?;
        if !opens(&mut child).await {
            // It may not have said why yet.
            let _ = timeout(OPEN_DEADLINE, child.wait()).await;
            return Err(Failure::new("cannot open the device that [keyserver.accelerator] names"));
        }
        Ok(Self { settings, socket, hidden, child })
    }

    /// Starts the driver again whenever it ends, as it does when the device is reset.
    pub(crate) async fn keep(&mut self) -> Infallible {
        let mut pause = FIRST_PAUSE;
        loop {
            let since = Instant::now();
            if self.child.wait().await.is_ok_and(|status| status.code() == Some(LOGIN_REFUSED)) {
                log("accelerator: another try could lock the token; mend the PIN and restart");
                return std::future::pending().await;
            }
            let lasted = since.elapsed() > LONGEST_PAUSE;
            pause = if lasted { FIRST_PAUSE } else { LONGEST_PAUSE.min(2 * pause) };
            sleep(pause).await;
            match spawn(&self.settings, &self.socket, &self.hidden) {
                Ok(child) => self.child = child,
                Err(error) => log(format!("accelerator: cannot start the driver: {error}")),
            }
            opens(&mut self.child).await;
        }
    }
}

fn spawn(settings: &Settings, socket: &Path, hidden: &[PathBuf]) -> io::Result<Child> {
    let mut command = tokio::process::Command::new("/proc/self/exe");
    command.arg0("phoenix").args(["internal", "accelerator"]);
    let paths = [("--module", &settings.module)].into_iter();
    let paths = paths.chain(settings.pin_file.iter().map(|file| ("--pin-file", file)));
    for (flag, path) in paths.chain(hidden.iter().map(|folder| ("--hide", folder))) {
        command.arg(flag).arg(std::path::absolute(path)?);
    }
    command.args(settings.token.iter().map(|label| format!("--token={label}")));
    command
        .arg(format!("--sessions={}", settings.sessions))
        .arg(format!("--keys={}", settings.keys));
    command
        .stdin(OwnedFd::from(
            Address::new(socket).connect(OPEN_DEADLINE).map_err(io::Error::other)?,
        ))
        .stdout(Stdio::piped());
    // In a group of its own, a terminal's signals leave it to the parent to stop it.
    command.process_group(0).kill_on_drop(true).spawn()
}

/// A driver that takes too long is killed. One that fails says why itself.
async fn opens(driver: &mut Child) -> bool {
    let Some(mut output) = driver.stdout.take() else { return false };
    let said = timeout(OPEN_DEADLINE, output.read_u8()).await;
    if said.is_err() {
        log(format!("accelerator: the device did not open within {OPEN_DEADLINE:?}"));
        let _ = driver.start_kill();
    }
    matches!(said, Ok(Ok(_)))
}

impl From<Device> for Settings {
    fn from(Device { module, token, pin_file }: Device) -> Self {
        Self::new(module, token, pin_file)
    }
}
