//! Barbican: opaque secrets, which only their own project sees.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::call::{Call, Caller, Refusal, Reply, Result};
use super::cloud::Cloud;
use super::fields::{Fields, fill, public, take};
use super::kind::{Kind, Service};

const USUAL_PAGE: usize = 10;
const LARGEST_PAGE: usize = 100;
/// The default of `max_allowed_secret_in_bytes`, which counts the payload as it is sent.
const LARGEST_PAYLOAD: usize = 20_000;

pub fn serve(cloud: &mut Cloud, caller: &Caller, call: &Call<'_>) -> Result<Reply> {
    if !caller.acts_as("member") {
        return Err(forbidden());
    }
    match (call.method, call.path) {
        ("GET", ["secrets"]) => list(cloud, caller, call),
        ("POST", ["secrets"]) => create(cloud, caller, &call.body),
        ("GET", ["secrets", id]) => Ok(Reply::new(200, render(own(cloud, caller, id)?))),
        ("DELETE", ["secrets", id]) => {
            own(cloud, caller, id)?;
            cloud.store.remove(Kind::Secret, id)?;
            Ok(Reply::no_content())
        }
        _ => Err(Refusal::not_imitated("this call")),
    }
}

/// The secret that a `secret_ref` names.
pub fn resolve<'a>(cloud: &'a Cloud, reference: &str) -> Option<&'a Value> {
    cloud.store.table(Kind::Secret).get(reference.rsplit('/').next()?)
}

fn forbidden() -> Refusal {
    Refusal::untyped(403, "Secret access attempt not allowed - please review your user/project privileges")
}

fn own<'a>(cloud: &'a Cloud, caller: &Caller, id: &str) -> Result<&'a Value> {
    Some(cloud.store.get(Kind::Secret, id)?)
        .filter(|secret| secret["_project_id"] == caller.project)
        .ok_or_else(forbidden)
}

fn render(secret: &Value) -> Value {
    let mut shown = public(secret);
    take(&mut shown, "id");
    shown
}

fn create(cloud: &mut Cloud, caller: &Caller, given: &Value) -> Result<Reply> {
    let defaults = json!({
        "name": null, "secret_type": "opaque", "payload": null,
        "payload_content_type": null, "payload_content_encoding": null,
    });
    let given = fill(defaults, given)?;
    if given["payload_content_type"] != "application/octet-stream" || given["payload_content_encoding"] != "base64" {
        return Err(Refusal::not_imitated("any payload but bytes in base64"));
    }
    let payload = given.text("payload");
    if payload.len() > LARGEST_PAYLOAD {
        return Err(Refusal::untyped(413, "Provided information too large to process"));
    }
    if payload.is_empty() || BASE64_STANDARD.decode(payload).is_err() || given.text("name").chars().count() > 255 {
        return Err(Refusal::untyped(400, "Provided object does not match schema 'Secret'"));
    }
    let id = cloud.store.new_id();
    let reference = cloud.url_of(Service::Barbican, &["secrets", &id]);
    let secret = json!({
        "id": id, "secret_ref": reference, "name": given["name"], "secret_type": given["secret_type"],
        "status": "ACTIVE", "content_types": {"default": given["payload_content_type"]},
        "_project_id": caller.project, "_payload": payload,
    });
    cloud.store.put(Kind::Secret, secret);
    Ok(Reply::new(201, json!({"secret_ref": reference})))
}

fn list(cloud: &Cloud, caller: &Caller, call: &Call<'_>) -> Result<Reply> {
    call.allow_parameters(&["name", "limit", "offset"])?;
    let number = |name| call.parameter(name).and_then(|text| text.parse::<usize>().ok());
    let limit = number("limit").unwrap_or(USUAL_PAGE).clamp(1, LARGEST_PAGE);
    let offset = number("offset").unwrap_or(0);
    let pattern = call.parameter("name").unwrap_or("%").as_bytes();
    let secrets = cloud.store.with(Kind::Secret, "_project_id", &caller.project);
    let found = Vec::from_iter(secrets.filter(|secret| is_like(secret.text("name").as_bytes(), pattern)));
    let page = Vec::from_iter(found.iter().skip(offset).take(limit).map(|secret| render(secret)));
    let mut body = json!({"secrets": page, "total": found.len()});
    if offset + limit < found.len() {
        let url = cloud.url_of(Service::Barbican, call.path);
        body["next"] = format!("{url}?limit={limit}&offset={}", offset + limit).into();
    }
    Ok(Reply::new(200, body))
}

/// SQL's LIKE, as MariaDB has it: `%` is any text, `_` is any character, and case does not matter.
fn is_like(text: &[u8], pattern: &[u8]) -> bool {
    match (text, pattern) {
        (_, [b'%', rest @ ..]) => (0..=text.len()).any(|skipped| is_like(&text[skipped..], rest)),
        ([first, text @ ..], [wanted, rest @ ..]) => {
            (*wanted == b'_' || wanted.eq_ignore_ascii_case(first)) && is_like(text, rest)
        }
        _ => text.is_empty() && pattern.is_empty(),
    }
}
