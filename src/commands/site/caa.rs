//! `phoenix site caa`: the records that keep the operator from getting a certificate (RFC 8657).

use std::time::Duration;

use notation::{Domain, printable};
use owner::Session;
use serde::Serialize;
use site::SiteId;
use site::acme::Status;

use crate::failure::Failure;
use crate::output::{print, print_json};
use crate::state::State;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// One of the site's domains
    domain: Domain,
    /// The CA's name in CAA records [default: the first that its directory lists]
    #[arg(long, value_name = "NAME")]
    issuer: Option<Domain>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Record {
    name: String,
    flags: u8,
    tag: &'static str,
    value: String,
}

/// Right after a push the account is still being made.
const POLL: Duration = Duration::from_millis(250);
const POLLS: usize = 120;

pub(crate) async fn run(arguments: Arguments, state: &State) -> Result<(), Failure> {
    let session = state.session().await?;
    let id = session.link().find(&arguments.domain).await?;
    let (account, status) = account(&session, id).await?;
    let listed = || status.caa_identities.first()?.parse().ok();
    let issuer = arguments.issuer.or_else(listed).ok_or_else(|| {
        Failure::new("the CA's directory does not say its name for CAA; give it with --issuer")
    })?;
    // RFC 8659, 4.2, and nothing that would end the quotes of a zone file.
    if !account.bytes().all(|byte| byte.is_ascii_graphic() && !b";\"\\".contains(&byte)) {
        return Err(Failure::new("the account's URL cannot be written in a CAA record"));
    }
    let value = format!("{issuer}; accounturi={account}");
    let mut records: Vec<Record> = Vec::new();
    for domain in session.fetch(id).await?.content.domains.iter().filter(|it| it.ip().is_none()) {
        // With no `issuewild` beside it, `issue` governs wildcards too.
        let name = format!("{}.", domain.wildcard_parent().unwrap_or(domain.as_str()));
        if records.iter().all(|record| record.name != name) {
            records.push(Record { name, flags: 0, tag: "issue", value: value.clone() });
        }
    }
    if arguments.json {
        return print_json(&serde_json::json!({ "account": account, "records": records }));
    }
    for Record { name, flags, tag, value } in records {
        print(format!("{name} IN CAA {flags} {tag} \"{value}\""));
    }
    Ok(())
}

async fn account(session: &Session, id: SiteId) -> Result<(String, Status), Failure> {
    let mut cause = "the CA has not answered".to_owned();
    for _ in 0..POLLS {
        let status = session.link().call(&protocol::provisioner::Status(id)).await?.acme;
        let mut status = status.ok_or_else(|| Failure::new("the site has no `acme`"))?;
        if let Some(account) = status.account.take() {
            return Ok((account, status));
        }
        if let Some(failure) = status.failure.filter(|_| !status.working) {
            cause = printable(&failure.cause);
            break;
        }
        tokio::time::sleep(POLL).await;
    }
    Err(Failure::new(format!("there is no account at the CA yet: {cause}")))
}
