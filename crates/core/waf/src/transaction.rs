//! One request's way through the five phases.

use std::fmt;
use std::sync::Arc;

use crate::body::{self, Fault, Processor, Reader};
use crate::evaluate::{Evaluator, Progress};
use crate::fields::Fields;
use crate::firewall::Firewall;
use crate::meter::{Exhausted, Meter, Shelf};
use crate::report::{Block, Match};
use crate::request::{self, Request};
use crate::rule::{Engine, Phase, Settings};
use crate::variable::Source;

/// Well under a millisecond, like a TLS handshake.
const BRIEF_WORK: usize = 200_000;
/// A transaction may take the lesser of two allowances, each a base and so much for each byte.
const WORK: [(usize, usize); 2] = [(64_000_000, 1000), (1_000_000_000, 50)];
const TOO_COSTLY: &str = "inspecting this takes more work than the firewall's limit";

/// Give it each part of the exchange, and after each [`run`](Self::run) the phase that goes with
/// it. [`Phase::Logging`] may follow at any point.
#[derive(Clone)]
pub struct Transaction {
    firewall: Arc<Firewall>,
    fields: Fields,
    progress: Progress,
    matches: Vec<Match>,
    content_type: Vec<u8>,
    /// The first reason why the rules will not see all of the request.
    fault: Option<Fault>,
    response_is_inspected: bool,
    response_is_too_large: bool,
    last_phase: Option<Phase>,
    input_bytes: usize,
    work: usize,
}

/// How much of a body the rules want.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BodyLimit {
    pub bytes: usize,
    /// Whether a longer body is refused, so that there is no point in reading it.
    pub refuses_more: bool,
}

/// The phase needs more work than a thread that serves others should give it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unfinished;

impl Transaction {
    /// `headers` gives the names and values, each time that it is called.
    pub fn new<'h, H: Iterator<Item = (&'h [u8], &'h [u8])>>(
        firewall: Arc<Firewall>,
        request: &Request<'_>,
        headers: impl Fn() -> H,
    ) -> Self {
        let program = &firewall.rules.program;
        let mut fields = Fields::new(program.sources);
        let mut progress = Progress::new(&firewall);
        let fault = request.store(&mut fields, &program.settings).err();
        let content_type = headers().find(|(name, _)| name.eq_ignore_ascii_case(b"content-type"));
        let content_type = content_type.map(|(_, value)| value.to_vec()).unwrap_or_default();
        progress.processor = Processor::for_type(&content_type, &program.settings);
        request::store_headers(&mut fields, headers);
        Self {
            input_bytes: fields.text.len(),
            firewall,
            fields,
            progress,
            matches: Vec::new(),
            content_type,
            fault,
            response_is_inspected: false,
            response_is_too_large: false,
            last_phase: None,
            work: 0,
        }
    }

    /// Ask after the first phase. `None` if the body may stream past unread.
    pub fn request_body_limit(&self) -> Option<BodyLimit> {
        let (settings, wanted) = (self.settings(), self.fields.wanted);
        let is_parsed = self.progress.processor.is_some() && wanted.has_any(body::PARSED);
        let is_read =
            is_parsed || wanted.has_any(&[Source::Body, Source::BodyLength, Source::BodyTooLarge]);
        let has_no_files =
            self.progress.processor.is_some_and(|processor| processor != Processor::Multipart);
        let bytes = settings.body_limit.min(if has_no_files {
            settings.no_files_limit
        } else {
            usize::MAX
        });
        let limit =
            BodyLimit { bytes, refuses_more: settings.refuse_large_request && self.is_enforcing() };
        (is_read && self.progress.request_body && self.is_active(Phase::RequestBody))
            .then_some(limit)
    }

    /// `is_whole` is false if more follows. Parsing takes time in proportion to the body.
    pub fn set_request_body(&mut self, body: &[u8], is_whole: bool) {
        let Some(limit) = self.request_body_limit() else { return };
        let is_whole = is_whole && body.len() <= limit.bytes;
        let body = &body[..body.len().min(limit.bytes)];
        let mut fault = None;
        if !body.is_empty() && (is_whole || !limit.refuses_more) {
            self.input_bytes += body.len();
            self.fields.set(Source::Body, body);
            self.fields.set_shown(Source::BodyLength, body.len());
            if let Some(processor) =
                self.progress.processor.filter(|_| self.fields.wanted.has_any(body::PARSED))
            {
                let mut reader = Reader {
                    fields: &mut self.fields,
                    settings: &self.firewall.rules.program.settings,
                };
                fault = reader.body(processor, &self.content_type, body).err();
                reader.sum_up_arguments();
            }
        }
        if let Some(error) =
            fault.filter(|fault| !matches!(fault, Fault::Ambiguous | Fault::TooLarge))
        {
            self.fields.set_flag(Source::BodyError, true);
            self.fields.set(Source::BodyErrorMessage, error.reason().as_bytes());
        }
        // That a body which was cut short does not parse is no news.
        let only_cut = matches!(fault, None | Some(Fault::Malformed(_)));
        let fault = if !is_whole && only_cut { Some(Fault::TooLarge) } else { fault };
        self.fields.set_flag(Source::BodyTooLarge, !is_whole || fault == Some(Fault::TooLarge));
        self.fault = fault.filter(|_| !is_whole && limit.refuses_more).or(self.fault).or(fault);
    }

    /// Whether any rule would run in the two response phases.
    pub fn wants_response(&self) -> bool {
        let has_rules = |phase| {
            self.is_active(phase) && !self.firewall.rules.program.phases[phase as usize].is_empty()
        };
        has_rules(Phase::ResponseHeaders) || has_rules(Phase::ResponseBody)
    }

    pub fn set_response<'h>(
        &mut self,
        status: u16,
        headers: impl Iterator<Item = (&'h [u8], &'h [u8])>,
    ) {
        let before = self.fields.text.len();
        let mut content_type = None;
        for (name, value) in headers {
            content_type =
                content_type.or(name.eq_ignore_ascii_case(b"content-type").then_some(value));
            if self.fields.wanted.has(Source::ResponseHeaders) {
                self.fields.add_pair(Source::ResponseHeaders, name, value);
            }
        }
        let content_type = body::essence(content_type.unwrap_or_default());
        self.fields.set(Source::ResponseType, content_type);
        self.fields.set_shown(Source::Status, status);
        let is_listed = |listed: &String| listed.as_bytes().eq_ignore_ascii_case(content_type);
        // An event stream has no end to wait for.
        self.response_is_inspected = self.settings().response_types.iter().any(is_listed)
            && !content_type.eq_ignore_ascii_case(b"text/event-stream")
            && status != 101;
        self.input_bytes += self.fields.text.len() - before;
    }

    /// Ask after the third phase. `None` if the body may stream past unread.
    pub fn response_body_limit(&self) -> Option<BodyLimit> {
        let settings = self.settings();
        let is_read = self.fields.wanted.has_any(&[
            Source::ResponseBody,
            Source::ResponseLength,
            Source::ResponseTooLarge,
        ]);
        let limit = BodyLimit {
            bytes: settings.response_limit,
            refuses_more: settings.refuse_large_response && self.is_enforcing(),
        };
        let is_on = self.progress.response_body
            && self.response_is_inspected
            && self.is_active(Phase::ResponseBody);
        (is_read && is_on).then_some(limit)
    }

    pub fn set_response_body(&mut self, body: &[u8], is_whole: bool) {
        let Some(limit) = self.response_body_limit() else { return };
        let is_whole = is_whole && body.len() <= limit.bytes;
        let body = &body[..body.len().min(limit.bytes)];
        self.input_bytes += body.len();
        self.fields.set(Source::ResponseBody, body);
        self.fields.set_shown(Source::ResponseLength, body.len());
        self.fields.set_flag(Source::ResponseTooLarge, !is_whole);
        self.response_is_too_large = !is_whole && limit.refuses_more;
    }

    /// Runs a phase to its end, or to the limit on work. That can take seconds for a large body.
    pub fn run(&mut self, phase: Phase) -> Option<Block> {
        self.prepare(phase);
        let allowance = self.allowance();
        self.evaluate(phase, allowance, Shelf::Common).unwrap_or_else(|Exhausted| {
            self.work = usize::MAX;
            self.progress.on_plan = false;
            let block =
                self.refuse(phase, if phase <= Phase::RequestBody { 422 } else { 502 }, TOO_COSTLY);
            // No later phase could run either.
            self.progress.engine = Engine::Off;
            block
        })
    }

    /// Like [`run`](Self::run), but gives up in under a millisecond, and then changes nothing.
    pub fn run_briefly(&mut self, phase: Phase) -> Result<Option<Block>, Unfinished> {
        self.prepare(phase);
        let before =
            (self.progress.clone(), self.fields.text.len(), self.matches.len(), self.last_phase);
        self.evaluate(phase, self.allowance().min(BRIEF_WORK), Shelf::Own).map_err(|Exhausted| {
            (self.progress, self.last_phase) = (before.0, before.3);
            self.fields.text.truncate(before.1);
            self.matches.truncate(before.2);
            Unfinished
        })
    }

    /// What has matched since the last call.
    pub fn take_matches(&mut self) -> Vec<Match> {
        std::mem::take(&mut self.matches)
    }

    fn evaluate(
        &mut self,
        phase: Phase,
        allowance: usize,
        shelf: Shelf,
    ) -> Result<Option<Block>, Exhausted> {
        let in_order = match self.last_phase.replace(phase) {
            None => phase == Phase::RequestHeaders,
            Some(last) => {
                last as u8 + 1 == phase as u8
                    || phase == Phase::Logging && last >= Phase::RequestBody
            }
        };
        self.progress.on_plan &= in_order;
        if !self.is_active(phase) {
            return Ok(None);
        }
        if let Some(block) = self.before_rules(phase) {
            return Ok(Some(block));
        }
        let mut block = None;
        if !self.firewall.rules.program.phases[phase as usize].is_empty() {
            let meter = Meter::new(&self.firewall.rules.caches, allowance).using(shelf);
            let mut evaluator = Evaluator::new(
                &self.firewall,
                &mut self.fields,
                &mut self.progress,
                &mut self.matches,
                meter,
            );
            block = evaluator.phase(phase)?;
            self.work += allowance - evaluator.meter.left();
        }
        Ok(block.or_else(|| self.after_rules(phase)))
    }

    /// Sets what rules may ask about the body, if no body has.
    fn prepare(&mut self, phase: Phase) {
        if phase != Phase::RequestBody {
            return;
        }
        // ModSecurity judges a multipart type even when no body follows.
        if self.progress.processor == Some(Processor::Multipart)
            && !self.content_type.contains(&b'=')
            && self.progress.request_body
        {
            self.fields.set_flag(Source::BodyError, true);
            self.fields.set_flag(Source::StrictError, true);
        }
        for source in [Source::BodyError, Source::BodyTooLarge] {
            if self.fields.of(source).len() == 0 {
                self.fields.set_flag(source, false);
            }
        }
    }

    fn before_rules(&mut self, phase: Phase) -> Option<Block> {
        match phase {
            Phase::RequestBody => {
                let refuses = self.settings().refuse_large_request;
                let fault = self
                    .fault
                    .filter(|fault| *fault == Fault::TooLarge && refuses && self.is_enforcing())?;
                self.refuse(phase, fault.status(), fault.reason())
            }
            Phase::ResponseBody if self.response_is_too_large => {
                self.refuse(phase, 502, "the response is larger than the firewall's limit")
            }
            _ => None,
        }
    }

    /// What the rules could not see does not pass, unless they are the ones to judge that.
    fn after_rules(&mut self, phase: Phase) -> Option<Block> {
        let fault = self.fault.filter(|_| phase == Phase::RequestBody && self.is_active(phase))?;
        let is_owners_choice = match fault {
            Fault::Malformed(_) => self.fields.wanted.has(Source::BodyError),
            Fault::Ambiguous => self.fields.wanted.has(Source::StrictError),
            Fault::TooLarge => !self.settings().refuse_large_request,
            Fault::TooManyArguments | Fault::TooDeep => false,
        };
        if is_owners_choice { None } else { self.refuse(phase, fault.status(), fault.reason()) }
    }

    fn refuse(&mut self, phase: Phase, status: u16, reason: &'static str) -> Option<Block> {
        let blocks = self.is_enforcing() && phase != Phase::Logging;
        self.matches.push(Match::of_limit(phase as u8 + 1, reason, blocks));
        self.progress.on_plan &= !blocks;
        blocks.then_some(Block { status, location: None, reason: Some(reason) })
    }

    fn allowance(&self) -> usize {
        let [small, large] = WORK.map(|(base, a_byte)| base + a_byte * self.input_bytes);
        small.min(large).saturating_sub(self.work)
    }

    fn is_active(&self, phase: Phase) -> bool {
        self.progress.engine != Engine::Off && self.progress.allowed < Some(phase)
    }

    fn is_enforcing(&self) -> bool {
        self.progress.engine == Engine::On
    }

    fn settings(&self) -> &Settings {
        &self.firewall.rules.program.settings
    }
}

#[cfg(test)]
impl Transaction {
    pub(crate) fn go_rule_by_rule(&mut self) {
        self.progress.on_plan = false;
    }

    pub(crate) fn matches(&self) -> &[Match] {
        &self.matches
    }

    pub(crate) fn work(&self) -> usize {
        self.work
    }

    /// Each key of `TX` that is set, with its value.
    pub(crate) fn variables(&self) -> Vec<(Vec<u8>, Vec<u8>)> {
        let slots = self.firewall.rules.program.slots.iter().zip(&self.progress.slots);
        let slots = slots.filter_map(|(name, value)| Some((name.to_vec(), (*value)?)));
        let computed =
            self.progress.computed.iter().map(|(name, (_, value))| (name.clone(), *value));
        slots.chain(computed).map(|(name, value)| (name, self.fields.get(value).into())).collect()
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").field("last_phase", &self.last_phase).finish_non_exhaustive()
    }
}
