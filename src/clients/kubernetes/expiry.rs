//! Reads the expiry of a token or a client certificate, and the certificate's user. Signatures are not checked here;
//! the API server does that.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use jiff::Timestamp;
use kube::config::AuthInfo;
use secrecy::ExposeSecret;
use serde_json::Value;
use x509_cert::Certificate;
use x509_cert::der::Decode;

/// Returns `None` if the credentials never expire, do not state an expiry, or are renewed by kubelet.
pub fn expiry_of(auth: &AuthInfo, certificate: Option<&[u8]>) -> Option<Timestamp> {
    match &auth.token {
        Some(token) => of_token(token.expose_secret()),
        None => of_certificate(certificate?),
    }
}

pub(super) fn claims_of(token: &str) -> Option<Value> {
    serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?).ok()
}

pub fn of_token(token: &str) -> Option<Timestamp> {
    let claims = claims_of(token)?;
    Timestamp::from_second(claims["exp"].as_i64()?).ok().filter(|_| claims["kubernetes.io"]["pod"].is_null())
}

fn first_certificate(pem: &[u8]) -> Option<Certificate> {
    let first = pem::parse_many(pem).ok()?.into_iter().find(|block| block.tag() == "CERTIFICATE")?;
    Certificate::from_der(first.contents()).ok()
}

/// Returns the common name of the certificate's subject, which Kubernetes takes as the user's name.
pub fn common_name(pem: &[u8]) -> Option<String> {
    Some(first_certificate(pem)?.tbs_certificate().subject().common_name().ok()??.value().into())
}

fn of_certificate(pem: &[u8]) -> Option<Timestamp> {
    let end = first_certificate(pem)?.tbs_certificate().validity().not_after;
    Timestamp::from_second(end.to_unix_duration().as_secs().try_into().ok()?).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const CERTIFICATE: &str = "-----BEGIN CERTIFICATE-----
MIIBijCCATGgAwIBAgIUCvsDLWRnzW7seJl22bhdSTSvYn4wCgYIKoZIzj0EAwIw
GzEZMBcGA1UEAwwQa3VyeXI6bm9kZTpub2RlMTAeFw0yNjEyMjYxMjUzNDBaFw0z
NjEyMjMxMjUzNDBaMBsxGTAXBgNVBAMMEGt1cnlyOm5vZGU6bm9kZTEwWTATBgcq
hkjOPQIBBggqhkjOPQMBBwNCAASyV+FC2cSYFCh1NrWj7gYZrpwZYq2ICfIeNTVp
TpMl1aSeIkKLm2vKfKh0JgAqMR1e9oq+zXMmy5xRCSoUe97do1MwUTAdBgNVHQ4E
FgQUm/pOfAZLVy1vH9rHx6tegbh+P88wHwYDVR0jBBgwFoAUm/pOfAZLVy1vH9rH
x6tegbh+P88wDwYDVR0TAQH/BAUwAwEB/zAKBggqhkjOPQQDAgNHADBEAiBmjA2S
jrcGGbg7Q7pPU1kIq1SbVDQ1vx6QK3KoYAUpHAIgQoShrCgz1rzn9sG3vXoqTCky
Z9Gmj/w6GTlFi7pAbSo=
-----END CERTIFICATE-----
";

    fn token(claims: Value) -> String {
        format!("head.{}.signature", BASE64_URL_SAFE_NO_PAD.encode(claims.to_string()))
    }

    #[test]
    fn a_token_expires_at_its_exp_claim_unless_it_belongs_to_a_pod() {
        assert_eq!(of_token(&token(json!({"exp": 1_800_000_000}))), Timestamp::from_second(1_800_000_000).ok());
        assert_eq!(of_token(&token(json!({"exp": 1, "kubernetes.io": {"pod": {"name": "p"}}}))), None);
        for odd in ["", "static", "a.b.c", &token(json!({"exp": i64::MAX})), &token(json!([]))] {
            assert_eq!(of_token(odd), None, "{odd}");
        }
    }

    #[test]
    fn a_certificates_user_is_its_common_name() {
        assert_eq!(common_name(CERTIFICATE.as_bytes()).as_deref(), Some("kuryr:node:node1"));
    }

    #[test]
    fn a_certificate_expires_at_its_not_after() {
        let pem = CERTIFICATE.as_bytes();
        assert_eq!(of_certificate(pem), "2036-12-23T12:53:40Z".parse().ok());
        assert!((0..pem.len() - 1).all(|cut| of_certificate(&pem[..cut]).is_none()));
    }
}
