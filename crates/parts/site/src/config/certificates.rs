//! The `cert`, `key`, `keyserver` and `origin_ca` keys: reading the files, and pairing keys with
//! chains.

use std::fmt;
use std::path::PathBuf;

use clock::Time;
use notation::{ConfigError, ConfigFile, Domain, List, Size, Spanned, file};
use secret::{Certificate, KeyError, Secret, TlsKey};

use super::{Draft, Reader};
use crate::signed::MAX_CHAINS;
use crate::{Chain, FarKeyserver, SiteKey};

pub(super) type Paths = Spanned<List<PathBuf>>;

/// A system's whole CA bundle is about 200 KiB.
const MAX_FILE: Size = Size::mib(2);

impl Reader<'_> {
    pub(super) fn certificates(&self, paths: &Paths) -> Result<Vec<Certificate>, ConfigError> {
        read_each(self.file, paths, Certificate::read_all)
    }

    /// Files may hold keys and certificates in any order, so pairs are found by their public keys.
    pub(super) fn add_chains(
        &self,
        draft: &mut Draft,
        cert: &Paths,
        key: Option<&Paths>,
        key_name: &str,
    ) -> Result<(), ConfigError> {
        let certificates = self.certificates(cert)?;
        let keys = match key {
            Some(key) => read_each(self.file, key, TlsKey::read_all)?,
            None => read_each(self.file, cert, |file| match TlsKey::read_all(file) {
                Err(KeyError::Missing) => Ok(Vec::new()),
                other => other,
            })?,
        };
        if keys.is_empty() {
            let cause =
                format!("{} holds no private key; name its file with `{key_name}`", names(cert));
            return Err(self.file.error(cert.span(), cause));
        }
        let key_at = key.unwrap_or(cert);
        for key in keys {
            // A renewal that keeps the key may have been appended to the old certificate.
            let leaves = certificates.iter().filter(|certificate| key.belongs_to(certificate));
            let Some(leaf) = leaves.max_by_key(|leaf| leaf.not_after()) else {
                let (key, cert) = (names(key_at), names(cert));
                let cause = format!("the key in {key} does not match the certificate in {cert}");
                return Err(self.file.error(key_at.span(), cause));
            };
            let chain = self.chain(leaf, &certificates, draft, cert)?;
            if !draft.content.chains.contains(&chain) {
                draft.content.chains.push(chain);
                draft.keys.push(SiteKey(key));
            }
        }
        let chains = &draft.content.chains;
        let keyless = |certificate: &&Certificate| {
            draft.content.domains.iter().any(|domain| certificate.covers(domain))
                && chains.iter().all(|chain| chain.leaf().public_key() != certificate.public_key())
        };
        if certificates.iter().any(|certificate| keyless(&certificate)) {
            let (key, cert) = (names(key_at), names(cert));
            let cause = format!("no key in {key} matches one of the certificates in {cert}");
            return Err(self.file.error(key_at.span(), cause));
        }
        self.count(draft, cert)
    }

    /// With no key to go by, a leaf is a certificate that has issued none of the others.
    pub(super) fn add_far_chains(
        &self,
        draft: &mut Draft,
        far: Spanned<FarKeyserver>,
        cert: Option<&Paths>,
        key: Option<&Paths>,
    ) -> Result<(), ConfigError> {
        let refuse = |cause: &str| self.file.error(far.span(), cause);
        let cert = match (cert, key, &draft.content.acme) {
            (_, Some(_), _) => return Err(refuse("a site with a `keyserver` has no `key`")),
            (_, _, Some(_)) => return Err(refuse("a site with a `keyserver` cannot use `acme`")),
            (cert, ..) => cert.ok_or_else(|| refuse("`keyserver` needs a `cert`"))?,
        };
        far.get_ref().check().map_err(|cause| refuse(&cause))?;
        let all = self.certificates(cert)?;
        let is_issuer = |issuer: &Certificate| {
            all.iter()
                .any(|it| it.public_key() != issuer.public_key() && it.names_as_issuer(issuer))
        };
        let domains = &draft.content.domains;
        let (named, nameless): (Vec<_>, Vec<_>) = all
            .iter()
            .filter(|it| !it.names().is_empty() || !is_issuer(it))
            .partition(|it| domains.iter().any(|domain| it.covers(domain)));
        // If none is for this site, the first one shows what is wrong.
        let mut leaves = if named.is_empty() { nameless } else { named };
        // A renewal that keeps the key may have been appended to the old certificate.
        leaves.sort_by_key(|leaf| std::cmp::Reverse(leaf.not_after()));
        for leaf in leaves {
            if draft.content.chains.iter().all(|it| it.leaf().public_key() != leaf.public_key()) {
                let chain = self.chain(leaf, &all, draft, cert)?;
                draft.content.chains.push(chain);
            }
        }
        draft.content.keyserver = Some(far.into_inner());
        self.count(draft, cert)
    }

    fn chain(
        &self,
        leaf: &Certificate,
        pool: &[Certificate],
        draft: &Draft,
        cert: &Paths,
    ) -> Result<Chain, ConfigError> {
        self.check(leaf, &draft.content.domains)
            .and_then(|()| Chain::try_from(with_issuers(leaf, pool)).map_err(str::to_owned))
            .map_err(|cause| self.file.error(cert.span(), format!("{}: {cause}", names(cert))))
    }

    fn count(&self, draft: &Draft, cert: &Paths) -> Result<(), ConfigError> {
        if (1..=MAX_CHAINS).contains(&draft.content.chains.len()) {
            return Ok(());
        }
        Err(self.file.error(cert.span(), format!("a site has 1 to {MAX_CHAINS} certificates")))
    }

    fn check(&self, leaf: &Certificate, domains: &[Domain]) -> Result<(), String> {
        let (start, end) = (Time::EPOCH + leaf.not_before(), Time::EPOCH + leaf.not_after());
        if end < self.now {
            return Err(format!("the certificate expired on {end}; renew it"));
        }
        if self.now < start {
            return Err(format!("the certificate is not valid until {start}; check the clock"));
        }
        let Some(domain) = domains.iter().find(|domain| !leaf.covers(domain)) else {
            return Ok(());
        };
        let covered: Vec<&str> = leaf.names().iter().take(10).map(Domain::as_str).collect();
        Err(match covered.join(", ").as_str() {
            "" => format!(
                "the certificate does not cover the domain {domain}: it has no subjectAltName, \
                 and browsers ignore the common name"
            ),
            list => format!("the certificate does not cover the domain {domain}; it is for {list}"),
        })
    }
}

/// Parses each file that a key names. An error has the key's line and the file's name.
pub fn read_each<T, E: fmt::Display>(
    config: &ConfigFile,
    paths: &Paths,
    parse: impl Fn(&[u8]) -> Result<Vec<T>, E>,
) -> Result<Vec<T>, ConfigError> {
    if paths.get_ref().is_empty() {
        return Err(config.error(paths.span(), "the list names no file"));
    }
    let mut all = Vec::new();
    for path in paths.get_ref().iter().map(|path| config.resolve(path)) {
        let refuse = |cause| config.error(paths.span(), format!("{}: {cause}", path.display()));
        let bytes = file::read(&path, MAX_FILE).map(Secret::new);
        let bytes = bytes.map_err(|error| refuse(format!("cannot read it: {error}")))?;
        all.extend(parse(bytes.expose()).map_err(|error| refuse(error.to_string()))?);
    }
    Ok(all)
}

/// The leaf, then each issuer that `pool` has, in order (RFC 8446, 4.4.2).
pub fn with_issuers(leaf: &Certificate, pool: &[Certificate]) -> Vec<Certificate> {
    let mut chain = vec![leaf.clone()];
    let mut next = 0;
    while let Some(subject) = chain.get(next).cloned() {
        for issuer in pool.iter().filter(|_| !subject.names_as_issuer(&subject)) {
            if subject.names_as_issuer(issuer) && !chain.contains(issuer) {
                chain.push(issuer.clone());
            }
        }
        next += 1;
    }
    chain
}

fn names(paths: &Paths) -> String {
    let names: Vec<_> = paths.get_ref().iter().map(|path| path.to_string_lossy()).collect();
    names.join(", ")
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, DnType, Issuer, KeyPair};

    use super::super::tests::read;
    use super::*;

    /// The PEM of a leaf, of its key and of its issuer.
    fn issue(domain: &str, last_year: i32) -> [String; 3] {
        let mut ca = CertificateParams::default();
        ca.distinguished_name.push(DnType::CommonName, format!("CA for {last_year}"));
        let (ca_key, key) = (KeyPair::generate().unwrap(), KeyPair::generate().unwrap());
        let mut leaf = CertificateParams::new([domain.to_owned()]).unwrap();
        leaf.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        let leaf = leaf.signed_by(&key, &Issuer::from_params(&ca, &ca_key)).unwrap();
        [leaf.pem(), key.serialize_pem(), ca.self_signed(&ca_key).unwrap().pem()]
    }

    fn load(cert: &str, key: Option<&str>) -> Result<Draft, String> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("c.pem"), cert).unwrap();
        std::fs::write(folder.path().join("k.pem"), key.unwrap_or_default()).unwrap();
        let key = key.map_or("", |_| "key = 'k.pem'");
        let text = format!("[[site]]\ndomains = 'a.test'\ncert = 'c.pem'\n{key}");
        read(folder.path(), &text).map(|mut drafts| drafts.remove(0))
    }

    #[test]
    fn one_file_in_any_order_gives_the_leaf_then_its_issuer() {
        let [leaf, key, ca] = issue("a.test", 2100);
        let draft = load(&format!("{ca}{key}{leaf}{ca}"), None).unwrap();
        let chain = draft.content.chains[0].certificates();
        assert_eq!(chain.iter().map(Certificate::to_pem).collect::<Vec<_>>(), [leaf, ca]);
    }

    #[test]
    fn a_site_with_a_keyserver_has_chains_and_no_key() {
        let ([leaf, key, ca], [other, ..]) = (issue("a.test", 2100), issue("b.test", 2101));
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("c.pem"), format!("{ca}{key}{leaf}{leaf}")).unwrap();
        std::fs::write(folder.path().join("o.pem"), other).unwrap();
        let load = |lines: &str, far: &str| {
            let far = format!("keyserver = {{ identity = 'ed25519:{}', {far} }}", "9f".repeat(32));
            read(folder.path(), &format!("[[site]]\ndomains = 'a.test'\n{far}\n{lines}"))
        };
        let (cert, address) = ("cert = 'c.pem'", "address = 'k.test:1'");
        let draft = load(cert, address).unwrap().remove(0);
        let [chain] = &draft.content.chains[..] else { panic!("not one chain") };
        let chain: Vec<_> = chain.certificates().iter().map(Certificate::to_pem).collect();
        assert_eq!(chain, [leaf, ca]);
        assert!(draft.keys.is_empty() && draft.content.uploaded_chains().next().is_none());
        for (lines, far, cause) in [
            ("", address, "p.toml:3: `keyserver` needs a `cert`"),
            (
                "cert = 'c.pem'\nkey = 'c.pem'",
                address,
                "p.toml:3: a site with a `keyserver` has no",
            ),
            ("cert = 'o.pem'", address, "p.toml:4: o.pem: the certificate does not cover"),
            (cert, "address = 'k.test'", "p.toml:3: the address k.test needs a port"),
            (cert, "address = []", "p.toml:3: `address` and `identity` each take 1 to 8"),
            (cert, "adress = 'k.test:1'", "did you mean `address`?"),
            (cert, "address = 'k.test:1', timeout = '1h'", "p.toml:3: `timeout` is longer"),
        ] {
            let error = load(lines, far).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn each_fault_of_a_pair_is_named() {
        let ([leaf, key, _], [second, stranger, _]) =
            (issue("a.test", 2100), issue("a.test", 2101));
        let ([old, old_key, _], [other, other_key, _]) =
            (issue("a.test", 2020), issue("b.test", 2100));
        for (error, cause) in [
            (load(&leaf, Some(&stranger)), "p.toml:4: the key in k.pem does not match"),
            (load(&(second + &leaf), Some(&key)), "p.toml:4: no key in k.pem matches"),
            (load(&leaf, None), "p.toml:3: c.pem holds no private key"),
            (load(&old, Some(&old_key)), "p.toml:3: c.pem: the certificate expired on 2020-01-01"),
            (load(&other, Some(&other_key)), "not cover the domain a.test; it is for b.test"),
        ] {
            let error = error.unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
