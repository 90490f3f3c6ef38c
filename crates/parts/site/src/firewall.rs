//! A site's firewall: the `waf` key, and what the signed site says of it.

use std::collections::HashMap;
use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs, io};

use bytes::Bytes;
use notation::{List, Size};
use secret::Digest;
use serde::de::{Error, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use waf::{Bundle, Gatherer, Ids, Mode, Modes, Notice, RuleSet};

use crate::{File, Files};

const MAX_FILE: Size = Size::mib(16);
const NO_PRESET: &str = "the Core Rule Set is not installed here. On Debian or Ubuntu, run `apt \
    install modsecurity-crs`. Elsewhere, unpack a release from coreruleset.org and name its files \
    in place of the preset: rules = [\"crs-setup.conf.example\", \"rules/*.conf\"]";

/// As the owner signs it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Waf {
    pub bundle: Bundle,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    mode: Option<Mode>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    block: Vec<RangeInclusive<u32>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    detect: Vec<RangeInclusive<u32>>,
}

impl Waf {
    pub fn modes(&self) -> Modes {
        let [block, detect] = [&self.block, &self.detect].map(|ids| ids.iter().cloned().collect());
        Modes { site: self.mode, block, detect }
    }

    /// The notices are warnings.
    pub fn compile(&self, files: &Files) -> Result<(Arc<RuleSet>, Vec<Notice>), Notice> {
        RuleSet::compile(&self.bundle, |digest| files.get(digest).map(|file| &file.bytes()[..]))
    }

    /// Changes whenever the rules might judge a response differently.
    pub(crate) fn digest(&self) -> Digest {
        let all = (self.bundle.fingerprint(), self.mode, &self.block, &self.detect);
        Digest::of(&crate::signed::DOCUMENT.encode(&all))
    }
}

/// The `waf` key of a `[[site]]`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WafTable {
    pub preset: Option<Preset>,
    pub paranoia: Option<u8>,
    pub rules: Option<List<PathBuf>>,
    pub mode: Option<Mode>,
    #[serde(default)]
    pub block: Vec<IdRange>,
    #[serde(default)]
    pub detect: Vec<IdRange>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Preset {
    Crs,
}

/// `942100`, or `"942000-942999"`.
#[derive(Clone, Debug)]
pub struct IdRange(RangeInclusive<u32>);

#[derive(Debug, thiserror::Error)]
pub enum WafError {
    /// About the table itself.
    #[error("{0}")]
    Table(String),
    #[error(transparent)]
    Rules(Notice),
}

/// Rule files that were read, and found to compile.
#[derive(Clone, Debug)]
pub struct LoadedWaf {
    pub waf: Waf,
    pub files: Files,
    pub rules: Arc<RuleSet>,
    pub warnings: Vec<Notice>,
}

/// Reads and compiles each choice of files once, however many sites make it.
#[derive(Debug, Default)]
pub struct WafLoader(HashMap<Choice, LoadedWaf>);

#[derive(Debug, PartialEq, Eq, Hash)]
struct Choice {
    preset: Option<Preset>,
    paranoia: Option<u8>,
    globs: Vec<PathBuf>,
    more: String,
}

impl WafLoader {
    /// `resolve` gives the path that one in the table stands for. `more` is rules to add at the end.
    pub fn load(
        &mut self,
        table: &WafTable,
        resolve: impl Fn(&Path) -> PathBuf,
        more: &str,
    ) -> Result<LoadedWaf, WafError> {
        let globs: Vec<PathBuf> =
            table.rules.iter().flat_map(|list| &list.0).map(|glob| resolve(glob)).collect();
        let [block, detect] = [&table.block, &table.detect]
            .map(|ids| ids.iter().map(|range| range.0.clone()).collect::<Vec<_>>());
        let refuse = |cause: &str| Err(WafError::Table(cause.into()));
        if table.preset.is_none() && globs.is_empty() {
            return refuse("a firewall needs `rules`, or preset = \"crs\"");
        }
        if table.paranoia.is_some_and(|level| !(1..=4).contains(&level)) {
            return refuse("`paranoia` is 1, 2, 3 or 4");
        }
        let choice =
            Choice { preset: table.preset, paranoia: table.paranoia, globs, more: more.into() };
        let loaded = match self.0.get(&choice) {
            Some(loaded) => loaded.clone(),
            None => {
                let loaded = choice.read(Path::new("/"))?;
                self.0.entry(choice).or_insert(loaded).clone()
            }
        };
        if let Some(range) =
            block.iter().chain(&detect).find(|range| !loaded.rules.has_rule_in(range))
        {
            let (first, last) = (range.start(), range.end());
            let ids = if first == last { first.to_string() } else { format!("{first}-{last}") };
            return refuse(&format!("`block` or `detect` names {ids}, and no such rule is loaded"));
        }
        Ok(LoadedWaf { waf: Waf { mode: table.mode, block, detect, ..loaded.waf }, ..loaded })
    }
}

impl Choice {
    /// The owner's own rules go between the preset's setup and its rules, where they can change
    /// its settings and exclude its rules by either means.
    fn read(&self, root: &Path) -> Result<LoadedWaf, WafError> {
        let (before, after) = self
            .preset
            .map(|Preset::Crs| find_core_rule_set(root))
            .transpose()?
            .unwrap_or_default();
        let mut gatherer = Gatherer::new(&Disk);
        let add = |gatherer: &mut Gatherer<'_>, globs: &[PathBuf]| {
            globs.iter().try_for_each(|glob| gatherer.add(glob)).map_err(|notice| {
                match notice.line {
                    Some(_) => WafError::Rules(notice),
                    None => WafError::Table(notice.to_string()),
                }
            })
        };
        add(&mut gatherer, &before)?;
        if let Some(level) = self.paranoia {
            // The first name is that of CRS 4, the second that of CRS 3.
            let set = format!(
                "setvar:tx.blocking_paranoia_level={level},setvar:tx.paranoia_level={level}"
            );
            gatherer
                .add_text("paranoia", &format!("SecAction id:2147480000,phase:1,pass,nolog,{set}"));
        }
        add(&mut gatherer, &self.globs)?;
        add(&mut gatherer, &after)?;
        if !self.more.is_empty() {
            gatherer.add_text("exclusions", &self.more);
        }
        let (bundle, contents) = gatherer.finish();
        let files = contents
            .into_iter()
            .map(|(digest, bytes)| (digest, File::from(Bytes::from(bytes))))
            .collect();
        let waf = Waf { bundle, mode: None, block: Vec::new(), detect: Vec::new() };
        let (rules, warnings) = waf.compile(&files).map_err(WafError::Rules)?;
        Ok(LoadedWaf { waf, files, rules, warnings })
    }
}

/// The files that come before the owner's, and after, as Debian's modsecurity-crs lays them out.
fn find_core_rule_set(root: &Path) -> Result<(Vec<PathBuf>, Vec<PathBuf>), WafError> {
    let (local, rules) =
        (root.join("etc/modsecurity/crs"), root.join("usr/share/modsecurity-crs/rules"));
    let setup = local.join("crs-setup.conf");
    if !setup.is_file() || !rules.is_dir() {
        return Err(WafError::Table(NO_PRESET.into()));
    }
    let optional = |name| Some(local.join(name)).filter(|path| path.is_file());
    let before = [Some(setup), optional("REQUEST-900-EXCLUSION-RULES-BEFORE-CRS.conf")];
    let after =
        [Some(rules.join("*.conf")), optional("RESPONSE-999-EXCLUSION-RULES-AFTER-CRS.conf")];
    Ok((before.into_iter().flatten().collect(), after.into_iter().flatten().collect()))
}

struct Disk;

impl waf::Files for Disk {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        notation::file::read(path, MAX_FILE)
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<OsString>> {
        fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect()
    }
}

impl<'de> Deserialize<'de> for IdRange {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct NumberOrText;

        impl Visitor<'_> for NumberOrText {
            type Value = IdRange;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a rule id, or a range such as \"942000-942999\"")
            }

            fn visit_i64<E: Error>(self, id: i64) -> Result<IdRange, E> {
                self.visit_str(&id.to_string())
            }

            fn visit_str<E: Error>(self, text: &str) -> Result<IdRange, E> {
                Ids::parse_range(text).map(IdRange).map_err(E::custom)
            }
        }

        from.deserialize_any(NumberOrText)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Draft;
    use crate::config::tests::read;

    fn draft(waf: &str, rules: &str) -> Result<Draft, String> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("r.conf"), rules).unwrap();
        fs::write(folder.path().join("words.data"), "one\n").unwrap();
        read(folder.path(), &format!("[[site]]\ndomains = 'a.test'\nwaf = {waf}"))
            .map(|mut drafts| drafts.remove(0))
    }

    #[test]
    fn the_site_names_its_rule_and_data_files_by_hash() {
        let rules = "SecRule ARGS \"@pmFromFile words.data\" id:7,deny\nSecAuditEngine On";
        let draft =
            draft("{ rules = '*.conf', mode = 'detect', block = [7], detect = ['1-9'] }", rules)
                .unwrap();
        assert_eq!(
            draft.content.files,
            [Digest::of(rules.as_bytes()), Digest::of(b"one\n")].into()
        );
        assert!(draft.warnings[0].contains("r.conf:2: SecAuditEngine has no effect"));
        let modes = draft.content.waf.unwrap().modes();
        assert!(
            modes.site == Some(Mode::Detect) && modes.block.contains(7) && modes.detect.contains(9)
        );
    }

    #[test]
    fn a_mistake_is_reported_with_its_own_file_and_line() {
        for (waf, rules, error) in [
            ("{ rules = 'r.conf' }", "\nSecRule ARGS", "r.conf:2: SecRule cannot take"),
            ("{ rules = 'x/*.conf' }", "", "no file matches"),
            ("{ rules = 'absent.conf' }", "", "p.toml:3: "),
            ("{ mode = 'block' }", "", "p.toml:3: a firewall needs `rules`"),
            (
                "{ rules = 'r.conf', detect = [8] }",
                "SecAction id:7",
                "p.toml:3: `block` or `detect` names 8",
            ),
            ("{ rules = 'r.conf', paranoia = 5 }", "", "p.toml:3: `paranoia` is"),
        ] {
            let found = draft(waf, rules).unwrap_err();
            assert!(found.contains(error), "{found}");
        }
    }

    #[test]
    fn other_rules_or_modes_empty_the_cache() {
        let digest = |waf, rules| draft(waf, rules).unwrap().content.cache_digest();
        let first = digest("{ rules = 'r.conf' }", "SecAction id:1");
        assert_eq!(first, digest("{ rules = 'r.conf' }", "SecAction id:1"));
        assert_ne!(first, digest("{ rules = 'r.conf' }", "SecAction id:2"));
        assert_ne!(first, digest("{ rules = 'r.conf', mode = 'detect' }", "SecAction id:1"));
    }

    #[test]
    fn a_missing_preset_says_how_to_get_it() {
        let choice = Choice {
            preset: Some(Preset::Crs),
            paranoia: None,
            globs: Vec::new(),
            more: String::new(),
        };
        let error = choice.read(tempfile::tempdir().unwrap().path()).unwrap_err();
        assert!(error.to_string().contains("apt install modsecurity-crs"));
    }
}
