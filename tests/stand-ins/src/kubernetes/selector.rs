//! Which objects a list or a watch is about: its namespace, field selector and label selector.

use serde_json::Value;

use super::catalog::Resource;
use super::json::text;
use super::server::Target;
use super::status::Status;
use super::store::Object;

pub struct Selector(Vec<Requirement>);

struct Requirement {
    path: Vec<String>,
    test: Test,
    is_negated: bool,
}

enum Test {
    /// A field that is absent equals the empty string.
    FieldIs(String),
    LabelExists,
    LabelIn(Vec<String>),
}

impl Selector {
    pub fn parse(target: &Target, fields: &str, labels: &str) -> Result<Self, Status> {
        let mut requirements = Vec::new();
        if !target.namespace.is_empty() {
            requirements
                .push(field_requirement(&target.resource, &format!("metadata.namespace={}", target.namespace))?);
        }
        for term in terms(fields) {
            requirements.push(field_requirement(&target.resource, term)?);
        }
        for term in terms(labels) {
            requirements.push(label_requirement(term)?);
        }
        Ok(Self(requirements))
    }

    pub fn matches(&self, object: &Object) -> bool {
        self.0.iter().all(|Requirement { path, test, is_negated }| {
            let found = path.iter().fold(&object.value, |value, name| &value[name]);
            let passes = match (test, found) {
                (Test::FieldIs(wanted), found) => text(found) == wanted,
                (Test::LabelExists, found) => !found.is_null(),
                (Test::LabelIn(wanted), Value::String(found)) => wanted.contains(found),
                (Test::LabelIn(_), _) => false,
            };
            passes != *is_negated
        })
    }
}

/// Splits at the commas that are outside parentheses.
fn terms(selector: &str) -> impl Iterator<Item = &str> {
    let mut is_inside = false;
    let is_separator = move |character| {
        is_inside = character == '(' || (is_inside && character != ')');
        character == ',' && !is_inside
    };
    selector.split(is_separator).map(str::trim).filter(|term| !term.is_empty())
}

/// Returns both sides, and whether they must differ.
fn equation(term: &str) -> Option<(&str, &str, bool)> {
    ["!=", "==", "="].into_iter().find_map(|operator| {
        let (left, right) = term.split_once(operator)?;
        Some((left.trim(), right.trim(), operator == "!="))
    })
}

fn field_requirement(resource: &Resource, term: &str) -> Result<Requirement, Status> {
    let Some((field, value, is_negated)) = equation(term) else {
        return Err(Status::bad_request(format!("invalid selector: '{term}'; can't understand '{term}'")));
    };
    let selectable: &[&str] = match resource.name.as_str() {
        "events" => &[
            "involvedObject.kind",
            "involvedObject.name",
            "involvedObject.namespace",
            "involvedObject.uid",
            "reason",
            "type",
        ],
        "namespaces" => &["status.phase"],
        "pods" => &["spec.nodeName", "status.phase", "status.podIP"],
        "secrets" => &["type"],
        "services" => &["spec.clusterIP", "spec.type"],
        _ => &[],
    };
    if !["metadata.name", "metadata.namespace"].contains(&field) && !selectable.contains(&field) {
        return Err(Status::bad_request(format!("field label not supported: {field}")));
    }
    Ok(Requirement { path: field.split('.').map(Into::into).collect(), test: Test::FieldIs(value.into()), is_negated })
}

fn label_requirement(term: &str) -> Result<Requirement, Status> {
    let (label, test, is_negated) = if let Some((label, value, is_negated)) = equation(term) {
        (label, Test::LabelIn(vec![value.into()]), is_negated)
    } else if let Some((head, values)) = term.split_once('(') {
        let values = values.trim_end_matches(')').split(',').map(|value| value.trim().into()).collect();
        match head.trim().split_once(' ') {
            Some((label, operator @ ("in" | "notin"))) => (label, Test::LabelIn(values), operator == "notin"),
            _ => return Err(Status::bad_request(format!("unable to parse requirement: {term}"))),
        }
    } else {
        (term.trim_start_matches('!'), Test::LabelExists, term.starts_with('!'))
    };
    Ok(Requirement { path: ["metadata", "labels", label].map(Into::into).into(), test, is_negated })
}
