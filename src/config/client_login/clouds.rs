//! Reads a login from `clouds.yaml`. `secure.yaml` overrides it, and a profile in `clouds-public.yaml` supplies
//! defaults.

use serde_json::Value;

use super::{ClientLogin, Environment, Values};
use crate::config::Problem;

/// A file's name and its text.
type File = (String, String);

impl ClientLogin {
    /// `files` are `clouds.yaml` and perhaps `secure.yaml`, and `profiles` is `clouds-public.yaml`. `cloud` may be
    /// empty if there is only one.
    pub fn from_clouds(
        files: &[File],
        profiles: Option<&File>,
        cloud: &str,
        environment: &Environment,
    ) -> Result<Self, Problem> {
        let file = files.first().map_or("clouds.yaml", |(name, _)| name);
        let documents = files.iter().map(parse).collect::<Result<Vec<_>, _>>()?;
        let offered = documents.iter().filter_map(|it| it["clouds"].as_object()).flat_map(|all| all.keys());
        let offered = Vec::from_iter(offered.map(String::as_str));
        let cloud = if let ("", [only]) = (cloud, offered.as_slice()) { only } else { cloud };
        let own = Vec::from_iter(documents.iter().filter_map(|document| document["clouds"].get(cloud)));
        if own.is_empty() {
            let remedy = match offered.as_slice() {
                [] => "Add it under the key clouds".into(),
                names => format!("Name one of: {}", names.join(", ")),
            };
            return Err(Problem::new(file, format!("it has no cloud {cloud:?}"), remedy));
        }
        let source = format!("{file}, cloud {cloud}");
        let profile_name = own.iter().rev().find_map(|layer| layer["profile"].as_str());
        let profiles = profile_name.and(profiles).map(parse).transpose()?.unwrap_or_default();
        let profile = profile_name.and_then(|name| profiles["public-clouds"].get(name));
        let mut values = merged(&Vec::from_iter(profile.into_iter().chain(own)), environment);
        // The OpenStack client has some profiles built in, so a missing profile is an error only if the cloud has no
        // `auth_url` of its own.
        if let Some(name) = profile_name.filter(|_| profile.is_none() && !values.contains_key("auth_url")) {
            let remedy =
                "Put it under public-clouds in a clouds-public.yaml beside that file, or give the cloud an auth_url";
            return Err(Problem::new(source, format!("its profile {name:?} cannot be found"), remedy));
        }
        if let Some((url, region)) = values.get("auth_url").zip(values.get("region_name")) {
            values.insert("auth_url".into(), url.replace("{region_name}", region));
        }
        Ok(Self::with_environment(source, values, environment))
    }
}

fn parse((name, text): &File) -> Result<Value, Problem> {
    // The parser's message is left out, because it quotes the file.
    serde_saphyr::from_str(text).map_err(|error| {
        let line = error.location().map(|at| format!(":{}", at.line())).unwrap_or_default();
        let remedy = "Check the quotes, and that only plain spaces indent and follow a colon";
        Problem::new(format!("{name}{line}"), "this is not valid YAML", remedy)
    })
}

/// Merges the layers. A later layer overrides an earlier one, and the values of the chosen region override all of them.
fn merged(layers: &[&Value], environment: &Environment) -> Values {
    let mut values = Values::from_iter(layers.iter().flat_map(|layer| values_in(layer)));
    let regions = layers.iter().rev().find_map(|layer| layer["regions"].as_array()).map_or(&[][..], Vec::as_slice);
    let name_of = |region: &Value| text_of(region.get("name").unwrap_or(region));
    let in_environment = environment.get("OS_REGION_NAME").filter(|name| !name.is_empty()).cloned();
    let chosen = in_environment.or(values.remove("region_name")).or_else(|| name_of(regions.first()?));
    let region = regions.iter().find(|region| name_of(region) == chosen);
    values.extend(region.into_iter().flat_map(|region| values_in(&region["values"])));
    values.extend(chosen.map(|name| ("region_name".into(), name)));
    values
}

fn values_in(layer: &Value) -> impl Iterator<Item = (String, String)> {
    let all = [layer, &layer["auth"]].into_iter().filter_map(Value::as_object).flatten();
    all.filter_map(|(key, value)| Some((key.replace('-', "_"), text_of(value)?)))
}

fn text_of(scalar: &Value) -> Option<String> {
    match scalar {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(scalar.to_string()),
        _ => None,
    }
}
