//! Merges files, flags and the environment, and decides which of them sets each option.

use std::collections::BTreeMap;

use super::inputs::{Inputs, Layer};
use super::options::{DEFAULT_SECTION, Opt, neutron};
use super::syntax::Entry;
use super::value::Cleaned;
use super::{Origin, Place, Report, options, syntax, value};

pub struct Store<'a> {
    pub inputs: &'a Inputs,
    /// Every entry of every file and flag, in the order given.
    pub entries: Vec<Entry>,
    /// The section that holds the login options.
    pub login_section: String,
    winners: BTreeMap<(String, String), Rank>,
}

/// The entry with the greatest rank wins. oslo.config ignores a name in the wrong case or with hyphens, so such an
/// entry must never override a properly spelt one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    well_spelt: bool,
    layer: usize,
    current_name: bool,
    entry: usize,
}

impl<'a> Store<'a> {
    pub fn new(inputs: &'a Inputs, report: &mut Report) -> Self {
        let login_section = neutron::AUTH_SECTION.section.to_owned();
        let mut store = Self { inputs, entries: Vec::new(), login_section, winners: BTreeMap::new() };
        for (index, layer) in inputs.layers.iter().enumerate() {
            let entries = match layer {
                Layer::File { path, bytes } => syntax::parse(path, bytes, report),
                Layer::Flag(entry) => vec![entry.clone()],
            };
            for entry in entries {
                store.add(index, entry);
            }
        }
        store
    }

    fn add(&mut self, layer: usize, entry: Entry) {
        let rank = Rank { well_spelt: is_well_spelt(&entry), layer, current_name: false, entry: self.entries.len() };
        let winner = self.winners.entry((section_name(&entry.section), option_name(&entry.key))).or_insert(rank);
        *winner = rank.max(*winner);
        self.entries.push(entry);
    }

    pub fn section_of(&self, opt: &Opt) -> &str {
        if opt.is_login { &self.login_section } else { opt.section }
    }

    pub fn place(&self, opt: &Opt, origin: Origin) -> Place {
        Place { section: self.section_of(opt).to_owned(), option: opt.name, origin }
    }

    /// Returns the option that a name in a section refers to.
    pub fn declaration(&self, section: &str, name: &str) -> Option<&'static Opt> {
        options::all().find(|opt| opt.has_name(name) && (opt.section == section || self.section_of(opt) == section))
    }

    /// Returns the entry that wins among files and flags.
    pub fn entry(&self, opt: &Opt) -> Option<&Entry> {
        let rank = |name: &&str| {
            let rank = self.winners.get(&(self.section_of(opt).to_owned(), (*name).to_owned()))?;
            Some(Rank { current_name: *name == opt.name, ..*rank })
        };
        self.entries.get(opt.old_names.iter().chain([&opt.name]).filter_map(rank).max()?.entry)
    }

    /// Returns the option's text, before any `$name` in it is replaced. An option with no value and no default is
    /// empty.
    pub fn lookup(&self, opt: &Opt) -> (Cleaned, Origin) {
        let variable = format!("OS_{}__{}", self.section_of(opt), opt.name).to_uppercase();
        match (self.entry(opt), self.inputs.environment.get(&variable)) {
            (Some(Entry { value, origin: origin @ Origin::Flag(_), .. }), _) => {
                (Cleaned::verbatim(value), origin.clone())
            }
            (_, Some(value)) => (Cleaned::verbatim(value), Origin::Environment(variable)),
            (Some(entry), None) => (value::clean(&entry.value, opt.is_secret()), entry.origin.clone()),
            (None, None) => (Cleaned::verbatim(opt.default.unwrap_or_default()), Origin::Default),
        }
    }

    /// Returns whether the operator gave the option a value that is not empty.
    pub fn is_set(&self, opt: &Opt) -> bool {
        let (cleaned, origin) = self.lookup(opt);
        origin != Origin::Default && !cleaned.text.is_empty()
    }
}

pub fn section_name(written: &str) -> String {
    if written.eq_ignore_ascii_case(DEFAULT_SECTION) { DEFAULT_SECTION.to_owned() } else { written.to_lowercase() }
}

pub fn option_name(written: &str) -> String {
    written.to_lowercase().replace('-', "_")
}

/// Returns whether oslo.config would have recognised the entry. It ignores the case of every section name except
/// `DEFAULT`.
pub fn is_well_spelt(entry: &Entry) -> bool {
    entry.key == option_name(&entry.key)
        && (entry.section == DEFAULT_SECTION || section_name(&entry.section) != DEFAULT_SECTION)
}
