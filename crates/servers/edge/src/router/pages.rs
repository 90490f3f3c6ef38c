//! A router's `/healthz` and `/metrics`, which take in those of the conclaves that it fronts.

use std::collections::HashMap;
use std::fmt::Write;
use std::net::SocketAddr;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::Shared;
use super::visit::Outcome;
use crate::admin::{HEALTHY, Page, Subject};

const PATIENCE: Duration = Duration::from_secs(3);
/// About 100,000 busy sites.
const LONGEST_PAGE: u64 = 512 << 20;

impl Subject for Shared {
    async fn page(&self, page: Page) -> Result<String, String> {
        let table = self.table();
        match page {
            Page::Health if self.stopping.load(Ordering::Relaxed) => Err("stopping".into()),
            Page::Health => match table.find(None).and_then(|(route, _)| route.admin) {
                Some(admin) => fetch(admin, "/healthz").await,
                None => Ok(HEALTHY.into()),
            },
            Page::Metrics => {
                let admins = table.settings.routes.iter().filter_map(|route| route.admin);
                let pages = join_all(admins.map(|admin| fetch(admin, "/metrics"))).await;
                let silent = pages.iter().filter(|page| page.is_err()).count();
                Ok(self.metrics(table.loads.len(), silent) + &merge(pages.iter().flatten()))
            }
        }
    }
}

impl Shared {
    fn metrics(&self, routes: usize, silent: usize) -> String {
        let head = |name, kind, help| {
            format!("# HELP phoenix_router_{name} {help}\n# TYPE phoenix_router_{name} {kind}\n")
        };
        let mut text = head("connections_total", "counter", "Connections, by what became of them.");
        for (outcome, count) in Outcome::NAMES.iter().zip(&self.outcomes) {
            let count = count.get();
            let _ =
                writeln!(text, "phoenix_router_connections_total{{outcome=\"{outcome}\"}} {count}");
        }
        for (name, help, value) in [
            ("open_connections", "Visitors' open connections.", self.open.get() as usize),
            ("routes", "Routes in effect.", routes),
            ("silent_conclaves", "Conclaves whose metrics are missing from this page.", silent),
        ] {
            let _ = writeln!(text, "{}phoenix_router_{name} {value}", head(name, "gauge", help));
        }
        text
    }
}

/// The body of a 200. Any other body is the error.
async fn fetch(admin: SocketAddr, path: &str) -> Result<String, String> {
    let mut reply = String::new();
    let ask = async {
        let mut socket = TcpStream::connect(admin).await?;
        socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
        socket.take(LONGEST_PAGE).read_to_string(&mut reply).await
    };
    let whole = matches!(tokio::time::timeout(PATIENCE, ask).await, Ok(Ok(_)));
    match reply.split_once("\r\n\r\n").filter(|_| whole) {
        Some((head, body)) if head.split(' ').nth(1) == Some("200") => Ok(body.into()),
        Some((_, body)) => Err(body.trim_end().into()),
        None => Err("the edge's own conclave does not answer".into()),
    }
}

/// Puts each family's samples together, as Prometheus's format requires, and adds up those that
/// several pages have. A site is in one conclave, so only counts of whole edges are added.
fn merge<'a>(pages: impl Iterator<Item = &'a String>) -> String {
    #[derive(Default)]
    struct Family<'a> {
        kind: &'a str,
        samples: Vec<(&'a str, String)>,
    }
    let (mut families, mut places) = (Vec::<(&str, Family<'_>)>::new(), HashMap::new());
    let mut current = 0;
    for line in pages.flat_map(|page| page.lines()) {
        if line.starts_with("# HELP") {
            current = families.iter().position(|(help, _)| *help == line).unwrap_or_else(|| {
                families.push((line, Family::default()));
                families.len() - 1
            });
            continue;
        }
        let (Some((_, family)), Some((series, value))) =
            (families.get_mut(current), line.rsplit_once(' '))
        else {
            continue;
        };
        if line.starts_with('#') {
            family.kind = line;
            continue;
        }
        let place = *places.entry((current, series)).or_insert(family.samples.len());
        match family.samples.get_mut(place) {
            None => family.samples.push((series, value.into())),
            Some(_) if series.contains("_info{") => {}
            Some((_, sum)) => {
                let number = |text: &str| text.parse::<f64>().unwrap_or_default();
                *sum = (number(sum) + number(value)).to_string();
            }
        }
    }
    let mut text = String::new();
    for (help, Family { kind, samples }) in families {
        let _ = writeln!(text, "{help}\n{kind}");
        for (series, value) in samples {
            let _ = writeln!(text, "{series} {value}");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_are_merged_by_family() {
        let page = |sites, samples| {
            format!(
                "# HELP b B.\n# TYPE b gauge\nb_info{{v=\"1\"}} 1\n# HELP s S.\n# TYPE s gauge\n\
                 s {sites}\n# HELP r R.\n# TYPE r counter\n{samples}"
            )
        };
        let pages = [page(1, "r{site=\"a\"} 0.5\n"), page(0, ""), page(2, "r{site=\"b\"} 7\n")];
        assert_eq!(merge(pages.iter()), page(3, "r{site=\"a\"} 0.5\nr{site=\"b\"} 7\n"));
    }
}
