//! Tests how certificates are validated, chosen and renewed.

use std::slice;

use jiff::Timestamp;
use proptest::prelude::*;
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_ASN1_SIGNING as P_256, EcdsaKeyPair, KeyPair as _};
use secrecy::ExposeSecret;

use super::*;
use crate::api::ingress::KeyPair;
use crate::api::kuryr_ingress::CertificateEntry;
use crate::features::ingress::plan::certificates::{SourceContent, choose_certificates};
use crate::features::ingress::plan::keys::{Bundle, EXPLICIT, INTEGER, OCTETS, SEQUENCE, bundle, identifier, tagged};

const SHA_256: &str = "1.2.840.10045.4.3.2";
const SHA_1: &str = "1.2.840.10045.4.1";

/// Issues a certificate with a new key. Its signature is not valid, but the code under test does not check that.
fn issue(host: &str, signed_with: &str) -> KeyPair {
    let oid = |text: &str| identifier(text.parse().unwrap());
    let all = |parts: &[&[u8]]| tagged(SEQUENCE, parts);
    let key = EcdsaKeyPair::generate_pkcs8(&P_256, &SystemRandom::new()).unwrap();
    let public = *EcdsaKeyPair::from_pkcs8(&P_256, key.as_ref(), &SystemRandom::new()).unwrap().public_key();
    let public =
        all(&[&all(&[&oid("1.2.840.10045.2.1"), &oid("1.2.840.10045.3.1.7")]), &tagged(3, &[&[0], public.as_ref()])]);
    let name = |text: &[u8]| all(&[&tagged(0x31, &[&all(&[&oid("2.5.4.3"), &tagged(0x0c, &[text])])])]);
    let time = tagged(0x17, &[b"260101000000Z"]);
    let algorithm = all(&[&oid(signed_with)]);
    let names = all(&[&oid("2.5.29.17"), &tagged(OCTETS, &[&all(&[&tagged(0x82, &[host.as_bytes()])])])]);
    let version = tagged(EXPLICIT, &[&tagged(INTEGER, &[&[2]])]);
    let serial = tagged(INTEGER, &[&[1]]);
    let validity = all(&[&time, &time]);
    let extensions = tagged(0xa3, &[&all(&[&names])]);
    let content = all(&[&version, &serial, &algorithm, &name(b"CA"), &validity, &name(b"Shop"), &public, &extensions]);
    let text = |tag: &str, der: &[u8]| pem::encode(&pem::Pem::new(tag, der)).into_bytes();
    KeyPair::new(
        text("CERTIFICATE", &all(&[&content, &algorithm, &tagged(3, &[&[0]])])),
        text("PRIVATE KEY", key.as_ref()),
    )
}

fn good(host: &str) -> SourceContent {
    SourceContent::Valid(bundle(&issue(host, SHA_256)).unwrap())
}

/// Each site is a namespace, its host, and the content of its Secret.
fn with_tls(sites: &[(&str, &str, &SourceContent)], earlier: &[CertificateEntry]) -> DesiredState {
    let objects = Vec::from_iter(sites.iter().map(|(namespace, host, _)| {
        let mut whole = spec(&[[host, "Prefix", "/", "web"]]);
        whole["tls"] = json!([{"secretName": "tls"}]);
        ingress(&format!("{namespace}/i"), whole)
    }));
    let readings =
        HashMap::from_iter(sites.iter().map(|(namespace, _, it)| (format!("Secret {namespace}/tls"), (*it).clone())));
    plan_tls(&objects, &readings, earlier)
}

fn plan_tls(
    objects: &[Arc<Routing>],
    readings: &HashMap<String, SourceContent>,
    earlier: &[CertificateEntry],
) -> DesiredState {
    let shared = GrantList::default();
    let mut notices = Default::default();
    let hosts = HostOwners::new(objects, &[], &shared);
    let chosen = choose_certificates(objects, &hosts, readings, earlier, Timestamp::UNIX_EPOCH, &mut notices);
    plan(objects).with_certificates(chosen, notices)
}

fn served(observed: &ObservedState) -> Vec<String> {
    observed.listeners.get(&Scheme::Https).map(|listener| listener.certificates.clone()).unwrap_or_default()
}

#[test]
fn a_certificate_and_its_key_are_packed_with_their_host_names() {
    let pair = issue("A.example", SHA_256);
    let packed = bundle(&pair).unwrap();
    let key = pem::parse(pair.expose_key()).unwrap().into_contents();
    assert_eq!(Vec::from_iter(packed.names.iter().cloned()), ["a.example", "shop"]);
    assert!(packed.pkcs12.expose_secret().windows(key.len()).any(|part| part == key));
    assert!(!format!("{pair:?}{packed:?}").contains("48, "));
}

#[test]
fn what_would_fail_the_listener_is_refused() {
    let pair = issue("a", SHA_256);
    let other = issue("a", SHA_256);
    for (flawed, why) in [
        (KeyPair::new(pair.chain.clone(), other.expose_key().into()), "not that of its first certificate"),
        (KeyPair::new(pair.chain.clone(), Vec::new()), "it has no key"),
        (KeyPair::new(Vec::new(), pair.expose_key().into()), "it has no certificate"),
        (KeyPair::new(pair.chain.repeat(80), pair.expose_key().into()), "14 KiB"),
        (KeyPair::new(pair.chain.repeat(800), pair.expose_key().into()), "64 KiB"),
        (issue("a", SHA_1), "SHA-1"),
    ] {
        assert!(bundle(&flawed).is_err_and(|error| error.contains(why)), "{why}");
    }
}

#[test]
fn a_younger_namespace_cannot_take_over_a_tls_host() {
    for (older, younger, is_used) in [
        ("a.x", "a.x", false),
        ("*.x", "a.x", false),
        ("*.x", "*.x", false),
        ("a.x", "*.x", true),
        ("a.x", "b.x", true),
    ] {
        let desired = with_tls(&[("old", "a.x", &good(older)), ("new", "b.x", &good(younger))], &[]);
        assert_eq!(
            (desired.certificates.len() == 2, reasons(&desired, "new/i").is_empty()),
            (is_used, is_used),
            "{older} {younger}"
        );
    }
    let shared = good("*.x");
    let desired = with_tls(&[("old", "a.x", &shared), ("new", "b.x", &shared)], &[]);
    assert_eq!((served(&built(&desired)).len(), reasons(&desired, "new/i").len()), (1, 0));
}

#[test]
fn an_expired_certificate_is_reported_and_replaces_no_other() {
    let SourceContent::Valid(whole) = good("a.x") else { unreachable!() };
    assert_eq!(whole.expires.to_string(), "2026-01-01T00:00:00Z");
    let expired = SourceContent::Valid(Bundle { expires: Timestamp::from_second(-1).unwrap(), ..whole.clone() });
    let served = |earlier: &[CertificateEntry]| {
        let mut desired = with_tls(&[("a", "a.x", &expired)], earlier);
        assert_eq!(reasons(&desired, "a/i"), ["CertificateNotUsed"]);
        let entry = desired.certificates.remove(0).entry;
        assert!(entry.error.as_ref().unwrap().contains("expired on 1969-12-31"));
        entry
    };
    let first = served(&[]);
    assert_eq!((&first.digest, served(slice::from_ref(&first))), (&whole.digest, first.clone()));
    let valid = with_tls(&[("a", "a.x", &good("a.x"))], slice::from_ref(&first)).certificates.remove(0).entry;
    assert_eq!((&valid.error, &served(slice::from_ref(&valid)).digest), (&None, &valid.digest));
}

#[test]
fn a_tls_host_that_the_certificate_lacks_is_reported() {
    for (name, is_reported) in [("a.x", false), ("*.x", false), ("b.x", true), ("*.a.x", true)] {
        let objects = [ingress("a/i", json!({"tls": [{"secretName": "tls", "hosts": ["a.x"]}]}))];
        let desired = plan_tls(&objects, &HashMap::from([("Secret a/tls".into(), good(name))]), &[]);
        assert_eq!((desired.certificates.len(), !reasons(&desired, "a/i").is_empty()), (1, is_reported), "{name}");
    }
}

#[test]
fn a_renewal_leaves_no_gap_and_a_bad_edit_loses_nothing() {
    let mut observed = built(&with_tls(&[("a", "a.x", &good("a.x"))], &[]));
    let renewed = with_tls(&[("a", "a.x", &good("a.x"))], &[]);
    converge(&renewed, &mut observed, |between| {
        assert_eq!(answer(between, Scheme::Https, "a.x", "/"), "web");
        assert!(served(between).iter().all(|it| between.stored.iter().flatten().any(|stored| stored.reference == *it)));
    });
    let entry = renewed.certificates[0].entry.clone();
    assert_eq!((served(&observed), observed.stored.as_ref().unwrap().len()), (vec![entry.digest.clone()], 1));

    let broken = with_tls(&[("a", "a.x", &SourceContent::Unusable("x".into()))], std::slice::from_ref(&entry));
    assert_eq!((converge(&broken, &mut observed, |_| ()), reasons(&broken, "a/i")), (0, vec!["CertificateNotUsed"]));
    converge(&with_tls(&[("a", "a.x", &SourceContent::Missing)], &[entry]), &mut observed, |_| ());
    assert_eq!((served(&observed), observed.stored), (Vec::new(), Some(Vec::new())));
}

#[test]
fn a_renewal_that_is_refused_keeps_its_own_old_certificate_and_no_other() {
    let first = with_tls(&[("a", "a.x", &good("a.x")), ("b", "b.x", &good("b.x"))], &[]);
    let mut observed = built(&first);
    let earlier = Vec::from_iter(first.certificates.iter().map(|it| it.entry.clone()));
    let mut renewed = with_tls(&[("a", "a.x", &good("a.x")), ("b", "b.x", &good("b.x"))], &earlier);
    renewed.certificates[0].pkcs12 = None;
    converge(&renewed, &mut observed, |_| ());
    assert_eq!(served(&observed), [&*earlier[0].digest, &renewed.certificates[1].entry.digest]);
}

#[test]
fn a_wildcard_in_tls_hosts_protects_the_hosts_of_the_rules() {
    let site = |name: &str, host: &str| {
        let mut whole = spec(&[[host, "Prefix", "/", "web"]]);
        whole["tls"] = json!(vec![json!({"hosts": ["*.x"], "secretName": "tls"}); 1000]);
        ingress(name, whole)
    };
    let objects = [site("old/i", "a.x"), site("new/i", "b.x")];
    let readings = HashMap::from([("Secret old/tls".into(), good("*.x")), ("Secret new/tls".into(), good("a.x"))]);
    let desired = plan_tls(&objects, &readings, &[]);
    assert_eq!((objects[0].tls.len(), desired.certificates.len()), (50, 1));
    assert!(reasons(&desired, "new/i").contains(&"CertificateNotUsed"));
}

#[test]
fn an_edit_of_an_older_objects_secret_displaces_no_certificate() {
    let own = good("a.x");
    let theirs = good("b.x");
    let before = with_tls(&[("old", "b.x", &theirs), ("new", "a.x", &own)], &[]);
    let earlier = Vec::from_iter(before.certificates.into_iter().map(|it| it.entry));
    let after = with_tls(&[("old", "b.x", &good("a.x")), ("new", "a.x", &own)], &earlier);
    assert_eq!(Vec::from_iter(after.certificates.iter().map(|it| &it.entry)), [&earlier[1]]);
}

#[test]
fn nothing_is_changed_while_octavia_could_not_read_the_certificates() {
    let desired = with_tls(&[("a", "a.x", &good("a.x"))], &[]);
    assert!(tasks(&DesiredState::default(), &ObservedState { stored: None, ..built(&desired) }).is_empty());
}

#[test]
fn a_listener_whose_secret_has_been_deleted_is_repaired_before_any_other_call() {
    let desired = with_tls(&[("a", "a.x", &good("a.x"))], &[]);
    let mut observed = ObservedState { stored: Some(Vec::new()), ..built(&desired) };
    observed.pools[0].members.insert("10.0.0.9:1".parse().unwrap());
    assert!(matches!(&tasks(&desired, &observed)[..], [only] if matches!(only.step, Step::StoreCertificate(_))));
    assert!(matches!(&tasks(&plan(&[]), &observed)[..], [only] if matches!(only.step, Step::DeleteListener(_))));
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn a_damaged_certificate_is_refused_or_packed(at in 0..200usize, byte: u8) {
        let pair = issue("a.x", SHA_256);
        let mut der = pem::parse(&pair.chain).unwrap().into_contents();
        der[at] = byte;
        let chain = pem::encode(&pem::Pem::new("CERTIFICATE", der)).into_bytes();
        let outcome = bundle(&KeyPair::new(chain, pair.expose_key().into()));
        prop_assert!(outcome.map_or_else(|why| why.contains(". "), |packed| !packed.names.is_empty()));
    }
}
