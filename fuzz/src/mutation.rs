//! A quick, blind stand-in for libFuzzer, so that every target runs with the other tests.

use std::panic;

const ROUNDS: usize = 2000;
const MAX_INPUT: usize = 1 << 16;

/// Bytes at which text and binary parsers change their mind.
const TOKENS: &[&[u8]] = &[
    b"\0",
    b"\xff",
    b"\x7f",
    b"\x80",
    b"\xff\xff\xff\xff",
    b"\r",
    b"\n",
    b"\"",
    b"\\",
    b"%",
    b"*",
    b".",
    b"-",
    b"[",
    b"{",
    b"0",
    b"99999999999999999999",
    "é".as_bytes(),
    "\u{feff}".as_bytes(),
];

pub(crate) fn exercise(run: fn(&[u8]), seeds: &[Vec<u8>]) {
    let mut dice = Dice(1);
    let mutants = (0..ROUNDS).map(|round| {
        let mut input = seeds[round % seeds.len()].clone();
        for _ in 0..=dice.below(4) {
            mutate(&mut input, seeds, &mut dice);
        }
        input
    });
    for input in seeds.iter().cloned().chain([Vec::new()]).chain(mutants) {
        let outcome = panic::catch_unwind(|| run(&input));
        assert!(outcome.is_ok(), "the input was b\"{}\"", input.escape_ascii());
    }
}

fn mutate(input: &mut Vec<u8>, seeds: &[Vec<u8>], dice: &mut Dice) {
    let start = dice.below(input.len() + 1);
    let end = input.len().min(start + 1 + dice.below(16));
    let token = TOKENS[dice.below(TOKENS.len())];
    let (replaced, with) = match dice.below(7) {
        0 => (start..input.len(), Vec::new()),
        1 => (start..end, Vec::new()),
        2 => (start..start, token.to_vec()),
        3 => (start..input.len().min(start + token.len()), token.to_vec()),
        4 => (start..start, input[start..end].repeat(1 << dice.below(8))),
        5 => {
            let other = &seeds[dice.below(seeds.len())];
            (start..input.len(), other[dice.below(other.len() + 1)..].to_vec())
        }
        _ => {
            let flipped = input.get(start).map(|byte| byte ^ (1 << dice.below(8)));
            (start..end.min(start + 1), flipped.into_iter().collect())
        }
    };
    input.splice(replaced, with);
    input.truncate(MAX_INPUT);
}

/// Xorshift, so that every run makes the same changes.
struct Dice(u32);

impl Dice {
    fn below(&mut self, bound: usize) -> usize {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 17;
        self.0 ^= self.0 << 5;
        self.0 as usize % bound
    }
}

#[test]
#[should_panic(expected = "the input was")]
fn a_parser_that_trusts_a_length_byte_is_caught() {
    exercise(
        |input| {
            if let [length, rest @ ..] = input {
                std::hint::black_box(&rest[..usize::from(*length)]);
            }
        },
        &[b"\x03abc".to_vec()],
    );
}
