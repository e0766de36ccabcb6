//! Generates `etc/kuryr/kuryr.conf` and `docs/options.md` from the declarations, and fails if the files are out of
//! date.

use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

use super::*;
use crate::config::options::{Effect, IGNORED_SECTIONS, Kind, Opt, SECTIONS, applied_sections};
use crate::config::{Role, options};

const COMMENT_WIDTH: usize = 80;

const SAMPLE_HEAD: &str = "\
# This file configures kuryr-controller and kuryr-daemon, which may share it.
#
# To get started, fill in each option that is marked SET THIS, and remove the #
# in front of it. All other options are shown with their default values.
#
# The Kubernetes API server also needs a token or a client certificate. You can
# instead set kubeconfig, which supplies both the address and the credentials.
#
# A node that runs only kuryr-daemon can use this file as it is, and then joins
# with kubelet's credentials. Do not give it the OpenStack password.
#
# To check this file, run:  kuryrctl config check
";

const PAGE_HEAD: &str = "\
# Options

This page lists every option of `kuryr.conf`. Set the options in bold first. [Configuration](configuration.md) explains
the syntax and has complete examples.

This page is generated from `src/config/options/` by `UPDATE_GENERATED=1 cargo test`.
";

fn comment(text: &str) -> String {
    let mut lines = vec!["#".to_owned()];
    for word in text.replace('`', "").split_whitespace() {
        if lines.last().unwrap().len() + 1 + word.len() > COMMENT_WIDTH {
            lines.push("#".to_owned());
        }
        write!(lines.last_mut().unwrap(), " {word}").unwrap();
    }
    lines.join("\n")
}

fn sample() -> String {
    // An option whose default is its only choice is left out, because there is nothing to configure.
    let is_settable = |opt: &Opt| !matches!(opt.kind, Kind::Choice { supported: [_], .. }) || opt.default.is_none();
    let mut text = SAMPLE_HEAD.to_owned();
    for section in applied_sections() {
        let shared_role = section[0].only_for.filter(|role| section.iter().all(|opt| opt.only_for == Some(*role)));
        writeln!(text, "\n\n[{}]", section[0].section).unwrap();
        if let Some(role) = shared_role {
            writeln!(text, "# Only {} reads this section.", role.program()).unwrap();
        }
        for opt in section.into_iter().filter(|opt| is_settable(opt)) {
            let mark = if opt.example.is_some() { "SET THIS. " } else { "" };
            let role = opt.only_for.filter(|_| shared_role.is_none()).map(|role| format!(" ({})", role.program()));
            let help = comment(&format!("{mark}{}{}", opt.description(), role.unwrap_or_default()));
            let assignment = format!("#{} = {}", opt.name, opt.example.or(opt.default).unwrap_or_default());
            writeln!(text, "\n{help}\n{}", assignment.trim_end()).unwrap();
        }
    }
    text
}

fn code_list<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    names.into_iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}

fn row(opt: &Opt) -> String {
    let name = if opt.example.is_some() { format!("**`{}`**", opt.name) } else { format!("`{}`", opt.name) };
    let kind = match opt.kind {
        Kind::Text => "text".into(),
        Kind::Path => "path".into(),
        Kind::Url => "URL".into(),
        Kind::Secret(_) => "secret".into(),
        Kind::Switch => "boolean".into(),
        Kind::Number { min, max } => format!("{min} to {max}"),
        Kind::List => "list".into(),
        Kind::Choice { .. } => "choice".into(),
    };
    let role = match opt.only_for {
        None => "both",
        Some(Role::Controller) => "controller",
        Some(Role::Daemon) => "daemon",
    };
    let mut meaning = opt.description();
    if let Kind::Choice { unsupported: unsupported @ [_, ..], .. } = opt.kind {
        write!(meaning, " Not supported by this release: {}.", code_list(unsupported.iter().copied())).unwrap();
    }
    if !opt.old_names.is_empty() {
        write!(meaning, " Old name: {}.", code_list(opt.old_names.iter().copied())).unwrap();
    }
    format!("| {name} | {kind} | {} | {role} | {meaning} |", code_list(opt.default))
}

fn page() -> String {
    let mut text = PAGE_HEAD.to_owned();
    for section in applied_sections() {
        writeln!(text, "\n## `[{}]`\n", section[0].section).unwrap();
        text += "| Option | Type | Default | Read by | Meaning |\n|---|---|---|---|---|\n";
        section.iter().for_each(|opt| writeln!(text, "{}", row(opt)).unwrap());
    }
    text += "\n## Options without effect\n\nKuryr accepts these options of the Python Kuryr, and ignores them. \
             Some of them cause a warning if you set them to anything but their old default.\n\n\
             | Section | With a warning | Silently |\n|---|---|---|\n";
    for section in SECTIONS.iter().filter(|section| section.iter().any(|opt| !opt.is_applied())) {
        let names = |wanted: fn(Effect) -> bool| {
            let opts = section.iter().filter(|opt| wanted(opt.effect));
            code_list(opts.flat_map(|opt| [opt.name].into_iter().chain(opt.old_names.iter().copied())))
        };
        let warned = names(|effect| matches!(effect, Effect::IgnoredWithWarning(_)));
        let silent = names(|effect| effect == Effect::Ignored);
        writeln!(text, "| `{}` | {warned} | {silent} |", section[0].section).unwrap();
    }
    writeln!(text, "| {} |  | any option |", code_list(IGNORED_SECTIONS.iter().copied())).unwrap();
    text
}

fn assert_current(name: &str, wanted: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(name);
    if env::var_os("UPDATE_GENERATED").is_some() {
        fs::write(&path, wanted).unwrap();
    }
    assert!(fs::read_to_string(&path).unwrap() == wanted, "{name} is stale: run UPDATE_GENERATED=1 cargo test");
}

#[test]
fn the_shipped_file_is_current() {
    assert_current("etc/kuryr/kuryr.conf", &sample());
}

#[test]
fn the_options_page_is_current() {
    assert_current("docs/options.md", &page());
}

#[test]
fn the_untouched_file_serves_a_node_and_says_what_a_controller_needs() {
    let inputs = files(&[&sample()]);
    assert_eq!(inputs.report(Role::Daemon).errors, []);
    let report = inputs.report(Role::Controller);
    let missing: Vec<_> = report.errors.iter().map(|error| error.to_string()).collect();
    let missing: Vec<_> = missing.iter().map(|error| error.split([' ', ':']).nth(1).unwrap()).collect();
    assert_eq!(missing, ["api_root", "auth_url", "username", "password", "pod_subnet", "pod_security_groups"]);
    assert_eq!(report.warnings, []);
}

#[test]
fn the_shipped_file_is_valid_with_every_option_uncommented() {
    let text = sample().replace("\n#\n", "\n").replace("\n# ", "\n; ").replace("\n#", "\n").replace("<password>", "x");
    for role in [Role::Controller, Role::Daemon] {
        let report = files(&[&text]).report(role);
        assert_eq!((report.errors, report.warnings), (vec![], vec![]));
    }
}

#[test]
fn an_empty_file_and_the_one_for_pods_give_the_features_of_the_shipped_file() {
    for first in [&sample(), "", include_str!("../../../etc/kuryr/kubernetes/kuryr.conf")] {
        let settings = files(&[first, NODE, PLACEMENT, KEYSTONE, USER, PASSWORD]).controller();
        assert_eq!(features(&settings), [true; 6], "{first:.60}");
        assert_eq!(settings.pools, crate::testing::pool_settings());
    }
}

#[test]
fn no_name_is_declared_twice() {
    for opt in options::all() {
        for name in opt.old_names.iter().chain([&opt.name]) {
            assert_eq!(options::in_section(opt.section).filter(|other| other.has_name(name)).count(), 1, "{name}");
        }
    }
}
