//! A renewable ServiceAccount token. This decides which token to use, and when to request the next one.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use secrecy::SecretString;
use serde_json::{Value, json};

use super::accounts::NODES_NAMESPACE;
use super::expiry::{claims_of, of_token};
use crate::api::{ObjectKey, is_object_name};

/// The API server refuses to issue a shorter token.
const MIN_LIFETIME: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Token {
    pub secret: SecretString,
    pub account: ObjectKey,
    pub expires_at: Timestamp,
    issued: Timestamp,
    /// The Node or Secret whose deletion revokes the token, as a TokenRequest's `boundObjectRef`.
    pub bound_to: Option<Value>,
}

impl Token {
    /// Returns `None` for a token that does not belong to a ServiceAccount, never expires, or is renewed by kubelet.
    pub fn parse(text: &str) -> Option<Self> {
        let claims = claims_of(text)?;
        let (namespace, name) = claims["sub"].as_str()?.strip_prefix("system:serviceaccount:")?.split_once(':')?;
        let bound_to = [("node", "Node"), ("secret", "Secret")].into_iter().find_map(|(claim, kind)| {
            let object = claims["kubernetes.io"].get(claim)?;
            Some(json!({"apiVersion": "v1", "kind": kind, "name": object["name"], "uid": object["uid"]}))
        });
        let token = Self {
            secret: text.into(),
            account: ObjectKey { namespace: namespace.into(), name: name.into() },
            expires_at: of_token(text)?,
            issued: Timestamp::from_second(claims["iat"].as_i64()?).ok()?,
            bound_to,
        };
        let is_plain = text.bytes().all(|byte| byte.is_ascii_graphic());
        (is_plain && is_object_name(namespace) && is_object_name(name) && token.issued < token.expires_at)
            .then_some(token)
    }

    /// Returns the node's name if this is a node's token.
    pub fn node(&self) -> Option<&str> {
        (self.account.namespace == NODES_NAMESPACE).then_some(&self.account.name)
    }

    pub fn lifetime(&self) -> SignedDuration {
        self.issued.duration_until(self.expires_at)
    }
}

/// The token that the operator configured, and the latest one that the service requested to replace it.
#[derive(Clone)]
pub struct Tokens {
    pub configured: Token,
    pub stored: Option<Token>,
}

impl Tokens {
    /// Returns the token that expires last. If the API server grants only short tokens, that is the configured one for
    /// most of its lifetime.
    pub fn in_use(&self) -> &Token {
        self.stored.as_ref().filter(|stored| stored.expires_at > self.configured.expires_at).unwrap_or(&self.configured)
    }

    /// A renewal is due after a fifth of the lifetime that the API server granted, which leaves the rest to survive
    /// outages.
    pub fn next_renewal(&self) -> Option<Timestamp> {
        self.stored.as_ref().and_then(|stored| stored.issued.checked_add(stored.lifetime() / 5).ok())
    }

    /// The first renewal is due immediately, so that a missing permission is noticed on the first day.
    pub fn is_due(&self, now: Timestamp) -> bool {
        self.next_renewal().is_none_or(|due| due <= now)
    }

    /// We ask for the configured token's lifetime, because the operator chose it, and a limit that shortened the last
    /// token may have been lifted since.
    pub fn requested_lifetime(&self) -> Duration {
        self.configured.lifetime().unsigned_abs().max(MIN_LIFETIME)
    }
}

#[cfg(test)]
pub mod tests {
    use base64::Engine;
    use base64::prelude::BASE64_URL_SAFE_NO_PAD;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{damaged, seeded};

    pub const DAY: i64 = 86_400;

    fn claims(issued: i64, end: i64) -> Value {
        json!({"sub": "system:serviceaccount:kuryr-nodes:node1", "iat": issued, "exp": end, "kubernetes.io": {}})
    }

    fn parsed(claims: &Value) -> Option<Token> {
        Token::parse(&format!("head.{}.signature", BASE64_URL_SAFE_NO_PAD.encode(claims.to_string())))
    }

    pub fn token(issued: i64, end: i64) -> Token {
        parsed(&claims(issued, end)).unwrap()
    }

    pub fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn a_token_is_renewed_at_once_and_then_after_a_fifth_of_each_lifetime() {
        let mut tokens = Tokens { configured: token(0, 365 * DAY), stored: None };
        assert!(tokens.is_due(at(0)));
        tokens.stored = Some(token(DAY, 366 * DAY));
        assert_eq!((tokens.in_use().expires_at, tokens.next_renewal()), (at(366 * DAY), Some(at(74 * DAY))));
        assert!(!tokens.is_due(at(74 * DAY - 1)) && tokens.is_due(at(74 * DAY)));
    }

    #[test]
    fn an_api_server_that_caps_tokens_is_asked_more_often_and_shortens_nothing() {
        let capped = |issued| Tokens { configured: token(0, 365 * DAY), stored: Some(token(issued, issued + 3600)) };
        assert_eq!(capped(DAY).next_renewal(), Some(at(DAY + 720)));
        assert_eq!(capped(DAY).requested_lifetime(), Duration::from_hours(365 * 24));
        assert_eq!(capped(DAY).in_use().expires_at, at(365 * DAY));
        assert_eq!(capped(365 * DAY - 60).in_use().expires_at, at(365 * DAY + 3540));
    }

    #[test]
    fn only_an_expiring_service_account_token_that_is_not_bound_to_a_pod_is_renewed() {
        let with = |claim: &str, value: Value| {
            let mut claims = claims(0, DAY);
            claims[claim] = value;
            parsed(&claims)
        };
        assert!(with("kubernetes.io", json!({"pod": {"name": "p"}, "node": {"name": "n"}})).is_none());
        assert!(with("exp", Value::Null).is_none() && with("sub", json!("alice")).is_none());
        assert!(with("sub", json!("system:serviceaccount:a:../b")).is_none() && Token::parse("static").is_none());
        let bound = with("kubernetes.io", json!({"secret": {"name": "s", "uid": "u"}})).unwrap();
        assert_eq!(bound.bound_to, Some(json!({"apiVersion": "v1", "kind": "Secret", "name": "s", "uid": "u"})));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn whatever_a_token_claims_its_renewal_comes_before_its_expiry(claims in damaged(claims(DAY, 2 * DAY))) {
            if let Some(token) = parsed(&claims) {
                let tokens = Tokens { configured: token.clone(), stored: Some(token) };
                prop_assert!(tokens.next_renewal().unwrap() < tokens.in_use().expires_at);
                prop_assert!(tokens.requested_lifetime() >= MIN_LIFETIME);
            }
        }
    }
}
