//! Callers on real links.

use channel::LocalStream;
use fixtures::eventually;
use tokio::runtime::Runtime;

use super::*;
use crate::{Lock, Operation, Remote, Volume};

fn served() -> (Runtime, Volume) {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    (runtime.unwrap(), Volume::start(empty(1024), |_| ()).unwrap())
}

fn caller((runtime, volume): &(Runtime, Volume)) -> Remote {
    let (_inside, volume, (near, far)) =
        (runtime.enter(), volume.clone(), LocalStream::pair().unwrap());
    tokio::spawn(async move { volume.serve_calls(far).await });
    Remote::new(near)
}

#[test]
fn locks_are_by_range_and_end_with_their_link() {
    let server = served();
    let (mut one, mut other) = (caller(&server), caller(&server));
    let lock = |bytes, lock| Operation::Lock { inode: ROOT, bytes, lock };
    one.call(lock(0..100, Some(Lock::Exclusive))).unwrap();
    one.call(lock(40..60, Some(Lock::Shared))).unwrap();
    one.call(lock(90..95, None)).unwrap();
    other.call(lock(40..60, Some(Lock::Shared))).unwrap();
    other.call(lock(90..95, Some(Lock::Exclusive))).unwrap();
    for (bytes, wanted) in
        [(39..41, Lock::Shared), (50..51, Lock::Exclusive), (95..200, Lock::Shared)]
    {
        assert_eq!(refusal(other.call(lock(bytes, Some(wanted)))), Errno::AGAIN);
    }
    drop(one);
    eventually("the lock", || other.call(lock(0..u64::MAX, Some(Lock::Exclusive))).ok());
}

#[test]
fn a_held_file_outlives_its_name_until_its_holder_is_gone() {
    let server = served();
    let (mut holder, mut other) = (caller(&server), caller(&server));
    let data = pattern(&mut Rng::with_seed(1), 1_500_000);
    crate::write_from(&mut other, &data[..], Path::new("a/b"), &mut drop).unwrap();
    let inode = at(&mut holder, "/a/b").unwrap().inode;
    holder.call(Operation::Hold(inode)).unwrap();
    crate::remove_all(&mut other, Path::new("a")).unwrap();
    assert_eq!(refusal(other.call(Operation::Release(inode))), Errno::BADF);
    let read = |length| Operation::Read { inode, offset: 1_000_000, length };
    assert!(holder.call(read(1 << 20)).unwrap().data().unwrap() == data[1_000_000..]);
    assert_eq!(refusal(holder.call(read(u64::MAX))), Errno::MSGSIZE);
    drop(holder);
    eventually("the file to be freed", || other.call(Operation::Attributes(inode)).err());
    server.1.with(|files| files.check(&mut drop)).unwrap();
}

#[test]
fn after_a_panic_nothing_is_committed() {
    let machine = Machine::default();
    let volume = Volume::start(machine.format(Protection::Vericrypt, 256), |_| ()).unwrap();
    let half = || volume.with::<()>(|files| panic!("after {}", make(files, ROOT, "a", Kind::File)));
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(half)).unwrap_err();
    assert_eq!([refusal(volume.with(FileSystem::sync)), refusal(volume.close())], [Errno::IO; 2]);
    assert_eq!(tree(&mut machine.open().unwrap()).unwrap(), Tree::new());
}
