//! The test plays the host, with the same descriptors that every handle gets.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::fs::FileExt;

use rustix::fs::{SealFlags, fcntl_add_seals};

use super::*;

const FORMS: [Form; 2] = [Form::Vericrypt, Form::Crypt];
/// A nonce, a tag and a page. Each page has two.
const SLOT: usize = 28 + PAGE;
const LOCK: usize = 0;
const PAGES: usize = 1;
const LEDGER: usize = 2;

struct Host {
    server: Server,
    form: Form,
    files: Vec<File>,
    writer: Segment,
    _raw: Raw,
}

impl Host {
    /// Two pages, which hold 1 and 2 in their first slots, and then 3 and 4 in their second.
    fn new(form: Form) -> Self {
        let server = Server::start();
        let (mut writer, (_raw, files)) = (server.open(form, 2), server.raw(form, 2));
        put(&mut writer, &[(0, 1), (1, 2)]);
        put(&mut writer, &[(0, 3), (1, 4)]);
        Self { server, form, files: files.into_iter().map(File::from).collect(), writer, _raw }
    }

    fn copy(&self, file: usize) -> Vec<u8> {
        let (mut file, mut bytes) = (&self.files[file], Vec::new());
        file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
        bytes
    }

    fn write(&self, file: usize, offset: usize, bytes: &[u8]) {
        self.files[file].write_all_at(bytes, offset as u64).unwrap();
    }

    /// What a new handle reads, or none if it notices tampering.
    fn read(&self) -> Option<Vec<u8>> {
        let read = get(&mut self.server.open(self.form, 2));
        read.inspect_err(|error| assert!(matches!(error, Error::Tampered), "{error}")).ok()
    }
}

#[test]
fn the_host_sees_no_plaintext() {
    for form in FORMS {
        let host = Host::new(form);
        let pages = host.copy(PAGES);
        assert_eq!(pages.len(), 4 * SLOT);
        assert!(!pages.windows(16).any(|run| (1..=4).any(|byte| run == [byte; 16])));
    }
    assert!(Server::start().raw(Form::VericryptBasic, 2).1.is_empty());
}

#[test]
fn a_flipped_bit_gives_the_right_bytes_or_an_error() {
    for form in FORMS {
        let host = Host::new(form);
        let pages = host.copy(PAGES);
        for (slot, at) in (0..4).flat_map(|slot| [0, 12, 28, SLOT - 1].map(|at| (slot, at))) {
            let offset = slot * SLOT + at;
            host.write(PAGES, offset, &[pages[offset] ^ 1]);
            // In `vericrypt` the nonce and the tag come from the server.
            let is_used = slot % 2 == 1 && (at >= 28 || form == Form::Crypt);
            assert_eq!(host.read(), (!is_used).then(|| vec![3, 4]), "{form} {slot} {at}");
            host.write(PAGES, offset, &[pages[offset]]);
        }
    }
}

#[test]
fn swapped_pages_give_an_error() {
    for form in FORMS {
        let host = Host::new(form);
        let pages = host.copy(PAGES);
        host.write(PAGES, 0, &[&pages[2 * SLOT..], &pages[..2 * SLOT]].concat());
        assert_eq!(host.read(), None, "{form}");
    }
}

#[test]
fn cut_pages_give_an_error_until_they_are_written_again() {
    for form in FORMS {
        let mut host = Host::new(form);
        for length in [4 * SLOT - 1, 2 * SLOT, 0] {
            host.files[PAGES].set_len(length as u64).unwrap();
            assert_eq!(host.read(), None, "{form} {length}");
        }
        assert!(host.files[LOCK].set_len(0).is_err());
        put(&mut host.writer, &[(0, 5), (1, 6)]);
        assert_eq!(host.read(), Some(vec![5, 6]));
    }
}

#[test]
fn restored_pages_give_an_error_in_vericrypt_and_pass_in_crypt() {
    for (form, expected) in [(Form::Vericrypt, None), (Form::Crypt, Some(vec![1, 2]))] {
        let mut host = Host::new(form);
        let pages = host.copy(PAGES);
        put(&mut host.writer, &[(0, 5), (1, 6)]);
        host.write(PAGES, 0, &pages);
        assert_eq!(host.read(), expected);
    }
}

#[test]
fn a_restored_turn_is_refused() {
    let mut host = Host::new(Form::Vericrypt);
    let lock = host.copy(LOCK);
    put(&mut host.writer, &[(0, 5)]);
    host.write(LOCK, 0, &lock);
    assert_eq!(host.read(), None);
    assert_eq!(host.read(), Some(vec![5, 4]));
}

#[test]
fn a_turn_that_is_moved_on_lets_nobody_in_beside_the_holder() {
    let host = Host::new(Form::Vericrypt);
    let mut holder = host.server.open(host.form, 2);
    let mut held = holder.lock().unwrap();
    held.write(0, &[5; PAGE]).unwrap();
    host.write(LOCK, 0, &3u32.to_ne_bytes());
    assert_eq!(host.read(), None);
    held.unlock().unwrap();
    assert_eq!(host.read(), Some(vec![5, 4]));
}

#[test]
fn a_flipped_lock_gives_the_right_bytes_or_an_error() {
    // The turn, the next ticket, and the queue's entries around them.
    for offset in (0..4).chain(8..12).chain(64..96) {
        let host = Host::new(Form::Vericrypt);
        let mut reader = host.server.open(host.form, 2);
        host.write(LOCK, offset, &[host.copy(LOCK)[offset] ^ 0x41]);
        match reader.lock_within(Duration::from_millis(1)) {
            Ok(mut held) => assert!(*held.map().unwrap() == [[3; PAGE], [4; PAGE]].concat()),
            Err(error) => assert!(matches!(error, Error::Tampered | Error::TimedOut), "{error}"),
        }
    }
}

#[test]
fn a_ledger_of_nonsense_gives_an_error_or_pages_that_were_once_written() {
    let host = Host::new(Form::Crypt);
    let ledger = host.copy(LEDGER);
    let words = ledger.len() / 8;
    for word in (0..2).chain(8..12).chain(words - 4..words) {
        for value in [0, 2, 1 << 40, u64::MAX] {
            host.write(LEDGER, 8 * word, &value.to_ne_bytes());
            if let Some(pages) = host.read() {
                assert!([0, 1, 3].contains(&pages[0]) && [0, 2, 4].contains(&pages[1]));
            }
            host.write(LEDGER, 0, &ledger);
        }
    }
}

#[test]
fn no_nonce_repeats_when_the_host_restores_all_that_it_has() {
    for form in FORMS {
        let host = Host::new(form);
        let start: Vec<_> = (PAGES..host.files.len()).map(|file| (file, host.copy(file))).collect();
        let mut nonces = BTreeSet::new();
        for round in 0..4 {
            let mut segment = host.server.open(form, 2);
            for _ in 0..2 {
                put(&mut segment, &[(0, round), (1, round)]);
                nonces.extend(host.copy(PAGES).chunks(SLOT).map(|slot| slot[..12].to_vec()));
            }
            start.iter().for_each(|(file, bytes)| host.write(*file, 0, bytes));
        }
        // Two of the writer's are seen as well.
        assert_eq!(nonces.len(), 4 * 2 * 2 + 2, "{form}");
    }
}

#[test]
fn an_unlock_that_stops_halfway_leaves_the_last_whole_state() {
    for form in FORMS {
        let server = Server::start();
        let [mut writer, mut reader] = [(); 2].map(|()| server.open(form, 2));
        let (_raw, files) = server.raw(form, 2);
        put(&mut writer, &[(0, 1)]);
        put(&mut writer, &[(0, 2)]);
        // The host has no room for the second page, which is written after the first.
        fcntl_add_seals(&files[PAGES], SealFlags::GROW).unwrap();
        let mut held = writer.lock().unwrap();
        held.write(0, &[9; 2 * PAGE]).unwrap();
        assert!(matches!(held.unlock(), Err(Error::Io(_))));
        for segment in [&mut reader, &mut writer] {
            assert_eq!(get(segment).unwrap(), [2, 0], "{form}");
        }
        put(&mut reader, &[(0, 3)]);
        assert_eq!(get(&mut writer).unwrap(), [3, 0], "{form}");
    }
}
