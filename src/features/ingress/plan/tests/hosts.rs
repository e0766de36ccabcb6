//! Tests which namespace owns a host, and that no other namespace gets its requests.

use proptest::prelude::*;

use super::*;
use crate::api::kuryr_ingress::IngressStatus;
use crate::features::ingress::plan::upgrade::affected_in_class;
use crate::testing::seeded;

fn defaults(name: &str, host: &str, path: &str) -> Arc<Routing> {
    ingress(name, spec(&[[host, "Prefix", path, name.split('/').next().unwrap()]]))
}

fn fallback(name: &str) -> Arc<Routing> {
    ingress(name, json!({"defaultBackend": backend(name.split('/').next().unwrap())}))
}

fn grant(namespace: &str, host: &str) -> GrantList {
    GrantList { option: "shared_hosts", items: vec![(namespace.into(), host.into())] }
}

/// Returns who answers each URL, which is given without a scheme. It asserts that both ports answer alike.
fn answers<const N: usize>(desired: &DesiredState, urls: [&str; N]) -> [String; N] {
    let https = super::foreign_listener(Vec::new());
    let mut observed = ObservedState { listeners: [(Scheme::Https, https)].into(), ..empty() };
    converge(desired, &mut observed, |_| ());
    urls.map(|url| {
        let (host, path) = url.split_at(url.find('/').unwrap());
        let [plain, secure] = Scheme::BOTH.map(|scheme| answer(&observed, scheme, host, path));
        assert_eq!(plain, secure, "{url}");
        plain
    })
}

fn owners(objects: &[Arc<Routing>], recorded: &[HostEntry]) -> Vec<HostEntry> {
    HostOwners::new(objects, recorded, &GrantList::default()).entries()
}

#[test]
fn another_namespace_gets_no_path_of_a_host_unless_that_is_shared() {
    let objects = [defaults("a/i", "h", "/"), defaults("b/i", "h", "/login"), defaults("a/later", "h", "/own")];
    let closed = plan(&objects);
    assert_eq!(answers(&closed, ["h/", "h/login"]), ["a", "a"]);
    assert_eq!((reasons(&closed, "b/i"), reasons(&closed, "a/later")), (vec!["HostAndPathTaken"], vec![]));
    assert!(!closed.admitted.contains("b/i"));
    for (shared, login) in [(grant("b", "h"), "b"), (grant("b", "other"), "a"), (grant("c", "*"), "a")] {
        assert_eq!(answers(&plan_with(&objects, &[], &shared), ["h/", "h/login"]), ["a", login]);
    }
}

#[test]
fn an_edit_of_an_older_object_gets_a_host_only_after_its_owner_gives_it_up() {
    let recorded = owners(&[defaults("b/i", "own", "/"), defaults("a/i", "h", "/")], &[]);
    let edited = [defaults("b/i", "h", "/"), defaults("a/i", "h", "/")];
    assert_eq!(answers(&plan_with(&edited, &recorded, &GrantList::default()), ["h/"]), ["a"]);
    assert_eq!(owners(&edited, &recorded), [HostEntry { host: "h".into(), namespace: "a".into() }]);
    assert_eq!(owners(&edited[..1], &recorded), [HostEntry { host: "h".into(), namespace: "b".into() }]);
}

#[test]
fn a_wildcard_owns_the_hosts_under_it_except_those_claimed_earlier() {
    let objects = [defaults("a/i", "first.x", "/app"), defaults("b/i", "*.x", "/"), defaults("c/i", "late.x", "/")];
    let urls = ["first.x/app", "first.x/login", "late.x/", "other.x/"];
    assert_eq!(answers(&plan(&objects), urls), ["a", "503", "b", "b"]);
    assert_eq!(owners(&objects, &owners(&objects, &[])), owners(&objects, &[]));
    assert_eq!(answers(&plan_with(&objects, &[], &grant("*", "*.x")), urls), ["a", "b", "c", "b"]);
}

#[test]
fn rules_without_a_host_and_default_backends_serve_only_their_own_namespaces_hosts() {
    let objects = [
        fallback("b/rest"),
        defaults("b/any", "", "/login"),
        defaults("a/i", "h", "/app"),
        defaults("a/any", "", "/own"),
    ];
    let urls = ["h/app", "h/own", "h/login", "h/", "free/login", "free/"];
    assert_eq!(answers(&plan(&objects), urls), ["a", "a", "503", "503", "b", "b"]);
    assert_eq!(answers(&plan_with(&objects, &[], &grant("b", "*")), urls), ["a", "a", "b", "b", "b", "b"]);
}

#[test]
fn a_host_that_has_a_rule_for_all_its_paths_costs_no_further_policy() {
    let desired = plan(&[fallback("b/rest"), defaults("a/i", "h", "/")]);
    assert_eq!(desired.policies[&Scheme::Http].len(), 2);
}

#[test]
fn tls_hosts_are_claimed_unless_they_are_wildcards() {
    let secure = ingress("a/i", json!({"tls": [{"secretName": "tls", "hosts": ["a.x", "*.x"]}]}));
    let objects = [secure, defaults("b/i", "a.x", "/"), defaults("b/free", "b.x", "/")];
    assert_eq!(answers(&plan(&objects), ["a.x/", "b.x/"]), ["503", "b"]);
}

#[test]
fn a_route_owns_its_host_even_on_the_port_that_it_does_not_serve() {
    let edge = route("a/r", json!({"host": "h", "to": {"name": "a"}, "tls": {"termination": "edge"}})).routing;
    let rival = route("b/r", json!({"host": "h", "path": "/login", "to": {"name": "b"}})).routing;
    let desired = plan(&[edge, rival, fallback("b/rest")]);
    assert_eq!(["/", "/login"].map(|path| answer(&built(&desired), Scheme::Http, "h", path)), ["503"; 2]);
    assert_eq!(reasons(&desired, "b/r"), ["HostAndPathTaken"]);
}

#[test]
fn hosts_that_do_not_fit_into_the_kuryr_ingress_are_refused_and_recorded_ones_stay() {
    let hosts = |object: usize| Vec::from_iter((0..200).map(|at| format!("{}.{at}.{object}", "a".repeat(200))));
    let flood =
        (0..20).map(|at| ingress(&format!("b/{at}"), json!({"tls": [{"secretName": "s", "hosts": hosts(at)}]})));
    let objects = Vec::from_iter(flood.chain([defaults("a/i", "h", "/")]));
    let recorded = owners(&objects[20..], &[]);
    assert!(json!(owners(&objects, &recorded)).to_string().len() <= 512 << 10);
    let desired = plan_with(&objects, &recorded, &GrantList::default());
    assert_eq!((reasons(&desired, "b/19"), reasons(&desired, "a/i")), (vec!["HostAndPathTaken"], vec![]));
}

#[test]
fn the_objects_that_an_upgrade_affects_are_named() {
    let mut secure = spec(&[["h", "Prefix", "/app", "a"]]);
    secure["tls"] = json!([{"secretName": "tls"}]);
    let objects =
        vec![ingress("a/i", secure), defaults("b/i", "h", "/b"), fallback("c/i"), defaults("d/i", "own", "/")];
    let status: IngressStatus =
        from(json!({"certificates": [{"source": "Secret a/tls", "digest": "", "names": ["h"]}]}));
    let found = |shared| {
        Vec::from_iter(
            affected_in_class(objects.clone(), &status, &shared)
                .into_iter()
                .map(|it| format!("{}: {}", it.object, it.effect)),
        )
    };
    assert_eq!(
        found(GrantList::default()),
        [
            "Ingress a/i: Port 80 redirects h to HTTPS",
            "Ingress b/i: It loses a host: h belongs to namespace a, which claimed it first",
            "Ingress c/i: It no longer gets the requests for h that namespace a has no rule for",
        ]
    );
    assert_eq!(
        found(grant("*", "h")),
        ["a", "b", "c"].map(|it| format!("Ingress {it}/i: Port 80 redirects h to HTTPS"))
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_request_for_a_host_reaches_only_the_namespace_that_has_it(
        rules in prop::collection::vec((0..3usize, 0..4usize, 0..4usize), 1..7),
    ) {
        let objects = Vec::from_iter(rules.iter().enumerate().map(|(at, (namespace, host, path))| {
            let name = format!("{}/{at}", ["a", "b", "c"][*namespace]);
            let path = ["/", "/p", "/p/q"].get(*path);
            path.map_or_else(|| fallback(&name), |path| defaults(&name, ["", "*.x", "a.x", "b.x"][*host], path))
        }));
        let shared = GrantList::default();
        let observed = built(&plan(&objects));
        let hosts = HostOwners::new(&objects, &[], &shared);
        for (host, owner) in ["a.x", "b.x", "c.x"].into_iter().filter_map(|host| Some((host, hosts.owner(host)?))) {
            for path in ["/", "/p", "/p/q"] {
                let reached = answer(&observed, Scheme::Http, host, path);
                prop_assert!([owner, "503"].contains(&&*reached), "{}{} reaches {}", host, path, reached);
            }
        }
    }
}
