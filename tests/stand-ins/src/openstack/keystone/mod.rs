//! Keystone: projects, users, roles and the catalog, all in the domain `default`.

pub mod tokens;

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};

use super::call::{Call, Caller, Refusal, Reply, Result};
use super::cloud::Cloud;
use super::fields::{Fields, changed, fill, public, take};
use super::kind::{Kind, Service};
use super::listing::{self, as_stored};

/// Each of the first four implies those that follow it among them.
pub const ROLES: [&str; 5] = ["admin", "manager", "member", "reader", "service"];

pub struct State {
    pub tokens: BTreeMap<String, tokens::Token>,
    pub token_lifetime: Duration,
}

impl Default for State {
    fn default() -> Self {
        Self { tokens: BTreeMap::new(), token_lifetime: Duration::from_secs(3600) }
    }
}

pub fn serve(cloud: &mut Cloud, caller: &Caller, call: &Call<'_>) -> Result<Reply> {
    match (call.method, call.path) {
        ("POST", ["auth", "tokens"]) => tokens::issue(cloud, call.fields("auth")?),
        ("GET", ["auth", "projects"]) => {
            let user = cloud.store.get(Kind::User, &caller.user)?;
            listing::list(cloud, call, Kind::Project, |project| user["_roles"].has(project.id()), as_stored)
        }
        (_, ["users", user, "application_credentials", rest @ ..]) if caller.is_admin() || caller.user == *user => {
            serve_credentials(cloud, caller, call, user, rest)
        }
        _ if !caller.is_admin() => {
            Err(Refusal::untyped(403, "You are not authorized to perform the requested action."))
        }
        (method, ["projects", project, "users", user, "roles", role]) => assign(cloud, method, project, user, role),
        (_, [collection, rest @ ..]) => match Kind::of(collection) {
            Some(kind) if kind.service() == Service::Keystone && kind != Kind::ApplicationCredential => {
                serve_collection(cloud, call, kind, rest)
            }
            _ => Err(Refusal::not_imitated("this collection")),
        },
        _ => Err(Refusal::not_imitated("this call")),
    }
}

fn serve_collection(cloud: &mut Cloud, call: &Call<'_>, kind: Kind, rest: &[&str]) -> Result<Reply> {
    match (call.method, rest) {
        ("GET", []) => listing::list(cloud, call, kind, |_| true, as_stored),
        ("GET", [id]) => listing::show(call, kind, cloud.store.get(kind, id)?, as_stored),
        ("POST", []) => {
            let mut row = fill(defaults(kind), call.fields(kind.singular())?)?;
            if kind != Kind::Endpoint && cloud.store.with(kind, "name", row.text("name")).next().is_some() {
                let message = format!("Conflict occurred attempting to store {} - Duplicate entry.", kind.noun());
                return Err(Refusal::untyped(409, message));
            }
            row["id"] = new_id(cloud).into();
            if kind == Kind::User {
                row["_roles"] = json!({});
            }
            Ok(save(cloud, 201, kind, row))
        }
        ("PATCH", [id]) => {
            let changes = call.fields(kind.singular())?;
            let writable = ["name", "description", "enabled", "password", "url"];
            let row = changed(cloud.store.get(kind, id)?, changes, &writable)?;
            if changes.has("password") {
                cloud.keystone.tokens.retain(|_, token| token.user != *id);
            }
            Ok(save(cloud, 200, kind, row))
        }
        ("DELETE", [id]) => cloud.store.remove(kind, id).map(|_| Reply::no_content()),
        _ => Err(Refusal::not_imitated("this call")),
    }
}

fn defaults(kind: Kind) -> Value {
    match kind {
        Kind::Project => json!({"name": "", "description": "", "domain_id": "default", "enabled": true}),
        Kind::User => json!({"name": "", "description": "", "domain_id": "default", "enabled": true, "password": null}),
        Kind::CatalogService => json!({"name": "", "type": "", "enabled": true}),
        Kind::Endpoint => json!({"service_id": "", "interface": "", "region_id": null, "url": "", "enabled": true}),
        _ => json!({"name": ""}),
    }
}

fn new_id(cloud: &mut Cloud) -> String {
    cloud.store.new_id().replace('-', "")
}

fn save(cloud: &mut Cloud, status: u16, kind: Kind, mut row: Value) -> Reply {
    if row.has("password") {
        row["_password"] = take(&mut row, "password");
    }
    let reply = Reply::under(status, kind.singular(), public(&row));
    cloud.store.put(kind, row);
    reply
}

/// A user's row holds the names of its roles by project.
fn assign(cloud: &mut Cloud, method: &str, project: &str, user: &str, role: &str) -> Result<Reply> {
    cloud.store.get(Kind::Project, project)?;
    let name = cloud.store.get(Kind::Role, role)?["name"].clone();
    let by_project = &mut cloud.store.edit(Kind::User, user)?["_roles"];
    let mut roles = by_project.items(project).to_vec();
    match (method, roles.contains(&name)) {
        ("PUT", false) => roles.push(name),
        ("DELETE", true) => roles.retain(|own| *own != name),
        ("PUT" | "HEAD", true) => {}
        ("DELETE" | "HEAD", false) => return Err(Refusal::not_found(Kind::Role, role)),
        _ => return Err(Refusal::not_imitated("this call")),
    }
    match roles.is_empty() {
        true => drop(take(by_project, project)),
        false => by_project[project] = roles.into(),
    }
    Ok(Reply::no_content())
}

fn serve_credentials(cloud: &mut Cloud, caller: &Caller, call: &Call<'_>, user: &str, rest: &[&str]) -> Result<Reply> {
    let kind = Kind::ApplicationCredential;
    cloud.store.get(Kind::User, user)?;
    match (call.method, rest) {
        ("GET", []) => listing::list(cloud, call, kind, |row| row["user_id"] == user, as_stored),
        ("GET", [id]) => listing::show(call, kind, cloud.store.get(kind, id)?, as_stored),
        ("POST", []) => {
            let id = new_id(cloud);
            let defaults = json!({"name": "", "secret": format!("secret-{id}"), "expires_at": null});
            let mut row = fill(defaults, call.fields(kind.singular())?)?;
            row.merge(json!({"id": id, "user_id": user, "project_id": caller.project}));
            // Only this reply shows the secret.
            let reply = Reply::under(201, kind.singular(), row.clone());
            row["_secret"] = take(&mut row, "secret");
            cloud.store.put(kind, row);
            Ok(reply)
        }
        ("DELETE", [id]) => cloud.store.remove(kind, id).map(|_| Reply::no_content()),
        _ => Err(Refusal::not_imitated("this call")),
    }
}
