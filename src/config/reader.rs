//! Typed access to options. A bad value is reported and read as unset, so that one run finds every problem.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use secrecy::SecretString;

use super::inputs::Inputs;
use super::options::{Kind, Opt, neutron};
use super::store::{Store, section_name};
use super::substitute::{Expanded, expand};
use super::value::{InvalidValue, MASK};
use super::{Located, Origin, Place, Problem, value};

pub const MAX_WARNINGS: usize = 100;
const MAX_QUOTED_CHARS: usize = 80;

/// Everything that reading a configuration produces, except for the settings. It holds no secret.
#[derive(Debug, Default)]
pub struct Report {
    pub errors: Vec<Problem>,
    pub warnings: Vec<Problem>,
    pub effective: Vec<Effective>,
    /// The files that the service will need to read.
    pub named_files: Vec<Located<PathBuf>>,
}

/// An option's effective value, with secrets masked so that it can be shown.
#[derive(Debug)]
pub struct Effective {
    pub place: Place,
    pub shown: String,
    is_reloadable: bool,
}

impl Effective {
    /// Returns the file that holds the value, if the value is a secret.
    pub fn secret_in(&self) -> Option<&PathBuf> {
        match &self.place.origin {
            Origin::File { path, .. } if self.shown == MASK => Some(path),
            _ => None,
        }
    }
}

/// Returns the options that have changed and that a reload does not apply.
pub fn needing_restart(running: &[Effective], wanted: &[Effective]) -> BTreeSet<String> {
    let fixed = |all: &[Effective]| {
        let named = |it: &Effective| (format!("[{}] {}", it.place.section, it.place.option), it.shown.clone());
        BTreeSet::from_iter(all.iter().filter(|it| !it.is_reloadable).map(named))
    };
    fixed(running).symmetric_difference(&fixed(wanted)).map(|(name, _)| name.clone()).collect()
}

impl Report {
    pub(super) fn warn(&mut self, warning: Problem) {
        if self.warnings.len() < MAX_WARNINGS {
            self.warnings.push(warning);
        }
    }
}

pub struct Reader<'a> {
    pub store: Store<'a>,
    pub report: Report,
    /// The options for which an error has already been reported.
    with_errors: BTreeSet<(String, &'static str)>,
}

impl<'a> Reader<'a> {
    pub fn new(inputs: &'a Inputs) -> Self {
        let mut report = Report::default();
        let mut store = Store::new(inputs, &mut report);
        let written = store.lookup(neutron::AUTH_SECTION).0.text;
        if let Ok(section) = expand(&store, neutron::AUTH_SECTION, &written)
            && !section.text.is_empty()
            && !section.secret
            && value::check_shape(&section.text, Kind::Text).is_ok()
        {
            store.login_section = section_name(&section.text);
        }
        Self { store, report, with_errors: BTreeSet::new() }
    }

    pub fn inputs(&self) -> &'a Inputs {
        self.store.inputs
    }

    /// Reads an option through `convert`, which is called even if the value is empty.
    pub fn parse<T>(
        &mut self,
        opt: &Opt,
        convert: impl FnOnce(&str) -> Result<Option<T>, InvalidValue>,
    ) -> Located<Option<T>> {
        let (cleaned, origin) = self.store.lookup(opt);
        let place = self.store.place(opt, origin);
        if let Some(warning) = cleaned.warning {
            self.report.warn(warning.at(&place));
        }
        match expand(&self.store, opt, &cleaned.text) {
            Ok(expanded) => self.convert(opt, place, &expanded, convert),
            Err(invalid) => {
                self.error(&place, invalid.cause, invalid.remedy);
                Located { value: None, place }
            }
        }
    }

    /// Like `parse`, but reads `text` as the fallback for an option that is unset.
    pub fn substitute<T>(
        &mut self,
        opt: &Opt,
        origin: Origin,
        text: &str,
        convert: impl FnOnce(&str) -> Result<Option<T>, InvalidValue>,
    ) -> Located<Option<T>> {
        let text = Expanded { text: text.to_owned(), secret: opt.is_secret() };
        self.convert(opt, self.store.place(opt, origin), &text, convert)
    }

    fn convert<T>(
        &mut self,
        opt: &Opt,
        place: Place,
        expanded: &Expanded,
        convert: impl FnOnce(&str) -> Result<Option<T>, InvalidValue>,
    ) -> Located<Option<T>> {
        let text = if opt.is_secret() { &expanded.text } else { expanded.text.trim() };
        let shown =
            if expanded.secret && !text.is_empty() { MASK.into() } else { value::mask_userinfo(text, opt.kind) };
        self.remove_effective(&place);
        match value::check_shape(text, opt.kind).and_then(|()| convert(text)) {
            Ok(value) => {
                if !text.is_empty() || place.origin != Origin::Default {
                    let place = place.clone();
                    let shown = shown.replace('\n', " ");
                    self.report.effective.push(Effective { place, shown, is_reloadable: opt.is_reloadable });
                }
                Located { value, place }
            }
            Err(InvalidValue { cause, remedy }) => {
                // A value with several lines is not quoted, because its second line may be an indented
                // `password = ...`.
                let quotable = !expanded.secret && !shown.contains('\n') && shown.chars().count() <= MAX_QUOTED_CHARS;
                self.error(&place, if quotable { format!("{cause}: {shown:?}") } else { cause }, remedy);
                Located { value: None, place }
            }
        }
    }

    /// Removes a value from the effective ones, because it turned out not to be used.
    pub fn remove_effective(&mut self, place: &Place) {
        self.report
            .effective
            .retain(|other| (&other.place.section, other.place.option) != (&place.section, place.option));
    }

    /// Like `parse`, but an empty value is `None`.
    pub fn optional<T>(
        &mut self,
        opt: &Opt,
        convert: impl FnOnce(&str) -> Result<T, InvalidValue>,
    ) -> Located<Option<T>> {
        self.parse(opt, |text| if text.is_empty() { Ok(None) } else { convert(text).map(Some) })
    }

    /// Like `parse`, but an empty value means the default.
    pub fn or_default<T: Default>(
        &mut self,
        opt: &Opt,
        convert: impl Fn(&str) -> Result<T, InvalidValue>,
    ) -> Located<T> {
        let given = self.optional(opt, &convert);
        match opt.default {
            Some(default) if given.value.is_none() && !self.has_error(&given.place) => {
                self.substitute(opt, Origin::Default, default, |text| convert(text).map(Some))
            }
            _ => given,
        }
        .map(Option::unwrap_or_default)
    }

    pub fn text(&mut self, opt: &Opt) -> Located<Option<String>> {
        self.optional(opt, |text| Ok(text.to_owned()))
    }

    pub fn path(&mut self, opt: &Opt) -> Located<Option<PathBuf>> {
        self.optional(opt, |text| Ok(text.into()))
    }

    /// Reads a path, and records that the service will need to read that file.
    pub fn file(&mut self, opt: &Opt) -> Located<Option<PathBuf>> {
        let path = self.path(opt);
        self.report.named_files.extend(path.clone().transpose());
        path
    }

    pub fn list(&mut self, opt: &Opt) -> Located<Vec<String>> {
        self.optional(opt, |text| Ok(value::list(text))).map(Option::unwrap_or_default)
    }

    pub fn switch(&mut self, opt: &Opt) -> bool {
        self.parse(opt, |text| value::switch(text).map(Some)).value.unwrap_or_default()
    }

    pub fn number(&mut self, opt: &Opt) -> Located<u32> {
        let (min, max) = if let Kind::Number { min, max } = opt.kind { (min, max) } else { (0, u32::MAX) };
        self.or_default(opt, |text| value::number(text, min, max))
    }

    pub fn seconds(&mut self, opt: &Opt) -> Duration {
        Duration::from_secs(self.number(opt).value.into())
    }

    pub fn port(&mut self, opt: &Opt) -> Located<u16> {
        self.number(opt).map(|port| port.try_into().unwrap_or_default())
    }

    pub fn choice(&mut self, opt: &Opt) -> Located<Option<&'static str>> {
        let Kind::Choice { supported, unsupported } = opt.kind else { return self.parse(opt, |_| Ok(None)) };
        self.optional(opt, |text| value::choice(text, supported, unsupported))
    }

    pub fn url(&mut self, opt: &Opt) -> Located<Option<String>> {
        let url = self.optional(opt, |text| Ok((value::url(text)?, text.contains('@'))));
        if matches!(url.value, Some((_, true))) {
            self.warn(&url.place, "the user and password in the URL are ignored", "Remove them");
        }
        url.map(|url| url.map(|(url, _)| url))
    }

    /// Reads a secret from the option or, if that is unset, from its systemd credential.
    pub fn secret(&mut self, opt: &Opt) -> Located<Option<SecretString>> {
        let given = self.text(opt);
        if given.value.as_deref().is_some_and(value::is_placeholder) {
            self.warn(&given.place, "the secret looks like a placeholder", "Check that it is the real one");
        }
        let credential =
            if let Kind::Secret(name) = opt.kind { self.inputs().credentials.get_key_value(name) } else { None };
        match credential {
            Some((name, Ok(text))) if given.value.is_none() => {
                self.substitute(opt, Origin::Credential(name), text, |text| Ok(Some(text.into())))
            }
            Some((name, Err(cause))) if given.value.is_none() => {
                let place = self.store.place(opt, Origin::Credential(name));
                self.error(&place, format!("cannot be read: {cause}"), "Check the file that LoadCredential= names");
                Located { value: None, place }
            }
            _ => given.map(|text| text.map(Into::into)),
        }
    }

    /// Reports that a required option is not set, with an example if the option has one.
    pub fn missing(&mut self, opt: &Opt, what: &str) {
        let place = self.store.place(opt, self.store.lookup(opt).1);
        let file = self.inputs().main_file().display();
        let example =
            opt.example.filter(|_| !opt.is_secret()).map(|example| format!(", like {} = {example}", opt.name));
        self.error(&place, "is not set", format!("In {file}, set it to {what}{}", example.unwrap_or_default()));
    }

    /// Only an option's first error is kept, because later ones follow from it.
    pub fn error(&mut self, place: &Place, cause: impl Display, remedy: impl Display) {
        if self.with_errors.insert((place.section.clone(), place.option)) {
            self.report.errors.push(place.problem(cause, remedy));
        }
    }

    pub fn has_error(&self, place: &Place) -> bool {
        self.with_errors.contains(&(place.section.clone(), place.option))
    }

    pub fn warn(&mut self, place: &Place, cause: impl Display, remedy: impl Display) {
        self.report.warn(place.problem(cause, remedy));
    }

    /// Warns about each of these options that is set, because another setting leaves it without effect.
    pub fn warn_if_set(&mut self, opts: &[&Opt], reason: &str) {
        for opt in opts {
            if self.store.is_set(opt) {
                let place = self.store.place(opt, self.store.lookup(opt).1);
                self.warn(&place, format!("has no effect, because {reason}"), "Remove it");
            }
        }
    }
}
