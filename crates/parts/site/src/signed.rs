//! Signing a site, and the check that everyone who receives one makes.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use bytes::Bytes;
use notation::{Domain, Format, FormatError, Size};
use secret::{Digest, PublicKey, Signature, Signer};
use serde::{Deserialize, Serialize};
use tee::PlatformKind;

use crate::rules::{self, Rule};
use crate::{FarKeyserver, File, Files, Site, SiteId};

/// A site as it travels and is stored. Nothing in it can be read before [`verify`](Self::verify).
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SignedSite {
    owner: PublicKey,
    document: Bytes,
    signature: Signature,
}

/// A site that its owner signed, that is sound, and whose files are all here. Only
/// [`SignedSite::verify`] makes one.
#[derive(Debug)]
pub struct VerifiedSite {
    site: Site,
    id: SiteId,
    signed: SignedSite,
    files: Arc<Files>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SiteError {
    #[error("the site was changed after it was signed, or is not signed by its owner")]
    Signature,
    #[error(transparent)]
    Format(#[from] FormatError),
    #[error("the site is larger than {MAX_DOCUMENT}, or its files than {}", File::MAX_TOTAL)]
    TooLarge,
    #[error("a site has 1 to {MAX_DOMAINS} domains and 1 to {MAX_CHAINS} certificates")]
    Count,
    #[error("a certificate of the site does not cover {0}")]
    Uncovered(Domain),
    #[error("an origin is on plain HTTP, and the owner has not allowed that")]
    PlainOrigin,
    #[error("the site's rules are not sound: {0}")]
    Rule(&'static str),
    #[error("the site's `acme` is not sound: {0}")]
    Acme(String),
    #[error("the site's `keyserver` is not sound: {0}")]
    Keyserver(String),
    #[error("the file {0} that the site names is missing")]
    MissingFile(Digest),
}

pub(crate) const DOCUMENT: Format = Format::new("site", 1);
pub(crate) const MAX_DOMAINS: usize = 1000;
pub(crate) const MAX_CHAINS: usize = 4;
const MAX_DOCUMENT: Size = Size::mib(4);
const LABEL: &str = "phoenix site";

impl Site {
    pub fn sign(&self, owner: &Signer) -> SignedSite {
        let document = Bytes::from(DOCUMENT.encode(self));
        SignedSite { owner: owner.public_key(), signature: owner.sign(LABEL, &document), document }
    }
}

impl SignedSite {
    /// `find` looks up a file by its hash.
    pub fn verify(
        self,
        mut find: impl FnMut(&Digest) -> Option<File>,
    ) -> Result<VerifiedSite, SiteError> {
        if self.size() > MAX_DOCUMENT.as_usize() {
            return Err(SiteError::TooLarge);
        }
        let signed = self.owner.verify(LABEL, &self.document, &self.signature);
        signed.map_err(|_| SiteError::Signature)?;
        let site: Site = DOCUMENT.decode(&self.document)?;
        if site.owner != self.owner {
            return Err(SiteError::Signature);
        }
        check_soundness(&site)?;
        let mut files = Files::new();
        for digest in &site.content.files {
            let file = find(digest).filter(|file| file.digest() == *digest);
            files.insert(*digest, file.ok_or(SiteError::MissingFile(*digest))?);
        }
        if files.values().map(|file| file.bytes().len()).sum::<usize>() > File::MAX_TOTAL.as_usize()
        {
            return Err(SiteError::TooLarge);
        }
        // It is kept for long, and the buffer that it was read into may be twice its size.
        let signed = Self { document: Bytes::copy_from_slice(&self.document), ..self };
        Ok(VerifiedSite { id: site.id(), site, signed, files: Arc::new(files) })
    }

    /// The document's length in bytes.
    pub fn size(&self) -> usize {
        self.document.len()
    }
}

/// Owners are not trusted either, so what the config reader checks is checked again here.
fn check_soundness(site: &Site) -> Result<(), SiteError> {
    let content = &site.content;
    if !(1..=MAX_DOMAINS).contains(&content.domains.len())
        || !(usize::from(content.acme.is_none())..=MAX_CHAINS).contains(&content.chains.len())
    {
        return Err(SiteError::Count);
    }
    let covered = |domain: &Domain| content.chains.iter().all(|chain| chain.leaf().covers(domain));
    if let Some(domain) = content.domains.iter().find(|domain| !covered(domain)) {
        return Err(SiteError::Uncovered(domain.clone()));
    }
    content
        .acme
        .iter()
        .try_for_each(|acme| acme.check(&content.domains))
        .map_err(SiteError::Acme)?;
    match &content.keyserver {
        Some(_) if content.acme.is_some() => Err("it cannot be used with `acme`".into()),
        far => far.iter().try_for_each(FarKeyserver::check),
    }
    .map_err(SiteError::Keyserver)?;
    let only_sim = site.policy.conclave.iter().all(|rule| rule.platform == PlatformKind::Sim);
    if !content.all_origins().all(|origin| origin.is_permitted(only_sim)) {
        return Err(SiteError::PlainOrigin);
    }
    if content.rules.iter().map(|rule| rule.condition.size()).sum::<usize>() > rules::MAX_SIZE {
        return Err(SiteError::Rule("there are too many"));
    }
    content.rules.iter().try_for_each(Rule::check).map_err(SiteError::Rule)?;
    let mut pages = content.rules.iter().flat_map(|rule| rule.error_pages.values());
    if let Some(page) = pages.find(|page| !content.files.contains(&page.file)) {
        return Err(SiteError::MissingFile(page.file));
    }
    Ok(())
}

impl fmt::Debug for SignedSite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SignedSite").field("owner", &self.owner).finish_non_exhaustive()
    }
}

impl VerifiedSite {
    pub fn id(&self) -> SiteId {
        self.id
    }

    /// The hash of this version's document.
    pub fn digest(&self) -> Digest {
        Digest::of(&self.signed.document)
    }

    pub fn signed(&self) -> &SignedSite {
        &self.signed
    }

    pub fn files(&self) -> &Files {
        &self.files
    }

    /// Keeps one copy of each list of files that is the same in both. Under a rule set as large as
    /// the Core Rule Set, those are most of a site's memory.
    pub fn share_with(&mut self, other: &Self) {
        if self.content.files == other.content.files {
            self.files = other.files.clone();
        }
        if let (Some(own), Some(theirs)) = (&mut self.site.content.waf, &other.content.waf)
            && own.bundle == theirs.bundle
        {
            own.bundle = theirs.bundle.clone();
        }
    }
}

impl Deref for VerifiedSite {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Content, OriginUrl};

    fn site(owner: &Signer) -> Site {
        let (mut site, _) = Site::sample(owner, "a.test", tee::Policy::default());
        site.content.origins.push("https://origin.test".parse::<OriginUrl>().unwrap().into());
        site
    }

    #[test]
    fn a_site_changed_after_signing_is_refused() {
        let owner = Signer::generate();
        let site = site(&owner);
        let signed = site.sign(&owner);
        assert_eq!(*signed.clone().verify(|_| None).unwrap(), site);
        for at in 0..signed.size() {
            let mut document = signed.document.to_vec();
            document[at] ^= 1;
            let changed = SignedSite { document: document.into(), ..signed.clone() };
            assert_eq!(changed.verify(|_| None).unwrap_err(), SiteError::Signature);
        }
    }

    /// So its bytes are those of a release that has no such field, and each reads the other's.
    #[test]
    fn a_site_that_gives_its_key_is_written_without_the_keyserver_field() {
        let owner = Signer::generate();
        let (mut site, field) = (site(&owner), b"keyserver");
        let has_field = |site: &Site| DOCUMENT.encode(site).windows(9).any(|it| it == field);
        assert!(!has_field(&site));
        let (address, identity) = (vec!["k.test:1".parse().unwrap()], vec![owner.public_key()]);
        let (address, identity) = (notation::List(address), notation::List(identity));
        site.content.keyserver = Some(FarKeyserver { address, identity, timeout: site.lease });
        assert!(has_field(&site));
        assert!(matches!(site.sign(&owner).verify(|_| None), Err(SiteError::Keyserver(_))));
    }

    #[test]
    fn nobody_can_sign_in_another_owners_name() {
        let forged = site(&Signer::generate()).sign(&Signer::generate());
        assert_eq!(forged.verify(|_| None).unwrap_err(), SiteError::Signature);
    }

    #[test]
    fn a_signature_does_not_make_an_unsound_site_good() {
        let owner = Signer::generate();
        let refusal = |change: &dyn Fn(&mut Content)| {
            let mut site = site(&owner);
            change(&mut site.content);
            site.sign(&owner).verify(|_| Some(Bytes::from("other").into())).unwrap_err()
        };
        let other: Domain = "b.test".parse().unwrap();
        assert_eq!(
            refusal(&|c| c.domains.push(other.clone())),
            SiteError::Uncovered(other.clone())
        );
        assert_eq!(refusal(&|c| c.chains.clear()), SiteError::Count);
        assert_eq!(refusal(&|c| c.origins[0].url.tls = false), SiteError::PlainOrigin);
        let named = Digest::of(b"rules");
        assert_eq!(refusal(&|c| c.files = [named].into()), SiteError::MissingFile(named));
    }
}
