//! Gives the same rules and exchanges to Phoenix and to the real ModSecurity 3, and compares the
//! ids that they log.

mod generator;
mod traffic;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use tempfile::TempDir;

pub(super) use self::generator::Generator;
use super::{Dice, Exchange, firewall, from_files};
use crate::Firewall;
use crate::transform::{TRANSFORMS, Transform, UnicodeMap};

/// ModSecurity's recommended file, as Debian's libnginx-mod-http-modsecurity installs it.
const RECOMMENDED: &str = "/etc/nginx/modsecurity.conf";

pub(super) struct CoreRuleSet {
    name: &'static str,
    setup: PathBuf,
    rules: PathBuf,
    scratch: TempDir,
}

impl CoreRuleSet {
    pub(super) fn v4() -> Option<Self> {
        let folder = fixtures::shared("data/crs-4.28")?;
        Self::new("CRS 4.28", folder.join("crs-setup.conf.example"), folder.join("rules"))
    }

    pub(super) fn v3() -> Option<Self> {
        Self::new(
            "CRS 3.3",
            "/etc/modsecurity/crs/crs-setup.conf".into(),
            "/usr/share/modsecurity-crs/rules".into(),
        )
    }

    fn new(name: &'static str, setup: PathBuf, rules: PathBuf) -> Option<Self> {
        installed(RECOMMENDED.as_ref())?;
        installed(&setup)?;
        Some(Self { name, setup, rules, scratch: tempfile::tempdir().unwrap() })
    }

    pub(super) fn load(&self, level: u8, engine: &str) -> Arc<Firewall> {
        from_files(&[self.main_file(level, engine)]).unwrap().0
    }

    /// The optional limits are turned on, so that their rules can fire.
    fn main_file(&self, level: u8, engine: &str) -> PathBuf {
        let path = self.scratch.path().join("main.conf");
        let text = format!(
            "Include {RECOMMENDED}\nSecRuleEngine {engine}\nInclude {}\n\
             SecAction \"id:1,phase:1,pass,nolog,setvar:tx.paranoia_level={level},\
             setvar:tx.blocking_paranoia_level={level},setvar:tx.crs_validate_utf8_encoding=1,\
             setvar:tx.max_num_args=12,setvar:tx.arg_name_length=60,setvar:tx.arg_length=200,\
             setvar:tx.total_arg_length=400,setvar:tx.max_file_size=900,setvar:tx.combined_file_sizes=500\"\n\
             Include {}/*.conf\n",
            self.setup.display(),
            self.rules.display(),
        );
        fs::write(&path, text).unwrap();
        path
    }

    /// Prints a report, and returns how many exchanges agree and the share of rules that fired.
    fn compare(&self, modsecurity: &ModSecurity, level: u8, count: usize) -> (usize, f64) {
        let firewall = self.load(level, "DetectionOnly");
        let mut generator = Generator::new(&firewall, 2024 + u64::from(level));
        let exchanges: Vec<Exchange> = (0..count).map(|_| generator.exchange()).collect();
        // The recommended file would have ModSecurity write to the system's audit log.
        let main = self.main_file(level, "DetectionOnly");
        let recommended = fs::read_to_string(RECOMMENDED)
            .unwrap()
            .replace(" unicode.mapping", " /etc/nginx/unicode.mapping");
        let quiet: Vec<&str> = recommended
            .lines()
            .filter(|line| !line.starts_with("SecAudit") && !line.starts_with("SecStatus"))
            .collect();
        let text = fs::read_to_string(&main)
            .unwrap()
            .replace(&format!("Include {RECOMMENDED}"), &quiet.join("\n"));
        fs::write(&main, text).unwrap();

        let mut unfired: BTreeSet<u32> =
            generator.detection_rules().iter().map(|rule| rule.id).collect();
        let rules = unfired.len();
        let mut kinds: BTreeMap<String, Vec<&Exchange>> = BTreeMap::new();
        for (exchange, lines) in exchanges.iter().zip(modsecurity.run(&main, &exchanges)) {
            let theirs: BTreeSet<u32> =
                lines.iter().filter_map(|line| field(line, "id")?.parse().ok()).collect();
            let ours: BTreeSet<u32> = exchange.through(&firewall).ids().into_iter().collect();
            unfired.retain(|id| !(theirs.contains(id) && ours.contains(id)));
            if ours != theirs {
                let kind = format!(
                    "only Phoenix {:?}, only ModSecurity {:?}",
                    &ours - &theirs,
                    &theirs - &ours
                );
                kinds.entry(kind).or_default().push(exchange);
            }
        }
        for (kind, exchanges) in &kinds {
            let shortest =
                exchanges.iter().map(|exchange| exchange.describe()).min_by_key(String::len);
            println!("{} with {kind}, such as\n    {}", exchanges.len(), shortest.unwrap());
        }
        let (agreeing, fired) =
            (count - kinds.values().map(Vec::len).sum::<usize>(), rules - unfired.len());
        println!(
            "{}, paranoia level {level}: the same ids for {agreeing} of {count} exchanges",
            self.name
        );
        println!("{fired} of {rules} detection rules fired in both; the rest: {unfired:?}");
        (agreeing, fired as f64 / rules as f64)
    }
}

fn installed(path: &Path) -> Option<()> {
    if !path.exists() {
        let reason = format!("{} is not installed", path.display());
        assert!(std::env::var_os("CI").is_none_or(|ci| ci != "true"), "{reason}");
        fixtures::skip(&reason);
    }
    path.exists().then_some(())
}

struct ModSecurity(TempDir);

impl ModSecurity {
    fn build() -> Option<Self> {
        installed("/usr/include/modsecurity/modsecurity.h".as_ref())?;
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("driver.c"), include_str!("driver.c")).unwrap();
        let arguments = ["driver.c", "-o", "driver", "-lmodsecurity"];
        assert!(
            Command::new("cc").args(arguments).current_dir(&folder).status().unwrap().success()
        );
        Some(Self(folder))
    }

    /// The log lines for each exchange.
    fn run(&self, rules: &Path, exchanges: &[Exchange]) -> Vec<Vec<String>> {
        let mut input = Vec::new();
        for exchange in exchanges {
            let (count, status) = (exchange.headers.len().to_string(), exchange.status.to_string());
            let head =
                [&exchange.method, &exchange.target, exchange.version.as_bytes(), count.as_bytes()];
            let headers =
                exchange.headers.iter().flat_map(|(name, value)| [name.as_slice(), value]);
            for field in head.into_iter().chain(headers).chain([
                &exchange.body,
                status.as_bytes(),
                &exchange.response,
            ]) {
                input.extend(format!("{}:", field.len()).bytes().chain(field.iter().copied()));
            }
        }
        let path = self.0.path().join("input");
        fs::write(&path, input).unwrap();
        let output = Command::new(self.0.path().join("driver"))
            .arg(rules)
            .stdin(File::open(path).unwrap())
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let output = String::from_utf8_lossy(&output.stdout);
        let lines: Vec<String> = output.lines().map(String::from).collect();
        let logs: Vec<Vec<String>> =
            lines.split_inclusive(|line| line == ".").map(<[_]>::to_vec).collect();
        assert_eq!(logs.len(), exchanges.len());
        logs
    }
}

fn field<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    Some(line.split_once(&format!("] [{name} \""))?.1.split_once('"')?.0)
}

impl Exchange {
    fn describe(&self) -> String {
        let mut text = [&self.method[..], b" ", &self.target].concat();
        for (name, value) in &self.headers {
            text.extend([b" | ", &name[..], b": ", value].concat());
        }
        [&text[..], b" || ", &self.body, b" || ", &self.response]
            .concat()
            .escape_ascii()
            .to_string()
    }
}

/// The run is too short to hold to the full run's 99.5%: one exchange is a tenth of a percent.
#[test]
fn on_a_small_run() {
    let Some(modsecurity) = ModSecurity::build() else { return };
    for set in [CoreRuleSet::v4(), CoreRuleSet::v3()].into_iter().flatten() {
        let (agreeing, fired) = set.compare(&modsecurity, 4, 1000);
        assert!(agreeing >= 985 && fired >= 0.85);
    }
}

#[test]
#[ignore = "takes minutes; docs/waf-compatibility.md has the command"]
fn in_full() {
    let modsecurity = ModSecurity::build().unwrap();
    let results = [CoreRuleSet::v4().unwrap(), CoreRuleSet::v3().unwrap()].map(|set| {
        let (highest, fired) = set.compare(&modsecurity, 4, 20_000);
        let lower: usize = (1..=3).map(|level| set.compare(&modsecurity, level, 2000).0).sum();
        (highest + lower, fired)
    });
    assert!(
        results.iter().all(|(agreeing, fired)| 1000 * agreeing >= 995 * 26_000 && *fired >= 0.9)
    );
}

/// Where ModSecurity loses text that an origin would still read. The docs list these.
fn is_known_difference(transform: Transform, input: &[u8]) -> bool {
    let has = |text: &[u8]| memchr::memmem::find(input, text).is_some();
    match transform {
        Transform::Base64DecodeExt => has(b"="),
        Transform::CssDecode => has(b"\0") || has(b"\\0") || has(b"00"),
        Transform::NormalizePath | Transform::NormalizePathWin => has(b"..") || has(b"/\\"),
        Transform::RemoveComments => has(b"/*") || has(b"<!--"),
        Transform::SqlHexDecode => true,
        _ => false,
    }
}

#[test]
fn on_each_transformation() {
    let Some(modsecurity) = ModSecurity::build() else { return };
    let rule = |((name, _), id): (&(&str, _), u32)| {
        format!(
            "SecRule REQUEST_BODY \"@unconditionalMatch\" \"id:{id},phase:2,pass,log,t:{name},t:hexEncode,msg:'=%{{MATCHED_VAR}}'\"\n"
        )
    };
    let rules = "SecRuleEngine On\nSecRequestBodyAccess On\n".to_owned()
        + &TRANSFORMS.iter().zip(1..).map(rule).collect::<String>();
    assert_eq!(firewall(&rules).rules.rule_count(), TRANSFORMS.len());
    let path = modsecurity.0.path().join("rules.conf");
    fs::write(&path, rules).unwrap();
    let mut dice = Dice::new(7);
    let exchanges: Vec<Exchange> =
        (0..1500).map(|_| Exchange::post("text/plain", dice.escaped_text())).collect();
    let mut differences: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    for (exchange, lines) in exchanges.iter().zip(modsecurity.run(&path, &exchanges)) {
        assert_eq!(lines.len(), TRANSFORMS.len() + 1);
        for ((name, transform), line) in TRANSFORMS.iter().zip(&lines) {
            let theirs = hex::decode(&field(line, "msg").unwrap()[1..]).unwrap();
            let mut ours = Vec::new();
            transform.apply(&exchange.body, &UnicodeMap::default(), &mut ours);
            if ours != theirs && !is_known_difference(*transform, &exchange.body) {
                let [input, ours, theirs] =
                    [&exchange.body, &ours, &theirs].map(|text| text.escape_ascii());
                differences
                    .entry(name)
                    .or_default()
                    .push(format!("«{input}» gives «{ours}», not «{theirs}»"));
            }
        }
    }
    for (name, cases) in &mut differences {
        cases.sort_by_key(String::len);
        println!("{name}, {} times: {}", cases.len(), cases[0]);
    }
    assert!(differences.is_empty());
}
