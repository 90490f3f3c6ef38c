//! One handle's calls. One that the library would never make ends its connection.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use channel::{Line, LinkError};
use rustix::event::{PollFd, PollFlags, poll};
use segment::protocol::{Change, FORMAT, MOST_PAGES, Opened, Reply, Request, SEAL, Ticket, Turn};
use segment::{Error, Form, PAGE};

use crate::shared::Shared;
use crate::table::Table;

struct Session<'a> {
    shared: &'a Shared,
    place: u32,
    holding: Option<Holding>,
}

struct Holding {
    /// If the server queued for the handle.
    ticket: Option<Ticket>,
    staged: BTreeMap<usize, Vec<u8>>,
}

const TIME_TO_OPEN: Duration = Duration::from_secs(30);

pub(crate) fn run(table: &Table, mut line: Line) -> Result<(), LinkError> {
    line.reply(&FORMAT.encode(&Reply::Done))?;
    let Request::Open(open) = FORMAT.decode(&line.receive(Some(TIME_TO_OPEN))?)? else {
        return Ok(());
    };
    if let Some(process) = line.take_enclosed().pop() {
        line.watch(process);
    }
    let hold = match table.open(open) {
        Ok(hold) => hold,
        Err(refusal) => return line.reply(&FORMAT.encode(&Reply::Refused(refusal))),
    };
    let (shared, place) = (&*hold.shared, hold.place);
    let opened = Opened { id: shared.id, key: shared.key.clone(), place, writer: hold.writer };
    line.send_with(&FORMAT.encode(&Reply::Opened(opened)), &shared.on_the_host())?;

    let end = Session { shared, place, holding: None }.answer_all(&mut line);
    if matches!(end, Err(LinkError::Closed)) {
        // The lock ends with its process. The segment lasts while a child has the connection.
        shared.bury(place);
        _ = rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&line, PollFlags::RDHUP)], None));
    }
    end
}

impl Session<'_> {
    fn answer_all(mut self, line: &mut Line) -> Result<(), LinkError> {
        loop {
            let request = FORMAT.decode(&line.receive(None)?)?;
            let Some(reply) = self.answer(request, line)? else { return Ok(()) };
            line.reply(&FORMAT.encode(&reply))?;
        }
    }

    fn answer(&mut self, request: Request, line: &Line) -> Result<Option<Reply>, LinkError> {
        let (shared, pages) = (self.shared, self.shared.size.div_ceil(PAGE));
        Ok(Some(match (request, shared.form, &mut self.holding) {
            (Request::Lock { turn: Turn::Claimed(number), since }, Form::Vericrypt, None) => {
                self.lock(number, None, since)
            }
            (Request::Lock { turn: Turn::Awaited(wait), since }, Form::VericryptBasic, None) => {
                let deadline = wait.and_then(|wait| Instant::now().checked_add(wait));
                match shared.tickets.acquire(self.place, deadline, || line.peer_is_gone()) {
                    Ok(ticket) => self.lock(ticket.number, Some(ticket), since),
                    Err(Error::TimedOut) => Reply::TimedOut,
                    Err(Error::Lost) => return Err(LinkError::Closed),
                    Err(_) => Reply::OutOfTurn,
                }
            }
            (Request::Changes { since }, _, Some(_)) => shared.changes(since),
            (Request::Read { first, count }, Form::VericryptBasic, Some(_))
                if count <= MOST_PAGES && first.saturating_add(count) <= pages =>
            {
                Reply::Pages(shared.read(first, count))
            }
            (Request::Write { changes, unlock }, form, Some(holding)) => {
                let length = if form == Form::Vericrypt { SEAL } else { PAGE };
                if changes.iter().any(|Change(page, it)| *page >= pages || it.len() != length) {
                    return Ok(None);
                }
                holding.staged.extend(changes.into_iter().map(|Change(page, it)| (page, it)));
                self.holding.take_if(|_| unlock).map_or(Reply::Done, |it| self.unlock(it))
            }
            _ => return Ok(None),
        }))
    }

    fn lock(&mut self, number: u32, ticket: Option<Ticket>, since: u64) -> Reply {
        if !self.shared.admit(self.place, number) {
            ticket.into_iter().for_each(|ticket| self.shared.tickets.release(ticket));
            return Reply::OutOfTurn;
        }
        self.holding = Some(Holding { ticket, staged: BTreeMap::new() });
        self.shared.changes(since)
    }

    fn unlock(&self, Holding { ticket, staged }: Holding) -> Reply {
        let version = self.shared.publish(staged);
        ticket.into_iter().for_each(|ticket| self.shared.tickets.release(ticket));
        Reply::Unlocked { version }
    }
}
