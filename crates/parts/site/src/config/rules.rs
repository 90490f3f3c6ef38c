//! The `[[site.rule]]` tables.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use notation::{ConfigError, Domain, Size, Spanned, decode_text, file};

use super::{Draft, Reader};
use crate::File;
use crate::rules::{MAX_SIZE, Page, PageKind, Rule};

const MAX_PAGE: Size = Size::mib(1);

impl Reader<'_> {
    pub(super) fn add_rules(
        &self,
        draft: &mut Draft,
        rules: Vec<Spanned<Rule<PathBuf>>>,
    ) -> Result<(), ConfigError> {
        let mut size = 0;
        for rule in rules {
            let (at, mut rule) = (rule.span(), rule.into_inner());
            rule.check().map_err(|cause| self.file.error(at.clone(), cause))?;
            self.permit(&mut rule.origin.0, at.clone())?;
            size += rule.condition.size();
            if size > MAX_SIZE {
                let cause = format!("a site has at most {MAX_SIZE} rules and values to match");
                return Err(self.file.error(at, cause));
            }
            let served = |host: &&Domain| {
                let overlap = |own: &Domain| own.covers(host.as_str()) || host.covers(own.as_str());
                draft.content.domains.iter().any(overlap)
            };
            if let Some(host) = rule.condition.hosts().iter().find(|host| !served(host)) {
                return Err(self.file.error(at, format!("{host} is not among the site's domains")));
            }
            let mut pages = BTreeMap::new();
            for (&statuses, path) in &rule.error_pages {
                pages.insert(statuses, self.add_page(draft, path, at.clone())?);
            }
            draft.content.rules.push(rule.with_pages(pages));
        }
        Ok(())
    }

    fn add_page(
        &self,
        draft: &mut Draft,
        path: &Path,
        at: Range<usize>,
    ) -> Result<Page, ConfigError> {
        let path = self.file.resolve(path);
        let bytes = file::read(&path, MAX_PAGE).map_err(|error| {
            self.file.error(at, format!("{}: cannot read it: {error}", path.display()))
        })?;
        let kind = match path.extension().map(|end| end.to_ascii_lowercase()) {
            Some(end) if end == "json" => PageKind::Json,
            Some(end) if end == "txt" => PageKind::Text,
            _ => PageKind::Html,
        };
        // It is served as UTF-8, however it was saved.
        let file = File::from(Bytes::from(decode_text(&bytes)));
        let page = Page { file: file.digest(), kind };
        draft.add_file(file);
        Ok(page)
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::read;
    use super::*;

    #[test]
    fn a_rule_that_cannot_work_is_refused_with_its_line() {
        for (rule, error) in [
            ("match = { pth = '/a' }", ":4: unknown key `pth`; did you mean `path`?"),
            ("cache = 'bypas'", ":4: unknown value `bypas`; did you mean `bypass`?"),
            ("match.path = 'cart'", ":4: the path \"cart\" starts with neither"),
            ("match.path = '/a?b'", ":4: the path \"/a?b\" can never match"),
            ("match.client = '10.0.0.0/33'", ":4: \"10.0.0.0/33\" is not an address"),
            ("match.host = 'b.test'", ":3: b.test is not among the site's domains"),
            ("response_headers.remove = 'Content-Length'", ":4: a rule cannot use the header"),
            ("deny = true\nstatus = 200", ":3: the `status` of a denial is from 400 to 599"),
            ("redirect = 'b.test'", ":3: `redirect` is a path, or an https:// URL"),
            ("origin = 'http://b.test'", ":3: the host could read and change all traffic"),
            ("cache = 'bypass'\nttl = '1h'", ":3: a rule that bypasses the cache cannot"),
            ("error_pages.200 = 'a.html'", ":4: \"200\" is not a status from 400 to 599"),
            ("error_pages.404 = 'none.html'", ":3: none.html: cannot read it"),
        ] {
            let text = format!("[[site]]\ndomains = 'a.test'\n[[site.rule]]\n{rule}");
            let found = read(Path::new(""), &text).unwrap_err();
            assert!(found.contains(error), "{found}");
        }
    }

    #[test]
    fn a_page_that_two_rules_name_travels_once_as_utf8() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("e.html"), b"\xff\xfe\xe9\0").unwrap();
        let rule = "[[site.rule]]\nerror_pages = { 404 = 'e.html', 5xx = 'e.html' }\n";
        let text = format!("[[site]]\ndomains = 'a.test'\n{rule}{rule}");
        let draft = read(folder.path(), &text).unwrap().remove(0);
        assert_eq!(draft.files, [Bytes::from("é").into()]);
    }
}
