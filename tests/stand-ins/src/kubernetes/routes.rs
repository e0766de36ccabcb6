//! Turns an HTTP request into a call of the server, and its outcome into a response.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{ACCEPT, CONTENT_TYPE, HeaderName};
use axum::http::request::Parts;
use axum::http::{Method, Response};
use serde_json::{Value, json};

use super::Kubernetes;
use super::patch::Patch;
use super::read::Form;
use super::selector::Selector;
use super::server::{Target, WriteOptions};
use super::status::Status;
use super::watch::{self, WatchOptions};

const JSON: &str = "application/json";
/// How long a watch lasts if the client does not say.
const WATCH_SECONDS: u64 = 1800;

type Answer = Result<Response<Body>, Status>;

struct Call<'a> {
    cluster: &'a Kubernetes,
    head: &'a Parts,
    query: BTreeMap<Cow<'a, str>, Cow<'a, str>>,
    body: &'a [u8],
}

pub fn answer(cluster: &Kubernetes, head: &Parts, body: &[u8]) -> Answer {
    let query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).collect();
    let call = Call { cluster, head, query, body };
    let segments = Vec::from_iter(head.uri.path().split('/').filter(|segment| !segment.is_empty()));
    match &segments[..] {
        ["version"] => Ok(respond(200, JSON, version().to_string())),
        ["apis", "authorization.k8s.io", "v1", "selfsubjectaccessreviews"] if head.method == Method::POST => {
            let mut review = call.object()?;
            review["status"] = json!({"allowed": true});
            Ok(respond(201, JSON, review.to_string()))
        }
        ["api", version, path @ ..] => call.route(version, path),
        ["apis", group, version, path @ ..] => call.route(&format!("{group}/{version}"), path),
        _ => Ok(unknown_path()),
    }
}

pub fn refusal(status: Status) -> Response<Body> {
    respond(status.code, JSON, status.to_json().to_string())
}

fn respond(code: u16, content_type: &str, body: impl Into<Body>) -> Response<Body> {
    Response::builder().status(code).header(CONTENT_TYPE, content_type).body(body.into()).expect("the head is valid")
}

/// The real server does not send a Status for a kind that has not been defined.
fn unknown_path() -> Response<Body> {
    respond(404, "text/plain; charset=utf-8", "404 page not found\n")
}

fn version() -> Value {
    json!({
        "major": "1",
        "minor": "34",
        "gitVersion": "v1.34.3",
        "gitCommit": "",
        "gitTreeState": "",
        "buildDate": "",
        "goVersion": "",
        "compiler": "",
        "platform": "",
    })
}

impl Call<'_> {
    fn route(&self, api_version: &str, path: &[&str]) -> Answer {
        let (namespace, plural, rest) = match *path {
            ["namespaces", namespace, plural, ref rest @ ..] if plural != "status" => (namespace, plural, rest),
            [plural, ref rest @ ..] => ("", plural, rest),
            [] => return Err(Status::not_imitated("discovery")),
        };
        let resource = self.cluster.server().catalog.at_path(api_version, plural);
        let Some(resource) = resource.filter(|it| it.is_namespaced || namespace.is_empty()) else {
            return Ok(unknown_path());
        };
        let target = |name| Target::new(&resource, namespace, name);
        match (self.head.method.as_str(), rest) {
            ("GET", []) => self.list_or_watch(&target("")),
            _ if resource.is_namespaced && namespace.is_empty() => Ok(unknown_path()),
            ("POST", []) => {
                let created = self.cluster.server().create(&target(""), self.object()?, &self.write_options())?;
                Ok(respond(201, JSON, created.json().to_owned()))
            }
            ("DELETE", [name]) => {
                let options = if self.body.is_empty() { Value::Null } else { self.object()? };
                Ok(respond(200, JSON, self.cluster.server().delete(&target(name), &options)?))
            }
            (_, [name]) => self.on_object(&target(name)),
            (_, [name, "status"]) if resource.has_status => self.on_object(&Target { is_status: true, ..target(name) }),
            (_, [name, "status"]) => Err(Status::not_found(&resource, name)),
            ("POST", [name, "token"]) if resource.name == "serviceaccounts" => {
                Ok(respond(201, JSON, self.cluster.server().issue_token(&target(name), self.object()?)?.to_string()))
            }
            _ => Err(self.not_imitated()),
        }
    }

    fn on_object(&self, target: &Target) -> Answer {
        let mut server = self.cluster.server();
        let stored = server.get(target);
        let code = if stored.is_ok() { 200 } else { 201 };
        let object = match self.head.method.as_str() {
            "GET" => stored?,
            "PUT" => server.replace(target, self.object()?, &self.write_options())?,
            "PATCH" => server.patch(target, self.patch()?, &self.write_options())?,
            _ => return Err(self.not_imitated()),
        };
        Ok(respond(code, JSON, self.form().render(&object).into_owned()))
    }

    fn list_or_watch(&self, target: &Target) -> Answer {
        let selector = Selector::parse(target, self.parameter("fieldSelector"), self.parameter("labelSelector"))?;
        if self.flag("sendInitialEvents") || self.parameter("resourceVersionMatch") == "Exact" {
            return Err(self.not_imitated());
        }
        if !self.flag("watch") {
            let limit = self.number("limit")?;
            let page = self.cluster.server().list(&target.resource, &selector, limit, self.parameter("continue"))?;
            return Ok(respond(200, JSON, page.render(&target.resource, self.form())));
        }
        let options = WatchOptions {
            resource: target.resource.clone(),
            selector,
            form: self.form(),
            from_version: self.number("resourceVersion")?,
            timeout: Duration::from_secs(self.number("timeoutSeconds")?.unwrap_or(WATCH_SECONDS)),
            allows_bookmarks: self.flag("allowWatchBookmarks"),
        };
        Ok(respond(200, JSON, watch::start(self.cluster, options)))
    }

    fn patch(&self) -> Result<Patch, Status> {
        Ok(match self.header(CONTENT_TYPE) {
            "application/merge-patch+json" => Patch::Merge(self.object()?),
            "application/strategic-merge-patch+json" => Patch::Strategic(self.object()?),
            "application/json-patch+json" => Patch::Json(serde_json::from_slice(self.body).map_err(malformed)?),
            // The kube crate sends JSON, which is valid YAML.
            "application/apply-patch+yaml" => Patch::Apply {
                configuration: self.object()?,
                manager: self.parameter("fieldManager").into(),
                is_forced: self.flag("force"),
            },
            other => return Err(Status::new(415, "UnsupportedMediaType", format!("{other:?} is not a kind of patch"))),
        })
    }

    fn object(&self) -> Result<Value, Status> {
        serde_json::from_slice(self.body).map(Value::Object).map_err(malformed)
    }

    fn write_options(&self) -> WriteOptions {
        WriteOptions { is_dry_run: self.parameter("dryRun") == "All", applied: None }
    }

    fn form(&self) -> Form {
        if self.header(ACCEPT).contains("as=PartialObjectMetadata") { Form::MetadataOnly } else { Form::Whole }
    }

    fn header(&self, name: HeaderName) -> &str {
        self.head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    fn parameter(&self, name: &str) -> &str {
        self.query.get(name).map_or("", |value| value)
    }

    fn flag(&self, name: &str) -> bool {
        ["true", "1"].contains(&self.parameter(name))
    }

    /// For each of these parameters, 0 means the same as leaving it out.
    fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>, Status> {
        match self.parameter(name) {
            "" | "0" => Ok(None),
            given => given.parse().map(Some).map_err(|_| Status::bad_request(format!("invalid {name}: {given:?}"))),
        }
    }

    fn not_imitated(&self) -> Status {
        Status::not_imitated(&format!("{} {}", self.head.method, self.head.uri))
    }
}

fn malformed(error: serde_json::Error) -> Status {
    Status::bad_request(format!("the body cannot be decoded: {error}"))
}
