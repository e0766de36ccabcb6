//! Warns about entries that do not do what their author meant, because they are misspelt, misplaced, renamed or
//! ignored.

use std::collections::BTreeSet;

use super::options::{Effect, Opt, Role};
use super::reader::MAX_WARNINGS;
use super::store::{Store, is_well_spelt, option_name, section_name};
use super::syntax::Entry;
use super::{Problem, options, value};

/// Spelling suggestions are slow, and no real configuration comes near this many entries.
const MAX_AUDITED_ENTRIES: usize = 2_000;

pub fn audit(store: &Store, role: Role) -> Vec<Problem> {
    let mut unknown_sections = BTreeSet::new();
    let about_entries = store.entries.iter().take(MAX_AUDITED_ENTRIES).filter_map(|entry| {
        let section = section_name(&entry.section);
        let name = option_name(&entry.key);
        if let Some(opt) = store.declaration(&section, &name) {
            opt.is_read_by(role).then(|| known_option(store, entry, opt))?
        } else if options::in_section(&section).next().is_some() {
            unknown_option(entry, &section, &name, role)
        } else if section == store.login_section {
            (role == Role::Controller).then(|| login_section_entry(store, entry, &name))?
        } else if options::is_ignored_section(&section) || !unknown_sections.insert(section.clone()) {
            None
        } else {
            Some(unknown_section(entry, &section))
        }
    });
    let without_effect = options::all().filter(|opt| opt.is_read_by(role)).filter_map(|opt| ignored_option(store, opt));
    about_entries.chain(without_effect).take(MAX_WARNINGS).collect()
}

fn problem(entry: &Entry, cause: &str, remedy: &str) -> Problem {
    Problem::new(format!("{}: [{}] {}", entry.origin, entry.section, entry.key), cause, remedy)
}

fn known_option(store: &Store, entry: &Entry, opt: &Opt) -> Option<Problem> {
    let section = store.section_of(opt);
    let proper = format!("[{section}] {}", opt.name);
    let swallowed =
        |line: &str| line.split_once('=').is_some_and(|(name, _)| store.declaration(section, name.trim()).is_some());
    if section != section_name(&entry.section) {
        Some(problem(entry, "has no effect, because auth_section is set", &format!("Move it to [{section}]")))
    } else if opt.effect != Effect::Applied {
        let cause = "the value runs on into the indented option below it, which is lost";
        entry.value.lines().skip(1).any(swallowed).then(|| problem(entry, cause, "Remove that line's indent"))
    } else if !is_well_spelt(entry) && store.entry(opt) != Some(entry) {
        Some(problem(entry, &format!("is ignored, because {proper} is set as well"), "Remove one of them"))
    } else if !is_well_spelt(entry) {
        Some(problem(entry, &format!("is read as {proper}"), "Spell it that way"))
    } else if entry.key != opt.name {
        Some(problem(entry, &format!("is an old name of {}", opt.name), "Use the new name"))
    } else {
        None
    }
}

fn unknown_option(entry: &Entry, section: &str, name: &str, role: Role) -> Option<Problem> {
    let elsewhere = options::all().filter(|opt| opt.has_name(name)).min_by_key(|opt| !opt.is_read_by(role));
    let meant = elsewhere
        .or_else(|| value::nearest(name, options::in_section(section).map(|opt| (opt.name, opt))))
        .or_else(|| value::nearest(name, options::all().map(|opt| (opt.name, opt))));
    let Some(meant) = meant else {
        let read_by_role =
            options::in_section(section).any(|opt| opt.effect != Effect::Ignored && opt.is_read_by(role));
        let cause = "is not an option, and is ignored";
        let remedy = "Remove it";
        return read_by_role.then(|| match looks_like_a_name(name) {
            true => problem(entry, cause, remedy),
            false => Problem::new(&entry.origin, format!("this line of [{section}] {cause}"), remedy),
        });
    };
    let remedy = match (meant.section == section, elsewhere.is_some()) {
        (true, _) => format!("The nearest name is {}", meant.name),
        (false, true) => format!("It belongs in [{}]", meant.section),
        (false, false) => format!("The nearest name is [{}] {}", meant.section, meant.name),
    };
    // A line such as `password hunter2 = ` is close to an option's name, but the warning must not quote it.
    meant.is_read_by(role).then(|| match name.contains(char::is_whitespace) {
        true => {
            Problem::new(&entry.origin, format!("this line of [{section}] is not an option, and is ignored"), remedy)
        }
        false => problem(entry, "is not an option of this section, and is ignored", &remedy),
    })
}

/// Distinguishes an option's name from the tail of a secret that was wrapped onto a line of its own.
fn looks_like_a_name(name: &str) -> bool {
    name.contains('_') && name.chars().all(|c| c.is_ascii_lowercase() || c == '_')
}

/// Checks an entry in the section that `auth_section` names. That section is often shared with another service, so only
/// misplaced and misspelt options of ours get a warning.
fn login_section_entry(store: &Store, entry: &Entry, name: &str) -> Option<Problem> {
    let home = options::neutron::AUTH_SECTION.section;
    if let Some(opt) = store.declaration(home, name) {
        let remedy = format!("Set it in [{home}]");
        let is_lost = opt.effect == Effect::Applied && !store.is_set(opt);
        return is_lost.then(|| problem(entry, "has no effect in the section that auth_section names", &remedy));
    }
    let meant = value::nearest(name, options::in_section(home).filter(|opt| opt.is_login).map(|opt| (opt.name, opt)))?;
    let remedy = format!("The nearest name is {}", meant.name);
    (!store.is_set(meant)).then(|| Problem::new(&entry.origin, "this line is not an option, and is ignored", remedy))
}

fn unknown_section(entry: &Entry, section: &str) -> Problem {
    let remedy = match value::nearest(section, options::all().map(|opt| (opt.section, opt.section))) {
        Some(meant) => format!("The nearest name is [{meant}]"),
        None if section.starts_with("def") => format!("The nearest name is [{}]", options::DEFAULT_SECTION),
        None => "Remove it".to_owned(),
    };
    Problem::new(&entry.origin, format!("[{section}] is not a section, and its options are ignored"), remedy)
}

fn ignored_option(store: &Store, opt: &Opt) -> Option<Problem> {
    let Effect::IgnoredWithWarning(reason) = opt.effect else { return None };
    let (given, origin) = store.lookup(opt);
    let default = opt.default.unwrap_or_default();
    let same_switch = matches!(default, "true" | "false") && value::switch(&given.text) == value::switch(default);
    let is_default = given.text.is_empty() || given.text.eq_ignore_ascii_case(default) || same_switch;
    (!is_default).then(|| store.place(opt, origin).problem(format!("has no effect: {reason}"), "It can be left out"))
}
