//! `phoenix image vm`: a bootable image, its measurements, and the policy that accepts it.

mod contents;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use boot::Role;
use clock::Clock;
use contents::Contents;
use image::Cargo;
use notation::{ConfigError, List, Size, decode_text, file};
use owner::OwnerKeys;
use secret::{Digest, Signer};
use serde_json::json;
use tee::{Claims, Evidence, PlatformKind, Policy, Release, Rule};
use vm::{CpuModel, Firmware, Image, Kernel, Prediction, Shape};

use crate::commands::boot::EVIDENCE;
use crate::failure::Failure;
use crate::output::{log, print};
use crate::state::State;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// A phoenix.toml with [edge] or [provisioner], or a conclave.toml
    file: PathBuf,
    /// Linux 6.9 or later, for x86-64
    #[arg(long, value_name = "FILE")]
    kernel: PathBuf,
    /// That kernel's modules, such as /lib/modules/RELEASE
    #[arg(long, value_name = "DIR")]
    modules: Option<PathBuf>,
    /// One more module to load, such as a cloud's network driver; may be repeated
    #[arg(long, value_name = "NAME", requires = "modules")]
    module: Vec<String>,
    /// A build of OVMF; TDX and SEV-SNP measure it
    #[arg(long, value_name = "FILE")]
    firmware: Option<PathBuf>,
    /// Fail unless the firmware measures the image on this platform; may be repeated
    #[arg(long, value_parser = ["tdx", "snp", "tpm"])]
    platform: Vec<String>,
    /// A VM's evidence or console log, for what cannot be predicted on TDX and a TPM; may be repeated
    #[arg(long, value_name = "FILE")]
    evidence: Vec<PathBuf>,
    /// A number of vCPUs to accept on SEV-SNP; may be repeated
    #[arg(long, value_name = "N", default_values_t = [1, 2, 4, 8, 16, 32, 64])]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=4096))]
    cpus: Vec<u16>,
    /// A model of vCPU to accept on SEV-SNP; may be repeated
    #[arg(long, value_name = "MODEL", default_values_t = CpuModel::ALL)]
    cpu_model: Vec<CpuModel>,
    /// Sign the image as this version, with the key in the state folder as its release key
    #[arg(long, value_name = "VERSION")]
    release: Option<u64>,
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

const PLATFORMS: [PlatformKind; 3] = [PlatformKind::Tdx, PlatformKind::Snp, PlatformKind::Tpm];
const LARGEST_INPUT: Size = Size::mib(256);

pub(super) fn run(arguments: &Arguments, state: &State) -> Result<(), Failure> {
    if cfg!(not(target_arch = "x86_64")) {
        return Err(Failure::usage("an image holds this executable, so it takes one for x86-64"));
    }
    let kernel = Kernel::new(read(&arguments.kernel)?).map_err(fault_in(&arguments.kernel))?;
    let firmware = arguments.firmware.as_deref().map(read).transpose()?.map(Firmware::new);
    let signer = arguments.release.map(|_| release_key(state)).transpose()?;
    let Contents { role, mut cargo, manifest } = Contents::gather(&arguments.file, state)?;
    match &arguments.modules {
        Some(folder) => {
            // /lib/modules has a folder for each release.
            let own = Some(folder.join(kernel.release())).filter(|own| own.is_dir());
            vm::add_modules(&mut cargo.0, own.as_ref().unwrap_or(folder), &arguments.module)
                .map_err(Failure::usage)?;
        }
        None => log("with no --modules, the kernel must have every driver built in"),
    }
    let image = Image::new(kernel, &cargo.0, Cargo::PROGRAM, role)?;
    let build = manifest.as_ref().map(conclave::identity).transpose()?;
    let prediction = arguments.predict(&image, firmware.as_ref(), build)?;

    let (rules, release) = match signer.zip(arguments.release) {
        Some((signer, version)) => sign(prediction.rules(), &signer, version)?,
        None => (prediction.rules().to_vec(), None),
    };
    let policy = match role {
        Role::Provisioner => Policy { provisioner: rules, ..Policy::default() },
        _ => Policy { conclave: rules, ..Policy::default() },
    };
    let mut measurements = prediction.to_json();
    measurements["version"] = json!(1);
    measurements["kernel"] = json!(Digest::of(image.kernel.bytes()));
    measurements["initrd"] = json!(Digest::of(&image.initrd));
    measurements["firmware"] = json!(firmware.as_ref().map(|it| Digest::of(it.bytes())));
    measurements["cmdline"] = json!(Image::COMMAND_LINE);
    let (measurements, policy) = (format!("{measurements:#}\n"), toml::to_string(&policy)?);
    let files = [
        ("kernel", Some(image.kernel.bytes())),
        ("initrd", Some(&image.initrd)),
        ("cmdline", Some(Image::COMMAND_LINE.as_bytes())),
        ("firmware", firmware.as_ref().map(Firmware::bytes)),
        ("qemu", Some(Image::QEMU.as_bytes())),
        ("measurements.json", Some(measurements.as_bytes())),
        ("policy.toml", Some(policy.as_bytes())),
        ("release", release.as_deref()),
    ];
    let out = arguments.out.display();
    write(&arguments.out, &files).map_err(|e| Failure::new(format!("cannot write {out}: {e}")))?;
    print(format!("wrote the {role}'s image to {out}"));
    PLATFORMS.into_iter().for_each(|it| print(format!("{it}: {}", outcome(&prediction, it))));
    if prediction.refusal(PlatformKind::Snp).is_none() {
        log("on snp, use OVMF from 2025 or later: an older one may boot on after a wrong hash");
    }
    Ok(())
}

impl Arguments {
    fn predict(
        &self,
        image: &Image,
        firmware: Option<&Firmware>,
        build: Option<Digest>,
    ) -> Result<Prediction, Failure> {
        let of_model = |&model| self.cpus.iter().map(move |&cpus| Shape { model, cpus });
        let shapes: Vec<_> = self.cpu_model.iter().flat_map(of_model).collect();
        let mut prediction = Prediction::new(image, firmware, &shapes, build);
        let refusal = |&it: &PlatformKind| Some(format!("{it}: {}", prediction.refusal(it)?));
        let mut refusals: Vec<_> = PLATFORMS.iter().filter_map(refusal).collect();
        if refusals.len() < PLATFORMS.len() {
            refusals.retain(|line| self.platform.iter().any(|wanted| line.starts_with(wanted)));
        }
        if !refusals.is_empty() {
            return Err(Failure::new(format!("the firmware is refused\n{}", refusals.join("\n"))));
        }
        for path in &self.evidence {
            prediction.complete(&seen(path)?).map_err(fault_in(path))?;
        }
        Ok(prediction)
    }
}

fn outcome(prediction: &Prediction, platform: PlatformKind) -> String {
    let is_accepted = prediction.rules().iter().any(|rule| rule.platform == platform);
    match (prediction.refusal(platform), platform) {
        (Some(cause), _) => format!("not predicted: {cause}"),
        _ if !prediction.has_build() => {
            "predicted; policy.toml takes a [time] table in the file".into()
        }
        _ if !is_accepted => "predicted; policy.toml takes --evidence from a VM".into(),
        (_, PlatformKind::Snp) => "in policy.toml; add `min_tcb`, or any firmware passes".into(),
        _ => "in policy.toml".into(),
    }
}

/// Genuine evidence, from a file of its own or from the last boot in a console's log.
fn seen(path: &Path) -> Result<Claims, Failure> {
    let bytes = read(path)?;
    let text = decode_text(&bytes);
    let logged = text.rsplit_once(EVIDENCE).and_then(|(_, rest)| rest.lines().next());
    let evidence = Evidence::from_file(logged.map_or(&bytes, str::as_bytes)).map_err(|cause| {
        let no_log = format!("it has no line that starts `{}`, and ", EVIDENCE.trim_end());
        fault_in(path)(format!("{}{cause}", if logged.is_some() { "" } else { &no_log }))
    })?;
    evidence.verify(Clock::host().now()).map_err(fault_in(path))
}

fn release_key(state: &State) -> Result<Signer, Failure> {
    // A key that was made in passing would be lost with its folder.
    state.contact()?;
    Ok(OwnerKeys::open(&state.home())?.signer().clone())
}

/// The same entries by release key, and the file with a signature for each identity.
fn sign(
    rules: &[Rule],
    signer: &Signer,
    version: u64,
) -> Result<(Vec<Rule>, Option<Vec<u8>>), Failure> {
    let identities = rules.iter().flat_map(|rule| rule.identity.iter());
    let signed: Vec<_> = identities.map(|it| Release::sign(signer, it, version)).collect();
    if signed.is_empty() {
        return Err(Failure::usage(
            "there is no identity to sign; that takes [time] and, on tdx and tpm, --evidence",
        ));
    }
    let by_key = |rule: &Rule| Rule {
        identity: List::default(),
        release_key: Some(signer.public_key()),
        min_version: Some(version),
        ..rule.clone()
    };
    Ok((rules.iter().map(by_key).collect(), Some(Release::to_file(&signed))))
}

/// A file with no contents is removed, so that an earlier image leaves nothing behind.
fn write(folder: &Path, files: &[(&str, Option<&[u8]>)]) -> std::io::Result<()> {
    fs::create_dir_all(folder)?;
    for (name, bytes) in files {
        let path = folder.join(name);
        match bytes {
            Some(bytes) => file::replace(&path, bytes, file::Readers::Anyone)?,
            None if path.exists() => fs::remove_file(path)?,
            None => {}
        }
    }
    fs::set_permissions(folder.join("qemu"), Permissions::from_mode(0o755))
}

fn read(path: &Path) -> Result<Vec<u8>, Failure> {
    let unreadable = |error| ConfigError::in_file(path, format!("cannot read it: {error}"));
    Ok(file::read(path, LARGEST_INPUT).map_err(unreadable)?)
}

fn fault_in<E: std::fmt::Display>(path: &Path) -> impl FnOnce(E) -> Failure {
    move |cause| Failure::new(format!("{}: {cause}", path.display()))
}
