//! Reads PCRE's syntax, on bytes.
//!
//! The `regex` crate's own parser gives another meaning to things that rules do contain, such as
//! `[` and `--` in a class, `\<`, `\v` and a lone `{`.

use regex_syntax::hir::Look;

use crate::byteset::ByteSet;

const MAX_DEPTH: usize = 100;

#[derive(Clone, Debug)]
pub(crate) enum Node {
    Set(ByteSet),
    Sequence(Vec<Node>),
    Choice(Vec<Node>),
    Repeat { node: Box<Node>, min: u32, max: Option<u32>, greedy: bool },
    Group(u32, Box<Node>),
    Look(Look),
    Around { node: Box<Node>, behind: bool, negated: bool },
    Atomic(Box<Node>),
    Backreference { group: u32, caseless: bool },
}

#[derive(Debug)]
pub(crate) struct Parsed {
    pub(crate) root: Node,
    pub(crate) groups: u32,
    /// Whether a finite automaton can match it exactly.
    pub(crate) regular: bool,
}

/// As in ModSecurity 3, `.` matches a line feed, and `^` and `$` match at each line.
pub(crate) fn parse(source: &str, caseless: bool) -> Result<Parsed, String> {
    let flags = Flags { caseless, dot_all: true, multiline: true, extended: false, lazy: false };
    let mut parser =
        Parser { rest: source.as_bytes(), flags, groups: 0, highest_reference: 0, regular: true };
    let root = parser.choice(0).and_then(|root| match parser.rest {
        [] if parser.highest_reference > parser.groups => Err("a reference to a missing group"),
        [] => Ok(root),
        _ => Err("a `)` that closes nothing"),
    });
    let at = source.len() - parser.rest.len();
    let root = root.map_err(|cause| format!("the pattern has {cause}, near its byte {at}"))?;
    Ok(Parsed { root, groups: parser.groups, regular: parser.regular })
}

#[derive(Clone, Copy)]
struct Flags {
    caseless: bool,
    dot_all: bool,
    multiline: bool,
    extended: bool,
    lazy: bool,
}

struct Parser<'a> {
    rest: &'a [u8],
    flags: Flags,
    groups: u32,
    highest_reference: u32,
    regular: bool,
}

type Step<T> = Result<T, &'static str>;

impl Parser<'_> {
    fn choice(&mut self, depth: usize) -> Step<Node> {
        if depth > MAX_DEPTH {
            return Err("more than 100 groups inside each other");
        }
        let mut branches = vec![self.sequence(depth)?];
        while self.eat(b"|") {
            branches.push(self.sequence(depth)?);
        }
        Ok(if branches.len() == 1 { branches.remove(0) } else { Node::Choice(branches) })
    }

    fn sequence(&mut self, depth: usize) -> Step<Node> {
        let mut nodes = Vec::new();
        loop {
            self.skip_layout();
            if matches!(self.rest, [] | [b'|' | b')', ..]) {
                return Ok(if nodes.len() == 1 { nodes.remove(0) } else { Node::Sequence(nodes) });
            }
            if self.eat(b"\\Q") {
                while let Some(byte) = (!self.eat(b"\\E")).then(|| self.next()).flatten() {
                    nodes.push(self.set(ByteSet::of(&[byte])));
                }
            } else if let Some(atom) = self.atom(depth)? {
                nodes.push(atom);
            } else {
                continue;
            }
            self.skip_layout();
            if let Some((min, max)) = self.quantifier()? {
                let node = Box::new(nodes.pop().ok_or("nothing to repeat")?);
                nodes.push(if self.eat(b"+") {
                    self.regular = false;
                    Node::Atomic(Box::new(Node::Repeat { node, min, max, greedy: true }))
                } else {
                    Node::Repeat { node, min, max, greedy: self.eat(b"?") == self.flags.lazy }
                });
            }
        }
    }

    fn skip_layout(&mut self) {
        while self.flags.extended {
            match self.rest {
                [b'#', ..] => while !matches!(self.next(), None | Some(b'\n')) {},
                [byte, rest @ ..] if ByteSet::SPACE.has(*byte) => self.rest = rest,
                _ => break,
            }
        }
    }

    fn quantifier(&mut self) -> Step<Option<(u32, Option<u32>)>> {
        let start = self.rest;
        let bounds = match self.next() {
            Some(b'*') => Some((0, None)),
            Some(b'+') => Some((1, None)),
            Some(b'?') => Some((0, Some(1))),
            Some(b'{') => self.number(10, 9).and_then(|min| {
                let max = if self.eat(b",") { self.number(10, 9) } else { Some(min) };
                self.eat(b"}").then_some((min, max))
            }),
            _ => None,
        };
        match bounds {
            None => self.rest = start,
            Some((min, max)) if max.unwrap_or(min) > 65_535 => return Err("a count above 65535"),
            Some((min, Some(max))) if max < min => return Err("counts in the wrong order"),
            Some(_) => {}
        }
        Ok(bounds)
    }

    /// `None` for what matches nothing of its own: flags and comments.
    fn atom(&mut self, depth: usize) -> Step<Option<Node>> {
        if self.quantifier()?.is_some() {
            return Err("nothing to repeat");
        }
        Ok(Some(match self.next().ok_or("an early end")? {
            b'(' => return self.group(depth),
            b'[' => Node::Set(self.class()?),
            b'.' if self.flags.dot_all => Node::Set(ByteSet::ALL),
            b'.' => Node::Set(!ByteSet::of(b"\n")),
            b'^' => Node::Look(if self.flags.multiline { Look::StartLF } else { Look::Start }),
            b'$' if self.flags.multiline => Node::Look(Look::EndLF),
            b'$' => self.before_last_line_feed(),
            b'\\' => self.escape()?,
            byte => self.set(ByteSet::of(&[byte])),
        }))
    }

    fn group(&mut self, depth: usize) -> Step<Option<Node>> {
        let outer = self.flags;
        let arounds = [("?=", false, false), ("?!", false, true)];
        let around = arounds
            .into_iter()
            .chain([("?<=", true, false), ("?<!", true, true)])
            .find(|(opening, ..)| self.eat(opening.as_bytes()));
        let atomic = around.is_none() && self.eat(b"?>");
        let mut number = None;
        if around.is_some() || atomic {
            self.regular = false;
        } else if self.eat(b"?#") {
            while self.next().ok_or("a comment with no end")? != b')' {}
            return Ok(None);
        } else if self.eat(b"?P<") || self.eat(b"?<") || self.eat(b"?'") {
            while !matches!(self.next().ok_or("a group name with no end")?, b'>' | b'\'') {}
            self.groups += 1;
            number = Some(self.groups);
        } else if self.eat(b"?") {
            if self.set_flags()? == b')' {
                return Ok(None);
            }
        } else if self.rest.starts_with(b"*") {
            return Err("a verb such as (*UTF8), which is not supported");
        } else {
            self.groups += 1;
            number = Some(self.groups);
        }
        let node = self.choice(depth + 1)?;
        if !self.eat(b")") {
            return Err("a `(` that is never closed");
        }
        self.flags = outer;
        Ok(Some(match (around, number) {
            (Some((_, behind, negated)), _) => Node::Around { node: node.into(), behind, negated },
            (_, Some(number)) => Node::Group(number, node.into()),
            _ if atomic => Node::Atomic(node.into()),
            _ => node,
        }))
    }

    /// Returns the `:` or `)` that ends them.
    fn set_flags(&mut self) -> Step<u8> {
        let mut on = true;
        loop {
            match self.next().ok_or("a `(` that is never closed")? {
                b'i' => self.flags.caseless = on,
                b's' => self.flags.dot_all = on,
                b'm' => self.flags.multiline = on,
                b'x' => self.flags.extended = on,
                b'U' => self.flags.lazy = on,
                b'-' => on = false,
                end @ (b':' | b')') => return Ok(end),
                _ => return Err("recursion, a condition or a flag that is not supported"),
            }
        }
    }

    fn escape(&mut self) -> Step<Node> {
        let start = self.rest;
        Ok(match self.next() {
            Some(b'b') => Node::Look(Look::WordAscii),
            Some(b'B') => Node::Look(Look::WordAsciiNegate),
            Some(b'A') => Node::Look(Look::Start),
            Some(b'z') => Node::Look(Look::End),
            Some(b'Z') => self.before_last_line_feed(),
            Some(b'E') => Node::Sequence(Vec::new()),
            Some(b'N') => Node::Set(!ByteSet::of(b"\n")),
            Some(digit @ b'1'..=b'9') if !self.rest.first().is_some_and(u8::is_ascii_digit) => {
                let group = u32::from(digit - b'0');
                self.regular = false;
                self.highest_reference = self.highest_reference.max(group);
                Node::Backreference { group, caseless: self.flags.caseless }
            }
            Some(b'1'..=b'9') if self.groups > 9 => return Err("a reference above \\9"),
            _ => {
                self.rest = start;
                let set = self.escaped_set()?;
                self.set(set)
            }
        })
    }

    fn before_last_line_feed(&mut self) -> Node {
        self.regular = false;
        let end = || Node::Look(Look::End);
        let line_feed = Node::Sequence(vec![Node::Set(ByteSet::of(b"\n")), end()]);
        Node::Around {
            node: Node::Choice(vec![end(), line_feed]).into(),
            behind: false,
            negated: false,
        }
    }

    /// The escapes that mean the same inside a class and outside.
    fn escaped_set(&mut self) -> Step<ByteSet> {
        let start = self.rest;
        let letter = self.next().ok_or("a `\\` at its end")?;
        let class = match letter.to_ascii_lowercase() {
            b'd' => Some(ByteSet::DIGIT),
            b'w' => Some(ByteSet::WORD),
            b's' => Some(ByteSet::SPACE),
            b'h' => Some(ByteSet::of(b" \t\xa0")),
            b'v' => Some(ByteSet::of(b"\n\x0b\x0c\r\x85")),
            _ => None,
        };
        if let Some(class) = class {
            return Ok(if letter.is_ascii_uppercase() { !class } else { class });
        }
        let code = match letter {
            b'a' => 7,
            b'b' => 8,
            b'e' => 27,
            b'f' => 12,
            b'n' => 10,
            b'r' => 13,
            b't' => 9,
            b'c' => u32::from(self.next().ok_or("a `\\c` at its end")?.to_ascii_uppercase() ^ 64),
            b'x' if self.eat(b"{") => {
                self.number(16, 7).filter(|_| self.eat(b"}")).ok_or("a broken `\\x{...}`")?
            }
            b'x' => self.number(16, 2).unwrap_or(0),
            b'0'..=b'7' => {
                self.rest = start;
                self.number(8, 3).unwrap_or(0)
            }
            _ if letter.is_ascii_alphanumeric() => return Err("an escape that is not supported"),
            _ => letter.into(),
        };
        Ok(ByteSet::of(&[u8::try_from(code).map_err(|_| "a character above \\xff")?]))
    }

    fn class(&mut self) -> Step<ByteSet> {
        let negated = self.eat(b"^");
        let mut set = self.class_range()?;
        while !self.eat(b"]") {
            set = set | self.class_range()?;
        }
        let set = if self.flags.caseless { set.in_both_cases() } else { set };
        Ok(if negated { !set } else { set })
    }

    fn class_range(&mut self) -> Step<ByteSet> {
        let only = |set: ByteSet| set.bytes().next().filter(|_| set.len() == 1);
        let member = self.class_member()?;
        let Some(first) = only(member) else { return Ok(member) };
        if self.rest.starts_with(b"-]") || !self.eat(b"-") {
            return Ok(member);
        }
        let end = self.class_member()?;
        match only(end) {
            Some(last) if last < first => Err("a range in the wrong order"),
            Some(last) => Ok(ByteSet::range(first, last)),
            None => Ok(member | end | ByteSet::of(b"-")),
        }
    }

    fn class_member(&mut self) -> Step<ByteSet> {
        if let [b'[', b':', name @ ..] = self.rest {
            let length = name.iter().take_while(|b| b.is_ascii_lowercase() || **b == b'^').count();
            if let Some(rest) = name[length..].strip_prefix(b":]") {
                self.rest = rest;
                return match &name[..length] {
                    [b'^', name @ ..] => named_class(name).map(|set| !set),
                    name => named_class(name),
                };
            }
        }
        match self.next().ok_or("a `[` that is never closed")? {
            b'\\' => self.escaped_set(),
            byte => Ok(ByteSet::of(&[byte])),
        }
    }

    fn set(&self, set: ByteSet) -> Node {
        Node::Set(if self.flags.caseless { set.in_both_cases() } else { set })
    }

    fn number(&mut self, radix: u32, most_digits: usize) -> Option<u32> {
        let digits =
            self.rest.iter().take(most_digits).map_while(|b| char::from(*b).to_digit(radix));
        let (count, value) =
            digits.fold((0, 0), |(n, value), digit| (n + 1, value * radix + digit));
        self.rest = &self.rest[count..];
        (count > 0).then_some(value)
    }

    fn next(&mut self) -> Option<u8> {
        self.rest.split_off_first().copied()
    }

    fn eat(&mut self, text: &[u8]) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }
}

fn named_class(name: &[u8]) -> Step<ByteSet> {
    let alphanumeric = ByteSet::LETTER | ByteSet::DIGIT;
    Ok(match name {
        b"alnum" => alphanumeric,
        b"alpha" => ByteSet::LETTER,
        b"ascii" => !ByteSet::HIGH,
        b"blank" => ByteSet::of(b" \t"),
        b"cntrl" => ByteSet::range(0, 31) | ByteSet::of(b"\x7f"),
        b"digit" => ByteSet::DIGIT,
        b"graph" => ByteSet::range(33, 126),
        b"lower" => ByteSet::LOWER,
        b"print" => ByteSet::range(32, 126),
        b"punct" => !(!ByteSet::range(33, 126) | alphanumeric),
        b"space" => ByteSet::SPACE,
        b"upper" => ByteSet::UPPER,
        b"word" => ByteSet::WORD,
        b"xdigit" => ByteSet::DIGIT | ByteSet::of(b"abcdefABCDEF"),
        _ => return Err("an unknown class name"),
    })
}
