//! Reads one `kuryr.conf` and edits its options, keeping the comments and all other lines.

use std::path::Path;

use super::inputs::{Inputs, Layer, StoredSecrets};
use super::options::Opt;
use super::reader::Reader;
use super::store::section_name;
use super::{Cloud, Kubernetes, Located, Origin, Problem, resolve};

pub const SHIPPED_FILE: &str = include_str!("../../etc/kuryr/kuryr.conf");

/// This does not implement `Debug`, because it holds secrets as plain text.
#[derive(Clone)]
pub struct Draft {
    path: Box<Path>,
    lines: Vec<String>,
    secrets: StoredSecrets,
}

impl Draft {
    pub fn new(path: &Path, text: &str, secrets: StoredSecrets) -> Result<Self, Problem> {
        let lines = text.replace("\r\n", "\n").split_terminator(['\n', '\r']).map(Into::into).collect();
        let draft = Self { path: path.into(), lines, secrets };
        draft.read(|reader| reader.report.errors.first().cloned()).map_or(Ok(draft), Err)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn text(&self) -> String {
        self.lines.iter().map(|line| format!("{line}\n")).collect()
    }

    fn inputs(&self) -> Inputs {
        let layers = vec![Layer::File { path: self.path.to_path_buf(), bytes: self.text().into() }];
        Inputs { layers, ..Inputs::default() }.with_secrets(&self.secrets)
    }

    fn read<T>(&self, read: impl FnOnce(&mut Reader) -> T) -> T {
        read(&mut Reader::new(&self.inputs()))
    }

    /// Fails if a required option is missing or a value is invalid.
    fn resolved<T>(&self, resolve: impl FnOnce(&mut Reader) -> T) -> Result<T, Problem> {
        let inputs = self.inputs().with_named_files();
        let mut reader = Reader::new(&inputs);
        let settings = resolve(&mut reader);
        reader.report.errors.into_iter().next().map_or(Ok(settings), Err)
    }

    pub fn is_set(&self, opt: &Opt) -> bool {
        self.read(|reader| reader.store.is_set(opt))
    }

    pub fn get(&self, opt: &Opt) -> Option<String> {
        self.read(|reader| reader.text(opt).value)
    }

    pub fn is_on(&self, opt: &Opt) -> bool {
        self.read(|reader| reader.switch(opt))
    }

    pub fn list(&self, opt: &Opt) -> Located<Vec<String>> {
        self.read(|reader| reader.list(opt))
    }

    pub fn cloud(&self) -> Result<Cloud, Problem> {
        self.resolved(resolve::cloud)
    }

    pub fn kubernetes(&self) -> Result<Kubernetes, Problem> {
        self.resolved(|reader| resolve::kubernetes(reader, None))
    }

    /// Sets the option. Its old value stays above it as a comment, unless that is a secret.
    pub fn set(&mut self, opt: &Opt, value: &str) -> Result<(), Problem> {
        if self.get(opt).as_deref() == Some(value) {
            return Ok(());
        }
        let mut edited = self.clone();
        edited.unset(opt);
        let needs_quotes = value.contains(['#', ';', '"', '\'', '“', '‘']) || value.trim() != value;
        let quote = if needs_quotes { "\"" } else { "" };
        let at = edited.insertion_index(opt);
        edited.insert(at, format!("{} = {quote}{}{quote}", opt.name, value.replace('$', "$$")));
        if Self::new(&self.path, &edited.text(), StoredSecrets::default())?.get(opt).as_deref() != Some(value) {
            let place = format!("{}: [{}] {}", self.path.display(), opt.section, opt.name);
            return Err(Problem::new(place, "the file cannot hold this value", "Choose a plainer one"));
        }
        *self = edited;
        Ok(())
    }

    /// Comments out each line that sets the option. A secret is removed instead, because it may still be valid.
    pub fn unset(&mut self, opt: &Opt) {
        let winner = |reader: &mut Reader| reader.store.entry(opt).map(|it| (it.origin.clone(), it.value.clone()));
        while let Some((Origin::File { line, .. }, value)) = self.read(winner) {
            let mut at = line - 1;
            if let Some((header, rest)) = self.lines.get(at).and_then(|line| split_header(line)) {
                self.lines.splice(at..=at, [header, rest]);
                at += 1;
            }
            let written = at..self.lines.len().min(at + value.split('\n').count());
            if opt.is_secret() {
                // Without a comment in its place, an indented line below would continue the value above.
                let follows_comment = self.lines[..at].last().is_some_and(|line| line.starts_with('#'));
                self.lines.splice(written, (!follows_comment).then(|| format!("#{} =", opt.name)));
            } else {
                self.lines[written].iter_mut().for_each(|line| line.insert(0, '#'));
            }
        }
    }

    /// Returns the line index at which to insert the option: below its commented-out line, or else below its section's
    /// header. A missing section is appended.
    fn insertion_index(&mut self, opt: &Opt) -> usize {
        let wanted = self.read(|it| it.store.section_of(opt).to_owned());
        let mut is_inside = false;
        let mut place = None;
        for (index, line) in self.lines.iter().enumerate() {
            if let Some((header, rest)) = split_header(line) {
                // An indented header may be part of a value, so it is not safe to insert below it.
                is_inside = line.starts_with('[') && section_name(header.trim_matches(['[', ']', ' '])) == wanted;
                place = place.or((is_inside && rest.is_empty()).then_some(index + 1));
            } else if let Some((name, _)) = line.strip_prefix('#').and_then(|comment| comment.split_once('='))
                && is_inside
                && name.trim_end() == opt.name
            {
                place = Some(index + 1);
            }
        }
        place.unwrap_or_else(|| {
            self.lines.extend(self.lines.last().filter(|last| !last.is_empty()).map(|_| String::new()));
            self.lines.push(format!("[{wanted}]"));
            self.lines.len()
        })
    }

    fn insert(&mut self, at: usize, line: String) {
        // An indented next line would be read as part of the new value, so a blank line goes between them.
        let is_indented = |next: &String| next.trim_start_matches('\u{feff}').starts_with([' ', '\t']);
        let gap = self.lines.get(at).is_some_and(is_indented).then(String::new);
        self.lines.splice(at..at, [line].into_iter().chain(gap));
    }
}

/// Splits a line into a section header and the text that follows it.
fn split_header(line: &str) -> Option<(String, String)> {
    let (name, rest) = line.trim_start_matches('\u{feff}').trim().strip_prefix('[')?.split_once(']')?;
    Some((format!("[{name}]"), rest.into()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::config::options;
    use crate::config::options::neutron_defaults::POD_SUBNET;
    use crate::config::options::{logging, neutron};

    fn draft(text: &str) -> Result<Draft, Problem> {
        Draft::new(Path::new("kuryr.conf"), text, StoredSecrets::default())
    }

    fn after(text: &str, opt: &Opt, value: &str) -> String {
        let mut draft = draft(text).unwrap();
        draft.set(opt, value).unwrap();
        draft.text()
    }

    #[test]
    fn a_value_goes_where_a_reader_would_look_for_it() {
        assert!(after(SHIPPED_FILE, POD_SUBNET, "a").contains("\n#pod_subnet = pods\npod_subnet = a\n"));
        assert_eq!(after("", POD_SUBNET, "a"), "[neutron_defaults]\npod_subnet = a\n");
        assert_eq!(
            after("[neutron_defaults]\npod_subnet = b,\n  c\nproject = p", POD_SUBNET, "a"),
            "[neutron_defaults]\n#pod_subnet = b,\npod_subnet = a\n#  c\nproject = p\n"
        );
        assert_eq!(after("[DEFAULT]debug = 0", logging::DEBUG, "1"), "[DEFAULT]\n#debug = 0\ndebug = 1\n");
        assert!(after("[neutron]\nauth_section = x", neutron::USERNAME, "u").ends_with("[x]\nusername = u\n"));
    }

    #[test]
    fn a_secret_that_is_replaced_leaves_the_file() {
        let text = "[neutron]\npassword = one\nusername = old\ntoken = two\n  three\n\
                    [neutron]application_credential_secret = four";
        let mut draft = draft(text).unwrap();
        [neutron::TOKEN, neutron::APPLICATION_SECRET].into_iter().for_each(|opt| draft.unset(opt));
        for (opt, value) in [(neutron::PASSWORD, "five"), (neutron::PASSWORD, "six"), (neutron::USERNAME, "new")] {
            draft.set(opt, value).unwrap();
        }
        assert_eq!(
            draft.text(),
            "[neutron]\n#password =\npassword = six\n#username = old\nusername = new\n#token =\n\
             [neutron]\n#application_credential_secret =\n"
        );
    }

    #[test]
    fn a_value_that_is_there_changes_nothing() {
        let text = "[neutron_defaults]\npod_subnet: \"a\"\n";
        assert_eq!(after(text, POD_SUBNET, "a"), text);
    }

    #[test]
    fn a_switch_is_read_in_every_spelling() {
        for (words, is_on) in [(["True", "yes", "on", "1"], true), (["False", "no", "off", "0"], false)] {
            for word in words {
                let draft = draft(&format!("[DEFAULT]\ndebug = {word}")).unwrap();
                assert_eq!(draft.is_on(logging::DEBUG), is_on, "{word}");
            }
        }
        assert!(!draft("").unwrap().is_on(logging::DEBUG));
    }

    #[test]
    fn a_value_cannot_smuggle_in_an_option() {
        let mut draft = draft("").unwrap();
        let problem = draft.set(neutron::USERNAME, "u\ninsecure = true").unwrap_err();
        assert!(problem.to_string().contains("[neutron] username: the file cannot hold"), "{problem}");
        assert_eq!(draft.text(), "");
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn an_edit_sets_its_option_and_no_other(
            lines in prop::collection::vec(prop::sample::select(vec![
                "[neutron]", "[NEUTRON]", " [neutron]", "[neutron]password = x", "[neutron_defaults]", "", "# note",
                "  # note", "#password = p", "password = old", " password = older", "username = u", "  username = v",
                "project = p", "pod_subnet = a,", "   b",
            ]), 0..10),
            value in r#"[a-z$#;"' =\[\]]{1,8}"#,
        ) {
            let Ok(before) = draft(&format!("[DEFAULT]\n{}", lines.join("\n"))) else { return Ok(()) };
            let mut edited = before.clone();
            prop_assert_eq!(edited.set(neutron::PASSWORD, &value), Ok(()));
            prop_assert_eq!(edited.get(neutron::PASSWORD), Some(value));
            let others = |reader: &mut Reader| {
                let others = options::all().filter(|opt| *opt != neutron::PASSWORD);
                Vec::from_iter(others.map(|opt| reader.store.lookup(opt).0.text))
            };
            prop_assert_eq!(edited.read(others), before.read(others));
        }
    }
}
