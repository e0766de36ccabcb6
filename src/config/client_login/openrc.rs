//! Parses an `openrc` file. The file is never run.

use super::{ClientLogin, Environment, Values, key_of};
use crate::config::Problem;

/// This limits the work on one line, because each special character takes another pass over it.
const MOST_SPECIAL_CHARACTERS: usize = 100;
/// This replaces a `$` or a backtick that the shell would expand.
const EXPANSION: char = '\0';
/// This replaces a `;` that ends a command.
const END_OF_COMMAND: &str = "\u{1}";

impl ClientLogin {
    /// A value that only a shell could compute is taken from the environment.
    pub fn from_openrc(source: &str, text: &str, environment: &Environment) -> Result<Self, Problem> {
        let mut values = Values::new();
        let mut reads_input = false;
        let mut computes_password = false;
        for (number, line) in joined_lines(text) {
            let problem = |cause: &str, remedy: &str| Problem::new(format!("{source}:{number}"), cause, remedy);
            let Some(words) = words(&line) else {
                if line.contains("OS_") && line.contains('=') {
                    return Err(problem("this line cannot be split into words", "Close its quotes on the same line"));
                }
                continue;
            };
            for command in words.split(|word| word == END_OF_COMMAND) {
                reads_input |= command.iter().take(2).any(|word| word == "read");
                for key in unset_by(command) {
                    values.remove(&key);
                }
                for (name, written) in assigned_by(command) {
                    let Some(key) = key_of(name) else { continue };
                    let value = evaluate(written, &values);
                    if key == "password" {
                        computes_password = value.is_none();
                        values.insert(key, value.unwrap_or_default());
                        continue;
                    }
                    let value = value.or_else(|| environment.get(name).cloned()).ok_or_else(|| {
                        let remedy = "Source the file first, and under sudo keep the variables with `sudo -E`";
                        problem(&format!("only a shell can work out {name}"), remedy)
                    })?;
                    values.insert(key, value);
                }
            }
        }
        let asks_for_password = reads_input && (computes_password || !values.contains_key("password"));
        Ok(Self { asks_for_password, ..Self::with_environment(source.into(), values, environment) })
    }
}

/// Returns each line with its number. A line that ends in a backslash is joined with the next.
fn joined_lines(text: &str) -> Vec<(usize, String)> {
    let mut lines = Vec::<(usize, String)>::new();
    let mut continues = false;
    for (index, line) in text.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
        match lines.last_mut().filter(|_| continues) {
            Some((_, begun)) => begun.extend(["\n", line]),
            None => lines.push((index + 1, line.into())),
        }
        continues = line.ends_with('\\') && shlex::split(line).is_none();
    }
    lines
}

/// Splits the line into words as a shell would, and marks expansions with [`EXPANSION`] and the ends of commands with
/// [`END_OF_COMMAND`].
fn words(line: &str) -> Option<Vec<String>> {
    let plain = shlex::split(line)?;
    let mut marked = line.to_owned();
    for (count, (at, special)) in line.rmatch_indices(['$', '`', ';']).enumerate() {
        if count == MOST_SPECIAL_CHARACTERS {
            return None;
        }
        // shlex does not report what was quoted. To find out, we put a backslash before the character: that changes the
        // words only if the character was quoted.
        if shlex::split(&format!("{}\\{}", &line[..at], &line[at..])).as_ref() == Some(&plain) {
            let mark = if special == ";" { format!(" {END_OF_COMMAND} ") } else { EXPANSION.into() };
            marked.replace_range(at..=at, &mark);
        }
    }
    shlex::split(&marked)
}

fn assigned_by(command: &[String]) -> Vec<(&str, &str)> {
    let words = command.iter().map(|word| word.split_once('='));
    match command.first().map(String::as_str) {
        Some("export" | "declare") => words.flatten().collect(),
        _ => words.map_while(|assignment| assignment).collect(),
    }
}

fn unset_by(command: &[String]) -> impl Iterator<Item = String> {
    let is_unset = command.first().is_some_and(|word| word == "unset");
    command.iter().filter(move |_| is_unset).filter_map(|name| key_of(name))
}

/// Returns the value, or `None` if only a shell could compute it. A value may be a reference to a variable that the
/// file has set earlier.
fn evaluate(written: &str, earlier: &Values) -> Option<String> {
    if !written.contains(EXPANSION) {
        return Some(written.into());
    }
    let name = written.strip_prefix(EXPANSION)?;
    let name = name.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')).unwrap_or(name);
    earlier.get(&key_of(name)?).cloned()
}
