//! `phoenix waf test`: what the rules make of a request, and how to let it through.

mod exclusions;
mod request_file;

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use notation::{List, printable};
use request_file::RequestFile;
use serde::Serialize;
use site::firewall::{LoadedWaf, Preset, WafLoader, WafTable};
use waf::{Firewall, Match, Mode, Phase, Request, Transaction};

use crate::failure::Failure;
use crate::output::{log, print, print_json};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Show the rules that a request matches, and the exclusions that would let it through
    Test(Arguments),
}

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// Files that each hold one raw HTTP request
    #[arg(required = true, value_name = "REQUEST_FILE")]
    requests: Vec<PathBuf>,
    /// Rule files, in order. Put a glob in quotes. May be repeated
    #[arg(long, value_name = "GLOB", required_unless_present = "preset")]
    rules: Vec<PathBuf>,
    /// Use the system's Core Rule Set, around any --rules
    #[arg(long, value_parser = PossibleValuesParser::new(["crs"]).map(|_| Preset::Crs))]
    preset: Option<Preset>,
    /// The Core Rule Set's paranoia level
    #[arg(long, value_name = "LEVEL", value_parser = clap::value_parser!(u8).range(1..=4))]
    paranoia: Option<u8>,
    /// Override SecRuleEngine
    #[arg(long, value_parser = PossibleValuesParser::new(["block", "detect"])
        .map(|mode| if mode == "block" { Mode::Block } else { Mode::Detect }))]
    mode: Option<Mode>,
    /// The address that the requests come from
    #[arg(long, value_name = "ADDRESS", default_value = "192.0.2.1")]
    client: IpAddr,
    /// Print a line of JSON for each request
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Verdict {
    file: String,
    matched: Vec<u32>,
    status: Option<u16>,
    matches: Vec<Match>,
}

/// Loads the rules, and judges requests by them.
struct Tester<'a> {
    arguments: &'a Arguments,
    loader: WafLoader,
}

pub(crate) fn run(Command::Test(arguments): &Command) -> Result<(), Failure> {
    let requests = arguments.requests.iter().map(|path| RequestFile::read(path));
    let requests = requests.collect::<Result<Vec<_>, _>>()?;
    let mut tester = Tester { arguments, loader: WafLoader::default() };
    tester.load("")?.warnings.iter().for_each(|warning| log(format!("warning: {warning}")));
    for request in &requests {
        let verdict = tester.judge(request, "")?;
        if arguments.json {
            print_json(&verdict)?;
            continue;
        }
        verdict.explain();
        let exclusions = exclusions::find(&verdict, |more| tester.judge(request, more))?;
        if !exclusions.is_empty() {
            print("  To let it through, add this to your rules. It applies to the whole site:");
            exclusions.iter().for_each(|line| print(format!("    {line}")));
        }
    }
    Ok(())
}

impl Tester<'_> {
    fn load(&mut self, more: &str) -> Result<LoadedWaf, Failure> {
        let Arguments { rules, preset, paranoia, mode, .. } = self.arguments;
        let rules = Some(List(rules.clone()));
        let table = WafTable {
            preset: *preset,
            paranoia: *paranoia,
            rules,
            mode: *mode,
            ..WafTable::default()
        };
        self.loader.load(&table, Path::to_owned, more).map_err(Failure::usage)
    }

    /// There is no response, so its two phases do not run.
    fn judge(&mut self, file: &RequestFile, more: &str) -> Result<Verdict, Failure> {
        let LoadedWaf { waf, rules, .. } = self.load(more)?;
        let firewall = Arc::new(Firewall::new(rules, waf.bundle.clone(), waf.modes()));
        let request = Request {
            method: &file.method,
            target: &file.target,
            protocol: &file.protocol,
            client: (self.arguments.client, 49_152).into(),
            server_port: 443,
            id: b"0000000000000000",
            time: clock::Clock::host().now().as_secs(),
        };
        let headers = || file.headers.iter().map(|(name, value)| (&name[..], &value[..]));
        let mut transaction = Transaction::new(firewall, &request, headers);
        let block = transaction.run(Phase::RequestHeaders).or_else(|| {
            transaction.set_request_body(&file.body, true);
            transaction.run(Phase::RequestBody)
        });
        transaction.run(Phase::Logging);
        let matches = transaction.take_matches();
        Ok(Verdict {
            file: file.path.display().to_string(),
            matched: matches
                .iter()
                .filter(|found| found.logged)
                .filter_map(|found| found.rule)
                .collect(),
            status: block.map(|block| block.status),
            matches,
        })
    }
}

impl Verdict {
    fn explain(&self) {
        let outcome = match self.status {
            Some(status) => format!("blocked with {status}"),
            None if self.matches.is_empty() => "passes, and matches no rule".into(),
            None => "passes, and is logged".into(),
        };
        print(format!("{}: {outcome}", printable(&self.file)));
        for found in &self.matches {
            let rule = found.rule.map_or("limit".into(), |id| id.to_string());
            let blocks = if found.blocked { " (blocks)" } else { "" };
            print(format!("  {rule}{blocks} {}", found.message).trim_end());
            if let Some((first, others)) = found.variables.split_first() {
                print(format!("      {first} = {}", found.value));
                others.iter().for_each(|other| print(format!("      and {other}")));
            }
            found.place.iter().for_each(|place| print(format!("      at {}", printable(place))));
        }
    }
}
