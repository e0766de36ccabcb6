//! The calls to Keystone with which `kuryrctl` sets up the controller's user and checks it.

use std::sync::Arc;

use jiff::Timestamp;
use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::http::Reply;
use super::session::{Call, KEYSTONE};
use super::{Error, Session};
use crate::api::Id;
use crate::api::neutron::Identity;

pub struct Keystone(Arc<Session>);

impl Keystone {
    pub fn new(session: Arc<Session>) -> Self {
        Self(session)
    }

    /// Finds the `project`, `user`, `role` or `domain` with that name or id. Keystone keeps names unique within a
    /// domain.
    pub async fn find(&self, kind: &str, reference: &str, domain: Option<&Id>) -> Result<Option<Identity>, Error> {
        let collection = format!("{kind}s");
        let query =
            Vec::from_iter([("name", reference)].into_iter().chain(domain.map(|id| ("domain_id", id.as_str()))));
        let path = [&*collection];
        let call = Call::get(&path, &query);
        let named = field::<Vec<Identity>>(&self.0.call(&KEYSTONE, call).await?, &collection)?.pop();
        if named.is_some() {
            return Ok(named);
        }
        let Ok(id) = reference.parse::<Id>() else { return Ok(None) };
        match self.send(Method::GET, &[&collection, id.as_str()], None).await {
            Err(error) if error.is_not_found() => Ok(None),
            reply => field(&reply?, kind).map(Some),
        }
    }

    /// Returns false for a plain tenant, whom Keystone shows no user but itself.
    pub async fn may_manage_users(&self) -> Result<bool, Error> {
        match self.0.call(&KEYSTONE, Call::get(&["users"], &[("name", "kuryr")])).await {
            Err(error) if error.has_status(StatusCode::FORBIDDEN) => Ok(false),
            listed => listed.map(|_| true),
        }
    }

    pub async fn create(&self, kind: &str, fields: Value) -> Result<Identity, Error> {
        field(&self.send(Method::POST, &[&format!("{kind}s")], Some(json!({kind: fields}))).await?, kind)
    }

    pub async fn update_user(&self, user: &Id, fields: Value) -> Result<(), Error> {
        self.send(Method::PATCH, &["users", user.as_str()], Some(json!({"user": fields}))).await.map(drop)
    }

    pub async fn has_role(&self, project: &Id, user: &Id, role: &Id) -> Result<bool, Error> {
        match self.send(Method::HEAD, &assignment(project, user, role), None).await {
            Err(error) if error.is_not_found() => Ok(false),
            reply => reply.map(|_| true),
        }
    }

    pub async fn grant_role(&self, project: &Id, user: &Id, role: &Id) -> Result<(), Error> {
        self.send(Method::PUT, &assignment(project, user, role), None).await.map(drop)
    }

    /// Returns when the password or the application credential that we log in with expires.
    pub async fn login_expiry(&self) -> Result<Option<Timestamp>, Error> {
        let bearer = &self.0.account().auth_token().await?.bearer;
        let expires_at = match (bearer.user["id"].as_str(), bearer.application_credential["id"].as_str()) {
            (Some(user), Some(id)) => {
                let reply = self.send(Method::GET, &["users", user, "application_credentials", id], None).await?;
                reply.json::<Value>()?["application_credential"]["expires_at"].take()
            }
            _ => bearer.user["password_expires_at"].clone(),
        };
        // Keystone leaves the time zone out of these timestamps. They are in UTC.
        Ok(expires_at.as_str().and_then(|text| format!("{}Z", text.trim_end_matches('Z')).parse().ok()))
    }

    async fn send(&self, method: Method, path: &[&str], body: Option<Value>) -> Result<Reply, Error> {
        self.0.call(&KEYSTONE, Call::write(method, path, body)).await
    }
}

fn assignment<'a>(project: &'a Id, user: &'a Id, role: &'a Id) -> [&'a str; 6] {
    ["projects", project.as_str(), "users", user.as_str(), "roles", role.as_str()]
}

fn field<T: for<'a> Deserialize<'a>>(reply: &Reply, name: &str) -> Result<T, Error> {
    T::deserialize(&reply.json::<Value>()?[name]).map_err(|error| reply.unusable(error))
}
