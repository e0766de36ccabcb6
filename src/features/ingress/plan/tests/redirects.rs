//! Tests when port 80 redirects to HTTPS.

use super::*;
use crate::api::kuryr_ingress::CertificateEntry;
use crate::features::ingress::plan::certificates::secured_hosts;

fn secure(mut spec: Value, hosts: &[&str], annotations: Value) -> Arc<Routing> {
    let mut metadata = metadata("a/secure");
    (spec["tls"], metadata["annotations"]) = (json!([{"secretName": "tls", "hosts": hosts}]), annotations);
    from::<Ingress>(json!({"metadata": metadata, "spec": spec})).routing
}

/// Returns what port 80 answers while the Secret `a/tls` is in use and its certificate has these names.
fn plain<const N: usize>(objects: &[Arc<Routing>], names: &[&str], urls: [&str; N]) -> [String; N] {
    let entry: CertificateEntry = from(json!({"source": "Secret a/tls", "digest": "d", "names": names}));
    let shared = GrantList::default();
    let hosts = HostOwners::new(objects, &[], &shared);
    let secured = secured_hosts(objects, &hosts, [&entry]);
    let observed = built(&desired_state(objects, &hosts, &secured, VIP.into(), backend_service));
    urls.map(|url| {
        let (host, path) = url.split_at(url.find('/').unwrap());
        answer(&observed, Scheme::Http, host, path)
    })
}

#[test]
fn port_80_redirects_each_host_that_the_certificate_is_for() {
    let rules = spec(&[["a.x", "Prefix", "/", "web"], ["b.y", "Prefix", "/", "web"]]);
    let sibling = ingress("a/sibling", spec(&[["a.x", "Prefix", "/more", "web"]]));
    let stranger = ingress("b/i", spec(&[["c.x", "Prefix", "/", "stranger"]]));
    let objects = [secure(rules, &[], json!({})), sibling, stranger];
    let urls = ["a.x/", "a.x/more", "b.y/", "c.x/"];
    assert_eq!(plain(&objects, &["*.x"], urls), ["https://a.x", "https://a.x", "web", "stranger"]);
    assert_eq!(plain(&objects, &[], urls), ["web", "web", "web", "stranger"]);
}

#[test]
fn an_annotation_keeps_plain_http_and_our_own_counts_first() {
    let [ours, generic, nginx] = ["kuryr.openstack.org", "ingress.kubernetes.io", "nginx.ingress.kubernetes.io"]
        .map(|prefix| format!("{prefix}/ssl-redirect"));
    for (annotations, expected) in [
        (json!({&ours: "false"}), "web"),
        (json!({&generic: "False"}), "web"),
        (json!({&nginx: "false"}), "web"),
        (json!({&nginx: "false", &ours: "true"}), "https://h"),
        (json!({&ours: "nonsense"}), "https://h"),
    ] {
        let objects = [secure(spec(&[["h", "Prefix", "/", "web"]]), &["h"], annotations.clone())];
        assert_eq!(plain(&objects, &["h"], ["h/"]), [expected], "{annotations}");
    }
}

#[test]
fn an_acme_challenge_is_not_redirected() {
    let challenge = |token| ["h", "ImplementationSpecific", token, "solver"];
    let own = spec(&[["h", "Prefix", "/", "web"], challenge("/.well-known/acme-challenge/own")]);
    let solver = ingress("a/solver", spec(&[challenge("/.well-known/acme-challenge/other")]));
    let urls = ["h/.well-known/acme-challenge/own", "h/.well-known/acme-challenge/other", "h/.well-known/x"];
    assert_eq!(plain(&[secure(own, &["h"], json!({})), solver], &["h"], urls), ["solver", "solver", "https://h"]);
}

#[test]
fn a_tls_host_is_redirected_even_if_only_a_wider_rule_serves_it() {
    for rules in [json!({"defaultBackend": backend("web")}), spec(&[["", "Prefix", "/", "web"]])] {
        assert_eq!(plain(&[secure(rules, &["a.x"], json!({}))], &["a.x"], ["a.x/p", "b.x/p"]), ["https://a.x", "web"]);
    }
}

#[test]
fn a_wildcard_with_a_certificate_is_not_served_in_plain_text() {
    let wild = secure(spec(&[["*.x", "Prefix", "/", "web"]]), &["a.x"], json!({}));
    let objects = [wild, ingress("a/rest", json!({"defaultBackend": backend("rest")}))];
    assert_eq!(plain(&objects, &["*.x"], ["a.x/", "b.x/", "c.y/"]), ["https://a.x", "503", "rest"]);
}
