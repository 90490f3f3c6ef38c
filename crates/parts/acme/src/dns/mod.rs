//! Publishes and withdraws the TXT records of DNS-01.

mod update;

use http::Request;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use secret::Secret;
use serde_json::json;
use site::OriginUrl;
use site::acme::{Acme, Dns, DnsProvider};
pub use update::check_update_reply;
use update::{Tsig, Update};

use crate::Outside;
use crate::error::Error;
use crate::https::Https;

/// A domain and its wildcard share a name, so a record is added beside others and never over them.
pub(crate) struct Txt {
    /// With no final dot.
    pub(crate) name: String,
    pub(crate) value: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Action {
    Present,
    CleanUp,
}

pub(crate) async fn change(
    acme: &Acme,
    key: &Secret,
    action: Action,
    record: &Txt,
    outside: &Outside,
) -> Result<(), Error> {
    let changed = match &acme.dns.as_ref().ok_or("the site has no `dns`")?.provider {
        DnsProvider::Webhook(url) => {
            call_webhook(&Https::new(&acme.ca, outside), url, key, action, record).await
        }
        DnsProvider::Update { server, zones, key_name, algorithm } => {
            let zone = Dns::zone_of(zones, &record.name).ok_or("no zone holds the record")?;
            let tsig = Tsig::new(key_name, *algorithm, key)?;
            Update::new(zone, action, record, tsig, outside.clock.now())?
                .send(server, outside)
                .await
        }
    };
    changed.map_err(|cause| format!("cannot change the record {}: {cause}", record.name).into())
}

async fn call_webhook(
    https: &Https,
    url: &OriginUrl,
    token: &Secret,
    action: Action,
    Txt { name, value }: &Txt,
) -> Result<(), Error> {
    let path = if action == Action::Present { "present" } else { "cleanup" };
    let request = Request::post(format!("{url}/{path}"))
        .header(AUTHORIZATION, [b"Bearer ", token.expose()].concat())
        .header(CONTENT_TYPE, "application/json");
    let body = json!({ "fqdn": format!("{name}."), "value": value }).to_string();
    match https.send(request, body).await?.status() {
        status if status.is_success() => Ok(()),
        status => Err(format!("the webhook answers {status}").into()),
    }
}
