//! Matches what no automaton can: look-around, atomic groups and back-references, all of which
//! Core Rule Set 3.3 uses.
//!
//! It sees only values that an automaton for a wider pattern has matched, and it gets a number of
//! steps that is linear in the value's length. Running out is reported, never taken for "no match".

use regex_syntax::hir::Look;

use super::parse::{Node, Parsed};
use crate::byteset::ByteSet;
use crate::meter::{Exhausted, Meter};

const MAX_INSTRUCTIONS: usize = 50_000;
const MAX_LOOK_BEHIND: usize = 255;
const BASE_STEPS: usize = 200_000;
const STEPS_A_BYTE: usize = 500;
const MAX_STACK: usize = 1 << 21;
const WORK_A_STEP: usize = 2;

#[derive(Debug)]
pub(super) struct Backtracker {
    program: Vec<Instruction>,
    /// Two for each group, then one for each loop.
    registers: usize,
}

#[derive(Clone, Copy, Debug)]
enum Instruction {
    Set(ByteSet),
    Look(Look),
    Fork {
        first: usize,
        second: usize,
    },
    Jump(usize),
    Save(usize),
    /// Leaves a loop whose last turn took no input.
    LeaveIfStill {
        register: usize,
        to: usize,
    },
    Backreference {
        register: usize,
        caseless: bool,
    },
    /// These three run the instructions that follow them, up to a `Done`, and go on at `next`.
    Ahead {
        negated: bool,
        next: usize,
    },
    Behind {
        negated: bool,
        widest: usize,
        next: usize,
    },
    Atomic {
        next: usize,
    },
    Done,
}

enum Frame {
    Retry { counter: usize, at: usize },
    Restore { register: usize, value: Option<usize> },
}

impl Backtracker {
    pub(super) fn new(parsed: &Parsed) -> Result<Self, String> {
        let mut this = Self { program: Vec::new(), registers: 2 * (parsed.groups as usize + 1) };
        this.emit(&parsed.root)?;
        this.program.push(Instruction::Done);
        Ok(this)
    }

    pub(super) fn size(&self) -> usize {
        size_of_val(self.program.as_slice())
    }

    /// The start and end of each group in the first match at or after `from`.
    pub(super) fn find(
        &self,
        text: &[u8],
        from: usize,
        meter: &mut Meter<'_>,
    ) -> Result<Option<Vec<Option<usize>>>, Exhausted> {
        let mut search = Search {
            program: &self.program,
            text,
            registers: vec![None; self.registers],
            stack: Vec::new(),
            steps: BASE_STEPS + STEPS_A_BYTE * text.len(),
            meter,
        };
        for start in from..=text.len() {
            if let Some(end) = search.run(0, start, None)? {
                search.registers[..2].copy_from_slice(&[Some(start), Some(end)]);
                return Ok(Some(search.registers));
            }
        }
        Ok(None)
    }

    fn emit(&mut self, node: &Node) -> Result<(), String> {
        if self.program.len() > MAX_INSTRUCTIONS {
            return Err("the pattern is too large once its counts are written out".into());
        }
        match node {
            Node::Set(set) => self.program.push(Instruction::Set(*set)),
            Node::Look(look) => self.program.push(Instruction::Look(*look)),
            // An empty body still takes an instruction, so that the limit bounds `(){9999}` too.
            Node::Sequence(nodes) if nodes.is_empty() => {
                self.program.push(Instruction::Jump(self.program.len() + 1));
            }
            Node::Sequence(nodes) => nodes.iter().try_for_each(|node| self.emit(node))?,
            Node::Choice(branches) => {
                let mut exits = Vec::new();
                for branch in branches {
                    let fork = self.hole();
                    self.emit(branch)?;
                    exits.push(self.hole());
                    self.fork(fork, true);
                }
                self.program.push(Instruction::Set(ByteSet::default()));
                for exit in exits {
                    self.program[exit] = Instruction::Jump(self.program.len());
                }
            }
            Node::Repeat { node, min, max, greedy } => self.repeat(node, *min, *max, *greedy)?,
            Node::Group(number, node) => {
                self.program.push(Instruction::Save(2 * *number as usize));
                self.emit(node)?;
                self.program.push(Instruction::Save(2 * *number as usize + 1));
            }
            Node::Backreference { group, caseless } => {
                let register = 2 * *group as usize;
                self.program.push(Instruction::Backreference { register, caseless: *caseless });
            }
            Node::Around { node: inner, .. } | Node::Atomic(inner) => {
                let head = self.hole();
                self.emit(inner)?;
                self.program.push(Instruction::Done);
                let next = self.program.len();
                self.program[head] = match *node {
                    Node::Around { behind: true, negated, .. } => {
                        let widest = widest(inner).filter(|width| *width <= MAX_LOOK_BEHIND);
                        let widest = widest.ok_or("a look-behind may span at most 255 bytes")?;
                        Instruction::Behind { negated, widest, next }
                    }
                    Node::Around { negated, .. } => Instruction::Ahead { negated, next },
                    _ => Instruction::Atomic { next },
                };
            }
        }
        Ok(())
    }

    fn repeat(
        &mut self,
        node: &Node,
        min: u32,
        max: Option<u32>,
        greedy: bool,
    ) -> Result<(), String> {
        self.program.push(Instruction::Jump(self.program.len() + 1));
        (0..min).try_for_each(|_| self.emit(node))?;
        let mut forks = Vec::new();
        if let Some(max) = max {
            for _ in min..max {
                forks.push(self.hole());
                self.emit(node)?;
            }
        } else if let Node::Set(_) = node {
            forks.push(self.hole());
            self.emit(node)?;
            self.program.push(Instruction::Jump(forks[0]));
        } else {
            let register = self.registers;
            self.registers += 1;
            forks.push(self.hole());
            self.program.push(Instruction::Save(register));
            self.emit(node)?;
            let to = self.program.len() + 2;
            self.program.push(Instruction::LeaveIfStill { register, to });
            self.program.push(Instruction::Jump(forks[0]));
        }
        forks.into_iter().for_each(|fork| self.fork(fork, greedy));
        Ok(())
    }

    fn hole(&mut self) -> usize {
        self.program.push(Instruction::Done);
        self.program.len() - 1
    }

    /// Fills a hole with a choice between what follows it and what will be emitted next.
    fn fork(&mut self, hole: usize, enter_first: bool) {
        let (enter, leave) = (hole + 1, self.program.len());
        let (first, second) = if enter_first { (enter, leave) } else { (leave, enter) };
        self.program[hole] = Instruction::Fork { first, second };
    }
}

fn widest(node: &Node) -> Option<usize> {
    match node {
        Node::Set(_) => Some(1),
        Node::Look(_) | Node::Around { .. } => Some(0),
        Node::Sequence(nodes) => nodes.iter().try_fold(0, |sum, n| widest(n)?.checked_add(sum)),
        Node::Choice(nodes) => nodes.iter().try_fold(0, |most, n| Some(widest(n)?.max(most))),
        Node::Repeat { node, max, .. } => widest(node)?.checked_mul((*max)? as usize),
        Node::Group(_, node) | Node::Atomic(node) => widest(node),
        Node::Backreference { .. } => None,
    }
}

struct Search<'a, 'm> {
    program: &'a [Instruction],
    text: &'a [u8],
    registers: Vec<Option<usize>>,
    stack: Vec<Frame>,
    steps: usize,
    meter: &'a mut Meter<'m>,
}

impl Search<'_, '_> {
    /// Recurses only as deep as the pattern nests.
    fn run(
        &mut self,
        mut counter: usize,
        mut at: usize,
        must_end: Option<usize>,
    ) -> Result<Option<usize>, Exhausted> {
        let floor = self.stack.len();
        loop {
            self.spend(1)?;
            let instruction = self.program[counter];
            counter += 1;
            let mut goes_on = true;
            match instruction {
                Instruction::Set(set) => {
                    goes_on = self.text.get(at).is_some_and(|byte| set.has(*byte));
                    at += 1;
                }
                Instruction::Look(look) => goes_on = holds(look, self.text, at),
                Instruction::Fork { first, second } => {
                    self.stack.push(Frame::Retry { counter: second, at });
                    counter = first;
                }
                Instruction::Jump(to) => counter = to,
                Instruction::Save(register) => {
                    let value = self.registers[register].replace(at);
                    self.stack.push(Frame::Restore { register, value });
                }
                Instruction::LeaveIfStill { register, to } => {
                    if self.registers[register] == Some(at) {
                        counter = to;
                    }
                }
                Instruction::Backreference { register, caseless } => {
                    let span = self.registers[register].zip(self.registers[register + 1]);
                    let earlier = span.and_then(|(start, end)| self.text.get(start..end));
                    let length = earlier.map_or(0, <[u8]>::len);
                    self.spend(length / 8)?;
                    goes_on = earlier
                        .zip(self.text.get(at..at + length))
                        .is_some_and(|(a, b)| a == b || caseless && a.eq_ignore_ascii_case(b));
                    at += length;
                }
                Instruction::Ahead { negated, next } => {
                    goes_on = self.run(counter, at, None)?.is_some() != negated;
                    counter = next;
                }
                Instruction::Behind { negated, widest, next } => {
                    let mut found = false;
                    for start in at.saturating_sub(widest)..=at {
                        found = found || self.run(counter, start, Some(at))?.is_some();
                    }
                    (goes_on, counter) = (found != negated, next);
                }
                Instruction::Atomic { next } => match self.run(counter, at, None)? {
                    Some(end) => (at, counter) = (end, next),
                    None => goes_on = false,
                },
                Instruction::Done if must_end.is_some_and(|end| end != at) => goes_on = false,
                Instruction::Done => {
                    // Its choices are final, but an outer failure must still undo its groups.
                    let frames = self.stack.split_off(floor);
                    self.stack
                        .extend(frames.into_iter().filter(|f| matches!(f, Frame::Restore { .. })));
                    return Ok(Some(at));
                }
            }
            while !goes_on {
                match (self.stack.len() > floor).then(|| self.stack.pop()).flatten() {
                    Some(Frame::Restore { register, value }) => self.registers[register] = value,
                    Some(Frame::Retry { counter: to, at: from }) => {
                        (counter, at, goes_on) = (to, from, true);
                    }
                    None => return Ok(None),
                }
            }
        }
    }

    fn spend(&mut self, steps: usize) -> Result<(), Exhausted> {
        let left = self.steps.checked_sub(steps).filter(|_| self.stack.len() < MAX_STACK);
        self.steps = left.ok_or(Exhausted)?;
        self.meter.spend(steps * WORK_A_STEP)
    }
}

fn holds(look: Look, text: &[u8], at: usize) -> bool {
    let (before, after) = (at.checked_sub(1).map(|at| text[at]), text.get(at).copied());
    let is_word = |byte: Option<u8>| byte.is_some_and(|byte| ByteSet::WORD.has(byte));
    match look {
        Look::Start => before.is_none(),
        Look::End => after.is_none(),
        Look::StartLF => matches!(before, None | Some(b'\n')),
        Look::EndLF => matches!(after, None | Some(b'\n')),
        Look::WordAscii => is_word(before) != is_word(after),
        // The parser makes no other kind than `\B`.
        _ => is_word(before) == is_word(after),
    }
}
