//! What a program may do around a key: fork, run threads and jobs, and turn into a daemon.

use std::path::PathBuf;

use fixtures::{Ca, KeyType};
use rustix::process::Signal;

use super::{configure, with_provider};
use crate::harness::{Keyserver, Library, Phoenix, Setup, assert_contains, run};

struct Signer {
    setup: Setup,
    keys: Keyserver,
    program: PathBuf,
}

impl Signer {
    fn new() -> Option<Self> {
        let (setup, leaf) = (Setup::new(), Ca::generate().issue(&["localhost"], KeyType::P256));
        let library = Library::install(&setup)?;
        let program = library.compile("tests/e2e/provider/signer.c", &["libcrypto"]);
        let keys = Keyserver::start(&setup);
        keys.import("site", &leaf, "--for any --no-heirs");
        Some(Self { setup, keys, program })
    }

    fn run(&self, case: &str) -> String {
        run(with_provider(&self.setup, &self.program).arg(case)).success()
    }

    /// Returns once every job has yielded to a frozen keyserver.
    fn start_jobs(&self, timeout: &str) -> Phoenix {
        configure(&self.setup, &format!("timeout = {timeout}"));
        let mut command = with_provider(&self.setup, &self.program);
        command.arg("jobs");
        let jobs = Phoenix::spawn(&self.setup, command);
        jobs.line_after("loaded");
        self.keys.member("keyserver").freeze();
        self.setup.write("go", "");
        jobs.line_after("all paused");
        jobs
    }
}

#[test]
fn threads_and_forked_children_each_get_their_own_signatures() {
    let Some(signer) = Signer::new() else { return };
    signer.run("crowd");
}

#[test]
fn a_daemon_that_reuses_our_descriptors_keeps_its_files() {
    let Some(signer) = Signer::new() else { return };
    signer.run("daemonize");
}

#[test]
fn a_process_that_gives_up_root_gives_up_roots_connection() {
    let Some(signer) = fixtures::root("change its user").then(Signer::new).flatten() else {
        return;
    };
    assert_contains(&signer.run("change-user"), "does not let this user");
}

#[test]
fn async_jobs_on_one_thread_all_wait_at_once() {
    let Some(signer) = Signer::new() else { return };
    let jobs = signer.start_jobs("1h");
    signer.keys.member("keyserver").signal(Signal::CONT);
    assert_eq!(jobs.line_after("signed "), "16");
}

#[test]
fn an_async_job_is_woken_when_its_time_is_up() {
    let Some(signer) = Signer::new() else { return };
    let jobs = signer.start_jobs("100ms");
    assert_eq!(jobs.line_after("signed "), "0");
    assert_contains(&jobs.stdout(), "did not answer in time");
}
