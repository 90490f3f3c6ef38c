use std::time::Duration;

use bytes::Bytes;
use secret::Signer;
use site::Site;

use super::*;

const END: Time = Time::from_secs(1000);

fn lease(owner: &Signer, domain: &str, version: u64, files: &[&File]) -> Lease<u8> {
    let (mut site, _) = Site::sample(owner, domain, tee::Policy::default());
    site.version = version;
    site.content.files = files.iter().map(|file| file.digest()).collect();
    let find = |digest: &Digest| files.iter().copied().find(|f| f.digest() == *digest).cloned();
    let site = Arc::new(site.sign(owner).verify(find).unwrap());
    Lease { site, secrets: Arc::new(7), end: END, purges: Arc::default() }
}

fn post(board: &Board<u8>, lease: &Lease<u8>) -> u64 {
    let site = lease.site.id();
    board.post_about(Some(vec![site]), |leases| drop(leases.insert(site, lease.clone())))
}

async fn read(reader: &Reader<u8>, mirror: &Mirror<u8>) -> Changes<u8> {
    reader.next(mirror.watch(), |lease| Ok(lease.secrets.clone())).await
}

async fn follow(reader: &Reader<u8>, mirror: &mut Mirror<u8>) -> Update<u8> {
    let changes = read(reader, mirror).await;
    mirror.apply(changes, |_, end| Ok(end))
}

#[tokio::test]
async fn only_differences_travel_and_a_shared_file_travels_once() {
    let (owner, board, mut mirror) = (Signer::generate(), Board::new(), Mirror::default());
    let (reader, file) = (board.reader(), File::from(Bytes::from("rules")));
    let (a, b) = (lease(&owner, "a.test", 1, &[&file]), lease(&owner, "b.test", 1, &[&file]));
    post(&board, &a);
    let first = follow(&reader, &mut mirror).await.leased.remove(0);

    post(&board, &b);
    post(&board, &Lease { end: END + Duration::from_secs(1), ..a });
    let changes = read(&reader, &mirror).await;
    assert_eq!((changes.sites.len(), changes.renewed.len(), changes.files.len()), (1, 1, 0));
    let update = mirror.apply(changes, |_, end| Ok(end));
    assert!(Arc::ptr_eq(&update.leased[0].site, &first.site));
    assert_eq!(update.leased[1].site.files()[&file.digest()], file);
    assert!(std::ptr::eq(update.leased[1].site.files(), first.site.files()));

    board.post(|leases| leases.clear());
    let changes = read(&reader, &mirror).await;
    assert_eq!((changes.removed.len(), changes.dropped_files), (2, vec![file.digest()]));
}

#[tokio::test]
async fn a_reader_looks_only_at_what_changed_unless_anything_may_have() {
    let (owner, board, mut mirror) = (Signer::generate(), Board::new(), Mirror::default());
    let [a, b, refused] = ["a.test", "b.test", "c.test"].map(|name| lease(&owner, name, 1, &[]));
    let (reader, looks) = (board.reader(), std::cell::Cell::new(0));
    let release = |lease: &Lease<u8>| {
        looks.update(|count| count + 1);
        let is_refused = lease.site.id() == refused.site.id();
        if is_refused { Err(Withheld::Because("no".into())) } else { Ok(lease.secrets.clone()) }
    };
    let mut step = async || {
        let changes = reader.next(mirror.watch(), release).await;
        let update = mirror.apply(changes, |_, end| Ok(end));
        assert_eq!(board.problems(refused.site.id()), ["no"]);
        (looks.take(), update.leased.len(), update.removed.len())
    };
    post(&board, &a);
    post(&board, &refused);
    assert_eq!(step().await, (2, 1, 0));
    post(&board, &b);
    assert_eq!(step().await, (1, 1, 0));
    board.post_about(Some(vec![b.site.id()]), |leases| drop(leases.remove(&b.site.id())));
    post(&board, &a);
    assert_eq!(step().await, (1, 0, 1));

    board.post(|_| {});
    post(&board, &a);
    assert_eq!(step().await.0, 2);
    reader.audited(END);
    assert_eq!(step().await.0, 2);
    post(&board, &b);
    (0..300).for_each(|_| _ = post(&board, &a));
    assert_eq!(step().await, (3, 1, 0));
}

#[tokio::test]
async fn a_file_is_dropped_with_the_last_version_that_names_it() {
    let (owner, board, mut mirror) = (Signer::generate(), Board::new(), Mirror::default());
    let (reader, file) = (board.reader(), File::from(Bytes::from("rules")));
    for (domain, version, files, travels) in [
        ("a.test", 1, &[&file][..], (1, 0)),
        ("a.test", 2, &[&file], (0, 0)),
        ("b.test", 1, &[&file], (0, 0)),
        ("a.test", 3, &[], (0, 0)),
        ("b.test", 2, &[], (0, 1)),
        ("a.test", 4, &[&file], (1, 0)),
    ] {
        post(&board, &lease(&owner, domain, version, files));
        let changes = read(&reader, &mirror).await;
        assert_eq!((changes.files.len(), changes.dropped_files.len()), travels);
        assert_eq!(mirror.apply(changes, |_, end| Ok(end)).leased.len(), 1);
    }
}

#[tokio::test]
async fn an_edge_counts_once_and_an_owners_reader_delays_no_other_owner() {
    let board = Board::<u8>::new();
    let (revision, [ann, bob]) = (board.post(|_| {}), [1, 2].map(|n| secret::PublicKey([n; 32])));
    let stakes = [Stake::Edge, Stake::Host, Stake::Owner(ann), Stake::Owner(bob)];
    let _readers = stakes.map(|stake| {
        let (reader, stalled) = (board.reader(), stake == Stake::Owner(bob));
        reader.declare(stake);
        reader.applied(Applied { revision: revision - u64::from(stalled), problems: Vec::new() });
        reader
    });
    for (owner, behind) in [(ann, 0), (bob, 1)] {
        let outcome = board.outcome_for(|it| *it == owner, revision, 1, Duration::ZERO).await;
        assert_eq!((outcome.live, outcome.behind), (1, behind));
    }
}

#[tokio::test]
async fn after_a_lost_reply_the_feed_starts_over_and_drops_what_is_gone() {
    let (owner, board, mut mirror) = (Signer::generate(), Board::new(), Mirror::default());
    let (reader, a) = (board.reader(), lease(&owner, "a.test", 1, &[]));
    post(&board, &a);
    follow(&reader, &mut mirror).await;
    board.post(|leases| leases.clear());
    drop(read(&reader, &mirror).await);
    assert_eq!(follow(&reader, &mut mirror).await.removed, [a.site.id()]);
}

#[tokio::test]
async fn a_large_revision_comes_in_pages() {
    let (owner, board, mut mirror) = (Signer::generate(), Board::new(), Mirror::default());
    for (byte, domain) in [(1, "a.test"), (2, "b.test")] {
        post(&board, &lease(&owner, domain, 1, &[&Bytes::from(vec![byte; 9 << 20]).into()]));
    }
    let reader = board.reader();
    for revision in [None, Some(2)] {
        let update = follow(&reader, &mut mirror).await;
        assert_eq!((update.leased.len(), update.revision), (1, revision));
    }
}

#[tokio::test]
async fn an_older_version_is_refused_and_cannot_renew_the_newer() {
    let (owner, board, mut mirror) = (Signer::generate(), Board::new(), Mirror::default());
    let (reader, old) = (board.reader(), lease(&owner, "a.test", 1, &[]));
    post(&board, &lease(&owner, "a.test", 2, &[]));
    follow(&reader, &mut mirror).await;
    for end in [END, END + Duration::from_secs(1)] {
        post(&board, &Lease { end, ..old.clone() });
        assert!(follow(&reader, &mut mirror).await.leased.is_empty());
        assert!(mirror.problems()[0].cause.contains("version 1 is older than version 2"));
    }
}

#[tokio::test]
async fn a_server_that_is_not_accepted_cannot_renew_a_lease() {
    let (owner, board, mut mirror) = (Signer::generate(), Board::new(), Mirror::default());
    let (reader, a) = (board.reader(), lease(&owner, "a.test", 1, &[]));
    post(&board, &a);
    follow(&reader, &mut mirror).await;
    post(&board, &Lease { end: END + Duration::from_secs(1), ..a });
    let changes = read(&reader, &mirror).await;
    assert!(mirror.apply(changes, |_, _| Err("a stranger".into())).leased.is_empty());
}

#[tokio::test]
async fn a_revision_is_live_once_its_readers_say_so() {
    let (owner, board, mirror) = (Signer::generate(), Board::new(), Mirror::<u8>::default());
    let (reader, a) = (board.reader(), lease(&owner, "a.test", 1, &[]));
    let revision = post(&board, &a);
    let changes =
        reader.next(mirror.watch(), |_| Err(Withheld::Because("not for you".into()))).await;
    assert!(changes.sites.is_empty());
    assert_eq!(board.outcome(revision, 1, Duration::ZERO).await.behind, 1);
    reader.applied(Applied { revision, problems: Vec::new() });
    let problems = vec![Problem { site: a.site.id(), cause: "not for you".into() }];
    let outcome = board.outcome(revision, 1, Duration::MAX).await;
    assert_eq!(outcome, Outcome { live: 1, behind: 0, problems });
}

#[tokio::test]
async fn a_purge_travels_alone_and_a_log_that_forgets_it_is_refused() {
    let (owner, board, mut mirror) = (Signer::generate(), Board::new(), Mirror::default());
    let (reader, first) = (board.reader(), lease(&owner, "a.test", 1, &[]));
    post(&board, &first);
    follow(&reader, &mut mirror).await;
    let mut purges = Purges::default();
    for tag in ["a", "b"] {
        purges.add(cache::Target::Tag(tag.into()), false);
        post(&board, &Lease { purges: Arc::new(purges.clone()), ..first.clone() });
        let changes = read(&reader, &mirror).await;
        assert_eq!((changes.sites.len(), changes.renewed[0].purges.list.len()), (0, 1));
        assert_eq!(*mirror.apply(changes, |_, end| Ok(end)).leased[0].purges, purges);
    }
    post(&board, &first);
    assert!(follow(&board.reader(), &mut mirror).await.leased.is_empty());
    assert!(mirror.problems()[0].cause.contains("the purge log is shorter"));
}

#[tokio::test]
async fn a_site_that_the_server_cannot_open_is_left_to_its_lease_until_it_is_gone() {
    let (owner, board, mut mirror) = (Signer::generate(), Board::new(), Mirror::default());
    let a = lease(&owner, "a.test", 1, &[]);
    post(&board, &a);
    follow(&board.reader(), &mut mirror).await;
    let other_replica = board.reader();
    for (locked, held) in [(vec![a.site.id()], true), (vec![], false)] {
        board.post(|leases| leases.clear());
        let release = |lease: &Lease<u8>| Ok(lease.secrets.clone());
        let changes =
            other_replica.next_keeping(mirror.watch(), release, || locked.into_iter().collect());
        assert!(mirror.apply(changes.await, |_, end| Ok(end)).leased.is_empty());
        assert_eq!(mirror.holds(&a.site.id()), held);
    }
}
