//! `phoenix site logs`.

use std::collections::HashMap;
use std::io::{self, Write};
use std::time::Duration;

use journal::{Fault, Reader};
use notation::Domain;
use owner::Link;
use protocol::provisioner::{LogKind, LogPage, ReadLog};
use secret::PublicKey;
use site::SiteId;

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
    /// Print each release of the site's keys to an edge, in place of requests
    #[arg(long)]
    releases: bool,
    /// The lines are JSON in any case
    #[arg(long)]
    json: bool,
}

/// Each replica keeps what its own edges sent, so a stream may go on at another.
struct Printer {
    site: SiteId,
    kind: LogKind,
    reader: Reader,
    /// Where to go on at each replica.
    next: HashMap<Option<PublicKey>, u64>,
    trimmed: bool,
    faults: usize,
}

const PAUSE: Duration = Duration::from_millis(250);

/// Each fault is logged where it occurs, and makes the exit status 1.
pub(super) async fn run(arguments: Arguments, state: &State) -> Result<(), Failure> {
    let session = state.session().await?;
    let site = session.link().find(&arguments.domain).await?;
    let kind = if arguments.releases { LogKind::Releases } else { LogKind::Requests };
    if !arguments.releases && !session.fetch(site).await?.content.access_log {
        log("requests are not logged, because the site does not have `access_log = true`");
    }
    let reader = session.log_reader(site, kind).await?;
    let mut printer =
        Printer { site, kind, reader, next: HashMap::new(), trimmed: false, faults: 0 };
    let mut replicas = session.link().replicas().await?;
    loop {
        let pages = match printer.read(&replicas, arguments.follow).await {
            Err(error) if arguments.follow => {
                log(format!("{error}; trying again"));
                replicas = reconnect(state).await;
                continue;
            }
            pages => pages?,
        };
        match (pages.is_empty(), arguments.follow) {
            (true, true) => tokio::time::sleep(PAUSE).await,
            (true, false) if printer.faults > 0 => {
                return Err(Failure::new("the log is not whole"));
            }
            (true, false) => return Ok(()),
            (false, _) => match printer.print(pages) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
                printed => printed?,
            },
        }
    }
}

impl Printer {
    /// The next page of each replica that has one.
    async fn read(&mut self, replicas: &[Link], follow: bool) -> Result<Vec<LogPage>, Failure> {
        let (mut pages, mut next) = (Vec::new(), self.next.clone());
        for replica in replicas {
            let from = next.entry(replica.identity()).or_default();
            let wait = follow && replicas.len() == 1;
            let page = replica
                .call(&ReadLog { site: self.site, kind: self.kind, from: *from, wait })
                .await?;
            if std::mem::replace(from, page.next) != page.next {
                pages.push(page);
            }
        }
        self.next = next;
        Ok(pages)
    }

    fn print(&mut self, pages: Vec<LogPage>) -> io::Result<()> {
        if pages.iter().any(|page| page.trimmed) {
            log("older lines are no longer kept");
            self.trimmed = true;
        }
        for block in self.reader.interleave(pages.into_iter().map(|page| page.blocks)) {
            let opened = self.reader.open(&block);
            for fault in opened.faults {
                if !(self.trimmed && matches!(fault, Fault::LateStart(_))) {
                    log(fault);
                    self.faults += 1;
                }
            }
            io::stdout().write_all(&opened.lines)?;
        }
        Ok(())
    }
}

/// It reads the state folder each time, since a new `up` may have another address and policy.
async fn reconnect(state: &State) -> Vec<Link> {
    loop {
        tokio::time::sleep(4 * PAUSE).await;
        if let Ok(session) = state.session().await
            && let Ok(replicas) = session.link().replicas().await
        {
            return replicas;
        }
    }
}
