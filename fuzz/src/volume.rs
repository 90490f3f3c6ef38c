//! A volume's label and heads as the host gives them, and an anchor's mark.

use disk::simulation::SimulatedHost;
use disk::{Disk, Label, Mark, Options};
use secret::Digest;

pub fn run(input: &[u8]) {
    if let Ok(mark) = Mark::decode(input) {
        assert_eq!(mark.encode(), input);
    }
    // The zeros after the label would take most of the mutations, so the input leaves them out.
    let (label, heads) = input.split_at(input.len().min(LABEL));
    let host = SimulatedHost::default();
    host.set_bytes(
        [label, &[0; disk::BLOCK][label.len()..], heads, &[0; 2 * disk::BLOCK]].concat(),
    );
    let _ = Label::read(&host);
    assert!(Disk::open_image(Box::new(host), Digest([0; 32]), &Options::default()).is_err());
}

const LABEL: usize = 80;

pub fn seeds() -> Vec<Vec<u8>> {
    let (scratch, host) = (SimulatedHost::default(), SimulatedHost::default());
    let empty = Disk::ephemeral(Box::new(scratch), 9, &Options::default());
    empty.and_then(|disk| disk.export(Box::new(host.clone()))).expect("memory does not fail");
    let image = host.bytes();
    vec![[&image[..LABEL], &image[disk::BLOCK..][..128]].concat(), vec![1; 65]]
}
