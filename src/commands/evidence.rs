//! `phoenix evidence verify`: what a quote or report says, and whether it is accepted. Offline.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use clock::{Clock, Time};
use notation::{ConfigError, ConfigFile, Size, decode_text, file};
use serde_json::{Map, Value, json};
use tee::{Claims, Endorsements, Evidence, PlatformKind, Policy, Refusal, Rule};

use crate::failure::Failure;
use crate::output::{log, print, print_json};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Verify an SGX or TDX quote, an SEV-SNP report, or evidence that Phoenix wrote
    Verify(Arguments),
}

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// In binary, hexadecimal or base64, or the report of `phoenix doctor --selftest`
    file: PathBuf,
    /// Intel's collateral, as JSON in dcap-qvl's layout
    #[arg(long, value_name = "FILE")]
    collateral: Option<PathBuf>,
    /// AMD's or a TPM's certificates, in any order, in PEM or DER; may be repeated
    #[arg(long, value_name = "FILE")]
    cert: Vec<PathBuf>,
    /// A revocation list that goes with those; may be repeated
    #[arg(long, value_name = "FILE")]
    crl: Vec<PathBuf>,
    /// Judge dates at this time [default: this machine's clock]
    #[arg(long, value_name = "RFC3339")]
    at: Option<Time>,
    /// Accept only what this policy accepts
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Write a new policy that pins what the evidence says, and judge by that
    #[arg(long, value_name = "FILE", conflicts_with = "policy")]
    write_policy: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

type Fields = Vec<(&'static str, Value)>;

const LONGEST_FILE: Size = Size::mib(1);

pub(crate) fn run(Command::Verify(arguments): Command) -> Result<(), Failure> {
    let policy = arguments.policy.as_deref().map(|path| ConfigFile::read(path)?.parse::<Policy>());
    let (mut policy, now) =
        (policy.transpose()?, arguments.at.unwrap_or_else(|| Clock::host().now()));
    let evidence = match evidence_in(&read(&arguments.file)?) {
        Ok(evidence) => Ok(arguments.with_collateral(evidence)?),
        Err(refusal) => Err(refusal),
    };
    let claims = evidence.and_then(|evidence| evidence.verify(now));
    if let (Ok(claims), Some(path)) = (&claims, &arguments.write_policy) {
        policy = Some(write_policy(path, claims)?);
    }
    let verdict = claims.as_ref().map_err(Clone::clone).and_then(|claims| match &policy {
        Some(policy) => policy.check_file(claims),
        None => claims.check_without_policy(),
    });

    let mut fields = claims.as_ref().map(fields).unwrap_or_default();
    fields.push(("accepted", verdict.is_ok().into()));
    if arguments.json {
        fields.push(("refusal", json!(verdict.as_ref().err().map(ToString::to_string))));
        print_json(
            &fields.into_iter().map(|(key, value)| (key.into(), value)).collect::<Map<_, _>>(),
        )?;
    } else if claims.is_ok() {
        print(
            fields.iter().flat_map(|(key, value)| lines(key, value)).collect::<Vec<_>>().join("\n"),
        );
    }
    if let (Ok(claims), Ok(())) = (&claims, &verdict) {
        claims.platform.warning().into_iter().for_each(log);
        claims.warnings().into_iter().for_each(log);
    }
    verdict.map_err(|refusal| Failure::new(format!("{}: {refusal}", arguments.file.display())))
}

/// Of a self-test's report only the evidence is read: nothing signs what else it says.
fn evidence_in(file: &[u8]) -> Result<Evidence, Refusal> {
    let text = decode_text(file);
    if !text.trim_start().starts_with('{') {
        return Evidence::from_file(file);
    }
    let report: Value = serde_json::from_str(&text)
        .map_err(|error| Refusal::Malformed(format!("its JSON is broken: {error}")))?;
    match report.pointer("/selftest/evidence") {
        Some(Value::String(evidence)) => Evidence::from_file(evidence.as_bytes()),
        Some(_) => Err(Refusal::Malformed("this self-test ended before it had any".into())),
        None => Err(Refusal::Malformed("it is JSON, but no report of a self-test".into())),
    }
}

impl Arguments {
    fn with_collateral(&self, mut evidence: Evidence) -> Result<Evidence, Failure> {
        let (platform, files) = (evidence.platform, [&self.cert[..], &self.crl].concat());
        let takes_json = matches!(platform, PlatformKind::Sgx | PlatformKind::Tdx);
        let takes_files = matches!(platform, PlatformKind::Snp | PlatformKind::Tpm);
        if self.collateral.is_some() && !takes_json || !files.is_empty() && !takes_files {
            return Err(Failure::usage(format!(
                "this is {platform} evidence: --collateral is for sgx and tdx, \
                 and --cert and --crl are for snp and tpm"
            )));
        }
        if let Some(path) = &self.collateral {
            evidence.collateral = read(path)?;
        }
        if !files.is_empty() {
            let mut all = Endorsements::decode(&evidence.collateral)?;
            for path in &files {
                all.add(&read(path)?)
                    .map_err(|e| Failure::new(format!("{}: {e}", path.display())))?;
            }
            evidence.collateral = all.encode();
        }
        Ok(evidence)
    }
}

pub(super) fn fields(claims: &Claims) -> Fields {
    let common = [
        ("platform", json!(claims.platform)),
        ("identity", json!(claims.identity)),
        ("measurement", json!(hex::encode(&claims.measurement))),
        ("report_data", json!(hex::encode(claims.report_data.0))),
        ("debug", json!(claims.debug)),
        ("tcb_status", json!(claims.tcb)),
        ("advisories", json!(claims.advisories)),
        ("risks", json!(claims.risks)),
        ("root", json!(claims.root)),
        ("hardware", json!(claims.hardware)),
        ("crl_checked", json!(claims.crl_checked)),
        ("expires", json!(claims.expires.map(|time| time.to_string()))),
        ("release_key", json!(claims.release.map(|release| release.key))),
        ("release_version", json!(claims.release.map(|release| release.version))),
    ];
    [&common[..], &claims.details].concat()
}

/// For a person: no line for what is absent, and one for each member of a table.
fn lines(key: &str, value: &Value) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let shown = match value {
        Value::Object(table) => {
            return table
                .iter()
                .flat_map(|(name, it)| lines(&format!("{key}.{name}"), it))
                .collect();
        }
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(" "),
        Value::Null => String::new(),
        other => text(other),
    };
    if shown.is_empty() { Vec::new() } else { vec![format!("{key:<19} {shown}")] }
}

/// Evidence in a file does not say whose it is, so the entry is written for both kinds.
fn write_policy(path: &Path, claims: &Claims) -> Result<Policy, Failure> {
    let rules = vec![Rule::pinning(claims)];
    let policy = Policy { provisioner: rules.clone(), conclave: rules };
    let text = toml::to_string(&policy)?;
    let written = File::create_new(path).and_then(|mut file| file.write_all(text.as_bytes()));
    written.map_err(|error| ConfigError::in_file(path, format!("cannot make it: {error}")))?;
    Ok(policy)
}

fn read(path: &Path) -> Result<Vec<u8>, ConfigError> {
    file::read(path, LONGEST_FILE).map_err(|error| ConfigError::in_file(path, error))
}
