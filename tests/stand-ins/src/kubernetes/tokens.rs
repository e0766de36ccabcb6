//! TokenRequests. A token has the real claims, which Kuryr reads, and no signature that could be verified.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde_json::{Value, json};

use super::json::text;
use super::server::{Server, Target, timestamp};
use super::status::Status;

const ISSUER: &str = "https://kubernetes.default.svc";
const DEFAULT_SECONDS: i64 = 3600;
const FEWEST_SECONDS: i64 = 600;

impl Server {
    pub fn issue_token(&mut self, target: &Target, mut request: Value) -> Result<Value, Status> {
        let Target { namespace, name, .. } = target;
        let account = self.get(target)?;
        let seconds = request["spec"]["expirationSeconds"].as_i64().unwrap_or(DEFAULT_SECONDS);
        if seconds < FEWEST_SECONDS {
            let message = "spec.expirationSeconds: Invalid value: may not specify a duration less than 10 minutes";
            return Err(Status::new(422, "Invalid", message));
        }
        let mut subject = json!({"namespace": namespace, "serviceaccount": {"name": name, "uid": account.uid()}});
        let reference = &request["spec"]["boundObjectRef"];
        if let Some(kind) = reference["kind"].as_str() {
            if !["Node", "Pod", "Secret"].contains(&kind) {
                return Err(Status::bad_request(format!("cannot bind token to object of type {kind}")));
            }
            let resource = self.catalog.known(kind);
            let bound = self.get(&Target::new(&resource, namespace, text(&reference["name"])))?;
            if reference["uid"].as_str().is_some_and(|uid| uid != bound.uid()) {
                let cause = "the UID in the bound object reference does not match the UID in record";
                return Err(Status::conflict(&resource, bound.name(), cause));
            }
            subject[kind.to_lowercase()] = json!({"name": bound.name(), "uid": bound.uid()});
        }
        let now = self.now();
        let claims = json!({
            "aud": [ISSUER],
            "iss": ISSUER,
            "jti": self.next_uid(),
            "sub": format!("system:serviceaccount:{namespace}:{name}"),
            "iat": now,
            "nbf": now,
            "exp": now + seconds,
            "kubernetes.io": subject,
        });
        let token = [r#"{"alg":"RS256"}"#, &claims.to_string(), "unsigned"].map(|it| BASE64_URL_SAFE_NO_PAD.encode(it));
        request["apiVersion"] = "authentication.k8s.io/v1".into();
        request["kind"] = "TokenRequest".into();
        request["status"] = json!({"token": token.join("."), "expirationTimestamp": timestamp(now + seconds)});
        Ok(request)
    }
}
