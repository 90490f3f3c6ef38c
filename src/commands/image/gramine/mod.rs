//! `phoenix image gramine`: a folder from which Gramine runs each member in an enclave of its own.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use manifest::Role;
use notation::{ConfigError, Size};
use startup::{Kind, Tree};

use crate::enclave::{self, ADDRESS_VARIABLE, CONFIG, STATE};
use crate::failure::Failure;
use crate::output::{log, print, shell_path};

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// A fleet's phoenix.toml. Of it, only the time servers' keys and limits are measured
    file: PathBuf,
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The edge's memory, a power of two; the other enclaves get a quarter of it
    #[arg(long, value_name = "SIZE", default_value = "4GiB")]
    memory: Size,
    /// The most threads in one enclave
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u16).range(16..=4096))]
    threads: u16,
    /// Make system calls without leaving the enclave. Gramine marks this as insecure
    #[arg(long)]
    exitless: bool,
    /// The enclaves' ISVSVN, which a policy's `min_version` reads
    #[arg(long, value_name = "NUMBER", default_value_t = 1)]
    release_version: u16,
}

const LEAST_MEMORY: Size = Size::gib(2);
/// Gramine brings its own build of the C library, whose calls do not trap.
const FROM_GRAMINE: [&str; 7] =
    ["ld-", "libc.so", "libc-", "libm.so", "libm-", "libdl", "libpthread"];

pub(super) fn run(arguments: &Arguments) -> Result<(), Failure> {
    let Arguments { file, out, memory, .. } = arguments;
    if !memory.0.is_power_of_two() || *memory < LEAST_MEMORY {
        let cause = format!("--memory must be a power of two, and at least {LEAST_MEMORY}");
        return Err(Failure::usage(cause));
    }
    let (_, tables, time) = enclave::read(file)?;
    if tables.edge.cache.memory.0 > memory.0 / 2 {
        let cause = format!("the cache may take at most half of --memory, which is {memory}");
        return Err(ConfigError::in_file(file, cause).into());
    }
    if fs::read_dir(out).is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(Failure::usage(format!("{} is not empty; name a new folder", out.display())));
    }
    let time = enclave::time_digest(&time.trust).to_string();
    arguments
        .write(&time)
        .map_err(|error| Failure::new(format!("cannot write {}: {error}", out.display())))?;
    log("these manifests follow Gramine's documents, and have never been run under Gramine");
    if arguments.exitless {
        log("Gramine marks exitless calls as insecure (INTEL-SA-00615 and INTEL-SA-00657)");
    }
    print(format!("Sign the enclaves with: {}", shell_path(&out.join("sign"))));
    Ok(())
}

impl Arguments {
    fn write(&self, time: &str) -> io::Result<()> {
        let config = self.out.join(CONFIG);
        notation::file::create_private_folder(config.parent().unwrap_or(&self.out))?;
        fs::write(config, fs::read(&self.file)?)?;
        copy_program(&self.out)?;
        write_executable(&self.out.join("sign"), &mut &include_bytes!("sign")[..])?;

        let quarter = Size(self.memory.0 / 4);
        let roles =
            [(Role::Keyserver, quarter), (Role::Edge, self.memory), (Role::Provisioner, quarter)];
        for (product, (role, memory)) in (1..).zip(roles) {
            let mut words = vec!["internal", "enclave", role.as_str(), "--time", time];
            if role == Role::Keyserver {
                words.extend(["--edge", "{{ edge }}"]);
            }
            self.write_manifest(role.as_str(), &words, product, memory)?;
        }
        let report = format!("{STATE}/selftest/report.json");
        let words = ["doctor", CONFIG, "--selftest", "--report", &report];
        self.write_manifest("selftest", &words, 4, quarter)
    }

    fn write_manifest(
        &self,
        name: &str,
        words: &[&str],
        product: u16,
        memory: Size,
    ) -> io::Result<()> {
        let helpers = if self.exitless { self.threads } else { 0 };
        let values = [
            ("@NAME@", name.to_owned()),
            ("@ARGV@", toml::Value::from([&["phoenix"], words].concat()).to_string()),
            ("@LINK@", ADDRESS_VARIABLE.into()),
            ("@PRODUCT@", product.to_string()),
            ("@VERSION@", self.release_version.to_string()),
            ("@MEMORY@", format!("{}M", memory.0 >> 20)),
            ("@THREADS@", self.threads.to_string()),
            ("@EXITLESS@", helpers.to_string()),
        ];
        let template = include_str!("manifest.template").to_owned();
        let text = values.iter().fold(template, |text, (mark, value)| text.replace(mark, value));
        notation::file::create_private_folder(&self.out.join(STATE).join(name))?;
        fs::write(self.out.join(format!("{name}.manifest.template")), text)
    }
}

/// This executable, and those of its libraries that Gramine does not have.
fn copy_program(out: &Path) -> io::Result<()> {
    let (mut tree, libraries) = (Tree::default(), out.join("libraries"));
    tree.add_as(&std::env::current_exe()?, "/phoenix".as_ref(), true).map_err(io::Error::other)?;
    fs::create_dir(&libraries)?;
    for (path, _) in tree.nodes() {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        // A library's name may be a link to its file.
        let real = tree.resolve(path).ok();
        let Some(Kind::File(content)) = real.and_then(|it| tree.find(&it)).map(|it| &it.kind)
        else {
            continue;
        };
        if !FROM_GRAMINE.iter().any(|start| name.starts_with(start)) {
            let folder = if name == "phoenix" { out } else { &libraries };
            write_executable(&folder.join(&*name), &mut content.open()?)?;
        }
    }
    Ok(())
}

fn write_executable(path: &Path, bytes: &mut impl io::Read) -> io::Result<()> {
    let mut file = fs::File::create(path)?;
    io::copy(bytes, &mut file)?;
    file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o755))
}
