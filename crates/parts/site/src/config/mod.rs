//! The `[[site]]` tables of `phoenix.toml`.

mod acme;
mod certificates;
mod client_cert;
mod rules;

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;

pub use certificates::{read_each, with_issuers};
use clock::Time;
use notation::{ConfigError, ConfigFile, Domain, List, Period, Size, Spanned};
use serde::Deserialize;
use tee::Policy;

use crate::acme::Secrets;
use crate::firewall::{WafError, WafLoader, WafTable};
use crate::rules::Rule;
use crate::signed::MAX_DOMAINS;
use crate::{Content, FarKeyserver, File, Limits, Origin, Site, SiteKey, Timeouts, VerifiedSite};

/// A site as its owner described it: all but the version and the signature.
#[derive(Clone, Debug)]
pub struct Draft {
    pub name: String,
    pub lease: Period,
    pub expires: Option<Time>,
    /// If not the owner's usual one.
    pub policy: Option<Policy>,
    /// With no chains and no `acme`, the owner's local CA is to issue one.
    pub content: Content,
    pub keys: Vec<SiteKey>,
    pub acme_secrets: Secrets,
    /// For `content.client_chain`.
    pub client_key: Option<SiteKey>,
    /// Whether the owner's command is to make those two as it pushes.
    pub issue_client_cert: bool,
    pub files: Vec<File>,
    /// For the owner to see, each with its file and line.
    pub warnings: Vec<String>,
}

/// One `[[site]]`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SiteTable {
    name: Option<Spanned<String>>,
    domains: Spanned<List<Domain>>,
    origin: Option<Spanned<List<Origin>>>,
    origin_ca: Option<Spanned<List<PathBuf>>>,
    client_cert: Option<Spanned<client_cert::ClientCert>>,
    client_key: Option<Spanned<List<PathBuf>>>,
    cert: Option<Spanned<List<PathBuf>>>,
    key: Option<Spanned<List<PathBuf>>>,
    keyserver: Option<Spanned<FarKeyserver>>,
    acme: Option<acme::AcmeTable>,
    lease: Option<Spanned<Period>>,
    expires: Option<Spanned<toml::Value>>,
    policy: Option<PathBuf>,
    max_body: Option<Size>,
    timeouts: Option<Spanned<Timeouts>>,
    waf: Option<Spanned<WafTable>>,
    #[serde(default)]
    access_log: bool,
    #[serde(default)]
    rule: Vec<Spanned<Rule<PathBuf>>>,
}

/// What reading a table needs besides the table.
#[derive(Clone, Copy, Debug)]
pub struct Reader<'a> {
    pub file: &'a ConfigFile,
    pub now: Time,
    /// Whether the sites will run under `sim` alone, where plain HTTP to loopback is allowed.
    pub only_sim: bool,
    /// The owner's word for every origin, given on the command line.
    pub allow_plain: bool,
}

const MAX_ORIGINS: usize = 64;
const MIN_LEASE: Period = Period::seconds(1);

impl Draft {
    /// A site with every default, named after its first domain.
    pub fn new(domains: Vec<Domain>, origins: Vec<Origin>) -> Self {
        let mut distinct = Vec::new();
        for domain in domains {
            if !distinct.contains(&domain) {
                distinct.push(domain);
            }
        }
        Self {
            name: distinct.first().map(Domain::to_string).unwrap_or_default(),
            lease: Site::DEFAULT_LEASE,
            expires: None,
            policy: None,
            content: Content { domains: distinct, origins, ..Content::default() },
            keys: Vec::new(),
            acme_secrets: Secrets::default(),
            client_key: None,
            issue_client_cert: false,
            files: Vec::new(),
            warnings: Vec::new(),
        }
    }

    pub fn needs_local_certificate(&self) -> bool {
        self.content.chains.is_empty() && self.content.acme.is_none()
    }

    pub fn add_file(&mut self, file: File) {
        if self.content.files.insert(file.digest()) {
            self.files.push(file);
        }
    }
}

/// With no private keys: the provisioner has them.
impl From<&VerifiedSite> for Draft {
    fn from(site: &VerifiedSite) -> Self {
        Self {
            name: site.name.clone(),
            lease: site.lease,
            expires: site.expires,
            policy: Some(site.policy.clone()),
            content: site.content.clone(),
            files: site.files().values().cloned().collect(),
            ..Self::new(Vec::new(), Vec::new())
        }
    }
}

impl Reader<'_> {
    /// Reads every file that the tables name, and checks all that can be checked offline.
    pub fn drafts(&self, tables: Vec<SiteTable>) -> Result<Vec<Draft>, ConfigError> {
        let mut domains = HashMap::new();
        let mut names = HashMap::new();
        let mut drafts = Vec::new();
        let mut firewalls = WafLoader::default();
        for table in tables {
            let at = table.domains.span();
            let named_at = table.name.as_ref().map_or(at.clone(), Spanned::span);
            let draft = self.draft(table, &mut firewalls)?;
            for domain in &draft.content.domains {
                if let Some(first) = domains.insert(domain.clone(), at.clone()) {
                    return Err(self.repeated(at, first, &format!("the domain {domain}")));
                }
            }
            if let Some(first) = names.insert(draft.name.clone(), named_at.clone()) {
                return Err(self.repeated(named_at, first, &format!("the name {}", draft.name)));
            }
            drafts.push(draft);
        }
        Ok(drafts)
    }

    fn draft(&self, table: SiteTable, firewalls: &mut WafLoader) -> Result<Draft, ConfigError> {
        let at = table.domains.span();
        let domains = table.domains.into_inner().0;
        if !(1..=MAX_DOMAINS).contains(&domains.len()) {
            return Err(self.file.error(at, format!("a site has 1 to {MAX_DOMAINS} domains")));
        }
        let origins = table.origin.map(|origins| self.origins(origins)).transpose()?;
        let mut draft = Draft::new(domains, origins.unwrap_or_default());
        if let Some(name) = table.name {
            if !(1..=253).contains(&name.get_ref().len())
                || name.get_ref().contains(char::is_control)
            {
                return Err(self.file.error(name.span(), "a name is one line of 1 to 253 bytes"));
            }
            draft.name = name.into_inner();
        }
        if let Some(lease) = table.lease {
            if *lease.get_ref() < MIN_LEASE {
                return Err(self
                    .file
                    .error(lease.span(), format!("a lease is at least {MIN_LEASE}")));
            }
            draft.lease = lease.into_inner();
        }
        draft.expires = table.expires.map(|expires| self.expiry(&expires)).transpose()?;
        if let Some(path) = table.policy {
            draft.policy = Some(ConfigFile::read(&self.file.resolve(path))?.parse()?);
        }
        draft.content.limits = self.limits(table.max_body, table.timeouts)?;
        draft.content.access_log = table.access_log;
        self.add_rules(&mut draft, table.rule)?;
        if let Some(waf) = &table.waf {
            self.add_firewall(&mut draft, waf, firewalls)?;
        }
        if let Some(paths) = &table.origin_ca {
            draft.content.origin_ca = self.certificates(paths)?;
        }
        self.add_client_cert(&mut draft, table.client_cert, table.client_key.as_ref())?;
        if let Some(acme) = table.acme {
            self.add_acme(&mut draft, acme)?;
        }
        if let Some(far) = table.keyserver {
            self.add_far_chains(&mut draft, far, table.cert.as_ref(), table.key.as_ref())?;
            return Ok(draft);
        }
        match (&table.cert, &table.key) {
            (Some(cert), _) if self.is_outlived(&draft, cert) => {}
            (Some(cert), key) => self.add_chains(&mut draft, cert, key.as_ref(), "key")?,
            (None, Some(key)) => return Err(self.file.error(key.span(), "`key` needs a `cert`")),
            (None, None) => {}
        }
        Ok(draft)
    }

    fn add_firewall(
        &self,
        draft: &mut Draft,
        table: &Spanned<WafTable>,
        firewalls: &mut WafLoader,
    ) -> Result<(), ConfigError> {
        let loaded = firewalls.load(table.get_ref(), |path| self.file.resolve(path), "");
        let loaded = loaded.map_err(|error| match error {
            WafError::Table(cause) => self.file.error(table.span(), cause),
            WafError::Rules(notice) => {
                ConfigError { path: notice.file.into(), line: notice.line, cause: notice.text }
            }
        })?;
        loaded.files.into_values().for_each(|file| draft.add_file(file));
        draft.warnings.extend(loaded.warnings.iter().map(ToString::to_string));
        draft.content.waf = Some(loaded.waf);
        Ok(())
    }

    fn origins(&self, origins: Spanned<List<Origin>>) -> Result<Vec<Origin>, ConfigError> {
        let at = origins.span();
        let mut origins = origins.into_inner().0;
        if origins.is_empty() {
            return Err(self.file.error(at, format!("`origin` takes 1 to {MAX_ORIGINS} origins")));
        }
        self.permit(&mut origins, at)?;
        Ok(origins)
    }

    fn permit(&self, origins: &mut [Origin], at: Range<usize>) -> Result<(), ConfigError> {
        if origins.iter().map(|origin| origin.address.len().max(1)).sum::<usize>() > MAX_ORIGINS {
            let cause =
                format!("`origin` takes 1 to {MAX_ORIGINS} origins, counting each `address`");
            return Err(self.file.error(at, cause));
        }
        for origin in origins {
            origin.allow_plain |= self.allow_plain;
            if !origin.is_permitted(self.only_sim) {
                let url = &origin.url;
                let cause = format!(
                    "the host could read and change all traffic to {url}; use https://, or accept \
                     that with origin = {{ url = \"{url}\", allow_plain = true }}"
                );
                return Err(self.file.error(at, cause));
            }
        }
        Ok(())
    }

    /// A date, or a duration from now.
    fn expiry(&self, expires: &Spanned<toml::Value>) -> Result<Time, ConfigError> {
        let text = match expires.get_ref() {
            toml::Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        let time = text
            .parse()
            .or_else(|error| text.parse().map(|it: Period| self.now + it.0).or(Err(error)));
        match time
            .map_err(|error| self.file.error(expires.span(), format!("{error}, or as \"90d\"")))?
        {
            time if time <= self.now => {
                Err(self.file.error(expires.span(), format!("{time} is past")))
            }
            time => Ok(time),
        }
    }

    fn limits(
        &self,
        max_body: Option<Size>,
        timeouts: Option<Spanned<Timeouts>>,
    ) -> Result<Limits, ConfigError> {
        let mut limits = Limits::default();
        limits.max_body = max_body.unwrap_or(limits.max_body);
        if let Some(timeouts) = timeouts {
            timeouts.get_ref().check().map_err(|cause| self.file.error(timeouts.span(), cause))?;
            limits.timeouts = timeouts.into_inner();
        }
        Ok(limits)
    }

    fn repeated(&self, at: Range<usize>, first: Range<usize>, what: &str) -> ConfigError {
        let line = self.file.error(first, "").line.unwrap_or_default();
        self.file.error(at, format!("{what} already belongs to the site on line {line}"))
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::path::Path;

    use super::*;

    pub(crate) const NOW: Time = Time::from_secs(1_800_000_000);

    pub(crate) fn read(folder: &Path, text: &str) -> Result<Vec<Draft>, String> {
        #[derive(Deserialize)]
        struct Whole {
            site: Vec<SiteTable>,
        }
        let file = ConfigFile::new(&folder.join("p.toml"), text.as_bytes());
        let reader = Reader { file: &file, now: NOW, only_sim: true, allow_plain: false };
        file.parse().and_then(|whole: Whole| reader.drafts(whole.site)).map_err(|e| e.to_string())
    }

    #[test]
    fn an_origin_is_a_url_a_table_or_a_list_of_either() {
        let origins = |value: &str| {
            let text = format!("[[site]]\ndomains = 'A.test.'\norigin = {value}");
            read(Path::new(""), &text).unwrap().remove(0).content.origins
        };
        assert_eq!(origins("'https://o.test'"), origins("{ url = 'https://o.test/' }"));
        let two = origins("['https://o.test', { url = 'https://b.test', backup = true }]");
        assert_eq!(two.iter().map(|origin| origin.backup).collect::<Vec<_>>(), [false, true]);
    }

    #[test]
    fn a_mistake_is_reported_with_its_line() {
        for (rest, error) in [
            ("orgin = 'https://o.test'", "p.toml:3: unknown key `orgin`; did you mean `origin`?"),
            ("origin = { uri = 'x' }", "p.toml:3: unknown key `uri`; did you mean `url`?"),
            ("origin = 'o.test'", "p.toml:3: an origin's URL starts with https://"),
            ("origin = 'http://o.test'", "p.toml:3: the host could read and change all traffic"),
            (
                "origin = { url = 'https://o.test', health = 'up' }",
                "p.toml:3: a health check's path starts with /",
            ),
            (
                "origin = { url = 'https://o.test', health = { path = '/', interval = '1ms' } }",
                "p.toml:3: a health check's interval and timeout are at least 100ms",
            ),
            ("expires = 2020-01-31", "p.toml:3: 2020-01-31T00:00:00Z is past"),
            ("expires = 'soon'", "p.toml:3: \"soon\" is not a time"),
            ("origin = []", "p.toml:3: `origin` takes 1 to 64 origins"),
            ("key = 'k.pem'", "p.toml:3: `key` needs a `cert`"),
            ("timeouts = { idle = '0s' }", "p.toml:3: a timeout is longer than 0s"),
            (
                "[[site]]\ndomains = ['A.TEST']",
                "p.toml:4: the domain a.test already belongs to the site on line 2",
            ),
        ] {
            let text = format!("[[site]]\ndomains = ['a.test']\n{rest}");
            let found = read(Path::new(""), &text).unwrap_err();
            assert!(found.starts_with(error), "{found}");
        }
    }
}
