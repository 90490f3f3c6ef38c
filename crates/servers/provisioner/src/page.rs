//! The operator's read-only status page, and `/healthz`.

use std::convert::Infallible;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use clock::Time;
use http::{Method, Request, Response, StatusCode};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use protocol::fleet::{EdgeStatus, FleetStatus};
use protocol::provisioner::Listed;
use protocol::traffic::Traffic;
use tee::{PlatformKind, Sim};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::Provisioner;

const MAX_CONNECTIONS: usize = 32;
const DEADLINE: Duration = Duration::from_secs(10);
const MAX_ROWS: usize = 1000;
const STYLE: &str = "<style>:root{color-scheme:light dark}\
    body{font:15px/1.5 system-ui,sans-serif;max-width:72rem;margin:2rem auto;padding:0 1rem}\
    h2{margin:2rem 0 .25rem;font-size:1.1rem}table{border-collapse:collapse;width:100%}\
    th,td{text-align:left;vertical-align:top;padding:.35rem 1rem .35rem 0;\
    border-bottom:1px solid #8884;overflow-wrap:anywhere}th{font-weight:600;opacity:.7}\
    strong{color:#c2410c}</style>";

impl Provisioner {
    /// Each connection gets one answer.
    pub async fn serve_page(self: Arc<Self>, listener: TcpListener) -> Infallible {
        let mut connections = JoinSet::new();
        loop {
            while connections.len() >= MAX_CONNECTIONS {
                connections.join_next().await;
            }
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(crate::ACCEPT_PAUSE).await;
                continue;
            };
            let this = self.clone();
            let service = service_fn(move |request| this.clone().answer_page(request));
            let connection = http1::Builder::new()
                .keep_alive(false)
                .serve_connection(TokioIo::new(stream), service);
            connections.spawn(tokio::time::timeout(DEADLINE, connection));
        }
    }

    async fn answer_page(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> http::Result<Response<Full<Bytes>>> {
        let current = *self.current.borrow();
        let (status, kind, body) = match (request.method(), request.uri().path()) {
            (&Method::GET | &Method::HEAD, "/healthz") if current => {
                (StatusCode::OK, "plain", "ok\n".into())
            }
            (&Method::GET | &Method::HEAD, "/healthz") => {
                (StatusCode::SERVICE_UNAVAILABLE, "plain", "cut off from the store\n".into())
            }
            (&Method::GET | &Method::HEAD, "/") => match self.survey_all().await {
                Ok((fleet, replicas)) => {
                    (StatusCode::OK, "html", render(&fleet, replicas, self.clock.now()))
                }
                Err(cause) => (StatusCode::INTERNAL_SERVER_ERROR, "plain", cause),
            },
            _ => (
                StatusCode::NOT_FOUND,
                "plain",
                "this listener has GET / and GET /healthz\n".into(),
            ),
        };
        Response::builder()
            .status(status)
            .header("content-type", format!("text/{kind}; charset=utf-8"))
            .header("content-security-policy", "default-src 'none'; style-src 'unsafe-inline'")
            .header("x-content-type-options", "nosniff")
            .header("cache-control", "no-store")
            .body(body.into())
    }
}

fn render(fleet: &FleetStatus, replicas: usize, now: Time) -> String {
    let mut page = format!(
        "<!doctype html><html lang=en><meta charset=utf-8><meta http-equiv=refresh content=10>\
         <meta name=viewport content='width=device-width'><title>Phoenix fleet</title>{STYLE}\
         <h1>Phoenix fleet</h1><p>At {now}, after change {}. Replicas that answered: \
         {replicas}. Each counts its edges' traffic from its own start.</p>",
        fleet.change
    );
    if !fleet.current {
        page +=
            "<p><strong>This replica is cut off from its store, and leases nothing.</strong></p>";
    }
    if fleet.edges.iter().any(|it| it.edge.platform == PlatformKind::Sim) {
        page += &format!("<p><strong>{}</strong></p>", escaped(Sim::WARNING));
    }
    let or_none = |time: Option<Time>| time.map_or("-".into(), |time| time.to_string());
    let edge = |it: &EdgeStatus| {
        let build = format!("{} {:.16}", it.edge.platform, it.edge.identity);
        let (name, labels, sites) =
            (it.edge.name.clone(), it.edge.labels.join(" "), it.sites.to_string());
        [
            name,
            it.state().into(),
            labels,
            build,
            or_none(it.audited),
            sites,
            or_none(it.first_lease_end),
        ]
    };
    let heads =
        ["Name", "State", "Labels", "Attested as", "Last audit", "Sites", "First lease to end"];
    page += &table("Edges", heads, fleet.edges.iter().map(edge));
    let domains =
        |it: &Listed| it.summary.as_ref().map_or("locked".into(), |it| words(&it.domains));
    let mut busy: Vec<_> =
        fleet.sites.iter().filter_map(|site| Some((site, *fleet.traffic.get(&site.id)?))).collect();
    busy.sort_by_key(|(_, traffic)| std::cmp::Reverse(traffic.requests));
    let traffic = |(site, it): (&Listed, Traffic)| {
        let hits = (u128::from(it.hits) * 100).checked_div(it.requests.into());
        [
            domains(site),
            it.requests.to_string(),
            hits.map_or("-".into(), |share| format!("{share}%")),
            it.errors.to_string(),
            volume(it.sent_bytes),
            volume(it.received_bytes),
        ]
    };
    let heads = ["Domains", "Requests", "From the cache", "Status 5xx", "Sent", "Received"];
    page += &table("Traffic", heads, busy.into_iter().map(traffic));
    let site = |it: &Listed| {
        let expiry = it.summary.iter().flat_map(|it| &it.certificates).map(|it| it.expires).min();
        [
            domains(it),
            it.id.to_string(),
            format!("{:.24}", it.owner.to_string()),
            it.version.to_string(),
            or_none(expiry),
        ]
    };
    page += &table(
        "Sites",
        ["Domains", "Id", "Owner", "Version", "Certificate until"],
        fleet.sites.iter().map(site),
    );
    let owners = fleet.owners.iter().map(|(key, it)| {
        let placed = if it.labels.is_empty() { "every edge".into() } else { words(&it.labels) };
        [key.to_string(), words(&it.domains), placed]
    });
    page += &table("Owners", ["Id", "Granted", "Placed on"], owners);
    page + &table("Revocations", ["Revoked"], fleet.revocations.iter().map(|it| [it.to_string()]))
}

/// Every cell is escaped here, so no caller can forget to.
fn table<const N: usize>(
    title: &str,
    heads: [&str; N],
    rows: impl ExactSizeIterator<Item = [String; N]>,
) -> String {
    let count = rows.len();
    if count == 0 {
        return format!("<h2>{title}</h2><p>None.</p>");
    }
    let row = |cells: [String; N]| {
        format!("<tr>{}", cells.map(|cell| format!("<td>{}", escaped(&cell))).concat())
    };
    let (heads, rows) =
        (heads.map(|head| format!("<th>{head}")).concat(), rows.take(MAX_ROWS).map(row));
    let cut = if count > MAX_ROWS {
        "<p>There are more; <code>phoenix fleet status --json</code> has all.</p>"
    } else {
        ""
    };
    format!("<h2>{title} ({count})</h2><table><tr>{heads}{}</table>{cut}", rows.collect::<String>())
}

/// To one decimal place, rounded down.
fn volume(bytes: u64) -> String {
    match bytes.checked_ilog(1024).unwrap_or(0) {
        0 => format!("{bytes} B"),
        power => {
            let tenths = u128::from(bytes) * 10 / 1024u128.pow(power);
            let unit = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize - 1];
            format!("{}.{} {unit}", tenths / 10, tenths % 10)
        }
    }
}

fn words(items: &[impl Display]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_bytes_has_a_unit() {
        let shown = [0, 1023, 1536, 5 << 30, u64::MAX].map(volume);
        assert_eq!(shown, ["0 B", "1023 B", "1.5 KiB", "5.0 GiB", "15.9 EiB"]);
    }

    #[test]
    fn a_cell_stays_text() {
        let html = table("T", ["H"], [["<script>&".to_owned()]].into_iter());
        assert!(html.contains("<td>&lt;script&gt;&amp;</table>"), "{html}");
    }
}
