use secret::Digest;
use testbed::{Authority, Key};

use super::*;
use crate::tpm::Quote;
use crate::{ReportData, Root};

/// Of PCRs 4 and 9. `change` acts before the key signs.
fn quote(key: &Key, change: impl FnOnce(&mut Vec<u8>)) -> Quote {
    let mut attest = [
        &[0xff, 0x54, 0x43, 0x47, 0x80, 0x18, 0, 0, 0, 32][..],
        &Digest::of(&DATA).0,
        &[0; 25],
        &[0, 0, 0, 1, 0, 0x0b, 3, 0x10, 0x02, 0, 0, 32],
        &Digest::of(&[[4; 32], [9; 32]].concat()).0,
    ]
    .concat();
    change(&mut attest);
    let signed = key.sign(&attest);
    Quote {
        signature: [&[0, 0x18, 0, 0x0b, 0, 32], &signed[..32], &[0, 32], &signed[32..]].concat(),
        attest,
        key: key.info(),
        pcrs: [(4, Digest([4; 32])), (9, Digest([9; 32]))].into(),
        report_data: ReportData(DATA),
    }
}

fn with(quote: &Quote, files: &[&[u8]]) -> Evidence {
    Evidence::new(PlatformKind::Tpm, quote.encode(), endorsements(files))
}

fn root(key: &Key) -> String {
    format!("root = '{}'\n", Root::Tpm(Digest::of(&key.info())))
}

/// As OpenSSL prints a fingerprint.
fn ca_root(ca: &Authority) -> String {
    format!("root = 'sha256:{}'\n", Digest::of(&ca.der).0.map(|it| format!("{it:02X}")).join(":"))
}

#[test]
fn a_pinned_attestation_key_cannot_certify_another_key() {
    let posing = Authority::root("attestation key", Key::p256());
    let software = posing.issue("software key", 7, Key::p256(), &[]);
    let policy = format!("PINNED{}", root(&posing.key));
    let judge = |key| {
        let evidence = with(&quote(key, |_| {}), &[&posing.der, &software.der]);
        verdict(&evidence.verify(NOW).unwrap(), &policy)
    };
    assert_eq!(judge(&posing.key), "");
    assert!(judge(&software.key).starts_with("root is"));
}

#[test]
fn a_quote_passes_only_under_the_key_that_the_policy_names() {
    let key = Key::p256();
    let claims = with(&quote(&key, |_| {}), &[]).verify(NOW).unwrap();
    assert_eq!(verdict(&claims, &format!("PINNED{}", root(&key))), "");
    assert!(
        verdict(&claims, &format!("PINNED{}", root(&Key::p256()))).starts_with("root is sha256:")
    );
    assert!(claims.check_without_policy().is_err());
}

#[test]
fn the_values_beside_a_quote_must_be_those_that_it_signed() {
    let key = Key::p256();
    let changed = |change: fn(&mut Quote)| {
        let mut quote = quote(&key, |_| {});
        change(&mut quote);
        with(&quote, &[])
    };
    assert_refused(&changed(|it| it.report_data.0[63] ^= 1), "other report data");
    assert_refused(&changed(|it| _ = it.pcrs.insert(9, Digest([8; 32]))), "other PCR values");
    let renumber = |it: &mut Quote| it.pcrs = [(4, Digest([4; 32])), (23, Digest([9; 32]))].into();
    assert_refused(&changed(renumber), "another selection");
    assert_refused(&changed(|it| it.key = Key::p256().info()), "not the TPM key's");
    for at in [0, 5] {
        assert_refused(&with(&quote(&key, |it| it[at] ^= 1), &[]), "not a quote that a TPM made");
    }
    let genuine = quote(&key, |_| {});
    for at in 0..genuine.attest.len() {
        let mut changed = genuine.clone();
        changed.attest[at] ^= 1 << (at % 8);
        assert_refused(&with(&changed, &[]), "not the TPM key's");
    }
}

#[test]
fn a_ca_vouches_for_the_keys_that_it_certified_and_has_not_revoked() {
    let ca = Authority::root("Fleet CA", Key::p256());
    let leaf = ca.issue("host 1", 7, Key::p256(), &[]);
    let signed = quote(&leaf.key, |_| {});
    let claims = with(&signed, &[&ca.der, &leaf.der, &ca.crl(NOW, &[])]).verify(NOW).unwrap();
    assert_eq!(verdict(&claims, &format!("PINNED{}require_crl = true", ca_root(&ca))), "");
    assert_refused(&with(&signed, &[&ca.der, &leaf.der, &ca.crl(NOW, &[7])]), "is revoked");
    assert_refused(
        &with(&quote(&Key::p256(), |_| {}), &[&ca.der, &leaf.der]),
        "no certificate is for",
    );

    let minted = leaf.issue("host 2", 8, Key::p256(), &[]);
    let signed = quote(&minted.key, |_| {});
    assert_refused(&with(&signed, &[&ca.der, &leaf.der, &minted.der]), "may not issue it");
    let unrelated = with(&signed, &[&ca.der, &minted.der]).verify(NOW).unwrap();
    assert!(verdict(&unrelated, &format!("PINNED{}", ca_root(&ca))).starts_with("root is"));
}
