//! `phoenix site purge`.

use std::path::{Path, PathBuf};

use cache::Target;
use clock::Clock;
use notation::{ConfigError, Domain, Size, decode_text, file};
use owner::{Link, OwnerKeys, PurgeKey};
use protocol::provisioner::PurgeCache;
use serde_json::json;

use crate::failure::Failure;
use crate::live;
use crate::output::{print, print_json};
use crate::state::State;

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("targets").required(true).multiple(true))]
pub(crate) struct Arguments {
    /// Any domain of the site
    domain: Domain,
    /// One path with its query, on each of the site's hosts; or a whole URL, on that host alone
    #[arg(long, value_name = "PATH", group = "targets", value_parser = place)]
    url: Vec<Place>,
    /// All that starts with this path or URL
    #[arg(long, value_name = "PATH", group = "targets", value_parser = place)]
    prefix: Vec<Place>,
    /// All that the origin tagged so, in Surrogate-Key or Cache-Tag
    #[arg(long, group = "targets", value_parser = tag)]
    tag: Vec<String>,
    /// Everything
    #[arg(long, group = "targets")]
    all: bool,
    /// Only mark as stale, so that replies can still be revalidated, or served if the origin fails
    #[arg(long)]
    soft: bool,
    /// Purge with the key from `owner delegate` that is in this file, and not as the owner
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Debug)]
struct Place {
    host: Option<Domain>,
    path: String,
}

pub(super) async fn run(arguments: Arguments, state: &State) -> Result<(), Failure> {
    let Arguments { domain, url, prefix, tag, all, soft, key, json } = arguments;
    let (signer, contact) = match key.as_deref().map(read_key).transpose()? {
        Some(key) => (key.signer(), state.home().contact().ok().flatten().unwrap_or(key.contact)),
        None => state
            .contact()
            .and_then(|to| Ok((OwnerKeys::open(&state.home())?.signer().clone(), to)))?,
    };
    let link = Link::open(&signer, &contact, &Clock::host()).await?;
    let site = link.find(&domain).await?;
    for host in url.iter().chain(&prefix).filter_map(|place| place.host.as_ref()) {
        if link.find(host).await? != site {
            return Err(Failure::usage(format!("{host} and {domain} are different sites")));
        }
    }
    let text = |host: Option<Domain>| host.as_ref().map(Domain::to_string);
    let urls = url.into_iter().map(|Place { host, path }| Target::Url { host: text(host), path });
    let prefixes =
        prefix.into_iter().map(|Place { host, path }| Target::Prefix { host: text(host), path });
    let targets = urls.chain(prefixes).chain(tag.into_iter().map(Target::Tag));
    let targets = targets.chain(all.then_some(Target::All)).collect();
    let revision = link.call(&PurgeCache { site, targets, soft }).await?;
    match live::wait(&link, revision, |concerned| concerned == site).await? {
        edges if json => return print_json(&json!({ "edges": edges })),
        0 => print("no edge is connected; each applies the purge when it next takes the site"),
        edges => print(format!("purged on {}", live::edges(edges))),
    }
    Ok(())
}

fn read_key(path: &Path) -> Result<PurgeKey, ConfigError> {
    let bytes = file::read(path, Size::mib(1))
        .map_err(|error| ConfigError::in_file(path, format!("cannot read it: {error}")))?;
    decode_text(&bytes).parse().map_err(|error| ConfigError::in_file(path, error))
}

fn place(text: &str) -> Result<Place, String> {
    if text.starts_with('/') {
        return Ok(Place { host: None, path: text.split('#').next().unwrap_or(text).to_owned() });
    }
    if !text.contains("://") {
        return Err("write a path that starts with /, or a whole URL".into());
    }
    let (address, path) = super::split_url(text)?;
    Ok(Place { host: Some(address.host), path })
}

fn tag(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        tag if tag.is_empty() || tag.contains([' ', ',']) => Err("give each --tag one word"),
        tag => Ok(tag.to_owned()),
    }
}
