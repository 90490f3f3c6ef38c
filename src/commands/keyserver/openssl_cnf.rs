//! The `openssl.cnf` that has a server load libphoenix as a provider.

use std::env;
use std::path::{Path, PathBuf};

use notation::file::{self, Readers};

use crate::failure::Failure;
use crate::output::log;
use crate::state::State;

const LIBRARY: &str = "libphoenix.so";

/// Returns its path.
pub(super) fn write(state: &State) -> Result<PathBuf, Failure> {
    let executable = env::current_exe()?;
    let module = library(&executable).unwrap_or_else(|expected| {
        let place = expected.display();
        log(format!("OpenSSL will not find {place}; `scripts/install-library` puts it there"));
        expected
    });
    let path = state.path().join("openssl.cnf");
    let readable = std::os::unix::fs::PermissionsExt::from_mode(0o644);
    file::replace(&path, &protocol::keys::openssl_config(&module), Readers::Anyone)
        .and_then(|()| std::fs::set_permissions(&path, readable))
        .map_err(|error| state.unusable(error))?;
    Ok(path)
}

/// Beside the executable in a checkout, or in the `lib` of its prefix. Else, where it should be.
pub(crate) fn library(executable: &Path) -> Result<PathBuf, PathBuf> {
    let folder = executable.parent().unwrap_or(executable);
    let prefix = folder.parent().unwrap_or(folder);
    let lib = prefix.join("lib");
    // Cargo links into `deps` first, and for a test nowhere else.
    let places = [
        folder.join("deps"),
        folder.into(),
        lib.clone(),
        lib.join("phoenix"),
        lib.join(format!("{}-linux-gnu", env::consts::ARCH)),
        prefix.join("lib64"),
    ];
    places.map(|it| it.join(LIBRARY)).into_iter().find(|it| it.is_file()).ok_or(lib.join(LIBRARY))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_library_is_found_from_a_checkout_and_from_a_package() {
        let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
        for place in ["bin", "bin/deps", "lib", "lib/phoenix", "lib64", &multiarch] {
            let prefix = tempfile::tempdir().unwrap();
            let (executable, folder) =
                (prefix.path().join("bin/phoenix"), prefix.path().join(place));
            assert_eq!(library(&executable), Err(prefix.path().join("lib").join(LIBRARY)));
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(folder.join(LIBRARY), "").unwrap();
            assert_eq!(library(&executable), Ok(folder.join(LIBRARY)));
        }
    }
}
