//! `phoenix doctor`: what this machine offers, and what is missing. It writes nothing but the
//! report of a self-test.

mod selftest;

use std::path::{Path, PathBuf};

use clock::Clock;
use manifest::Manifest;
use notation::file::{self, Readers};
use platform::{Choice, Offer, Settings};
use secret::Key;
use selftest::Selftest;
use serde::Serialize;
use tee::PlatformKind;

use crate::config::{Config, Tables};
use crate::failure::Failure;
use crate::output::{log, print, print_json};

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// A phoenix.toml, whose platform is then asked for evidence
    file: Option<PathBuf>,
    /// Also make and verify evidence, open a channel, seal and unseal, and write a report
    #[arg(long)]
    selftest: bool,
    /// Where that report goes
    #[arg(long, value_name = "FILE", requires = "selftest")]
    #[arg(default_value = "phoenix-selftest.json")]
    report: PathBuf,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    /// The one that `up` would use.
    platform: PlatformKind,
    checks: Vec<Check>,
    notes: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    selftest: Option<Selftest>,
}

#[derive(Serialize)]
struct Check {
    name: String,
    ok: bool,
    detail: String,
}

const UNTRIED: &str = "the drivers for sgx, tdx and snp have run only against mocks, and the one \
    for tpm only against swtpm; the verifiers for sgx, tdx and snp have run on evidence from real hardware";

pub(crate) async fn run(arguments: Arguments) -> Result<(), Failure> {
    let settings = arguments.file.as_deref().map(wanted).transpose()?.unwrap_or_default();
    let platform = settings.for_one_machine();
    let mut checks: Vec<_> = platform::offers().into_iter().map(Check::of_offer).collect();
    let (landlock, seccomp) = conclave::sandbox_support();
    checks.extend([
        Check::new(
            "landlock",
            needs(landlock, "Linux 5.13 with Landlock"),
            "confines members' files",
        ),
        Check::new(
            "seccomp",
            needs(seccomp, "a kernel with seccomp"),
            "confines members' system calls",
        ),
        Check::new("rdrand", conclave::check_randomness(), "keeps keys unpredictable to the host"),
    ]);
    let mut notes: Vec<String> = platform.warning().into_iter().map(String::from).collect();
    let mut failure = None;
    let choice = Choice::new(platform, &settings, Key::generate(), None);
    // This asks an init, which an enclave does not have.
    if platform != PlatformKind::Sim && !(platform == PlatformKind::Sgx && arguments.selftest) {
        let claims = async {
            let evidence = conclave::evidence(&Manifest::edge(), &choice).await?;
            Ok::<_, Failure>(evidence.verify(Clock::host().now())?)
        };
        let made = claims.await.map(|claims| notes.extend(claims.warnings()));
        let made = made.map_err(|cause| cause.to_string());
        failure = made.is_err().then(|| Failure::new(format!("{platform} gives no evidence")));
        checks.push(Check::new("evidence", made, "was made, and verifies"));
    }
    let mut selftest = if arguments.selftest { Some(Selftest::run(&choice).await) } else { None };
    if let Some(test) = &mut selftest {
        checks.append(&mut test.checks);
        test.warnings.retain(|warning| !notes.contains(warning));
        notes.append(&mut test.warnings);
        test.passed &= failure.is_none();
        failure = (!test.passed).then(|| Failure::new(format!("{platform} fails the self-test")));
        // A script that asks whether the TEE works must not hear yes because none was found.
        if platform == PlatformKind::Sim && settings.for_fleet() != Ok(platform) {
            test.passed = false;
            failure = Some(Failure::new(
                "no TEE was found, so only sim was tested; for a TPM or sim, name it as `platform` \
                 in a file",
            ));
        }
    }
    notes.push(UNTRIED.into());

    let report = Report { platform, checks, notes, selftest };
    if arguments.json {
        print_json(&report)?;
    } else {
        for Check { name, ok, detail } in &report.checks {
            print(format!("{name:<9} {:<4} {detail}", if *ok { "yes" } else { "no" }));
        }
        print(format!("\n`phoenix up` would run on {platform}."));
        report.notes.iter().for_each(|note| print(format!("Note: {note}.")));
    }
    if arguments.selftest {
        let (path, text) = (arguments.report.display(), serde_json::to_string_pretty(&report)?);
        file::replace(&arguments.report, (text + "\n").as_bytes(), Readers::Anyone)
            .map_err(|error| Failure::new(format!("cannot write {path}: {error}")))?;
        log(format!("the report is in {path}; it holds no secret, but names this hardware"));
    }
    failure.map_or(Ok(()), Err)
}

/// The edge's platform, or the provisioner's if only that is set.
fn wanted(path: &Path) -> Result<Settings, Failure> {
    let edges = Config::read(path, true, Clock::host().now())?.edge.platform;
    match Tables::read(path)? {
        (file, Tables { provisioner: Some(mut table), .. }) if edges == Settings::default() => {
            table.platform.resolve(&file);
            Ok(table.platform)
        }
        _ => Ok(edges),
    }
}

impl Check {
    fn new(name: impl ToString, outcome: Result<(), String>, if_ok: &str) -> Self {
        Self {
            name: name.to_string(),
            ok: outcome.is_ok(),
            detail: outcome.err().unwrap_or(if_ok.into()),
        }
    }

    fn of_offer(Offer { kind, sign, present, missing }: Offer) -> Self {
        let source = match kind {
            PlatformKind::Sgx => "an enclave under Gramine",
            PlatformKind::Tdx => "a TDX guest with the tdx-guest module",
            PlatformKind::Snp => "an SEV-SNP guest with the sev-guest module",
            PlatformKind::Tpm | PlatformKind::Sim => "a TPM 2.0",
        };
        let found = needs(present, &format!("{source}: there is no {sign}"));
        Self::new(kind, found.and(missing.map_or(Ok(()), Err)), sign)
    }
}

fn needs(has: bool, what: &str) -> Result<(), String> {
    if has { Ok(()) } else { Err(format!("needs {what}")) }
}
