//! What a value must contain before an operator can match it.

use crate::byteset::ByteSet;
use crate::pattern::parse::Node;

/// Longer words are hardly rarer, and make the index larger.
const LONG_ENOUGH: usize = 10;
const MAX_WORDS: usize = 1500;
/// Above this chance of a hit at each byte, looking for the words costs more than it saves.
const TOO_COMMON: f64 = 0.02;

/// Each part is necessary for a match. The default asks for nothing.
#[derive(Clone, Debug, Default)]
pub(crate) struct Need {
    /// One of these, in any case, unless there are none. They are in lower case.
    pub(crate) words: Vec<Vec<u8>>,
    /// A byte from each of these.
    sets: Vec<ByteSet>,
    length: usize,
}

impl Need {
    pub(crate) fn of_byte(set: ByteSet) -> Self {
        Self { sets: vec![set], ..Self::default() }
    }

    /// Keeps the first `longest` bytes of each word.
    pub(crate) fn of_words<'a>(words: impl Iterator<Item = &'a [u8]>, longest: usize) -> Self {
        let words: Words =
            words.map(|word| word[..word.len().min(longest)].to_ascii_lowercase()).collect();
        if words.iter().any(Vec::is_empty) {
            Self::default()
        } else {
            Self { words, ..Self::default() }
        }
    }

    pub(crate) fn of_pattern(root: &Node) -> Self {
        let Facts { inside, sets, length, .. } = Facts::of(root);
        let useful = inside.chance < TOO_COMMON && inside.words.iter().any(|word| word.len() > 1);
        Self { words: if useful { inside.words } else { Vec::new() }, sets, length }
    }

    /// Judges all but the words.
    #[inline]
    pub(crate) fn admits(&self, length: usize, bytes: &ByteSet) -> bool {
        length >= self.length && self.sets.iter().all(|set| set.meets(bytes))
    }
}

type Words = Vec<Vec<u8>>;

/// What holds for every match of a piece of a pattern.
struct Facts {
    /// It starts with one of these.
    starts: Words,
    /// It is one of `starts`, whole.
    exact: bool,
    inside: Clause,
    /// The rarest first.
    sets: Vec<ByteSet>,
    length: usize,
}

/// Words of which one must occur, and the chance that one does at a given byte of plain text.
struct Clause {
    words: Words,
    chance: f64,
}

impl Facts {
    fn of(node: &Node) -> Self {
        match node {
            Node::Set(set) => Self::of_set(*set),
            Node::Sequence(nodes) => Self::of_sequence(nodes),
            Node::Choice(nodes) => Self::of_choice(nodes),
            Node::Group(_, node) | Node::Atomic(node) => Self::of(node),
            Node::Look(_) | Node::Around { .. } => Self::empty(true),
            Node::Repeat { node, min: 0, max: Some(1), .. } => {
                let Self { mut starts, exact, .. } = Self::of(node);
                starts.push(Vec::new());
                if exact { Self { starts, ..Self::empty(true) } } else { Self::empty(false) }
            }
            Node::Repeat { min: 0, .. } | Node::Backreference { .. } => Self::empty(false),
            Node::Repeat { node, min, .. } => {
                let once = Self::of(node);
                Self { exact: false, length: once.length.saturating_mul(*min as usize), ..once }
            }
        }
    }

    fn empty(exact: bool) -> Self {
        let inside = Clause { words: Vec::new(), chance: f64::INFINITY };
        Self { starts: vec![Vec::new()], exact, inside, sets: Vec::new(), length: 0 }
    }

    fn of_set(set: ByteSet) -> Self {
        let mut facts = Self { sets: vec![set], length: 1, ..Self::empty(false) };
        if set.len() <= 40 {
            let bytes = set.in_both_cases().bytes().filter(|byte| !byte.is_ascii_uppercase());
            let words: Words = bytes.map(|byte| vec![byte]).collect();
            facts.inside.improve(&words);
            if (1..=6).contains(&words.len()) {
                (facts.starts, facts.exact) = (words, true);
            }
        }
        facts
    }

    fn of_sequence(nodes: &[Node]) -> Self {
        let mut facts = Self::empty(true);
        // All that the latest stretch of exact pieces can spell.
        let mut run = vec![Vec::new()];
        for piece in nodes.iter().map(Self::of) {
            let (a, b) = (run.len(), piece.starts.len());
            let fits = a * b <= 24 || a.min(b) <= 2 && a * b <= MAX_WORDS;
            let joins = fits && run.iter().any(|word| word.len() < LONG_ENOUGH);
            if joins {
                let longer = |head: &Vec<u8>| -> Words {
                    piece.starts.iter().map(|tail| [head.as_slice(), tail].concat()).collect()
                };
                run = run.iter().flat_map(longer).collect();
                facts.inside.improve(&run);
            }
            if !(joins && piece.exact) {
                let next = if piece.exact { piece.starts } else { vec![Vec::new()] };
                let ended = std::mem::replace(&mut run, next);
                if std::mem::take(&mut facts.exact) {
                    facts.starts = ended;
                }
            }
            if piece.inside.chance < facts.inside.chance {
                facts.inside = piece.inside;
            }
            facts.sets.extend(piece.sets);
            facts.length = facts.length.saturating_add(piece.length);
        }
        if facts.exact {
            facts.starts = run;
        }
        facts.keep_rarest_sets();
        facts
    }

    fn of_choice(nodes: &[Node]) -> Self {
        let inside = Clause { words: Vec::new(), chance: 0.0 };
        let sets = vec![ByteSet::default(); 3];
        let mut facts = Self { starts: Vec::new(), exact: true, inside, sets, length: usize::MAX };
        for branch in nodes.iter().map(Self::of) {
            facts.starts.extend(branch.starts);
            facts.exact &= branch.exact;
            facts.inside.words.extend(branch.inside.words);
            facts.inside.chance += branch.inside.chance;
            for (rank, set) in facts.sets.iter_mut().enumerate() {
                *set =
                    *set | *branch.sets.get(rank).or(branch.sets.first()).unwrap_or(&ByteSet::ALL);
            }
            facts.length = facts.length.min(branch.length);
        }
        if facts.length == 0 {
            facts.sets.clear();
        }
        for words in [&mut facts.starts, &mut facts.inside.words] {
            words.sort_unstable();
            words.dedup();
        }
        if facts.inside.chance.is_finite() {
            facts.inside.chance = chance(&facts.inside.words);
        }
        if facts.starts.len() > MAX_WORDS {
            (facts.starts, facts.exact) = (vec![Vec::new()], false);
        }
        facts.keep_rarest_sets();
        facts
    }

    fn keep_rarest_sets(&mut self) {
        // The bits of a positive float are ordered as its value is.
        self.sets.sort_by_cached_key(|set| set.bytes().map(frequency).sum::<f64>().to_bits());
        self.sets.dedup();
        self.sets.truncate(3);
    }
}

impl Clause {
    fn improve(&mut self, words: &Words) {
        let chance = chance(words);
        if chance < self.chance {
            *self = Self { words: words.clone(), chance };
        }
    }
}

fn chance(words: &Words) -> f64 {
    if words.is_empty() || words.iter().any(Vec::is_empty) {
        return f64::INFINITY;
    }
    // Real words are far likelier than their letters suggest, hence the floor.
    words.iter().map(|word| word.iter().copied().map(frequency).product::<f64>().max(1e-7)).sum()
}

/// A guess at how common a byte is in ordinary requests. It affects speed only.
fn frequency(byte: u8) -> f64 {
    match byte {
        b'a' | b'e' | b'i' | b'n' | b'o' | b'r' | b's' | b't' | b' ' => 0.07,
        b'a'..=b'z' | b'0'..=b'9' | b'/' | b'.' | b'-' | b'_' => 0.03,
        b'A'..=b'Z' | b',' | b':' | b';' | b'=' | b'(' | b')' => 0.005,
        0x80.. => 0.0002,
        _ => 0.001,
    }
}
