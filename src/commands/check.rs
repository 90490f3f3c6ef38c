//! `phoenix check`: all that `up` would refuse in a file, with nothing started or stored.

use std::path::PathBuf;

use clock::{Clock, Time};
use serde::Serialize;
use site::Draft;

use crate::config::Config;
use crate::failure::Failure;
use crate::output::{print, print_json};

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    file: PathBuf,
    /// Accept origins on plain HTTP, as `up --allow-plain-origin` would
    #[arg(long)]
    allow_plain_origin: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    listen: Vec<String>,
    sites: Vec<SiteReport>,
}

#[derive(Serialize)]
struct SiteReport {
    name: String,
    domains: Vec<String>,
    origins: Vec<String>,
    certificates: Vec<CertificateReport>,
    /// How many rule and data files the firewall has.
    waf_files: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    acme: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    keyserver: Option<site::FarKeyserver>,
}

#[derive(Serialize)]
struct CertificateReport {
    key: String,
    expires: String,
}

pub(crate) fn run(arguments: &Arguments) -> Result<(), Failure> {
    let config = Config::read(&arguments.file, arguments.allow_plain_origin, Clock::host().now())?;
    let report = Report {
        listen: texts(config.edge.listen.iter()),
        sites: config.sites.iter().map(SiteReport::of).collect(),
    };
    if arguments.json {
        return print_json(&report);
    }
    if report.sites.is_empty() && !config.servers.is_empty() {
        config.servers.iter().for_each(|name| print(format!("ok: [{name}], for `phoenix {name}`")));
        return Ok(());
    }
    let or = |texts: &[String], none: &str| match texts {
        [] => none.to_owned(),
        texts => texts.join(", "),
    };
    print(format!("listen {}", report.listen.join(", ")));
    for site in &report.sites {
        let certificates =
            site.certificates.iter().map(|c| format!("{} until {}", c.key, c.expires));
        let certificates = site.acme.iter().map(|url| format!("from {url}")).chain(certificates);
        print(format!("site {}", site.domains.join(", ")));
        print(format!("  origin       {}", or(&site.origins, "the demo page")));
        print(format!("  certificate  {}", or(&texts(certificates), "from the local CA")));
        site.keyserver.iter().for_each(|far| print(format!("  keyserver    {}", far.place())));
        if let Some(count) = site.waf_files {
            print(format!("  firewall     {count} file{}", if count == 1 { "" } else { "s" }));
        }
    }
    match report.sites.len() {
        0 => print("ok: no [[site]], so `up` serves the demo"),
        1 => print("ok: 1 site"),
        count => print(format!("ok: {count} sites")),
    }
    Ok(())
}

impl SiteReport {
    fn of(Draft { name, content, .. }: &Draft) -> Self {
        let certificate = |chain: &site::Chain| CertificateReport {
            key: chain.key_kind().to_string(),
            expires: (Time::EPOCH + chain.leaf().not_after()).to_string(),
        };
        Self {
            name: name.clone(),
            domains: texts(&content.domains),
            origins: texts(content.origins.iter().map(|origin| &origin.url)),
            certificates: content.chains.iter().map(certificate).collect(),
            waf_files: content.waf.as_ref().map(|waf| waf.bundle.digests().count()),
            acme: content.acme.as_ref().map(|acme| acme.directory.clone()),
            keyserver: content.keyserver.clone(),
        }
    }
}

fn texts(items: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
    items.into_iter().map(|item| item.to_string()).collect()
}
