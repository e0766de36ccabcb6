//! Reads paginated lists, which work the same way in Neutron and Octavia.

use std::collections::HashSet;

use reqwest::Url;
use serde_json::Value;
use tracing::warn;

use super::session::{Call, Service};
use super::{Error, Session};
use crate::api::neutron::Collection;

const PAGE_SIZE: &str = "500";

impl Session {
    /// Reads all pages of the collection under the path `parent`.
    pub(super) async fn list<T: Collection>(
        &self,
        service: &Service,
        parent: &[&str],
        filters: &[(&str, &str)],
    ) -> Result<Vec<T>, Error> {
        let key = T::PATH.replace('-', "_");
        let path = [parent, &[T::PATH]].concat();
        let mut all = Vec::new();
        let mut marker = None::<String>;
        let mut markers_seen = HashSet::new();
        loop {
            let mut query = filters.to_vec();
            query.extend(T::FIELDS.iter().map(|field| ("fields", *field)));
            query.push(("limit", PAGE_SIZE));
            query.extend(marker.as_deref().map(|marker| ("marker", marker)));
            let reply = self.call(service, Call::get(&path, &query)).await?;
            let page: Value = reply.json()?;
            // A reply without the list must never be mistaken for an empty list.
            for item in page[&key].as_array().ok_or_else(|| reply.unusable(format!("it lists no {key}")))? {
                match T::deserialize(item) {
                    Ok(item) => all.push(item),
                    Err(error) => {
                        warn!("Skipping {} among {}'s {key}, which we cannot read: {error}", item["id"], service.name);
                    }
                }
            }
            marker = next_marker(&page[format!("{key}_links")]);
            match &marker {
                None => return Ok(all),
                Some(next) if !markers_seen.insert(next.clone()) => return Err(reply.unusable("its pages repeat")),
                Some(_) => {}
            }
        }
    }
}

/// Only the marker is taken from the link. Behind a proxy, the link often names a host that we cannot or should not
/// call.
fn next_marker(links: &Value) -> Option<String> {
    let next = links.as_array()?.iter().find(|link| link["rel"] == "next")?;
    let url = Url::parse(next["href"].as_str()?).ok()?;
    url.query_pairs().find(|(name, _)| name == "marker").map(|(_, marker)| marker.into_owned())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_next_page_is_named_by_its_marker() {
        let previous = json!({"rel": "previous", "href": "http://inner/v2.0/ports?marker=a&page_reverse=True"});
        let next = json!({"rel": "next", "href": "http://inner/v2.0/ports?limit=2&marker=b"});
        assert_eq!(next_marker(&json!([previous, next])).as_deref(), Some("b"));
        assert_eq!(next_marker(&json!([previous])), None);
        assert_eq!(next_marker(&Value::Null), None);
    }
}
