//! The answers that faults give in place of a service's own, and the changes that they make to its answers.

use std::io;

use axum::body::Body;
use futures::{StreamExt, TryStreamExt, stream};
use http::{Response, StatusCode};
use serde_json::{Value, json};

use super::Request;

pub fn reply(status: u16, body: &Value) -> Response<Body> {
    let head = Response::builder().status(status).header("content-type", "application/json");
    head.body(body.to_string().into()).unwrap()
}

/// Each service has an error body of its own. A 502, 503 or 504 of OpenStack's comes from the proxy in front of it.
pub fn error(request: &Request, status: u16) -> Response<Body> {
    let phrase = StatusCode::from_u16(status).unwrap().canonical_reason().unwrap();
    let message = match (request.service, status) {
        ("kubernetes", 409) => "Operation cannot be fulfilled: the object has been modified; please try again",
        ("octavia", 409) => "Load Balancer is immutable and cannot be updated.",
        _ => phrase,
    };
    let body = match (request.service, status) {
        ("kubernetes", _) => {
            let reason = if status == 500 { "InternalError".into() } else { phrase.replace(' ', "") };
            json!({
                "apiVersion": "v1", "kind": "Status", "metadata": {},
                "status": "Failure", "code": status, "reason": reason, "message": message,
            })
        }
        (_, 502..=504) => {
            let head = Response::builder().status(status).header("content-type", "text/html");
            return head.body(format!("<html><body><h1>{status} {phrase}</h1></body></html>").into()).unwrap();
        }
        ("keystone", _) | (_, 401) => json!({"error": {"code": status, "title": phrase, "message": message}}),
        ("neutron", _) => {
            let kind = format!("HTTP{}", phrase.replace(' ', ""));
            json!({"NeutronError": {"type": kind, "message": message, "detail": ""}})
        }
        ("octavia", _) => {
            let party = if status < 500 { "Client" } else { "Server" };
            json!({"faultcode": party, "faultstring": message, "debuginfo": null})
        }
        _ => json!({"code": status, "title": phrase, "description": message}),
    };
    reply(status, &body)
}

pub fn too_many_requests(request: &Request, seconds: u64) -> Response<Body> {
    let mut response = error(request, 429);
    response.headers_mut().insert("retry-after", seconds.into());
    response
}

pub fn stalled() -> Response<Body> {
    Response::new(Body::from_stream(stream::pending::<io::Result<Vec<u8>>>()))
}

pub fn cut(response: Response<Body>) -> Response<Body> {
    response.map(|body| {
        let half_an_event = body.into_data_stream().take(1).map_ok(|events| events.slice(..events.len().min(40)));
        let reset = stream::iter([Err(axum::Error::new(io::Error::from(io::ErrorKind::ConnectionReset)))]);
        Body::from_stream(half_an_event.chain(reset))
    })
}
