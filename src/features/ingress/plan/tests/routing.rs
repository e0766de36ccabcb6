//! Tests which backend gets a request.

use proptest::prelude::*;

use super::*;
use crate::api::ingress::MAX_PATHS;
use crate::features::ingress::plan::desired::sort_by_age;
use crate::features::ingress::plan::status::route_status;
use crate::testing::{damaged, seeded};

fn get(objects: &[Arc<Routing>], host: &str, path: &str) -> String {
    answer(&built(&plan(objects)), Scheme::Http, host, path)
}

#[test]
fn paths_match_by_whole_segments_and_by_case() {
    for (kind, path, matching, others) in [
        ("Prefix", "/", "/ /x/y", ""),
        ("Exact", "/foo", "/foo", "/bar /foo/ /Foo"),
        ("Exact", "/foo/", "/foo/", "/foo"),
        ("Exact", "/", "/", "/foo"),
        ("Prefix", "/foo/", "/foo /foo/ /foo/x", "/foox"),
        ("ImplementationSpecific", "/aaa/bb", "/aaa/bb /aaa/bb/c", "/aaa/bbb /aaa /x/aaa/bb"),
    ] {
        let objects = [ingress("a/i", spec(&[["h", kind, path, "web"]]))];
        matching.split_whitespace().for_each(|it| assert_eq!(get(&objects, "h", it), "web", "{kind} {path} {it}"));
        others.split_whitespace().for_each(|it| assert_eq!(get(&objects, "h", it), "503", "{kind} {path} {it}"));
    }
}

#[test]
fn the_narrowest_host_wins_and_then_the_narrowest_path() {
    let mut whole = spec(&[
        ["", "Exact", "/a/b", "any"],
        ["*.foo.com", "Prefix", "/a/b", "wild"],
        ["bar.foo.com", "Prefix", "/a", "short"],
        ["bar.foo.com", "Prefix", "/a/b/c", "long"],
        ["bar.foo.com", "Exact", "/a/b/c", "exact"],
    ]);
    whole["defaultBackend"] = backend("own");
    let objects = [ingress("a/i", whole), ingress("a/rest", json!({"defaultBackend": backend("rest")}))];
    for (host, path, service) in [
        ("bar.foo.com", "/a/b", "short"),
        ("BAR.foo.com:80", "/a/b/c/d", "long"),
        ("bar.foo.com", "/a/b/c", "exact"),
        ("baz.foo.com", "/a/b", "wild"),
        ("baz.bar.foo.com", "/a/b", "any"),
        ("foo.com", "/a/b", "any"),
        ("barxfoo.com", "/a", "rest"),
        ("bar.foo.com", "/z", "own"),
    ] {
        assert_eq!(get(&objects, host, path), service, "{host}{path}");
    }
    assert_eq!(get(&objects[..1], "other", "/z"), "own");
}

#[test]
fn the_older_ingress_keeps_its_path_even_without_a_backend() {
    let objects = [
        ingress("a/i", spec(&[["h", "Prefix", "/x/", "gone"], ["h", "Prefix", "/c", "closed"]])),
        ingress("a/young", spec(&[["h", "Prefix", "/x", "young"], ["h", "Prefix", "/", "young"]])),
    ];
    let desired = plan(&objects);
    assert_eq!(reasons(&desired, "a/i"), ["BackendClosed", "BackendNotFound"]);
    assert_eq!(reasons(&desired, "a/young"), ["HostAndPathTaken"]);
    assert_eq!(["/x", "/c", "/y"].map(|path| get(&objects, "h", path)), ["503", "503", "young"]);
}

#[test]
fn an_endpoint_on_a_node_that_its_service_may_not_reach_is_no_member() {
    let objects = [ingress("a/i", spec(&[["h", "Prefix", "/", "on-node"]]))];
    assert_eq!((&*get(&objects, "h", "/"), reasons(&plan(&objects), "a/i")), ("503", vec!["BackendClosed"]));
}

#[test]
fn of_two_objects_created_in_the_same_second_the_first_seen_stays_older() {
    let at = |name: &str, version: &str| {
        let mut metadata = metadata(name);
        (metadata["creationTimestamp"], metadata["resourceVersion"]) = (json!("2026-01-01T00:00:00Z"), json!(version));
        from::<Ingress>(json!({"metadata": metadata})).routing
    };
    let alone = sort_by_age(&mut [at("z/first", "9")], &[]);
    assert_eq!(sort_by_age(&mut [at("a/second", "10"), at("z/first", "11")], &alone), ["z/first", "a/second"]);
    assert_eq!(sort_by_age(&mut [at("a/second", "10"), at("z/first", "9")], &[]), ["z/first", "a/second"]);
}

#[test]
fn a_backend_port_is_found_by_name_by_number_or_by_a_routes_target_port() {
    let members =
        |routing: Arc<Routing>| json!(Vec::from_iter(plan(&[routing]).pools.values().flat_map(|it| it.members.keys())));
    let of_ingress =
        |port| members(ingress("a/i", json!({"defaultBackend": {"service": {"name": "web", "port": port}}})));
    let of_route =
        |port| members(route("a/r", json!({"host": "h", "to": {"name": "web"}, "port": {"targetPort": port}})).routing);
    let found =
        [of_ingress(json!({"name": "http"})), of_route(json!(8080)), of_route(json!("http")), of_route(json!(null))];
    assert!(found.iter().all(|it| *it == json!(["10.0.0.5:8080"])), "{found:?}");
    assert_eq!([of_ingress(json!({"number": 8080})), of_route(json!(80))], [json!([]), json!([])]);
}

#[test]
fn a_redirect_excludes_the_more_specific_paths_of_its_host() {
    let edge = |policy: &str| {
        let tls = json!({"termination": "edge", "insecureEdgeTerminationPolicy": policy});
        route("a/r", json!({"host": "h", "to": {"name": "web"}, "tls": tls})).routing
    };
    let plain = ingress("a/i", spec(&[["h", "Prefix", "/open", "open"]]));
    assert_eq!(["/", "/open/x"].map(|path| get(&[edge("Redirect"), plain.clone()], "h", path)), ["https://h", "open"]);
    assert_eq!(["Allow", "None"].map(|policy| get(&[edge(policy)], "h", "/")), ["web", "503"]);
}

#[test]
fn a_routes_status_says_whether_it_is_admitted_and_keeps_other_routers() {
    let mut passing = route("a/r", json!({"host": "h", "to": {"name": "web"}, "tls": {"termination": "passthrough"}}));
    passing.routers = vec![json!({"routerName": "default", "routerCanonicalHostname": "router.example.com"})];
    let desired = plan(&[passing.routing.clone()]);
    let served = Some((&desired, "192.0.2.1".parse().unwrap()));
    assert_eq!(route_status(&passing, "default", served), None);
    passing.routers = from(route_status(&passing, "kuryr", served).unwrap()["ingress"].clone());
    assert_eq!(passing.routers[1]["conditions"][0]["status"], "False");
    assert_eq!(route_status(&passing, "kuryr", served), None);
    assert_eq!(route_status(&passing, "kuryr", None), Some(json!({"ingress": [passing.routers[0]]})));
}

#[test]
fn what_is_beyond_the_limits_is_left_out_with_an_event() {
    let paths = Vec::from_iter((0..=MAX_PATHS).map(|number| format!("/{number}")));
    let long = "/#".repeat(60);
    let many = ingress("a/many", spec(&Vec::from_iter(paths.iter().map(|path| ["", "Exact", path, "web"]))));
    let odd = ingress(
        "a/odd",
        spec(&[["h", "Exact", &long, "web"], ["h h", "Exact", "/", "web"], ["h", "Prefix", "x", "web"]]),
    );
    let desired = plan(&[many, odd]);
    assert_eq!(desired.policies[&Scheme::Http].len(), MAX_PATHS);
    assert_eq!(["a/many", "a/odd"].map(|uid| reasons(&desired, uid)), [["FieldNotHonoured"]; 2]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_path_is_escaped_and_matches_only_itself(path in "/[ -~\t\n]{1,30}", other in "/[ -~]{1,3}") {
        let observed = built(&plan(&[ingress("a/i", spec(&[["", "Exact", &path, "web"]]))]));
        let value = &observed.listeners[&Scheme::Http].policies[0].rules.as_ref().unwrap()[0].value;
        prop_assert!(!value.contains(|it: char| it.is_whitespace() || "#&<>'\"".contains(it)), "{}", value);
        prop_assert_eq!(answer(&observed, Scheme::Http, "h", &path), "web");
        prop_assert_eq!(answer(&observed, Scheme::Http, "h", &other) == "web", other == path);
    }

    #[test]
    fn a_damaged_object_is_read_and_gives_only_what_octavia_takes(
        whole in damaged(spec(&[["*.a.b", "Prefix", "/x", "web"]])),
        other in damaged(json!({"host": "h", "path": "/p", "to": {"name": "web"}, "tls": {"termination": "edge"}})),
    ) {
        let desired = plan(&[ingress("a/i", whole), route("a/r", other).routing]);
        for policy in desired.policies.values().flatten() {
            prop_assert!(policy.name.len() <= 255 && !policy.rules.is_empty());
            prop_assert!(policy.rules.iter().all(|rule| rule.value.len() <= 255 && Regex::new(&rule.value).is_ok()));
        }
    }
}
