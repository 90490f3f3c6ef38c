//! libphoenix, installed as a user installs it, and C programs built against it.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Setup, run};

pub struct Library(Setup);

/// A file of the repository.
pub fn checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

impl Library {
    /// Cargo puts it beside the test's own executable.
    pub fn built() -> PathBuf {
        std::env::current_exe().unwrap().with_file_name("libphoenix.so")
    }

    /// With the scratch folder as the prefix. `None` is a reported skip.
    pub fn install(setup: &Setup) -> Option<Self> {
        fixtures::tool("pkg-config")?;
        let mut script = Command::new(checkout("scripts/install-library"));
        script.env_remove("DESTDIR").arg("--prefix").arg(setup.path(""));
        run(script.arg("--library").arg(Self::built())).success();
        Some(Self(setup.clone()))
    }

    /// Compiles a C file of the repository, and returns the program for [`Setup::program`].
    /// `packages` are what it needs from pkg-config besides `phoenix`.
    pub fn compile(&self, source: &str, packages: &[&str]) -> PathBuf {
        let mut pkg_config = fixtures::tool("pkg-config").unwrap();
        pkg_config.env("PKG_CONFIG_PATH", self.0.path("lib/pkgconfig"));
        let flags = run(pkg_config.args(["--cflags", "--libs", "phoenix"]).args(packages));
        let source = checkout(source);
        let program = self.0.path("").join(source.file_stem().unwrap());
        let mut compiler = Command::new("cc");
        compiler.args(["-Wall", "-Wextra", "-Werror", "-pthread", "-o"]).arg(&program).arg(source);
        run(compiler.args(flags.success().split_whitespace())).success();
        program
    }
}
