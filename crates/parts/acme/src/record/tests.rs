use secret::{Key, Secret, Signer, TlsKey};
use site::acme::ChallengeKind;

use super::*;

const DAY: Duration = Duration::from_secs(24 * 3600);
/// 1 January 2030. Each certificate lasts 90 days from then.
const START: Time = Time::from_secs(1_893_456_000);
const DIRECTORY: &str = "https://ca.test/dir";

fn site() -> Site {
    let (mut site, _) = Site::sample(&Signer::generate(), "a.test", tee::Policy::default());
    site.content.acme = Some(Acme {
        directory: DIRECTORY.into(),
        ca: Vec::new(),
        account: String::new(),
        contact: Vec::new(),
        binding_id: None,
        profile: None,
        challenges: vec![ChallengeKind::Http],
        dns: None,
        shared: Default::default(),
    });
    site
}

fn obtain(record: &mut Record, site: &Site, advice: Option<Advice>) -> Certificate {
    let mut params = rcgen::CertificateParams::new(["a.test".to_owned()]).unwrap();
    params.not_before = rcgen::date_time_ymd(2030, 1, 1);
    params.not_after = rcgen::date_time_ymd(2030, 4, 1);
    let pair = rcgen::KeyPair::generate().unwrap();
    let leaf = Certificate::from_der(params.self_signed(&pair).unwrap().der()).unwrap();
    let key = SiteKey(TlsKey::from(Secret::new(pair.serialize_der())));
    let account = Account {
        directory: DIRECTORY.into(),
        ca: Vec::new(),
        name: String::new(),
        url: "https://ca.test/1".into(),
        caa_identities: Vec::new(),
        key: Key::generate(),
    };
    record.obtained(site, account, (vec![leaf.clone()].try_into().unwrap(), key), advice, START);
    leaf
}

fn served() -> (Site, Record) {
    let (site, mut record) = (site(), Record::default());
    obtain(&mut record, &site, None);
    (site, record)
}

fn window(start: Time, end: Time) -> Option<Advice> {
    Some(Advice { start, end, ask_again: None })
}

fn renews(record: &Record) -> Time {
    record.current.as_ref().unwrap().renew
}

#[test]
fn one_provisioner_holds_an_order_until_it_falls_silent() {
    let (site, mut record) = (site(), Record::default());
    assert_eq!(record.claim(&site, false, 1, START), Some(Task::Order));
    assert!(record.hold(1, START + CLAIM / 2));
    assert_eq!(record.claim(&site, false, 2, START + CLAIM), None);
    assert_eq!(record.claim(&site, false, 2, START + 2 * CLAIM), Some(Task::Order));
    assert!(!record.hold(1, START + 2 * CLAIM));
}

#[test]
fn with_no_advice_a_certificate_is_renewed_after_two_thirds_of_its_life() {
    let (site, record) = served();
    assert!(!record.is_due(&site, START + HOUR));
    assert!(matches!(record.task(&site, START + 59 * DAY), Some(Task::Ask(_))));
    assert_eq!(record.task(&site, START + 60 * DAY), Some(Task::Order));
}

#[test]
fn advice_moves_the_renewal_but_never_close_to_the_end() {
    let (site, mut record) = served();
    record.advised(&site, window(START + 10 * DAY, START + 11 * DAY), START);
    assert!((START + 10 * DAY..START + 11 * DAY).contains(&renews(&record)));
    record.advised(&site, window(START + 200 * DAY, START + 201 * DAY), START);
    assert_eq!(renews(&record), START + 81 * DAY);
}

#[test]
fn a_ca_that_always_says_now_does_not_cause_a_loop() {
    let (site, mut record) = (site(), Record::default());
    obtain(&mut record, &site, window(START - DAY, START));
    assert!(!record.is_due(&site, START + 59 * MINUTE));
}

#[test]
fn other_names_or_another_ca_need_a_new_certificate_and_the_old_one_serves_meanwhile() {
    let changes: [fn(&mut site::Content); 3] = [
        |content| content.domains.push("b.test".parse().unwrap()),
        |content| content.acme.as_mut().unwrap().directory.push('2'),
        |content| content.acme.as_mut().unwrap().profile = Some("short".into()),
    ];
    for change in changes {
        let (mut site, record) = served();
        change(&mut site.content);
        assert_eq!(record.task(&site, START), Some(Task::Order));
        assert!(record.shown(&site, &[]).0.chain.is_some());
    }
}

#[test]
fn a_site_that_no_longer_asks_gets_no_managed_key() {
    let (mut site, record) = served();
    site.content.acme = None;
    assert_eq!(record.shown(&site, &[]), Default::default());
    assert!(!record.is_due(&site, START + 80 * DAY));
}

#[test]
fn failures_back_off_to_six_hours_and_keep_the_certificate() {
    let ((site, mut record), mut now) = (served(), START + 60 * DAY);
    for minutes in [1, 4, 16, 64, 256, 360, 360] {
        record.failed(&site, "no", None, now);
        assert!(!record.is_due(&site, now + minutes * MINUTE - Duration::from_secs(1)));
        now = now + minutes * MINUTE * 5 / 4;
        assert_eq!(record.task(&site, now), Some(Task::Order));
    }
    assert!(record.shown(&site, &[]).0.chain.is_some());
    assert_eq!(record.status(&site, now).unwrap().failure.unwrap().attempts, 7);
}

#[test]
fn a_push_ends_the_back_off_but_not_a_pause_that_the_ca_asked_for() {
    let (mut site, mut record) = (site(), Record::default());
    record.failed(&site, "no", None, START);
    site.version += 1;
    assert!(record.is_due(&site, START));
    record.failed(&site, "too many", Some(START + DAY), START);
    site.version += 1;
    assert!(!record.is_due(&site, START + HOUR));
    assert!(record.is_due(&site, START + DAY));
}

#[test]
fn a_leak_brings_a_new_certificate_and_then_revokes_every_earlier_one() {
    let (site, mut record) = (site(), Record::default());
    let mut leaked = vec![obtain(&mut record, &site, None), obtain(&mut record, &site, None)];
    record.replace_keys(true);
    assert_eq!(record.task(&site, START), Some(Task::Order));
    obtain(&mut record, &site, None);
    while let Some(Task::Revoke(old)) = record.task(&site, START) {
        leaked.remove(leaked.iter().position(|leaf| *leaf == old.leaf).unwrap());
        record.revoked(&old);
    }
    assert!(leaked.is_empty() && !record.is_due(&site, START));
}

#[test]
fn a_narrower_policy_replaces_the_key_and_revokes_nothing() {
    let (site, mut record) = served();
    record.replace_keys(false);
    assert_eq!(record.task(&site, START), Some(Task::Order));
    obtain(&mut record, &site, None);
    assert!(!record.is_due(&site, START));
}

#[test]
fn a_leaked_key_is_revoked_even_if_no_successor_can_be_had() {
    let (site, mut record) = served();
    record.replace_keys(true);
    for _ in 0..ORDERS_BEFORE_REVOKING {
        assert_eq!(record.task(&site, START + HOUR), Some(Task::Order));
        record.failed(&site, "no", None, START);
    }
    assert!(matches!(record.task(&site, START + HOUR), Some(Task::Revoke(_))));
}

#[test]
fn in_reserve_a_site_gets_an_account_and_a_certificate_only_in_place_of_a_leaked_one() {
    let (site, mut record) = served();
    let late = START + 70 * DAY;
    assert_eq!(record.task_of(&site, true, late), Some(Task::Register));
    record.registered(record.current.clone().unwrap().account);
    assert_eq!(record.task_of(&site, true, late), None);
    record.replace_keys(true);
    assert_eq!(record.task_of(&site, true, late), Some(Task::Order));
}
