//! The second stage of loading: from a bundle's files to a [`Program`].

mod actions;
mod finish;
pub(crate) mod syntax;
mod terms;

use std::collections::HashMap;

use secret::Digest;

use self::syntax::Directive;
use self::terms::{Terms, unknown};
use crate::bundle::{Bundle, MAX_INCLUDE_DEPTH, MAX_SOURCE, Place};
use crate::rule::{Action, Engine, Ids, Link, Phase, Program, Rule, Settings, Template};
use crate::transform::UnicodeMap;
use crate::variable::{Kind, Target};

const MAX_RULES: usize = 100_000;
/// Bodies are inspected in memory. These are in MiB.
const MAX_BODY: usize = 256;
const MAX_PARSED_BODY: usize = 64;

/// These name the host's files and logs, or tune ModSecurity's own machinery.
const IGNORED: &[&str] = &[
    "SecAuditEngine",
    "SecAuditLog",
    "SecAuditLog2",
    "SecAuditLogDirMode",
    "SecAuditLogFileMode",
    "SecAuditLogFormat",
    "SecAuditLogParts",
    "SecAuditLogPrefix",
    "SecAuditLogRelevantStatus",
    "SecAuditLogStorageDir",
    "SecAuditLogType",
    "SecCollectionTimeout",
    "SecDataDir",
    "SecDebugLog",
    "SecDebugLogLevel",
    "SecGeoLookupDb",
    "SecGuardianLog",
    "SecHttpBlKey",
    "SecPcreMatchLimit",
    "SecPcreMatchLimitRecursion",
    "SecRequestBodyInMemoryLimit",
    "SecSensorId",
    "SecServerSignature",
    "SecStatusEngine",
    "SecTmpDir",
    "SecTmpSaveUploadedFiles",
    "SecUploadDir",
    "SecUploadFileMode",
    "SecUploadKeepFiles",
    "SecWebAppId",
];
const DIRECTIVES: &[&str] = &[
    "Include",
    "IncludeOptional",
    "SecAction",
    "SecArgumentSeparator",
    "SecArgumentsLimit",
    "SecComponentSignature",
    "SecDefaultAction",
    "SecMarker",
    "SecRequestBodyAccess",
    "SecRequestBodyJsonDepthLimit",
    "SecRequestBodyLimit",
    "SecRequestBodyLimitAction",
    "SecRequestBodyNoFilesLimit",
    "SecResponseBodyAccess",
    "SecResponseBodyLimit",
    "SecResponseBodyLimitAction",
    "SecResponseBodyMimeType",
    "SecResponseBodyMimeTypesClear",
    "SecRule",
    "SecRuleEngine",
    "SecRuleRemoveById",
    "SecRuleRemoveByMsg",
    "SecRuleRemoveByTag",
    "SecRuleUpdateActionById",
    "SecRuleUpdateTargetById",
    "SecRuleUpdateTargetByMsg",
    "SecRuleUpdateTargetByTag",
    "SecUnicodeMapFile",
    "SecUploadFileLimit",
];

pub(crate) type Fault = (Place, String);
type Contents<'a, 'b> = &'a dyn Fn(&Digest) -> Option<&'b [u8]>;

/// Returns the warnings too.
pub(crate) fn load(
    bundle: &Bundle,
    contents: Contents<'_, '_>,
) -> Result<(Program, Vec<Fault>), Fault> {
    let mut loader = Loader {
        bundle,
        contents,
        place: Place::default(),
        read: 0,
        terms: Terms::new(),
        settings: Settings::default(),
        defaults: Default::default(),
        rules: Vec::new(),
        chained: false,
        ids: HashMap::new(),
        markers: HashMap::new(),
        removals: Vec::new(),
        edits: Vec::new(),
        warnings: Vec::new(),
    };
    let loaded = bundle.roots.iter().try_for_each(|file| loader.file(*file, 0));
    loaded.and_then(|()| loader.finish()).map_err(|cause| (loader.place, cause))
}

struct Loader<'a, 'b> {
    bundle: &'a Bundle,
    contents: Contents<'a, 'b>,
    /// What an error is about.
    place: Place,
    /// Bytes of text so far. A file counts each time that it is used.
    read: usize,
    terms: Terms,
    settings: Settings,
    /// From `SecDefaultAction`: what each phase's rules start from.
    defaults: [Option<(Rule, Link)>; 5],
    rules: Vec<Rule>,
    /// Whether the last rule waits for another link.
    chained: bool,
    ids: HashMap<u32, Place>,
    /// For each name, how many rules come before each marker that has it.
    markers: HashMap<String, Vec<usize>>,
    removals: Vec<(Place, Choice, Option<Target>)>,
    edits: Vec<(Place, Choice, Edit)>,
    warnings: Vec<Fault>,
}

/// The rules that an exclusion is about.
enum Choice {
    Ids(Ids),
    Tag(String),
    Message(String),
}

enum Edit {
    Remove,
    Targets(Vec<Target>, Vec<Target>),
    Actions(String),
}

impl Loader<'_, '_> {
    fn file(&mut self, file: usize, depth: usize) -> Result<(), String> {
        if depth > MAX_INCLUDE_DEPTH {
            return Err("Include goes more than 16 files deep; do two include each other?".into());
        }
        for directive in syntax::directives(&self.text(file)?) {
            self.place =
                Place { file, line: directive.as_ref().map_or_else(|(line, _)| *line, |d| d.line) };
            self.directive(&directive.map_err(|(_, cause)| cause)?, depth)?;
        }
        if self.chained { Err("`chain` must be followed by a SecRule".into()) } else { Ok(()) }
    }

    fn text(&mut self, file: usize) -> Result<String, String> {
        let bytes = self.bundle.files.get(file).and_then(|entry| (self.contents)(&entry.digest));
        let bytes = bytes.ok_or("a rule file did not come with the site")?;
        self.read += bytes.len() + 1024;
        if self.read > 2 * MAX_SOURCE {
            return Err(
                "the rules are more than 32MiB, counting a file each time it is used".into()
            );
        }
        Ok(notation::decode_text(bytes))
    }

    fn directive(&mut self, directive: &Directive, depth: usize) -> Result<(), String> {
        let name = directive.name.to_ascii_lowercase();
        if self.chained && name != "secrule" && name != "secaction" {
            return Err("`chain` must be followed by a SecRule".into());
        }
        let mut data = String::new();
        for (path, kind) in directive.references() {
            let files =
                self.bundle.files.get(self.place.file).and_then(|file| file.paths.get(path));
            for file in files.ok_or(format!("{path} did not come with the site"))? {
                if kind == syntax::Reference::Data {
                    let text = self.text(*file)?;
                    self.vet_data(path, &text);
                    data = data + &text + "\n";
                } else {
                    self.file(*file, depth + 1)?;
                }
            }
        }
        let words: Vec<&str> = directive.words.iter().map(String::as_str).collect();
        let ids = |words: &[&str]| {
            let ranges = words
                .iter()
                .flat_map(|word| word.split([' ', ',']))
                .filter(|word| !word.is_empty());
            ranges.map(Ids::parse_range).collect::<Result<Ids, _>>().map(Choice::Ids)
        };
        let (choice, edit) = match (name.as_str(), words.as_slice()) {
            ("include" | "includeoptional", [_]) => return Ok(()),
            ("secrule", [targets, operator]) => {
                return self.rule(Some((targets, operator, &data)), "");
            }
            ("secrule", [targets, operator, actions]) => {
                return self.rule(Some((targets, operator, &data)), actions);
            }
            ("secaction", [actions]) => return self.rule(None, actions),
            ("secdefaultaction", [actions]) => return self.default_action(actions),
            ("secmarker", [name]) => {
                self.markers.entry((*name).into()).or_default().push(self.rules.len());
                return Ok(());
            }
            ("secruleremovebyid", [_, ..]) => (ids(&words)?, Edit::Remove),
            ("secruleremovebytag", [tag]) => (Choice::Tag((*tag).into()), Edit::Remove),
            ("secruleremovebymsg", [text]) => (Choice::Message((*text).into()), Edit::Remove),
            ("secruleupdateactionbyid", [id, actions]) => {
                (ids(&[id])?, Edit::Actions((*actions).into()))
            }
            ("secruleupdatetargetbyid", [id, rest @ ..]) => (ids(&[id])?, self.new_targets(rest)?),
            ("secruleupdatetargetbytag", [tag, rest @ ..]) => {
                (Choice::Tag((*tag).into()), self.new_targets(rest)?)
            }
            ("secruleupdatetargetbymsg", [text, rest @ ..]) => {
                (Choice::Message((*text).into()), self.new_targets(rest)?)
            }
            _ => return self.setting(&directive.name, &words, &data),
        };
        self.edits.push((self.place, choice, edit));
        Ok(())
    }

    fn vet_data(&mut self, path: &str, text: &str) {
        let mut lines = terms::data_lines(text).peekable();
        if lines.peek().is_none() {
            self.warnings.push((self.place, format!("{path} lists nothing")));
        } else if lines.all(|line| line.ends_with([' ', '\t'])) {
            let text = format!("each line of {path} ends in a space, which is part of its phrase");
            self.warnings.push((self.place, text));
        }
    }

    fn new_targets(&mut self, words: &[&str]) -> Result<Edit, String> {
        let [targets] = words else {
            return Err("write the rule, then one list of targets; to replace a target, exclude it with `!`".into());
        };
        let (wanted, excluded) = self.terms.targets(targets)?;
        if !std::mem::take(&mut self.terms.lasting_reads).is_empty() {
            return Err(crate::fold::NOTHING_LASTS.into());
        }
        self.terms.unsupported.take().map_or(Ok(Edit::Targets(wanted, excluded)), Err)
    }

    fn setting(&mut self, name: &str, words: &[&str], data: &str) -> Result<(), String> {
        let settings = &mut self.settings;
        let limit = |word: &str, most: usize| {
            let number = word.parse().ok().filter(|number| (1..=most).contains(number));
            number.ok_or(format!("{name} takes a number from 1 to {most}, not `{word}`"))
        };
        let mut size = |word: &str, most: usize| {
            let size = limit(word, 1 << 40)?;
            if size > most << 20 {
                self.warnings.push((
                    self.place,
                    format!("{name} is lowered to its greatest value, {most}MiB"),
                ));
            }
            Ok::<_, String>(size.min(most << 20))
        };
        let refuses = |word: &str| one_of(word, &[("Reject", true), ("ProcessPartial", false)]);
        let is_in = |list: &[&str]| list.iter().any(|known| known.eq_ignore_ascii_case(name));
        match (name.to_ascii_lowercase().as_str(), words) {
            ("secruleengine", [word]) => settings.engine = engine(word)?,
            ("secrequestbodyaccess", [word]) => settings.request_body = switch(word)?,
            ("secrequestbodylimit", [word]) => settings.body_limit = size(word, MAX_BODY)?,
            ("secrequestbodynofileslimit", [word]) => {
                settings.no_files_limit = size(word, MAX_PARSED_BODY)?
            }
            ("secrequestbodylimitaction", [word]) => settings.refuse_large_request = refuses(word)?,
            ("secrequestbodyjsondepthlimit", [word]) => {
                settings.depth_limit = limit(word, 100_000)?
            }
            ("secargumentslimit", [word]) => settings.argument_limit = limit(word, 1_000_000)?,
            ("secuploadfilelimit", [word]) => settings.file_limit = limit(word, 1_000_000)?,
            ("secargumentseparator", [word]) if word.len() == 1 => {
                settings.separator = word.as_bytes()[0]
            }
            ("secresponsebodyaccess", [word]) => settings.response_body = switch(word)?,
            ("secresponsebodylimit", [word]) => {
                settings.response_limit = size(word, MAX_PARSED_BODY)?
            }
            ("secresponsebodylimitaction", [word]) => {
                settings.refuse_large_response = refuses(word)?
            }
            ("secresponsebodymimetypesclear", []) => settings.response_types.clear(),
            ("secresponsebodymimetype", [_, ..]) => {
                let types = words.iter().flat_map(|word| word.split_whitespace());
                settings.response_types.extend(types.map(String::from));
            }
            ("secunicodemapfile", [path, page @ ..]) if page.len() <= 1 => {
                let page = page.first().unwrap_or(&"20127");
                settings.unicode = UnicodeMap::parse(data, page)
                    .ok_or(format!("{path} has no code page {page}"))?;
            }
            ("seccomponentsignature", [_]) | ("seccookieformat", ["0"]) => {}
            ("secxmlexternalentity", [word]) if !switch(word)? => {}
            ("secxmlexternalentity", _) => return Err("XML entities are never loaded".into()),
            _ if is_in(IGNORED) => {
                let text = format!(
                    "{name} has no effect: matches go to the owner's log, and the host's files are not used"
                );
                self.warnings.push((self.place, text));
            }
            _ if is_in(DIRECTIVES) => {
                return Err(format!(
                    "{name} cannot take these {} arguments; check the quotes and each `\\` at a line's end",
                    words.len()
                ));
            }
            _ => return Err(unknown("directive", name, DIRECTIVES.iter().copied())),
        }
        Ok(())
    }

    /// The rule and link that `phase` starts from.
    fn blank(&self, phase: Phase) -> (Rule, Link) {
        self.defaults[phase as usize].clone().unwrap_or_else(|| {
            let rule = Rule {
                id: 0,
                phase,
                place: self.place,
                links: Vec::new(),
                action: Action::Pass,
                default_action: Action::Pass,
                status: None,
                log: true,
                message: Template::default(),
                data: Template::default(),
                severity: None,
                tags: Vec::new(),
                controls: Vec::new(),
                skip: None,
                jump: None,
                unsupported: None,
                lasting_reads: Vec::new(),
                lasting_writes: Vec::new(),
            };
            (rule, Link::default())
        })
    }

    fn default_action(&mut self, actions: &str) -> Result<(), String> {
        let actions = syntax::actions(actions)?;
        let phase = actions.iter().find(|(name, _)| name.eq_ignore_ascii_case("phase"));
        let phase = actions::phase(&phase.ok_or("SecDefaultAction needs a phase")?.1)?;
        self.defaults[phase as usize] = None;
        let (mut rule, mut link) = self.blank(phase);
        for (name, value) in actions.iter().filter(|(name, _)| !name.eq_ignore_ascii_case("phase"))
        {
            self.action(&mut rule, &mut link, name, value)?;
        }
        // Each rule gets a copy of all this.
        if actions.len() > 32 || actions.iter().any(|(_, value)| value.len() > 256) {
            return Err("SecDefaultAction takes at most 32 actions of 256 bytes".into());
        }
        rule.default_action = rule.action.clone();
        self.defaults[phase as usize] = Some((rule, link));
        self.terms.unsupported.take().map_or(Ok(()), Err)
    }

    /// `test` has the targets, the operator and the text of its files.
    fn rule(&mut self, test: Option<(&str, &str, &str)>, actions: &str) -> Result<(), String> {
        let actions = syntax::actions(actions)?;
        let find = |wanted: &str| {
            actions.iter().rfind(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, v)| v)
        };
        let (mut rule, mut link) = match self.rules.pop_if(|_| self.chained) {
            Some(_) if find("id").is_some() => {
                return Err("a chained rule takes no id; is the `chain` before it meant?".into());
            }
            Some(rule) => {
                let transforms = self.blank(rule.phase).1.transforms;
                (rule, Link { transforms, ..Link::default() })
            }
            None => {
                let phase =
                    find("phase").map_or(Ok(Phase::RequestBody), |value| actions::phase(value))?;
                let (rule, link) = self.blank(phase);
                (
                    Rule {
                        id: self.new_id(find("id").ok_or("the rule has no id")?)?,
                        place: self.place,
                        ..rule
                    },
                    link,
                )
            }
        };
        if let Some((targets, operator, data)) = test {
            (link.targets, link.exclusions) = self.terms.targets(targets)?;
            if link.targets.is_empty() {
                return Err("the rule has no variable to read".into());
            }
            let matched =
                link.targets.iter().find(|t| matches!(t.variable.kind, Kind::Matched { .. }));
            if let Some(target) = matched.filter(|_| rule.links.is_empty()) {
                return Err(format!(
                    "{} is empty at the start of a chain; chain this rule to the one before",
                    target.variable.name
                ));
            }
            let (negated, name, operand) = syntax::split_operator(operator);
            (link.negated, link.operator) =
                (negated, Some(self.terms.operator(name, operand, data)?));
        }

        for (name, value) in &actions {
            if !["id", "phase", "chain"].iter().any(|placing| placing.eq_ignore_ascii_case(name)) {
                self.action(&mut rule, &mut link, name, value)?;
            }
        }
        self.terms.grow(
            512 + 256 * link.targets.len() + 128 * (link.assignments.len() + rule.tags.len()),
        )?;
        let unsupported = self.terms.unsupported.take().map(|cause| (self.place, cause));
        link.unsupported = unsupported.is_some();
        rule.unsupported = rule.unsupported.or(unsupported);
        rule.lasting_reads.append(&mut self.terms.lasting_reads);
        rule.links.push(link);
        self.rules.push(rule);
        self.chained = find("chain").is_some();
        Ok(())
    }

    fn new_id(&mut self, text: &str) -> Result<u32, String> {
        let id =
            text.parse().ok().filter(|id| *id > 0).ok_or(format!("`{text}` is not a rule id"))?;
        if let Some(first) = self.ids.insert(id, self.place) {
            return Err(format!(
                "the id {id} is already used at {}:{}",
                self.bundle.name(first),
                first.line
            ));
        }
        if self.ids.len() > MAX_RULES {
            Err("a site may have at most 100000 rules".into())
        } else {
            Ok(id)
        }
    }
}

fn engine(word: &str) -> Result<Engine, String> {
    one_of(
        word,
        &[("On", Engine::On), ("Off", Engine::Off), ("DetectionOnly", Engine::DetectionOnly)],
    )
}

fn switch(word: &str) -> Result<bool, String> {
    one_of(word, &[("On", true), ("Off", false), ("true", true), ("false", false)])
}

fn one_of<T: Copy>(word: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(word));
    found.map(|(_, value)| *value).ok_or_else(|| {
        let names: Vec<&str> = choices.iter().map(|(name, _)| *name).collect();
        format!("`{word}` is not one of {}", names.join(", "))
    })
}
