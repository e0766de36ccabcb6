//! Labels and label selectors.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::{Deserialize, Serialize};

use super::SharedStr;

/// Labels in the form `key=value,key=value`, which takes a tenth of the memory of a map. The form is unambiguous
/// because Kubernetes allows neither `=` nor `,` in a key or a value.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Option<BTreeMap<String, String>>")]
pub struct Labels(SharedStr);

impl From<Option<BTreeMap<String, String>>> for Labels {
    fn from(map: Option<BTreeMap<String, String>>) -> Self {
        let pairs: Vec<_> = map.iter().flatten().map(|(key, value)| format!("{key}={value}")).collect();
        Self(pairs.join(",").into())
    }
}

impl Labels {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Iterates over the labels, each as `key=value`.
    pub fn pairs(&self) -> impl Iterator<Item = &str> {
        self.0.split_terminator(',')
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.pairs().find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
    }

    /// Whether every label of `wanted` is among these, which is how a Service's selector is matched.
    pub fn includes(&self, wanted: &Self) -> bool {
        wanted.pairs().all(|pair| self.pairs().any(|own| own == pair))
    }

    pub fn to_map(&self) -> BTreeMap<String, String> {
        self.pairs().filter_map(|pair| pair.split_once('=')).map(|(key, value)| (key.into(), value.into())).collect()
    }
}

/// A label selector in a normal form, so that equal selectors share a security group however they are written. An empty
/// selector matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Selector(BTreeSet<(String, Test)>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
enum Test {
    In(BTreeSet<String>),
    NotIn(BTreeSet<String>),
    Exists,
    DoesNotExist,
}

impl From<LabelSelector> for Selector {
    fn from(selector: LabelSelector) -> Self {
        let pairs = selector.match_labels.into_iter().flatten().map(|(key, value)| (key, Test::In([value].into())));
        let expressions = selector.match_expressions.into_iter().flatten().map(|expression| {
            let values = expression.values.into_iter().flatten().collect();
            let test = match expression.operator.as_str() {
                "In" => Test::In(values),
                "NotIn" => Test::NotIn(values),
                "Exists" => Test::Exists,
                "DoesNotExist" => Test::DoesNotExist,
                _ => Test::In(BTreeSet::new()),
            };
            (expression.key, test)
        });
        Self(pairs.chain(expressions).collect())
    }
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|(key, test)| match (test, labels.get(key)) {
            (Test::In(values), value) => value.is_some_and(|value| values.contains(value)),
            (Test::NotIn(values), value) => value.is_none_or(|value| !values.contains(value)),
            (Test::Exists, value) => value.is_some(),
            (Test::DoesNotExist, value) => value.is_none(),
        })
    }
}

/// Uses the syntax of `kubectl --selector`, except that an empty selector is shown as `*`.
impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |values: &BTreeSet<String>| Vec::from_iter(values.iter().map(String::as_str)).join(",");
        let term = |(key, test): &(String, Test)| match test {
            Test::In(values) if values.len() == 1 => format!("{key}={}", list(values)),
            Test::In(values) => format!("{key} in ({})", list(values)),
            Test::NotIn(values) => format!("{key} notin ({})", list(values)),
            Test::Exists => key.clone(),
            Test::DoesNotExist => format!("!{key}"),
        };
        f.write_str(&if self.0.is_empty() { "*".into() } else { Vec::from_iter(self.0.iter().map(term)).join(",") })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::from;

    fn selector(value: Value) -> Selector {
        from::<LabelSelector>(value).into()
    }

    #[test]
    fn a_key_is_matched_whole_and_a_value_may_be_empty() {
        let labels: Labels = from(json!({"app": "web", "app.tier": ""}));
        assert_eq!(["app", "app.tier", "ap"].map(|key| labels.get(key)), [Some("web"), Some(""), None]);
    }

    #[test]
    fn both_ways_of_writing_an_equality_are_one_selector() {
        let expression = json!({"matchExpressions": [{"key": "app", "operator": "In", "values": ["web"]}]});
        assert_eq!(selector(expression), selector(json!({"matchLabels": {"app": "web"}})));
    }

    #[test]
    fn an_unknown_operator_selects_nothing() {
        let odd = selector(json!({"matchExpressions": [{"key": "app", "operator": "Like", "values": ["web"]}]}));
        assert!(!odd.matches(&from(json!({"app": "web"}))) && !odd.matches(&Labels::default()));
    }
}
