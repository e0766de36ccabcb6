//! Checks that we read each recorded case as oslo.config does, except where the case notes a difference.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::files;
use crate::config::Origin;
use crate::config::options::Kind;
use crate::config::reader::Reader;

#[derive(Debug, Deserialize)]
struct Case {
    option: String,
    files: Vec<String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    oslo: Value,
    kuryr: Option<Value>,
}

fn answer(case: &Case) -> Value {
    let mut inputs = files(&case.files.iter().map(String::as_str).collect::<Vec<_>>());
    inputs.environment = case.env.clone();
    let mut reader = Reader::new(&inputs);
    let (section, name) = case.option.split_once('.').unwrap();
    let opt = reader.store.declaration(section, name).unwrap();
    let value = match opt.kind {
        Kind::Switch => json!(reader.switch(opt)),
        Kind::Number { .. } => json!(reader.number(opt).value),
        Kind::List => json!(reader.list(opt).value),
        _ => {
            let text = reader.text(opt);
            json!(text.value.or((text.place.origin != Origin::Default).then(String::new)))
        }
    };
    if reader.report.errors.is_empty() { value } else { json!("ERROR") }
}

#[test]
fn every_case_means_what_it_means_to_oslo_unless_it_says_otherwise() {
    let cases: Vec<Case> = serde_json::from_str(include_str!("../../../tests/oslo/cases.json")).unwrap();
    assert!(cases.len() > 100);
    let wrong: Vec<_> = cases
        .iter()
        .map(|case| (case, answer(case)))
        .filter(|(case, ours)| {
            ours != case.kuryr.as_ref().unwrap_or(&case.oslo) || case.kuryr.as_ref() == Some(&case.oslo)
        })
        .map(|(case, ours)| format!("{case:?} gave {ours}"))
        .collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
