//! The `acme` key.

use std::collections::BTreeMap;
use std::path::PathBuf;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use clock::Time;
use notation::{ConfigError, Domain, List, Period, Size, Spanned, decode_text, file};
use secret::{Certificate, PublicKey, Secret};
use serde::Deserialize;

use super::{Draft, Reader};
use crate::acme::{Acme, ChallengeKind, Dns, DnsProvider, TsigAlgorithm};
use crate::{Address, OriginUrl};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct AcmeTable {
    directory: Spanned<String>,
    ca: Option<Spanned<List<PathBuf>>>,
    #[serde(default)]
    account: String,
    #[serde(default)]
    contact: List<String>,
    eab: Option<BindingTable>,
    profile: Option<String>,
    challenges: Option<List<ChallengeKind>>,
    dns: Option<DnsTable>,
    #[serde(default)]
    shared: BTreeMap<PublicKey, List<Domain>>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct BindingTable {
    id: String,
    key_file: Spanned<PathBuf>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct DnsTable {
    webhook: Option<OriginUrl>,
    server: Option<Address>,
    zone: Option<List<String>>,
    key_name: Option<String>,
    algorithm: Option<TsigAlgorithm>,
    key_file: Spanned<PathBuf>,
    alias: Option<String>,
    wait: Option<Period>,
}

const DNS_WAIT: Period = Period::seconds(60);
const MAX_KEY_FILE: Size = Size::kib(8);

impl Reader<'_> {
    pub(super) fn add_acme(&self, draft: &mut Draft, table: AcmeTable) -> Result<(), ConfigError> {
        let mut challenges = vec![ChallengeKind::TlsAlpn, ChallengeKind::Http];
        let mut dns = None;
        if let Some(table) = table.dns {
            challenges = vec![ChallengeKind::Dns];
            let parse = if table.webhook.is_some() { token } else { mac_key };
            draft.acme_secrets.dns = self.secret(&table.key_file, parse)?;
            dns = Some(self.dns(table)?);
        }
        if let Some(binding) = &table.eab {
            draft.acme_secrets.binding = self.secret(&binding.key_file, mac_key)?;
        }
        let mailto = |to: &String| format!("mailto:{}", to.trim().trim_start_matches("mailto:"));
        // Owners who write the same list in another order still agree.
        let sorted = |(owner, List(mut names)): (PublicKey, List<Domain>)| {
            names.sort();
            (owner, names)
        };
        let acme = Acme {
            directory: table.directory.get_ref().trim().to_owned(),
            ca: table.ca.map(|paths| self.certificates(&paths)).transpose()?.unwrap_or_default(),
            account: table.account,
            contact: table.contact.iter().map(mailto).collect(),
            binding_id: table.eab.map(|binding| binding.id),
            profile: table.profile,
            challenges: table.challenges.map_or(challenges, |listed| listed.0),
            dns,
            shared: table.shared.into_iter().map(sorted).collect(),
        };
        let checked = acme.check(&draft.content.domains);
        checked.map_err(|cause| self.file.error(table.directory.span(), cause))?;
        draft.content.acme = Some(acme);
        Ok(())
    }

    /// Whether `cert` was only there to move in with, and has since expired. That must not stop a
    /// push or a restart, months later.
    pub(super) fn is_outlived(&self, draft: &Draft, cert: &Spanned<List<PathBuf>>) -> bool {
        let domains = &draft.content.domains;
        let all_expired = |all: Vec<Certificate>| {
            let leaves = all.iter().filter(|it| domains.iter().any(|domain| it.covers(domain)));
            leaves.map(Certificate::not_after).max().is_some_and(|end| Time::EPOCH + end < self.now)
        };
        draft.content.acme.is_some() && self.certificates(cert).is_ok_and(all_expired)
    }

    fn dns(&self, table: DnsTable) -> Result<Dns, ConfigError> {
        let name = |name: &String| name.trim().trim_end_matches('.').to_ascii_lowercase();
        let provider = match (table.webhook, table.server, table.zone, table.key_name) {
            (Some(url), None, None, None) if table.algorithm.is_none() => DnsProvider::Webhook(url),
            (None, Some(server), Some(zones), Some(key_name)) => DnsProvider::Update {
                server,
                zones: zones.iter().map(name).collect(),
                key_name: name(&key_name),
                algorithm: table.algorithm.unwrap_or_default(),
            },
            _ => {
                let cause = "`dns` has either a `webhook`, or a `server`, `zone` and `key_name`";
                return Err(self.file.error(table.key_file.span(), cause));
            }
        };
        let (alias, wait) = (table.alias.as_ref().map(name), table.wait.unwrap_or(DNS_WAIT));
        Ok(Dns { provider, alias, wait })
    }

    fn secret(
        &self,
        named: &Spanned<PathBuf>,
        parse: fn(&str) -> Result<Secret, &'static str>,
    ) -> Result<Secret, ConfigError> {
        let path = self.file.resolve(named.get_ref());
        let refuse = |cause| self.file.error(named.span(), format!("{}: {cause}", path.display()));
        let bytes = file::read(&path, MAX_KEY_FILE).map(Secret::new);
        let bytes = bytes.map_err(|error| refuse(format!("cannot read it: {error}")))?;
        parse(decode_text(bytes.expose()).trim()).map_err(|cause| refuse(cause.to_owned()))
    }
}

fn token(text: &str) -> Result<Secret, &'static str> {
    if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err("a token is one word of printable ASCII");
    }
    Ok(Secret::new(text.into()))
}

/// Either alphabet of base64, padded or not, alone or as `tsig-keygen` writes it.
fn mac_key(text: &str) -> Result<Secret, &'static str> {
    let quoted = text.rsplit_once("secret").and_then(|(_, rest)| rest.split('"').nth(1));
    let digits = quoted.unwrap_or(text).bytes().filter_map(|byte| match byte {
        b'-' => Some(b'+'),
        b'_' => Some(b'/'),
        _ => (byte != b'=' && !byte.is_ascii_whitespace()).then_some(byte),
    });
    let key = BASE64_STANDARD_NO_PAD.decode(Secret::new(digits.collect()).expose());
    key.ok().filter(|key| !key.is_empty()).map(Secret::new).ok_or("it holds no key in base64")
}

#[cfg(test)]
mod tests {
    use super::super::tests::read;
    use super::*;

    fn load(domains: &str, rest: &str) -> Result<Draft, String> {
        let folder = tempfile::tempdir().unwrap();
        let key = rcgen::KeyPair::generate().unwrap();
        let mut old = rcgen::CertificateParams::new(["a.test".to_owned()]).unwrap();
        old.not_after = rcgen::date_time_ymd(2020, 1, 1);
        let old = old.self_signed(&key).unwrap().pem() + &key.serialize_pem();
        std::fs::write(folder.path().join("old.pem"), old).unwrap();
        std::fs::write(folder.path().join("k"), "\u{feff}c2VjcmV0\r\n").unwrap();
        let text = format!("[[site]]\ndomains = {domains}\n{rest}");
        read(folder.path(), &text).map(|mut drafts| drafts.remove(0))
    }

    #[test]
    fn a_mac_key_loads_however_it_was_saved() {
        let bind = "key \"secret\" {\n\talgorithm hmac-sha256;\n\tsecret \"+/8=\";\n};";
        for text in ["+/8=", "-_8", "+/\n8=", bind] {
            assert_eq!(mac_key(text).unwrap().expose(), [0xfb, 0xff], "{text}");
        }
        assert!(mac_key("").is_err() && mac_key("not base64!").is_err());
    }

    #[test]
    fn secrets_stay_out_of_the_document_that_edges_read() {
        let acme = "[site.acme]\ndirectory = 'https://ca.test/dir'\n\
                    eab = { id = 'i', key_file = 'k' }\n\
                    dns = { server = 'ns.test', zone = 'A.test.', key_name = 'n', key_file = 'k' }";
        let draft = load("'*.a.test'", acme).unwrap();
        assert_eq!(draft.acme_secrets.binding.expose(), b"secret");
        assert_eq!(draft.acme_secrets.dns.expose(), b"secret");
        let document = crate::signed::DOCUMENT.encode(&draft.content);
        assert!(memchr::memmem::find(&document, b"secret").is_none());
    }

    #[test]
    fn a_rollback_gets_only_the_secret_that_was_for_its_own_webhook() {
        let keys = |webhook: &str, with_files: bool| {
            let dns = format!("dns = {{ webhook = '{webhook}', key_file = 'k' }}");
            let draft =
                load("'a.test'", &format!("acme = {{ directory = 'https://c.test', {dns} }}"));
            let Draft { content, acme_secrets, .. } = draft.unwrap();
            let secrets = if with_files { acme_secrets } else { Default::default() };
            crate::acme::Keys::new(&content.acme.unwrap(), secret::Key::generate(), secrets)
        };
        let known = [keys("https://one.test", true)];
        let token = |webhook| keys(webhook, false).or_from(known.iter()).secrets.dns;
        assert_eq!(token("https://one.test").expose(), b"c2VjcmV0");
        assert!(token("https://two.test").expose().is_empty());
    }

    #[test]
    fn a_shared_list_names_one_group_in_any_order_and_must_have_the_sites_domains() {
        let [ann, bob] = [1, 2].map(|byte| PublicKey([byte; 32]));
        let group = |list: String| {
            let acme = format!("acme = {{ directory = 'https://c.test', shared = {{ {list} }} }}");
            load("'a.test'", &acme).map(|draft| draft.content.acme.unwrap().group().unwrap())
        };
        let one = group(format!("'{ann}' = 'a.test', '{bob}' = ['b.test', 'c.test']")).unwrap();
        assert_eq!(group(format!("'{bob}' = ['C.test', 'b.test'], '{ann}' = ['a.test']")), Ok(one));
        assert_ne!(group(format!("'{bob}' = 'a.test', '{ann}' = ['b.test', 'c.test']")), Ok(one));
        for (list, cause) in [
            (format!("'{ann}' = 'b.test'"), "all of this site's domains"),
            (format!("'{ann}' = 'a.test', '{bob}' = 'a.test'"), "a.test is in `shared` twice"),
            (format!("'{ann}' = 'a.test', '{bob}' = []"), "gives each owner a name"),
            ("ann = 'a.test'".into(), "ed25519:"),
        ] {
            let error = group(list).unwrap_err();
            assert!(error.contains("p.toml:3") && error.contains(cause), "{error}");
        }
    }

    #[test]
    fn an_expired_upload_is_left_out_only_where_acme_takes_over() {
        assert!(load("'a.test'", "cert = 'old.pem'").unwrap_err().contains("expired"));
        let both = "cert = 'old.pem'\nacme = { directory = 'https://ca.test/dir' }";
        assert!(load("'a.test'", both).unwrap().content.chains.is_empty());
    }

    #[test]
    fn what_no_ca_could_validate_is_refused_with_its_line() {
        let update =
            "dns = { server = 'ns.test', zone = 'b.test', key_name = 'n', key_file = 'k' }";
        for (domain, rest, error) in [
            ("*.a.test", "", "the wildcard *.a.test needs dns-01"),
            ("192.0.2.1", "challenges = 'tls-alpn-01'", "the address 192.0.2.1 needs http-01"),
            ("a.test", "challenges = 'dns-01'", "dns-01 needs `dns`"),
            ("a.test", "challenges = []", "`challenges` lists 1 to 3"),
            ("ab.test", update, "no `zone` holds the challenge record for ab.test"),
            ("a.test", "dns = { key_file = 'k' }", "`dns` has either"),
            ("a.test", "dns = { webhook = 'http://h.test', key_file = 'k' }", "`webhook` starts"),
        ] {
            let acme = format!("acme = {{ directory = 'https://ca.test/dir', {rest} }}");
            let found = load(&format!("'{domain}'"), &acme).unwrap_err();
            assert!(found.contains(&format!("p.toml:3: {error}")), "{found}");
        }
        let plain = load("'a.test'", "acme = { directory = 'http://ca.test/dir' }");
        assert!(plain.unwrap_err().contains("https://"));
    }
}
