//! The calls that setting Kuryr up needs: applying objects of any kind, requesting tokens and checking permissions.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use ipnet::IpNet;
use kube::api::{GetParams, ListParams, Patch, PatchParams, PostParams};
use kube::core::Request;
use secrecy::SecretString;
use serde_json::{Value, json};

use super::cluster::{BuiltRequest, FIELD_MANAGER};
use super::manifests::{Permission, permissions_of};
use super::{Cluster, Error};
use crate::api::ObjectKey;
use crate::config::Role;

const REVIEWS_AT_ONCE: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Presence {
    Absent,
    Outdated,
    Current,
    /// The API server does not serve this kind.
    Unsupported,
}

fn collection_of(object: &Value) -> Request {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_lowercase();
    let version = text(&object["apiVersion"]);
    let kind = text(&object["kind"]);
    let namespace = text(&object["metadata"]["namespace"]);
    let root = if version.contains('/') { "apis" } else { "api" };
    let scope = if namespace.is_empty() { namespace } else { format!("namespaces/{namespace}/") };
    let plural = kind.strip_suffix('y').map_or(format!("{kind}s"), |stem| format!("{stem}ies"));
    Request::new(format!("/{root}/{version}/{scope}{plural}"))
}

fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

/// Returns the Service range that the API server names in its message when it refuses a cluster IP.
fn range_in(refusal: &str) -> Option<IpNet> {
    refusal.split_once("range of valid IPs is ")?.1.split_whitespace().next()?.parse().ok()
}

pub(super) fn token_request(account: &ObjectKey, lifetime: Duration, bound_to: Option<&Value>) -> BuiltRequest {
    let accounts = Request::new(format!("/api/v1/namespaces/{}/serviceaccounts", account.namespace));
    let body = json!({"spec": {"expirationSeconds": lifetime.as_secs(), "boundObjectRef": bound_to}});
    accounts.create_subresource("token", &account.name, &PostParams::default(), body.to_string().into())
}

impl Cluster {
    /// Returns whether `object` exists and, by a dry run, whether applying it would change it.
    pub async fn presence_of(&self, object: &Value) -> Result<Presence, Error> {
        let collection = collection_of(object);
        let stored = match self.send::<Value>(collection.get(name_of(object), &GetParams::default())).await {
            Err(Error::NotFound(_)) => {
                return match self.send::<Value>(collection.list(&ListParams::default().limit(1))).await {
                    Err(Error::NotFound(_)) => Ok(Presence::Unsupported),
                    listed => listed.map(|_| Presence::Absent),
                };
            }
            stored => stored?,
        };
        let content = |mut manifest: Value| {
            manifest["metadata"] = Value::Null;
            manifest["status"] = Value::Null;
            manifest
        };
        let is_same = content(self.apply_any(object, true).await?) == content(stored);
        Ok(if is_same { Presence::Current } else { Presence::Outdated })
    }

    pub async fn apply_any(&self, object: &Value, dry_run: bool) -> Result<Value, Error> {
        let params = PatchParams { dry_run, ..PatchParams::apply(FIELD_MANAGER).force() };
        self.send(collection_of(object).patch(name_of(object), &params, &Patch::Apply(object))).await
    }

    pub async fn create_any(&self, object: &Value, dry_run: bool) -> Result<Value, Error> {
        let params = PostParams { dry_run, ..PostParams::default() };
        self.send(collection_of(object).create(&params, object.to_string().into())).await
    }

    /// Requests a token for a ServiceAccount. The API server may grant less than `lifetime`.
    pub async fn issue_token(
        &self,
        account: &ObjectKey,
        lifetime: Duration,
        bound_to: Option<&Value>,
    ) -> Result<SecretString, Error> {
        let issued: Value = self.send(token_request(account, lifetime, bound_to)).await?;
        issued["status"]["token"].as_str().map(Into::into).ok_or_else(|| Error::from_status(502, "it gave no token"))
    }

    /// Returns the permissions that `role` needs and that our credentials lack.
    pub async fn missing_permissions(&self, role: Role) -> Result<Vec<Permission>, Error> {
        let review = async |right: Permission| {
            let version = "authorization.k8s.io/v1";
            let kind = "SelfSubjectAccessReview";
            let manifest = json!({"apiVersion": version, "kind": kind, "spec": {"resourceAttributes": right}});
            Ok((self.create_any(&manifest, false).await?["status"]["allowed"] != true).then_some(right))
        };
        let lacking = stream::iter(permissions_of(role)).map(review).buffered(REVIEWS_AT_ONCE);
        lacking.try_filter_map(async |right| Ok(right)).try_collect().await
    }

    /// Returns the Service ranges. Kubernetes before 1.33 does not publish them, so there we read them from the errors
    /// of dry runs with a cluster IP that is out of range.
    pub async fn probe_service_ranges(&self) -> Result<Vec<IpNet>, Error> {
        let mut ranges = self.service_ranges().await?;
        for outside in ["192.0.0.1", "100::1"].into_iter().take(if ranges.is_empty() { 2 } else { 0 }) {
            let metadata = json!({"namespace": "default", "name": "kuryr-range-probe"});
            let spec = json!({"clusterIP": outside, "ports": [{"port": 1}]});
            let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec});
            match self.create_any(&service, true).await {
                Err(Error::Refused { message, .. }) => ranges.extend(range_in(&message)),
                outcome => drop(outcome?),
            }
        }
        Ok(ranges)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_api_server_names_its_range_in_a_refusal() {
        let refusal = "Service \"x\" is invalid: spec.clusterIPs: Invalid value: []string{\"192.0.0.1\"}: \
                       failed to allocate IP 192.0.0.1: the provided IP (192.0.0.1) is not in the valid range. \
                       The range of valid IPs is 10.96.0.0/12";
        assert_eq!(range_in(refusal), "10.96.0.0/12".parse().ok());
        assert_eq!(range_in("IPv6 is not configured on this cluster"), None);
    }
}
