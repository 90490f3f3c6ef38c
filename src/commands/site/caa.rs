//! `phoenix site caa`: the records that keep the operator from getting a certificate (RFC 8657).

use std::time::Duration;

use notation::{Domain, printable};
use owner::Session;
use protocol::provisioner::SiteStatus;
use serde::Serialize;
use serde_json::json;
use site::SiteId;
use site::acme::Status;

use crate::failure::Failure;
use crate::output::{log, print, print_json};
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
    let (account, status) = account(&session, id, |status| status.acme).await?;
    let group = group_account(&session, id).await?;
    let listed = || status.caa_identities.first()?.parse().ok();
    let issuer = arguments.issuer.or_else(listed).ok_or_else(|| {
        Failure::new("the CA's directory does not say its name for CAA; give it with --issuer")
    })?;
    // RFC 8659, 4.2, and nothing that would end the quotes of a zone file.
    let accounts: Vec<&String> = [&account].into_iter().chain(&group).collect();
    let is_plain = |byte: u8| byte.is_ascii_graphic() && !b";\"\\".contains(&byte);
    if !accounts.iter().all(|url| url.bytes().all(is_plain)) {
        return Err(Failure::new("the account's URL cannot be written in a CAA record"));
    }
    let mut records: Vec<Record> = Vec::new();
    for domain in session.fetch(id).await?.content.domains.iter().filter(|it| it.ip().is_none()) {
        // With no `issuewild` beside it, `issue` governs wildcards too.
        let name = format!("{}.", domain.wildcard_parent().unwrap_or(domain.as_str()));
        if records.iter().all(|record| record.name != name) {
            records.extend(accounts.iter().map(|url| {
                let value = format!("{issuer}; accounturi={url}");
                Record { name: name.clone(), flags: 0, tag: "issue", value }
            }));
        }
    }
    if arguments.json {
        let all = json!({ "account": account, "group_account": group, "records": records });
        return print_json(&all);
    }
    for Record { name, flags, tag, value } in records {
        print(format!("{name} IN CAA {flags} {tag} \"{value}\""));
    }
    Ok(())
}

/// It exists once all owners have signed the list.
async fn group_account(session: &Session, id: SiteId) -> Result<Option<String>, Failure> {
    match session.link().call(&protocol::provisioner::Status(id)).await?.shared {
        None => Ok(None),
        Some(shared) if shared.certificate.is_none() => {
            log(format!("the shared certificate {shared}; run this again then, for its account"));
            Ok(None)
        }
        Some(_) => Ok(Some(account(session, id, |it| it.shared?.certificate).await?.0)),
    }
}

async fn account(
    session: &Session,
    id: SiteId,
    which: fn(SiteStatus) -> Option<Status>,
) -> Result<(String, Status), Failure> {
    let mut cause = "the CA has not answered".to_owned();
    for _ in 0..POLLS {
        let status = which(session.link().call(&protocol::provisioner::Status(id)).await?);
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
