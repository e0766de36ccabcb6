//! Logins, and the check that every service makes of a token.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::ROLES;
use crate::openstack::call::{Caller, Refusal, Reply, Result};
use crate::openstack::cloud::Cloud;
use crate::openstack::fields::Fields;
use crate::openstack::kind::Kind;

#[derive(Clone)]
pub struct Token {
    pub user: String,
    project: Option<String>,
    application_credential: Option<String>,
    expires_at: Timestamp,
}

/// Whom a token stands for. It is void once its user, its roles or its application credential are gone.
pub fn bearer(cloud: &Cloud, token: &str) -> Result<Caller> {
    cloud.keystone.tokens.get(token).and_then(|token| validate(cloud, token)).ok_or_else(Refusal::unauthorized)
}

fn validate(cloud: &Cloud, token: &Token) -> Option<Caller> {
    let enabled = |kind, id| cloud.store.table(kind).get(id).filter(|row| row.is("enabled"));
    let user = enabled(Kind::User, &token.user).filter(|_| cloud.now() < token.expires_at)?;
    if let Some(id) = &token.application_credential {
        cloud.store.table(Kind::ApplicationCredential).get(id)?;
    }
    let mut caller = Caller { user: token.user.clone(), ..Caller::default() };
    if let Some(project) = &token.project {
        enabled(Kind::Project, project)?;
        let assigned = user["_roles"].get(project)?.as_array()?;
        let implied = ROLES[..4].iter().copied().skip_while(|role| !assigned.iter().any(|own| own == role));
        let others = assigned.iter().filter_map(Value::as_str).filter(|role| !ROLES[..4].contains(role));
        caller.roles = implied.chain(others).map(String::from).collect();
        caller.project = project.clone();
    }
    Some(caller)
}

pub fn issue(cloud: &mut Cloud, auth: &Value) -> Result<Reply> {
    let mut token = authenticate(cloud, &auth["identity"])?;
    if let Some(scope) = auth.get("scope") {
        if token.application_credential.is_some() {
            return Err(Refusal::untyped(401, "Application credentials cannot request a scope."));
        }
        let project = scope.get("project").ok_or_else(|| Refusal::not_imitated("any scope but a project"))?;
        token.project = Some(look_up(cloud, Kind::Project, project)?.id().into());
    }
    let caller = validate(cloud, &token).ok_or_else(Refusal::unauthorized)?;
    let named = |kind, id: &str| cloud.store.get(kind, id).map(|row| json!({"id": id, "name": row["name"]}));
    let written = |time: Timestamp| time.strftime("%Y-%m-%dT%H:%M:%S.000000Z").to_string();
    let mut body = json!({
        "methods": auth["identity"]["methods"], "user": named(Kind::User, &token.user)?,
        "issued_at": written(cloud.now()), "expires_at": written(token.expires_at),
    });
    if let Some(project) = &token.project {
        let roles = Vec::from_iter(caller.roles.iter().map(|role| json!({"name": role})));
        body.merge(json!({"project": named(Kind::Project, project)?, "roles": roles, "catalog": catalog(cloud)}));
    }
    if let Some(id) = &token.application_credential {
        body["application_credential"] = named(Kind::ApplicationCredential, id)?;
    }
    // Every Fernet token begins like this, and tests search the logs for it.
    let text = format!("gAAAAA{:032x}", cloud.store.next_serial());
    cloud.keystone.tokens.insert(text.clone(), token);
    Ok(Reply { token: Some(text), ..Reply::under(201, "token", body) })
}

fn authenticate(cloud: &Cloud, identity: &Value) -> Result<Token> {
    let method = identity["methods"][0].as_str().unwrap_or_default();
    let proof = &identity[method];
    let expires_at = cloud.now() + cloud.keystone.token_lifetime;
    let token = match method {
        "password" => {
            let user = look_up(cloud, Kind::User, &proof["user"])?;
            let token = Token { user: user.id().into(), project: None, application_credential: None, expires_at };
            (user["_password"] == proof["user"].text("password")).then_some(token)
        }
        "token" => cloud.keystone.tokens.get(proof.id()).cloned(),
        "application_credential" => {
            let user = proof.get("user").map(|user| look_up(cloud, Kind::User, user)).transpose()?;
            let is_meant = |row: &&Value| match user {
                Some(user) if !proof.has("id") => row["user_id"] == user["id"] && row["name"] == proof["name"],
                _ => row["id"] == proof["id"],
            };
            let found = cloud.store.all(Kind::ApplicationCredential).find(is_meant);
            let found = found.ok_or_else(|| Refusal::not_found(Kind::ApplicationCredential, proof.id()))?;
            // Keystone writes this time without its zone.
            let end = format!("{}Z", found.text("expires_at").trim_end_matches('Z')).parse::<Timestamp>();
            (found["_secret"] == proof["secret"]).then(|| Token {
                user: found.text("user_id").into(),
                project: Some(found.text("project_id").into()),
                application_credential: Some(found.id().into()),
                expires_at: end.map_or(expires_at, |end| end.min(expires_at)),
            })
        }
        _ => return Err(Refusal::not_imitated(format!("logins by {method}"))),
    };
    token.ok_or_else(Refusal::unauthorized)
}

/// A user or a project, by its id or else by its name and domain.
fn look_up<'a>(cloud: &'a Cloud, kind: Kind, wanted: &Value) -> Result<&'a Value> {
    let domain = &wanted["domain"];
    let is_in_domain = domain["id"] == "default" || domain.text("name").eq_ignore_ascii_case("default");
    let is_meant = |row: &&Value| match wanted.get("id") {
        Some(id) => row["id"] == *id,
        None => is_in_domain && row["name"] == wanted["name"],
    };
    cloud.store.all(kind).find(is_meant).ok_or_else(Refusal::unauthorized)
}

fn catalog(cloud: &Cloud) -> Vec<Value> {
    let endpoint = |row: &Value| {
        let region = &row["region_id"];
        json!({"interface": row["interface"], "region": region, "region_id": region, "url": row["url"]})
    };
    let entry = |service: &Value| {
        let endpoints = cloud.store.with(Kind::Endpoint, "service_id", service.id()).filter(|row| row.is("enabled"));
        let endpoints = Vec::from_iter(endpoints.map(endpoint));
        json!({"id": service["id"], "name": service["name"], "type": service["type"], "endpoints": endpoints})
    };
    cloud.store.all(Kind::CatalogService).filter(|service| service.is("enabled")).map(entry).collect()
}
