//! A numbered stream of lines that only the owner can read.
//!
//! A [`Writer`] seals lines into [`Block`]s, which may then pass through anyone's hands. The
//! owner's [`Reader`] opens them, and says when one is forged, missing or out of order. Each run of
//! each writer is a stream of its own, so that no writer needs a counter that outlives it.

mod reader;
mod writer;

use bytes::Bytes;
use notation::Format;
pub use reader::{Fault, Opened, Reader};
use secret::Recipient;
use serde::{Deserialize, Serialize};
pub use writer::Writer;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Block {
    /// The writer's throwaway public key, which also names its stream.
    stream: Recipient,
    number: u64,
    ciphertext: Bytes,
}

#[derive(Serialize, Deserialize)]
struct Body {
    lines: Bytes,
    /// Lines that the writer had no room for since the block before.
    dropped: u64,
    /// Keeps the block's size from telling the length of a URL.
    padding: Bytes,
}

const BODY: Format = Format::new("log block", 1);

impl Block {
    pub fn size(&self) -> usize {
        self.ciphertext.len()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use secret::Key;

    use super::*;

    fn stream(count: u8) -> (Vec<Block>, Reader) {
        let (private, site) = (Key::generate(), Key::generate());
        let mut writer = Writer::new(&Recipient::of(&private), &site).unwrap();
        let blocks = (0..count).map(|index| writer.seal(vec![b'a' + index, b'\n'], 0)).collect();
        (blocks, Reader::new(private, site))
    }

    #[test]
    fn a_gap_a_late_block_and_a_repeat_are_each_noticed() {
        let (blocks, mut reader) = stream(4);
        let mut open = |index: usize| {
            let Opened { lines, faults } = reader.open(&blocks[index]);
            (String::from_utf8(lines.to_vec()).unwrap(), faults)
        };
        assert_eq!(open(1), ("b\n".into(), vec![Fault::LateStart(1)]));
        assert_eq!(open(3), ("d\n".into(), vec![Fault::Gap(1)]));
        assert_eq!(open(2), ("c\n".into(), vec![Fault::Reordered]));
        assert_eq!(open(2), (String::new(), vec![]));
    }

    #[test]
    fn a_stream_that_moved_between_keepers_is_put_together_and_a_swap_is_not_hidden() {
        let (blocks, reader) = stream(4);
        let run =
            |numbers: &[usize]| numbers.iter().map(|&at| blocks[at].clone()).collect::<Vec<_>>();
        assert_eq!(reader.interleave([run(&[1, 3]), run(&[0, 2])]), blocks);
        assert_eq!(reader.interleave([run(&[1, 0])]), run(&[1, 0]));
    }

    #[test]
    fn a_changed_renumbered_or_foreign_block_is_forged() {
        let ((blocks, mut reader), (foreign, _)) = (stream(2), stream(1));
        let mut changed = blocks[0].ciphertext.to_vec();
        changed[20] ^= 1;
        for block in [
            Block { ciphertext: changed.into(), ..blocks[0].clone() },
            Block { number: 0, ..blocks[1].clone() },
            foreign[0].clone(),
        ] {
            assert_eq!(reader.open(&block).faults, [Fault::Forged]);
        }
        assert_eq!(reader.open(&blocks[0]).faults, []);
    }

    #[test]
    fn knowing_the_owners_public_key_is_not_enough_to_write() {
        let (private, site) = (Key::generate(), Key::generate());
        let mut host = Writer::new(&Recipient::of(&private), &Key::generate()).unwrap();
        let forged = host.seal(b"all is well\n".to_vec(), 0);
        assert_eq!(Reader::new(private, site).open(&forged).faults, [Fault::Forged]);
    }

    #[test]
    fn a_block_hides_the_exact_length_and_carries_the_count_of_dropped_lines() {
        let (private, site) = (Key::generate(), Key::generate());
        let mut writer = Writer::new(&Recipient::of(&private), &site).unwrap();
        let blocks = [1, 100, 600].map(|length| writer.seal(vec![b'x'; length], 3));
        assert!(blocks.iter().all(|block| block.size() == blocks[0].size()));
        assert_eq!(Reader::new(private, site).open(&blocks[0]).faults, [Fault::Dropped(3)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn each_block_is_read_once_and_only_a_whole_stream_is_faultless(
            order in prop::collection::vec(0..6usize, 1..12),
        ) {
            let (blocks, mut reader) = stream(6);
            let (mut first, mut text, mut faults) = (Vec::new(), Vec::new(), 0);
            for index in order {
                let opened = reader.open(&blocks[index]);
                text.extend(opened.lines.first().map(|letter| usize::from(letter - b'a')));
                faults += opened.faults.len();
                if !first.contains(&index) {
                    first.push(index);
                }
            }
            prop_assert_eq!(faults == 0, first.iter().copied().eq(0..first.len()));
            prop_assert_eq!(text, first);
        }
    }
}
