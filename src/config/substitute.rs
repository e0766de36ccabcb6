//! Replaces `$name`, `${name}` and `${section.name}` with the values of other options.

use super::options::{DEFAULT_SECTION, Opt};
use super::store::{Store, section_name};
use super::value::InvalidValue;

/// Together with `MAX_REFERENCES`, this stops circular references, and values that double at each step.
const MAX_DEPTH: usize = 16;
const MAX_REFERENCES: usize = 256;
pub const MAX_VALUE_BYTES: usize = 64 * 1024;

pub struct Expanded {
    pub text: String,
    /// Some of the text came from a secret option.
    pub secret: bool,
}

/// An error never names the unknown option, because in `pa$word` that name is half of a password.
pub fn expand(store: &Store, opt: &Opt, text: &str) -> Result<Expanded, InvalidValue> {
    let mut expansion = Expansion { store, references: 0, result: Expanded { text: String::new(), secret: false } };
    expansion.append(opt, text, 0)?;
    Ok(expansion.result)
}

struct Expansion<'a> {
    store: &'a Store<'a>,
    references: usize,
    result: Expanded,
}

impl Expansion<'_> {
    fn append(&mut self, opt: &Opt, text: &str, depth: usize) -> Result<(), InvalidValue> {
        self.result.secret |= opt.is_secret();
        let text = text.replace("\\$", "$$");
        let mut rest = text.as_str();
        while let Some((literal, after_dollar)) = rest.split_once('$') {
            self.push(literal)?;
            if let Some((name, after_name)) = reference(after_dollar) {
                self.append_reference(opt, name, depth + 1)?;
                rest = after_name;
            } else {
                self.push("$")?;
                rest = after_dollar.strip_prefix('$').unwrap_or(after_dollar);
            }
        }
        self.push(rest)
    }

    fn append_reference(&mut self, from: &Opt, name: &str, depth: usize) -> Result<(), InvalidValue> {
        self.references += 1;
        if depth > MAX_DEPTH || self.references > MAX_REFERENCES {
            return Err(InvalidValue::new("its $ references go in a circle, or are too many", "Write the value out"));
        }
        let store = self.store;
        let target = match name.split_once('.') {
            Some((section, name)) => store.declaration(&section_name(section), name),
            None => store.declaration(from.section, name).or_else(|| store.declaration(DEFAULT_SECTION, name)),
        };
        let target = target.ok_or_else(|| {
            InvalidValue::new(
                "a $ in the value is followed by something that is not the name of an option",
                "Write $$ for a dollar sign, or ${section.option} for another option's value",
            )
        })?;
        self.append(target, &store.lookup(target).0.text, depth)
    }

    fn push(&mut self, text: &str) -> Result<(), InvalidValue> {
        if self.result.text.len() + text.len() > MAX_VALUE_BYTES {
            return Err(InvalidValue::new(format!("the value is longer than {MAX_VALUE_BYTES} bytes"), "Shorten it"));
        }
        self.result.text.push_str(text);
        Ok(())
    }
}

/// Splits what follows a `$` into a name and the rest.
fn reference(text: &str) -> Option<(&str, &str)> {
    let braced = text.strip_prefix('{');
    let text = braced.unwrap_or(text);
    if !text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_') {
        return None;
    }
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != '.').unwrap_or(text.len());
    let (name, rest) = text.split_at(end);
    Some((name, if braced.is_some() { rest.strip_prefix('}')? } else { rest }))
}
