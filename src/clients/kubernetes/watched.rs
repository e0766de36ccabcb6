//! Lets kube's watcher carry any [`Object`], also one that holds no `ObjectMeta`.

use std::borrow::Cow;

use kube::Resource;
use kube::api::ObjectMeta;
use kube::runtime::watcher::Event;
use serde::{Deserialize, Deserializer};

use super::Object;

#[derive(Clone, Debug)]
pub struct Watched<K> {
    /// The watcher needs nothing but the resource version, from which it resumes.
    metadata: ObjectMeta,
    object: K,
}

impl<K> Watched<K> {
    pub fn unwrap_event(event: Event<Self>) -> Event<K> {
        match event {
            Event::Apply(it) => Event::Apply(it.object),
            Event::Delete(it) => Event::Delete(it.object),
            Event::Init => Event::Init,
            Event::InitApply(it) => Event::InitApply(it.object),
            Event::InitDone => Event::InitDone,
        }
    }
}

impl<'de, K: Object> Deserialize<'de> for Watched<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let object = K::deserialize(deserializer)?;
        let resource_version = Some(object.resource_version().into());
        Ok(Self { metadata: ObjectMeta { resource_version, ..ObjectMeta::default() }, object })
    }
}

impl<K: Object> Resource for Watched<K> {
    type DynamicType = ();
    type Scope = <K::Kind as Resource>::Scope;

    fn kind(_: &()) -> Cow<'_, str> {
        K::Kind::kind(&())
    }
    fn group(_: &()) -> Cow<'_, str> {
        K::Kind::group(&())
    }
    fn version(_: &()) -> Cow<'_, str> {
        K::Kind::version(&())
    }
    fn plural(_: &()) -> Cow<'_, str> {
        K::Kind::plural(&())
    }
    fn url_path(_: &(), namespace: Option<&str>) -> String {
        K::Kind::url_path(&(), namespace)
    }
    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }
    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
