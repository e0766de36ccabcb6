//! An nftables table as plain data, and the scripts that turn one table into another.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::net::IpAddr;

/// A table of the family `inet`. Its names and rules go to nft as they are, so they must hold no text that a user wrote.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Table {
    pub chains: BTreeMap<String, Chain>,
    /// The declaration of each set that the rules fill. A set keeps its elements for as long as it keeps its name.
    pub sets: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chain {
    /// For example `type nat hook output priority -105`. It is empty for a chain that other rules lead to.
    pub hook: &'static str,
    pub rules: Vec<String>,
}

/// Returns nft's two names for the address's family: the one for a header, and the one for `meta nfproto`.
pub fn family_of(address: IpAddr) -> (&'static str, &'static str) {
    if address.is_ipv4() { ("ip", "ipv4") } else { ("ip6", "ipv6") }
}

impl Table {
    pub fn add_chain(&mut self, name: &str, hook: &'static str, rules: impl IntoIterator<Item = String>) {
        self.chains.insert(name.into(), Chain { hook, rules: rules.into_iter().collect() });
    }

    /// Returns the chains and sets that a listing of nft names. The chains have an unknown hook, so that
    /// [`Self::script_from`] replaces every one of them.
    pub fn named_in(listing: &str) -> Self {
        let names = |kind: &'static str| {
            listing.lines().filter_map(move |line| line.strip_prefix(kind)?.strip_suffix(" {")).map(String::from)
        };
        Self {
            chains: names("\tchain ").map(|name| (name, Chain { hook: "unknown", rules: Vec::new() })).collect(),
            sets: names("\tset ").chain(names("\tmap ")).map(|name| (name, String::new())).collect(),
        }
    }

    /// Returns the script that changes the table `name` from `old` into this table, in one transaction.
    pub fn script_from(&self, old: &Self, name: &str) -> String {
        let mut script = format!("add table inet {name}\n");
        let mut command = |verb: &str, rest: &str| {
            // Writing to a string cannot fail.
            let _ = writeln!(script, "{verb} inet {name} {rest}");
        };
        let keeps_hook =
            |chain: &String| old.chains.get(chain).map(|it| it.hook) == self.chains.get(chain).map(|it| it.hook);
        // All rules go first, because nft deletes no chain or set that a rule still names.
        for (chain, _) in old.chains.iter().filter(|(chain, content)| self.chains.get(*chain) != Some(content)) {
            command("flush chain", chain);
        }
        old.chains.keys().filter(|chain| !keeps_hook(chain)).for_each(|chain| command("delete chain", chain));
        old.sets.keys().filter(|set| !self.sets.contains_key(*set)).for_each(|set| command("delete set", set));
        for (set, declaration) in self.sets.iter().filter(|(set, _)| !old.sets.contains_key(*set)) {
            command("add set", &format!("{set} {{ {declaration}; }}"));
        }
        for (chain, Chain { hook, .. }) in self.chains.iter().filter(|(chain, _)| !keeps_hook(chain)) {
            command("add chain", &if hook.is_empty() { chain.clone() } else { format!("{chain} {{ {hook}; }}") });
        }
        for (chain, content) in self.chains.iter().filter(|(chain, content)| old.chains.get(*chain) != Some(content)) {
            content.rules.iter().for_each(|rule| command("add rule", &format!("{chain} {rule}")));
        }
        script
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(chains: &[(&str, &str)], set: &str) -> Table {
        let mut table = Table { sets: [(set.into(), "type ipv4_addr".into())].into(), ..Table::default() };
        chains.iter().for_each(|(name, rule)| table.add_chain(name, "", [rule.to_string()]));
        table
    }

    #[test]
    fn only_what_has_changed_is_written() {
        let old = table(&[("changed", "goto gone"), ("gone", "drop"), ("same", "accept")], "old");
        let new = table(&[("changed", "goto new"), ("new", "drop"), ("same", "accept")], "new");
        let expected = "add table inet t\nflush chain inet t changed\nflush chain inet t gone\ndelete chain inet t gone\n\
                        delete set inet t old\nadd set inet t new { type ipv4_addr; }\nadd chain inet t new\n\
                        add rule inet t changed goto new\nadd rule inet t new drop\n";
        assert_eq!(new.script_from(&old, "t"), expected);
    }

    #[test]
    fn a_table_of_unknown_content_gets_new_chains_and_keeps_its_sets() {
        let found = Table::named_in("table inet t {\n\tset clients {\n\t}\n\n\tchain a {\n\t\tdrop\n\t}\n}\n");
        let expected = "add table inet t\nflush chain inet t a\ndelete chain inet t a\nadd chain inet t a\n\
                        add rule inet t a accept\n";
        assert_eq!(table(&[("a", "accept")], "clients").script_from(&found, "t"), expected);
    }
}
