//! Declares every option once. The reader, the warnings, `etc/kuryr/kuryr.conf` and `docs/options.md` are all derived
//! from these declarations.

/// Declares a section. Each option that is read gets a constant, and its doc comment is the help text that operators
/// see. `unused` lists the options that are accepted and ignored.
macro_rules! section {
    ($name:literal; $($(#[doc = $help:literal])+ $id:ident = $opt:expr;)* $(unused: [$($unused:expr,)+])?) => {
        $($(#[doc = $help])+ pub const $id: &Opt = &Opt { section: $name, help: concat!($($help),+), ..$opt };)*
        pub const OPTIONS: &[&Opt] = &[$($id,)* $($(&Opt { section: $name, ..$unused },)+)?];
    };
}

pub mod collector;
pub mod grants;
pub mod ingress;
pub mod kubernetes;
pub mod logging;
pub mod network;
pub mod neutron;
pub mod node;
pub mod octavia;
pub mod pools;
mod unused;

pub use network::{namespace_subnet, neutron_defaults, pod_vif_nested};
pub use node::{binding, cni_daemon, cni_health_server, health_server, os_vif_ovs, prometheus_exporter, vhostuser};

pub const DEFAULT_SECTION: &str = "DEFAULT";

/// The options of each section, in the order of the shipped file.
pub const SECTIONS: &[&[&Opt]] = &[
    kubernetes::OPTIONS,
    neutron::OPTIONS,
    neutron_defaults::OPTIONS,
    namespace_subnet::OPTIONS,
    pod_vif_nested::OPTIONS,
    grants::OPTIONS,
    pools::OPTIONS,
    octavia::OPTIONS,
    ingress::OPTIONS,
    collector::OPTIONS,
    cni_daemon::OPTIONS,
    os_vif_ovs::OPTIONS,
    binding::OPTIONS,
    vhostuser::OPTIONS,
    health_server::OPTIONS,
    cni_health_server::OPTIONS,
    prometheus_exporter::OPTIONS,
    logging::OPTIONS,
    unused::namespace_sg::OPTIONS,
    unused::nested_dpdk::OPTIONS,
    unused::pool_manager::OPTIONS,
];

/// These sections belong to Python libraries and retired drivers, and are ignored whatever they hold. `*` matches any
/// text.
pub const IGNORED_SECTIONS: &[&str] =
    &["cache", "cache_defaults", "*_caching", "os_vif_linux_bridge", "oslo_*", "privsep*", "sriov", "vif_plug_*"];

/// Which of the two services reads a configuration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Role {
    Controller,
    Daemon,
}

impl Role {
    pub fn program(self) -> &'static str {
        match self {
            Self::Controller => "kuryr-controller",
            Self::Daemon => "kuryr-daemon",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Text,
    Path,
    Url,
    /// A secret, with the name of the systemd credential that is used if the option is unset.
    Secret(&'static str),
    Switch,
    Number {
        min: u32,
        max: u32,
    },
    List,
    /// `unsupported` lists the values that the Python Kuryr accepted, and that it would be unsafe to ignore.
    Choice {
        supported: &'static [&'static str],
        unsupported: &'static [&'static str],
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Applied,
    /// The option is silently ignored, because an operator would notice no difference.
    Ignored,
    /// The option is ignored although an operator would expect an effect. The warning gives this reason.
    IgnoredWithWarning(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opt {
    pub section: &'static str,
    pub name: &'static str,
    pub old_names: &'static [&'static str],
    pub kind: Kind,
    pub default: Option<&'static str>,
    pub help: &'static str,
    /// Only the few options that nearly every operator must set have an example.
    pub example: Option<&'static str>,
    /// This is `None` if both services read the option.
    pub only_for: Option<Role>,
    pub effect: Effect,
    /// The option is read from the section that `auth_section` names, if that is set.
    pub is_login: bool,
    /// A reload applies a change to the option, so no restart is needed.
    pub is_reloadable: bool,
}

const fn option(name: &'static str, kind: Kind) -> Opt {
    Opt {
        section: "",
        name,
        old_names: &[],
        kind,
        default: None,
        help: "",
        example: None,
        only_for: None,
        effect: Effect::Applied,
        is_login: false,
        is_reloadable: false,
    }
}

const fn text(name: &'static str) -> Opt {
    option(name, Kind::Text)
}

const fn path(name: &'static str) -> Opt {
    option(name, Kind::Path)
}

const fn list(name: &'static str) -> Opt {
    option(name, Kind::List)
}

const fn switch(name: &'static str, default: bool) -> Opt {
    option(name, Kind::Switch).default(if default { "true" } else { "false" })
}

const fn seconds(name: &'static str, default: &'static str) -> Opt {
    option(name, Kind::Number { min: 1, max: 86_400 }).default(default)
}

const fn ignored(name: &'static str) -> Opt {
    text(name).effect(Effect::Ignored)
}

/// Declares an ignored option of the controller, which gives a warning if it is set to anything but its default.
const fn ignored_with_warning(name: &'static str, effect: Effect) -> Opt {
    text(name).controller().effect(effect)
}

impl Opt {
    const fn default(self, default: &'static str) -> Self {
        Self { default: Some(default), ..self }
    }

    const fn formerly(self, old_names: &'static [&'static str]) -> Self {
        Self { old_names, ..self }
    }

    const fn essential(self, example: &'static str) -> Self {
        Self { example: Some(example), ..self }
    }

    const fn controller(self) -> Self {
        Self { only_for: Some(Role::Controller), ..self }
    }

    const fn daemon(self) -> Self {
        Self { only_for: Some(Role::Daemon), ..self }
    }

    const fn login(self) -> Self {
        Self { is_login: true, ..self.controller().reloadable() }
    }

    const fn reloadable(self) -> Self {
        Self { is_reloadable: true, ..self }
    }

    const fn effect(self, effect: Effect) -> Self {
        Self { effect, ..self }
    }

    pub fn is_read_by(&self, role: Role) -> bool {
        self.only_for.is_none_or(|only| only == role)
    }

    pub fn is_applied(&self) -> bool {
        self.effect == Effect::Applied
    }

    pub fn is_secret(&self) -> bool {
        matches!(self.kind, Kind::Secret(_))
    }

    /// Returns the help text and the choices. Code is in backticks, as in Markdown.
    pub fn description(&self) -> String {
        let kind = match self.kind {
            Kind::Choice { supported: [only], .. } => format!(" The only choice is `{only}`."),
            Kind::Choice { supported, .. } => format!(" The choices are `{}`.", supported.join("`, `")),
            Kind::Secret(name) => format!(" If this is unset, the systemd credential `{name}` is used."),
            _ => String::new(),
        };
        format!("{}{kind}", self.help.trim())
    }

    pub fn has_name(&self, name: &str) -> bool {
        self.name == name || self.old_names.contains(&name)
    }
}

pub fn all() -> impl Iterator<Item = &'static Opt> {
    SECTIONS.iter().copied().flatten().copied()
}

/// Returns the options that have an effect, grouped by section.
pub fn applied_sections() -> impl Iterator<Item = Vec<&'static Opt>> {
    let applied = |section: &&[&'static Opt]| Vec::from_iter(section.iter().copied().filter(|opt| opt.is_applied()));
    SECTIONS.iter().map(applied).filter(|section| !section.is_empty())
}

pub fn in_section(section: &str) -> impl Iterator<Item = &'static Opt> {
    all().filter(move |opt| opt.section == section)
}

pub fn is_ignored_section(section: &str) -> bool {
    IGNORED_SECTIONS.iter().any(|pattern| match pattern.split_once('*') {
        Some((start, end)) => section.starts_with(start) && section.ends_with(end),
        None => section == *pattern,
    })
}
