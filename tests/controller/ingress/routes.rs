//! OpenShift's Routes, which the main class serves.

use super::*;

const DEFINITION: &str = include_str!("../../lab/guest/route-crd.yaml");

#[test]
fn a_404_for_routes_deletes_no_rule() {
    let world = world_with_a_shop(&[NO_POOLS]);
    let at_first = world.resource_ids();
    let shop = world.namespace("shop");
    let controller = world.controller();
    world.kube.create(serde_saphyr::from_str(DEFINITION).unwrap());
    controller.restart();
    world.ingress_class("kuryr").create();
    let spec = json!({"host": "shop.test", "to": {"kind": "Service", "name": "web"}, "port": {"targetPort": 8080}});
    shop.object("Route", "web").spec(spec).create();
    world.until("the Route to be admitted", || {
        let route = shop.get("routes", "web");
        let conditions = route["status"]["ingress"][0]["conditions"].items();
        conditions.iter().any(|condition| condition["type"] == "Admitted" && condition["status"] == "True")
    });
    await_settled_class(&world);
    assert_eq!(members(&world), [member_for(&shop, "web")].into());
    let before = world.resource_ids();

    let not_found = world.inject("kubernetes GET /apis/route.openshift.io/", Fault::Status(404));
    world.kube.end_watches();
    let is_reported = || !controller.is_ready() && controller.status_line().contains("answers 404 for routes");
    world.until("the watch to fail", is_reported);
    world.settle();
    assert_eq!(world.resource_ids(), before);

    // A controller that starts has only the KuryrIngress to tell it that there were Routes.
    controller.restart();
    world.until("the class to say so", || class_error(&world).contains("answers 404"));
    world.settle();
    assert_eq!(world.resource_ids(), before);

    not_found.clear();
    await_settled_class(&world);
    assert_eq!(world.resource_ids(), before);
    delete_class(&world, &at_first);
}
