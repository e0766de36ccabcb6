//! `kuryrctl man` and `kuryrctl completion`: both are generated from the declarations of the commands and options.

use std::path::PathBuf;

use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

use super::{Arguments, Outcome, SUCCESS, output};
use crate::config;
use crate::config::{Role, options};

const SOURCE: &str = concat!("Kuryr ", env!("CARGO_PKG_VERSION"));
const PLUGIN: &str = "The container runtime runs it for each CNI call, which it passes to kuryr-daemon over \
                      /run/kuryr/cni.sock. It takes no arguments.";
const SYNTAX: &str = "/etc/kuryr/kuryr.conf is an INI file in the dialect of oslo.config. Write $$ for a dollar sign. \
                      kuryrctl config check shows what a service makes of it.";

#[derive(clap::Args)]
pub struct Completion {
    shell: Shell,
}

#[derive(clap::Args)]
pub struct Pages {
    directory: PathBuf,
}

impl Completion {
    pub fn run(&self) -> Outcome {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Arguments::command(), "kuryrctl", &mut script);
        let script = String::from_utf8_lossy(&script);
        output::set_json_key("script", &script);
        output::text(script);
        SUCCESS
    }
}

impl Pages {
    pub fn run(&self) -> Outcome {
        let plugin = clap::Command::new("kuryr-cni").about("The CNI plugin of Kuryr").long_about(PLUGIN);
        let programs =
            [config::command(Role::Controller), config::command(Role::Daemon), plugin.disable_help_flag(true)];
        let write = || {
            std::fs::create_dir_all(&self.directory)?;
            let mut pending = vec![Arguments::command().disable_help_subcommand(true)];
            pending.iter_mut().for_each(clap::Command::build);
            while let Some(command) = pending.pop() {
                pending.extend(command.get_subcommands().cloned());
                Man::new(command).source(SOURCE).generate_to(&self.directory)?;
            }
            for program in programs {
                Man::new(program).section("8").source(SOURCE).generate_to(&self.directory)?;
            }
            std::fs::write(self.directory.join("kuryr.conf.5"), options_page())
        };
        write().map_err(|error| format!("Cannot write to {}: {error}", self.directory.display()))?;
        SUCCESS
    }
}

fn options_page() -> String {
    let mut page = Roff::new();
    page.control("TH", ["kuryr.conf", "5", " ", SOURCE]);
    page.control("SH", ["NAME"]).text([roman("kuryr.conf - the settings of kuryr-controller and kuryr-daemon")]);
    page.control("SH", ["DESCRIPTION"]).text([roman(SYNTAX)]);
    page.control("SH", ["OPTIONS"]);
    for section in options::applied_sections() {
        page.control("SS", [format!("[{}]", section[0].section).as_str()]);
        for opt in section {
            let default = opt.default.map(|value| format!(" = {}", value.replace(',', ", "))).unwrap_or_default();
            let reader = opt.only_for.map(|role| format!(" Only {} reads it.", role.program())).unwrap_or_default();
            page.control("TP", []).text([bold(opt.name), roman(default)]);
            page.text([roman(opt.description().replace('`', "") + &reader)]);
        }
    }
    page.control("SH", ["SEE ALSO"]).text([roman("kuryrctl(1), kuryr-controller(8), kuryr-daemon(8)")]);
    page.render()
}
