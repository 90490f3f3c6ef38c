//! The process that confines itself, and then becomes a program.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use channel::{Post, Sender};
use serde::{Deserialize, Serialize};
use startup::SecretFile;

use super::filter;
use super::root::{self, Mount};
use super::user::User;
use crate::context;

/// It travels on a socket, so that no argument or variable is ever in the host's view of `/proc`
/// before the program itself has it.
#[derive(Serialize, Deserialize)]
pub(super) struct Launch {
    pub(super) program: OsString,
    pub(super) command: Vec<String>,
    pub(super) env: BTreeMap<String, String>,
    pub(super) workdir: PathBuf,
    pub(super) user: User,
    pub(super) root: OsString,
    pub(super) mounts: Vec<Mount>,
    /// The state folder, for a program that sees the machine.
    pub(super) hidden: Option<OsString>,
    pub(super) secrets: Vec<SecretFile>,
    pub(super) stubs: Vec<SecretFile>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    /// Carries the descriptor on which the program's socket calls arrive.
    Confined,
    Failed(String),
}

/// The whole of `phoenix internal program`.
pub fn run_program() -> ExitCode {
    let run = || {
        rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
        // No thread may start: it would stay outside all that follows.
        tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
            let post = Post::new(io::stdin().as_fd().try_clone_to_owned()?.into(), Sender::Parent)?;
            let ((launch, needs_landlock), streams): ((Launch, bool), _) = post.receive().await?;
            let Err(error) = launch.run(streams, needs_landlock, &post).await;
            post.send(&Report::Failed(error.to_string()), &[]).await
        })
    };
    _ = run();
    ExitCode::FAILURE
}

impl Launch {
    /// Where the fsserver's volumes are staged.
    pub(super) fn encrypted(&self) -> impl Iterator<Item = PathBuf> {
        self.mounts
            .iter()
            .filter(|it| it.protection.is_encrypted())
            .map(|it| it.from.clone().into())
    }

    async fn run(
        self,
        streams: Vec<OwnedFd>,
        needs_landlock: bool,
        post: &Post,
    ) -> io::Result<Infallible> {
        let [stdin, stdout, stderr] = streams.try_into().map_err(|_| rustix::io::Errno::MFILE)?;
        // Away from the operator's terminal.
        rustix::process::setsid()?;
        root::enter(self.root.as_ref(), &self.mounts, self.hidden.as_deref().map(Path::new))?;
        self.lay_out("/run/secrets".as_ref(), &self.secrets)
            .map_err(context("write its secrets"))?;
        self.lay_out("/run/keys".as_ref(), &self.stubs)
            .map_err(context("write its keys' stubs"))?;
        self.user.assume().map_err(context("become its user"))?;
        rustix::process::chdir(&self.workdir).map_err(context("enter its `workdir`"))?;
        let calls = filter::install(needs_landlock)?;
        post.send(&Report::Confined, &[calls.as_fd()]).await?;
        drop(calls);
        reset_signals();
        let mut command = Command::new(&self.program);
        command
            .arg0(self.command.first().map_or("", String::as_str))
            .args(self.command.iter().skip(1));
        command.env_clear().envs(&self.env).stdin::<OwnedFd>(stdin).stdout(stdout).stderr(stderr);
        Err(context("run its program")(command.exec()))
    }

    /// Anew at each start, since the last life could write here.
    fn lay_out(&self, folder: &Path, files: &[SecretFile]) -> io::Result<()> {
        if files.is_empty() {
            return Ok(());
        }
        _ = fs::remove_dir_all(folder);
        fs::create_dir(folder)?;
        files.iter().try_for_each(|SecretFile { name, content }| {
            let mut file =
                File::options().write(true).create_new(true).mode(0o400).open(folder.join(name))?;
            let (uid, gid) = self.user.ids();
            file.write_all(content.expose()).and_then(|()| fchown(&file, Some(uid), Some(gid)))
        })
    }
}

/// Members ignore several, and a program would inherit that.
#[allow(unsafe_code)]
fn reset_signals() {
    for signal in 1..32 {
        // SAFETY: the default action is no handler.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}
