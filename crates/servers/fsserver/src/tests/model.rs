//! Seeded work, done to the file system and to a plain model of it.

use super::*;
use crate::store::{Store, Urgency};
use crate::{Change, Replace};

#[derive(Clone, Default)]
pub(super) struct Model {
    /// By folder and name: an index into `contents`.
    names: BTreeMap<(usize, String), usize>,
    contents: Vec<Vec<u8>>,
    folders: Vec<u64>,
}

impl Model {
    pub(super) fn start(files: &mut FileSystem) -> Self {
        let folders = ["0", "1"].map(|name| make(files, ROOT, name, Kind::Folder)).to_vec();
        files.sync().unwrap();
        Self { folders, ..Self::default() }
    }

    pub(super) fn tree(&self) -> Tree {
        let file = |((folder, name), &index): (&(usize, String), &usize)| {
            (format!("/{folder}/{name}"), Some(self.contents[index].clone()))
        };
        self.names.iter().map(file).chain([("/0".into(), None), ("/1".into(), None)]).collect()
    }

    /// One operation. If it fails, the model is as it was.
    pub(super) fn step(&mut self, files: &mut FileSystem, dice: &mut Rng) -> Result<()> {
        // Long names fill nodes quickly.
        let mut name = || (dice.usize(..2), dice.usize(..10).to_string().repeat(250));
        let (this, other) = (name(), name());
        let [from, to] =
            [&this, &other].map(|(folder, name)| (self.folders[*folder], name.as_bytes()));
        let Some(&index) = self.names.get(&this) else {
            files.make(from.0, from.1, new(Kind::File), &[])?;
            self.names.insert(this, self.contents.len());
            self.contents.push(Vec::new());
            return Ok(());
        };
        let (inode, content) = (files.lookup(from.0, from.1)?.inode, &mut self.contents[index]);
        let unit = [1, 1, 4096][dice.usize(..3)];
        let (offset, length) =
            (dice.usize(..40_000) / unit * unit, dice.usize(..16_000) / unit * unit + unit);
        let end = offset + length;
        match (dice.usize(..12), self.names.get(&other).copied()) {
            (0, _) => {
                files.remove(from.0, from.1, false)?;
                self.names.remove(&this);
            }
            (1, taken) if taken != Some(index) => {
                files.rename(from, to, Replace::Allowed)?;
                self.names.remove(&this);
                self.names.insert(other, index);
            }
            (2, Some(taken)) => {
                files.rename(from, to, Replace::Exchange)?;
                self.names.extend([(this, taken), (other, index)]);
            }
            (2, None) => {
                files.link(inode, to.0, to.1)?;
                self.names.insert(other, index);
            }
            (3 | 4, _) => {
                files.change(inode, &Change { size: Some(offset as u64), ..Change::default() })?;
                content.resize(offset, 0);
            }
            (5, _) => {
                files.punch(inode, offset as u64, length as u64)?;
                let size = content.len();
                content[offset.min(size)..end.min(size)].fill(0);
            }
            (6, taken) => {
                files.allocate(inode, offset as u64, length as u64, taken.is_some())?;
                content.resize(content.len().max(if taken.is_some() { 0 } else { end }), 0);
            }
            _ => {
                let data = pattern(dice, length);
                files.write(inode, Some(offset as u64), &data)?;
                content.resize(content.len().max(end), 0);
                content[offset..end].copy_from_slice(&data);
            }
        }
        Ok(())
    }
}

#[test]
fn it_agrees_with_the_model_and_gives_all_its_space_back() {
    for seed in 0..6 {
        let (machine, mut dice) = (Machine::default(), Rng::with_seed(seed));
        let mut files = machine.format(Protection::Vericrypt, 512);
        let before = files.usage();
        let mut model = Model::start(&mut files);
        for round in 0..20 {
            (0..50).for_each(|_| model.step(&mut files, &mut dice).unwrap());
            if round % 5 == 0 {
                files.close().unwrap();
                files = machine.open().unwrap();
            }
            assert!(tree(&mut files).unwrap() == model.tree(), "seed {seed}, round {round}");
            assert_sound(&mut files);
        }
        for folder in ["0", "1"] {
            crate::remove_all(&mut files, Path::new(folder)).unwrap();
        }
        assert_eq!(files.usage(), before);
    }
}

#[test]
fn the_map_agrees_with_a_sorted_map_at_three_levels_and_undoes_failed_steps() {
    let disk = Disk::ephemeral(Box::new(SimulatedHost::default()), 4096, &options()).unwrap();
    let (mut store, mut dice) = (Store::format(disk).unwrap(), Rng::with_seed(7));
    let (mut model, free) = (BTreeMap::<u128, Vec<u8>>::new(), store.space.free());
    let entries = |store: &mut Store| {
        let mut all = BTreeMap::new();
        store.find(0..u128::MAX, |key, value| all.insert(key, value.to_vec())).unwrap();
        all
    };
    for round in 0..160 {
        let mut changes = Vec::new();
        for _ in 0..100 {
            let (key, length) = (dice.usize(..6000) as u128, 150 + dice.usize(..150));
            let value = (dice.usize(..160) > round).then(|| vec![round.to_le_bytes()[0]; length]);
            match &value {
                Some(value) => store.put(key, value, Urgency::Data).unwrap(),
                None => store.remove(key).unwrap(),
            }
            changes.push((key, value));
        }
        let outcome = if round % 4 == 3 { Err(Errno::IO.into()) } else { Ok(()) };
        for (key, value) in changes.into_iter().filter(|_| outcome.is_ok()) {
            model.remove(&key);
            model.extend(value.map(|value| (key, value)));
        }
        _ = store.settle(outcome);
        if round % 20 == 19 {
            store.commit(Urgency::Data).unwrap();
            store = Store::open(store.disk).unwrap();
            assert!(entries(&mut store) == model, "round {round}");
            assert_eq!(store.node_blocks().unwrap().len() as u64, store.space.used());
        }
        // One branch has room for 157 children.
        assert!(round != 80 || store.space.used() > 160);
    }
    model.keys().for_each(|&key| store.remove(key).unwrap());
    store.settle(Ok(())).unwrap();
    assert_eq!((entries(&mut store).len(), store.space.free()), (0, free));
}

#[test]
fn it_shrinks_around_its_files_and_grows_again() {
    let (machine, mut dice) = (Machine::default(), Rng::with_seed(3));
    let mut files = machine.format(Protection::Vericrypt, 40_000);
    let filler = make(&mut files, ROOT, "filler", Kind::File);
    // What follows lies on both sides of the second group's bitmap.
    files.allocate(filler, 0, 32_700 * 4096, false).unwrap();
    let mut model = Model::start(&mut files);
    (0..300).for_each(|_| model.step(&mut files, &mut dice).unwrap());
    assert_eq!(refusal(files.resize(30_000)), Errno::NOSPC);
    files.remove(ROOT, b"filler", false).unwrap();
    for blocks in [32_772, 300, 70_000] {
        files.resize(blocks).unwrap();
        let usage = files.usage();
        drop(files);
        files = machine.open().unwrap();
        assert_eq!((files.usage(), usage.blocks), (usage, blocks));
        assert!(tree(&mut files).unwrap() == model.tree());
        assert_sound(&mut files);
        (0..30).for_each(|_| model.step(&mut files, &mut dice).unwrap());
    }
}
