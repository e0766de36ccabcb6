//! The requests to Octavia that Services and Ingresses have in common.

use http::Method;
use serde_json::{Value, json};

use crate::api::Id;
use crate::api::octavia::Request;

/// Adds the fields of the JSON object `more` to `fields`.
pub fn merge_fields(mut fields: Value, more: Value) -> Value {
    if let (Some(fields), Value::Object(more)) = (fields.as_object_mut(), more) {
        fields.extend(more);
    }
    fields
}

/// A create request must omit the fields that it leaves to Octavia's defaults. The OVN provider rejects even an empty
/// `allowed_cidrs`.
pub fn without_nulls(mut fields: Value) -> Value {
    if let Some(fields) = fields.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    fields
}

/// Deletes the load balancer together with its listeners, pools and members.
pub fn delete_request(balancer: &Id) -> Request<'_> {
    Request { method: Method::DELETE, path: vec!["loadbalancers", balancer.as_str()], body: None }
}

pub fn enable_request(balancer: &Id) -> Request<'_> {
    let body = Some(json!({"loadbalancer": {"admin_state_up": true}}));
    Request { method: Method::PUT, path: vec!["loadbalancers", balancer.as_str()], body }
}
