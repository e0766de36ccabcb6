//! Turns an HTTP request into a call, and the call's outcome into a response.

use axum::body::{Body, to_bytes};
use axum::http::request::Parts;
use axum::http::{Request, Response};
use serde_json::Value;

use super::call::{Call, Caller, Refusal, Reply, Result, parse_query};
use super::cloud::Cloud;
use super::kind::Service;
use super::{OpenStack, keystone, octavia};

impl OpenStack {
    /// Serves one request at once. Its path begins with `/identity`, `/network`, `/load-balancer` or `/key-manager`,
    /// and its host is ignored.
    pub async fn handle(&self, request: Request<Body>) -> Response<Body> {
        let (head, body) = request.into_parts();
        let body = to_bytes(body, usize::MAX).await.unwrap_or_default();
        let path = Vec::from_iter(head.uri.path().split('/').filter(|segment| !segment.is_empty()));
        let service = Service::ALL.into_iter().find(|service| path.first() == Some(&service.catalog_type()));
        let mut cloud = self.lock();
        let outcome = match service {
            Some(service) => answer(&mut cloud, service, &path[1..], &head, &body),
            None => Err(unknown_path(&mut cloud, &head)),
        };
        let reply = outcome
            .unwrap_or_else(|refusal| Reply::new(refusal.status, refusal.body(service.unwrap_or(Service::Keystone))));
        response(reply, &cloud.store.new_id())
    }
}

fn answer(cloud: &mut Cloud, service: Service, path: &[&str], head: &Parts, body: &[u8]) -> Result<Reply> {
    let method = head.method.as_str();
    if (service, method, path) == (Service::Octavia, "GET", &[][..]) {
        return Ok(octavia::versions(cloud));
    }
    let path = path.strip_prefix(service.root()).ok_or_else(|| unknown_path(cloud, head))?;
    let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
    let caller = match (service, method, path) {
        (Service::Keystone, "POST", ["auth", "tokens"]) => Caller::default(),
        _ => keystone::tokens::bearer(cloud, header("x-auth-token").unwrap_or_default())?,
    };
    let malformed = |what| Refusal::new(400, "HTTPBadRequest", format!("Malformed {what}"));
    let revision = |text: &str| text.strip_prefix("revision_number=").and_then(|number| number.parse().ok());
    let call = Call {
        service,
        method,
        path,
        query: parse_query(head.uri.query().unwrap_or_default()),
        body: if body.is_empty() {
            Value::Null
        } else {
            serde_json::from_slice(body).map_err(|_| malformed("body"))?
        },
        revision: header("if-match").map(|text| revision(text).ok_or_else(|| malformed("If-Match"))).transpose()?,
    };
    cloud.serve(&caller, &call)
}

fn unknown_path(cloud: &mut Cloud, head: &Parts) -> Refusal {
    let refusal = Refusal::not_imitated(format!("{} {}", head.method, head.uri.path()));
    cloud.not_imitated.insert(refusal.message.clone());
    refusal
}

fn response(reply: Reply, id: &str) -> Response<Body> {
    let mut response = Response::builder().status(reply.status).header("x-openstack-request-id", format!("req-{id}"));
    if let Some(token) = reply.token {
        response = response.header("x-subject-token", token);
    }
    let response = match reply.body {
        Value::Null => response.body(Body::empty()),
        body => response.header("content-type", "application/json").body(body.to_string().into()),
    };
    response.expect("the status and the headers are valid")
}
