//! `phoenix site logs`.

use std::io::{self, Write};
use std::time::Duration;

use journal::Fault;
use notation::Domain;
use owner::Session;

use crate::failure::Failure;
use crate::output::log;
use crate::state::State;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// Any domain of the site
    domain: Domain,
    /// Go on printing lines as they come
    #[arg(long, short)]
    follow: bool,
    /// The lines are JSON in any case
    #[arg(long)]
    json: bool,
}

const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Each fault is logged where it occurs, and makes the exit status 1.
pub(super) async fn run(arguments: Arguments, state: &State) -> Result<(), Failure> {
    let mut session = state.session().await?;
    let site = session.link().find(&arguments.domain).await?;
    let content = &session.fetch(site).await?.content;
    if !content.access_log {
        log("requests are not logged, because the site does not have `access_log = true`");
    }
    let (mut reader, mut from, mut trimmed, mut faults) = (session.log_reader(site), 0, false, 0);
    loop {
        let page = match session.read_log(site, from, arguments.follow).await {
            Err(error) if arguments.follow => {
                log(format!("{error}; trying again"));
                session = reconnect(state).await;
                continue;
            }
            page => page?,
        };
        if page.trimmed {
            log("older lines are no longer kept");
            trimmed = true;
        }
        for block in &page.blocks {
            let opened = reader.open(block);
            for fault in opened.faults {
                if !(trimmed && matches!(fault, Fault::LateStart(_))) {
                    log(fault);
                    faults += 1;
                }
            }
            match io::stdout().write_all(&opened.lines) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
                written => written?,
            }
        }
        if page.next == from && !arguments.follow {
            return if faults == 0 { Ok(()) } else { Err(Failure::new("the log is not whole")) };
        }
        from = page.next;
    }
}

/// It reads the state folder each time, since a new `up` may have another address and policy.
async fn reconnect(state: &State) -> Session {
    loop {
        tokio::time::sleep(RETRY_PAUSE).await;
        if let Ok(session) = state.session().await {
            return session;
        }
    }
}
