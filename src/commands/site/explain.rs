//! `phoenix site explain`: runs the edge's own rule code on a request that is never sent.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use cache::Ttl;
use clock::Clock;
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use notation::{ConfigError, Domain, Period, Size, percent_encoded, printable};
use serde::Serialize;
use site::rules::{Answer, CacheKey, Plan, Rate, RateKey, Visit};
use site::{Content, Timeouts};

use crate::config::Config;
use crate::failure::Failure;
use crate::output::{print, print_json};
use crate::state::State;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    url: String,
    #[arg(long, short = 'X', default_value = "GET")]
    method: Method,
    /// A header of the request, as "Name: value"; may be repeated
    #[arg(long, short = 'H', value_parser = header)]
    header: Vec<(HeaderName, HeaderValue)>,
    /// A cookie, as name=value; may be repeated
    #[arg(long)]
    cookie: Vec<HeaderValue>,
    /// The visitor's address
    #[arg(long, value_name = "IP", default_value = "192.0.2.1")]
    client: IpAddr,
    /// Explain the rules in this config file, and not those that are live
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    site: String,
    rules: Vec<Matched>,
    /// Set if the edge answers by itself.
    status: Option<u16>,
    location: Option<String>,
    /// `bypass`, `origin`, `ttl` or `default_ttl`.
    cache: &'static str,
    ttl: Option<Period>,
    cache_key: Option<CacheKey>,
    origins: Vec<String>,
    compress: Vec<&'static str>,
    max_body: Size,
    timeouts: Timeouts,
    rates: Vec<Rate>,
    request_headers: Vec<String>,
    response_headers: Vec<String>,
    error_pages: Vec<String>,
}

#[derive(Serialize)]
struct Matched {
    /// From 1, in the order of the file.
    number: usize,
    name: Option<String>,
}

pub(super) async fn run(arguments: Arguments, state: &State) -> Result<(), Failure> {
    let (address, target) = super::split_url(&arguments.url).map_err(Failure::usage)?;
    let (name, content) = match &arguments.file {
        Some(file) => from_file(file, &address.host)?,
        None => {
            let session = state.session().await?;
            let site = session.fetch(session.link().find(&address.host).await?).await?;
            (site.name.clone(), site.content.clone())
        }
    };
    let cookies = arguments.cookie.into_iter().map(|cookie| (http::header::COOKIE, cookie));
    let headers: HeaderMap = arguments.header.into_iter().chain(cookies).collect();
    let target = percent_encoded(target.as_bytes(), b"%?[]\\");
    let (path, query) = target.split_once('?').map_or((&*target, None), |(p, q)| (p, Some(q)));
    let (host, method, client) = (address.host.as_str(), &arguments.method, arguments.client);
    let plan = Plan::new(&content, &Visit { host, path, query, method, headers: &headers, client });
    let report = Report::of(name, &content, &plan);
    if arguments.json {
        return print_json(&report);
    }
    for (label, text) in report.lines() {
        print(format!("{label:<17}{}", printable(&text)));
    }
    Ok(())
}

fn from_file(file: &Path, host: &Domain) -> Result<(String, Content), ConfigError> {
    let sites = Config::read(file, true, Clock::host().now())?.sites.into_iter();
    let serving = sites.filter(|site| site.content.covers(host.as_str()));
    let site = serving.max_by_key(|site| site.content.domains.contains(host));
    let site = site.ok_or_else(|| ConfigError::in_file(file, format!("no site serves {host}")))?;
    Ok((site.name, site.content))
}

impl Report {
    fn of(site: String, content: &Content, plan: &Plan<'_>) -> Self {
        let matched = || plan.matched.iter().map(|&index| (index + 1, &content.rules[index]));
        let (status, location) = match &plan.answer {
            None => (None, None),
            Some(Answer::AmbiguousPath) => (Some(400), None),
            Some(Answer::Deny(status)) => (Some(status.as_u16()), None),
            Some(Answer::Redirect(status, to)) => {
                (Some(status.as_u16()), Some(String::from_utf8_lossy(to.as_bytes()).into()))
            }
        };
        let (cache, ttl) = match plan.ttl {
            _ if plan.bypass => ("bypass", None),
            Ttl::Origin => ("origin", None),
            Ttl::Forced(ttl) => ("ttl", Some(Period(ttl))),
            Ttl::Default(ttl) => ("default_ttl", Some(Period(ttl))),
        };
        let origins =
            plan.origin.map_or(&content.origins[..], |index| &content.rules[index].origin);
        let pages = matched().flat_map(|(_, rule)| rule.error_pages.keys());
        Self {
            site,
            rules: matched()
                .map(|(number, rule)| Matched { number, name: rule.name.clone() })
                .collect(),
            status,
            location,
            cache,
            ttl,
            cache_key: plan.cache_key.and_then(|index| content.rules[index].cache_key.clone()),
            origins: origins.iter().map(|origin| origin.url.to_string()).collect(),
            compress: plan.compress.iter().map(|encoding| encoding.as_str()).collect(),
            max_body: plan.limits.max_body,
            timeouts: plan.limits.timeouts,
            rates: plan.rates().map(|(_, rate)| *rate).collect(),
            request_headers: plan.request_headers.describe().collect(),
            response_headers: plan.response_headers.describe().collect(),
            error_pages: pages.map(ToString::to_string).collect(),
        }
    }

    fn lines(self) -> Vec<(&'static str, String)> {
        let mut lines = vec![("site", self.site)];
        let mut add = |label, texts: Vec<String>| {
            lines.extend(
                texts.into_iter().filter(|text| !text.is_empty()).map(|text| (label, text)),
            );
        };
        let rule = |Matched { number, name }: &Matched| match name {
            Some(name) => format!("{number}: {name}"),
            None => number.to_string(),
        };
        let none = self.rules.is_empty().then(|| "none applies".to_owned());
        add("rule", self.rules.iter().map(rule).chain(none).collect());
        let rate = |rate: &Rate| {
            let by = if rate.by == RateKey::Client { "for each client" } else { "for the site" };
            format!("{} in {} {by}", rate.requests, rate.per)
        };
        add("rate", self.rates.iter().map(rate).collect());
        match (self.status, self.location) {
            (Some(status), Some(to)) => add("answer", vec![format!("{status} redirect to {to}")]),
            (Some(status), None) => add("answer", vec![format!("{status} denied")]),
            (None, _) => {
                let cache = match (self.cache, self.ttl) {
                    ("origin", _) => "as the origin's headers say".into(),
                    (kind, Some(ttl)) => format!("{kind} {ttl}"),
                    (kind, None) => kind.into(),
                };
                let Timeouts { connect, response, idle } = self.timeouts;
                add("cache", vec![cache]);
                add("cache key", self.cache_key.iter().flat_map(serde_json::to_string).collect());
                add("origin", self.origins);
                add("compress", vec![self.compress.join(", ")]);
                add("max body", vec![self.max_body.to_string()]);
                add(
                    "timeouts",
                    vec![format!("connect {connect}, response {response}, idle {idle}")],
                );
                add("request header", self.request_headers);
            }
        }
        add("response header", self.response_headers);
        add("error pages", vec![self.error_pages.join(", ")]);
        lines
    }
}

fn header(text: &str) -> Result<(HeaderName, HeaderValue), &'static str> {
    let parsed = text.split_once(':').and_then(|(name, value)| {
        Some((name.trim().parse().ok()?, HeaderValue::from_bytes(value.trim().as_bytes()).ok()?))
    });
    parsed.ok_or("write \"Name: value\"")
}
