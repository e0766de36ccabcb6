//! Gets and lists, and the forms in which objects are sent.

use std::borrow::Cow;
use std::sync::Arc;

use serde_json::{Value, json};

use super::catalog::Resource;
use super::json::members;
use super::selector::Selector;
use super::server::{Server, Target};
use super::status::Status;
use super::store::Object;

/// What the client's `Accept` header asks for.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Whole,
    MetadataOnly,
}

impl Form {
    pub fn render(self, object: &Object) -> Cow<'_, str> {
        match self {
            Self::Whole => object.json().into(),
            Self::MetadataOnly => {
                let metadata = object.metadata();
                format!(r#"{{"apiVersion":"meta.k8s.io/v1","kind":"PartialObjectMetadata","metadata":{metadata}}}"#)
                    .into()
            }
        }
    }
}

pub struct Page {
    objects: Vec<Arc<Object>>,
    metadata: Value,
}

impl Page {
    pub fn render(&self, resource: &Resource, form: Form) -> String {
        let (api_version, kind) = match form {
            Form::Whole => (resource.api_version.as_str(), resource.kind.as_str()),
            Form::MetadataOnly => ("meta.k8s.io/v1", "PartialObjectMetadata"),
        };
        let items = self.objects.iter().map(|object| match form {
            Form::Whole if !resource.is_custom() => without_type(object).into(),
            _ => form.render(object),
        });
        let items = Vec::from_iter(items).join(",");
        format!(
            r#"{{"apiVersion":"{api_version}","kind":"{kind}List","metadata":{},"items":[{items}]}}"#,
            self.metadata
        )
    }
}

/// In a list, the objects of a built-in kind do not say what they are.
fn without_type(object: &Object) -> String {
    let fields = members(&object.value).filter(|(name, _)| !["apiVersion", "kind"].contains(&name.as_str()));
    format!("{{{}}}", Vec::from_iter(fields.map(|(name, value)| format!("{name:?}:{value}"))).join(","))
}

impl Server {
    pub fn get(&self, target: &Target) -> Result<Arc<Object>, Status> {
        let Target { resource, namespace, name, .. } = target;
        self.store.get(resource, namespace, name).cloned().ok_or_else(|| Status::not_found(resource, name))
    }

    /// All pages of one list show the objects as they were at its first page.
    pub fn list(
        &self,
        resource: &Resource,
        selector: &Selector,
        limit: Option<usize>,
        continue_token: &str,
    ) -> Result<Page, Status> {
        let (version, last_key) = match continue_token {
            "" => (self.store.version, ""),
            token => token
                .split_once(':')
                .and_then(|(version, key)| Some((version.parse().ok()?, key)))
                .ok_or_else(|| Status::bad_request("invalid continue token"))?,
        };
        if version < self.store.oldest_version {
            return Err(Status::expired(
                "The provided continue parameter is too old to display a consistent list result.",
            ));
        }
        let all = self.store.objects_at(resource, version).into_iter();
        let mut rest = all.filter(|(key, object)| key.as_str() > last_key && selector.matches(object));
        let objects = Vec::from_iter(rest.by_ref().take(limit.unwrap_or(usize::MAX)).map(|(_, object)| object));
        let mut metadata = json!({"resourceVersion": version.to_string()});
        if let (Some(last), Some(_)) = (objects.last(), rest.next()) {
            metadata["continue"] = format!("{version}:{}", last.key()).into();
        }
        Ok(Page { objects, metadata })
    }
}
