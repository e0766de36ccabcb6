//! Source ranges, internal addresses and timeouts.

use serde_json::{Value, json};

use super::super::desired::DesiredState;
use super::super::listeners::ListenerSettings;
use super::super::{NoticesByObject, Scheme};
use super::{VIP, answer, built, converge, empty, foreign_listener, metadata, plan, spec};
use crate::api::ingress::{CONTROLLER, Ingress, IngressClass, closed_paths, objects_in_class, with_dedicated};
use crate::testing::{controller_settings, from};

const RANGES: &str = "nginx.ingress.kubernetes.io/whitelist-source-range";
const READ_TIMEOUT: &str = "nginx.ingress.kubernetes.io/proxy-read-timeout";

fn class(annotations: Value) -> IngressClass {
    from(
        json!({"metadata": {"name": "kuryr", "uid": "class", "annotations": annotations}, "spec": {"controller": CONTROLLER}}),
    )
}

fn annotated(name: &str, path: &str, annotations: Value) -> Ingress {
    let (mut metadata, mut spec) = (metadata(name), spec(&[["shop.test", "Prefix", path, "web"]]));
    metadata["annotations"] = annotations;
    spec["ingressClassName"] = json!("kuryr");
    from(json!({"metadata": metadata, "spec": spec}))
}

fn planned(class: &IngressClass, ingresses: &[Ingress]) -> (DesiredState, NoticesByObject) {
    let mut objects = objects_in_class(class, ingresses, []);
    objects.extend(closed_paths(class, ingresses, &objects));
    let (configured, mut notices) = (controller_settings().services.balancers, NoticesByObject::new());
    let listeners = ListenerSettings::new(&class.access, &objects, &configured, VIP.into(), &mut notices);
    (DesiredState { listeners, ..plan(&objects) }, notices)
}

#[test]
fn a_restricted_ingress_gets_its_own_load_balancer_and_its_paths_are_closed_on_the_shared_one() {
    let ingresses =
        [annotated("shop/open", "/", json!({})), annotated("shop/admin", "/admin", json!({RANGES: "192.0.2.0/24"}))];
    let [shared, own] = &with_dedicated([&class(json!({}))], &ingresses)[..] else { panic!("not two classes") };
    assert!(own.name().starts_with("kuryr-shop-admin-") && own.uid() == "shop/admin" && !own.is_internal());
    let served = |class| {
        let observed = built(&planned(class, &ingresses).0);
        let answers = ["/", "/admin/users"].map(|path| answer(&observed, Scheme::Http, "shop.test", path));
        json!([answers, observed.listeners[&Scheme::Http].allowed_cidrs])
    };
    assert_eq!(served(shared), json!([["web", "503"], []]));
    assert_eq!(served(own), json!([["503", "web"], ["10.96.1.1/32", "192.0.2.0/24"]]));
}

#[test]
fn an_ingress_is_never_more_open_than_its_class() {
    let narrow = class(json!({RANGES: "192.0.2.0/25", "kuryr.openstack.org/floating-ip": "none"}));
    let classes = |annotations| with_dedicated([&narrow], &[annotated("shop/web", "/", annotations)]);
    assert_eq!(classes(json!({RANGES: "192.0.2.0/25", "kuryr.openstack.org/internal": "true"})).len(), 1);
    let own = classes(json!({RANGES: "192.0.2.0/24, 198.51.100.0/24"})).pop().unwrap();
    assert_eq!(json!([own.access.source_ranges, own.is_internal()]), json!([["192.0.2.0/25"], true]));
}

#[test]
fn a_listener_follows_the_ranges_and_a_foreign_one_serves_nothing_that_has_any() {
    let ingresses = [annotated("shop/web", "/", json!({}))];
    let [open, narrow] = [json!({}), json!({RANGES: "office"})].map(|it| planned(&class(it), &ingresses).0);
    let mut observed = built(&open);
    converge(&narrow, &mut observed, |_| ());
    assert_eq!(json!(observed.listeners[&Scheme::Http].allowed_cidrs), json!(["10.96.1.1/32"]));

    let mut observed = empty();
    observed.listeners.insert(Scheme::Http, foreign_listener(Vec::new()));
    converge(&open, &mut observed, |_| ());
    assert_eq!(answer(&observed, Scheme::Http, "shop.test", "/"), "web");
    converge(&narrow, &mut observed, |_| ());
    assert_eq!(answer(&observed, Scheme::Http, "shop.test", "/"), "503");
}

#[test]
fn the_longest_timeout_serves_all_and_an_ingress_that_wants_a_shorter_one_is_told() {
    let outcome = |timeouts: &[&str]| {
        let ingress =
            |(at, it): (usize, &&str)| annotated(&format!("shop/{at}"), &format!("/{at}"), json!({READ_TIMEOUT: it}));
        let (desired, notices) = planned(&class(json!({})), &Vec::from_iter(timeouts.iter().enumerate().map(ingress)));
        (desired.listeners.timeouts.member, notices.values().filter(|it| it.iter().next().is_some()).count())
    };
    assert_eq!(outcome(&["10"]), (Some(10_000), 0));
    assert_eq!(outcome(&["10", ""]), (None, 1));
    assert_eq!(outcome(&["600", "", "3600"]), (Some(3_600_000), 1));
}
