//! Enforces who may import whom. `docs/architecture.md` gives the reasons. Test code may import anything.

use std::fs;
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// The other features that each feature may import. There is no cycle, so each can be read without those above it.
const FEATURES: &[(&str, &[&str])] = &[
    ("namespaces", &[]),
    ("policy", &[]),
    ("node_network", &[]),
    ("pools", &["namespaces", "policy"]),
    ("services", &["policy", "node_network"]),
    ("pods", &["namespaces", "policy", "node_network", "pools", "services"]),
    ("ingress", &["policy"]),
];

/// Where a module's code may run.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    /// Data and pure functions, which any program may use.
    Pure,
    /// Code that does I/O in both services.
    Common,
    Controller,
    Node,
}

fn part_of(module: &[&str]) -> Part {
    match module {
        ["api" | "config", ..] => Part::Pure,
        _ if module.contains(&"plan") => Part::Pure,
        ["runtime", ..] | ["clients", "kubernetes", ..] => Part::Common,
        ["cni" | "datapath" | "daemon", ..] | ["features", _, "node", ..] | ["shared", "node", ..] => Part::Node,
        _ => Part::Controller,
    }
}

/// A module imports only from its own top-level folder and from those of a lower rank.
fn rank_of(folder: &str) -> Option<usize> {
    let ranks: [&[&str]; 10] = [
        &["api"],
        &["config"],
        &["runtime"],
        &["clients", "cni", "datapath"],
        &["framework"],
        &["shared"],
        &["features"],
        &["gc"],
        &["controller", "daemon"],
        &["cli"],
    ];
    ranks.iter().position(|folders| folders.contains(&folder))
}

fn check(from: &[&str], to: &[&str]) -> Result<(), &'static str> {
    let ([own, ..], [other, ..]) = (from, to) else { return Ok(()) };
    let (Some(own_rank), Some(other_rank)) = (rank_of(own), rank_of(other)) else {
        return Err("a new top-level folder needs a rank in tests/layers.rs");
    };
    if own != other && own_rank <= other_rank {
        return Err("a folder imports only from lower layers");
    }
    if let (["features", own, ..], ["features", other, ..]) = (from, to) {
        let allowed = FEATURES.iter().find(|(name, _)| name == own).map_or(&[][..], |(_, allowed)| allowed);
        if own != other && !allowed.contains(other) {
            return Err("this feature may not import that one; use Wakeups, or move the code to shared/");
        }
    }
    match (part_of(from), part_of(to)) {
        (_, Part::Pure) => Ok(()),
        (Part::Pure, _) => Err("a planner imports only api, config and other planners"),
        _ if *own == "cli" => Ok(()),
        (_, Part::Common) | (Part::Controller, Part::Controller) | (Part::Node, Part::Node) => Ok(()),
        _ => Err("the controller's code and the node's talk only through custom resources"),
    }
}

fn is_path_separator(tokens: &[TokenTree]) -> bool {
    matches!(tokens, [TokenTree::Punct(a), TokenTree::Punct(b), ..] if a.as_char() == ':' && b.as_char() == ':')
}

/// Adds the paths that begin at the first token. There are several if they go on in braces, as in a `use`.
fn read_paths(mut path: Vec<String>, tokens: &[TokenTree], found: &mut Vec<Vec<String>>) {
    match tokens.first() {
        Some(TokenTree::Ident(name)) => {
            match name.to_string().as_str() {
                "crate" => path.clear(),
                "super" => drop(path.pop()),
                "self" => {}
                name => path.push(name.into()),
            }
            match is_path_separator(&tokens[1..]) {
                true => read_paths(path, &tokens[3..], found),
                false => found.push(path),
            }
        }
        Some(TokenTree::Group(group)) if group.delimiter() == Delimiter::Brace => {
            let inner = Vec::from_iter(group.stream());
            let branches = inner.split(|token| token.to_string() == ",").filter(|branch| !branch.is_empty());
            branches.for_each(|branch| read_paths(path.clone(), branch, found));
        }
        _ => found.push(path),
    }
}

/// Adds every path into this crate that the code of `module` names, outside `#[cfg(test)]` items.
fn collect_paths(module: &[String], code: TokenStream, found: &mut Vec<Vec<String>>) {
    let tokens = Vec::from_iter(code);
    let mut is_in_test_item = false;
    for (at, token) in tokens.iter().enumerate() {
        match token {
            TokenTree::Group(group) if is_in_test_item => is_in_test_item = group.delimiter() != Delimiter::Brace,
            _ if is_in_test_item => is_in_test_item = token.to_string() != ";",
            TokenTree::Group(group) if group.to_string().replace(' ', "") == "[cfg(test)]" => is_in_test_item = true,
            TokenTree::Group(group) => collect_paths(module, group.stream(), found),
            TokenTree::Ident(name) if name == "crate" || name == "super" => {
                let starts_path = at < 2 || !is_path_separator(&tokens[at - 2..]);
                if starts_path && is_path_separator(&tokens[at + 1..]) {
                    read_paths(module.to_vec(), &tokens[at..], found);
                }
            }
            _ => {}
        }
    }
}

fn violations_in(module: &[String], source: &str) -> Vec<String> {
    let mut paths = Vec::new();
    let Ok(code) = source.parse() else { return vec![format!("{} is not Rust", module.join("::"))] };
    collect_paths(module, code, &mut paths);
    let from = Vec::from_iter(module.iter().map(String::as_str));
    let describe = |path: Vec<String>| {
        let reason = check(&from, &Vec::from_iter(path.iter().map(String::as_str))).err()?;
        Some(format!("{} imports {}: {reason}", module.join("::"), path.join("::")))
    };
    paths.into_iter().filter_map(describe).collect()
}

/// Returns the source of each module below `folder` that is part of the programs.
fn modules_in(folder: &Path, parent: &[String]) -> std::io::Result<Vec<(Vec<String>, String)>> {
    let mut modules = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        if ["bin", "lib", "fuzz", "testing", "tests", "simulation"].contains(&name.as_str()) {
            continue;
        }
        let module = Vec::from_iter(parent.iter().cloned().chain(Some(name).filter(|name| name != "mod")));
        if path.is_dir() {
            modules.extend(modules_in(&path, &module)?);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            modules.push((module, fs::read_to_string(path)?));
        }
    }
    Ok(modules)
}

#[test]
fn every_module_imports_only_what_its_layer_allows() {
    let modules = modules_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[]).unwrap();
    for (feature, _) in FEATURES {
        assert!(modules.iter().any(|(module, _)| *module == ["features", feature]), "{feature} has no folder");
    }
    let violations = Vec::from_iter(modules.iter().flat_map(|(module, source)| violations_in(module, source)));
    assert!(violations.is_empty(), "{}", violations.join("\n"));
}

#[test]
fn a_forbidden_import_is_found_however_it_is_written() {
    for (module, source, expected) in [
        ("daemon::server", "use crate::clients::openstack::Neutron;", 1),
        ("features::pools::node", "use super::controller::PoolManager;", 1),
        ("features::pods::controller", "use crate::{api::Id, datapath::{veth, vlan}};", 2),
        ("features::pods::plan", "fn f() { assert!(crate::runtime::clock::now() > x); }", 1),
        ("features::policy::plan::rules", "use super::super::super::pods::plan::steps;", 1),
        ("shared::ports::controller", "use crate::features::pods::plan::steps;", 1),
        ("cni::shim", "use crate::datapath::veth;", 1),
        ("api::pod", "#[cfg(test)] mod tests { use crate::cli; } use crate::config::Pools;", 1),
        ("features::pods::node::add", "use crate::features::pools::node::PoolAgent;", 0),
    ] {
        let module = Vec::from_iter(module.split("::").map(String::from));
        assert_eq!(violations_in(&module, source).len(), expected, "{source}");
    }
}
