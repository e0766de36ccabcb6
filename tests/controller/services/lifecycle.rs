//! A Service of the type LoadBalancer, from its creation through a change of its endpoints to its deletion.

use super::*;

struct LoadBalancerService;

impl Scenario for LoadBalancerService {
    fn arrange() -> World {
        // Otherwise the nodes' ports would get address pairs, which outlast the Service until the next resync.
        World::start(&[PODS_AND_SERVICES, TAGGED, "[octavia_defaults]\nnodes_as_members = false"])
    }

    fn act(world: &World) {
        let shop = world.namespace("shop");
        create_web(&shop, "LoadBalancer");
        shop.await_members("web", &[FIRST]);
        shop.set_endpoints("web", &[SECOND]);
    }

    fn expect(world: &World) {
        let shop = world.namespace("shop");
        shop.await_members("web", &[SECOND]);
        let [load_balancer] = &shop.load_balancers("web")[..] else { panic!("there should be one load balancer") };
        assert_eq!(load_balancer["provisioning_status"], "ACTIVE");
        assert_eq!(load_balancer["vip_address"], shop.get("services", "web")["spec"]["clusterIP"]);

        let [listener] = load_balancer["listeners"].items() else { panic!("there should be one listener") };
        let listener = world.cloud.get("listeners", listener.id());
        assert_eq!((listener["protocol"].text(), &listener["protocol_port"]), ("TCP", &json!(80)));
        let members = world.cloud.list(&format!("pools/{}/members", listener["default_pool_id"].text()));
        let [member] = &members[..] else { panic!("there should be one member") };
        assert_eq!((member["address"].text(), &member["protocol_port"]), (SECOND, &json!(8080)));

        let [floating_ip] = &world.cloud.list("floatingips")[..] else { panic!("there should be one floating IP") };
        assert_eq!(floating_ip["port_id"], load_balancer["vip_port_id"]);
        assert_eq!(shop.external_addresses("services", "web"), [floating_ip["floating_ip_address"].text()]);
    }

    fn tear_down(world: &World) {
        world.namespace("shop").delete("services", "web");
    }
}

fault_matrix!(fault_matrix, LoadBalancerService);

#[test]
fn a_service_gets_its_floating_ip_even_if_neutron_forbids_the_tags() {
    let world = World::start(&[PODS_AND_SERVICES, TAGGED]);
    world.inject("neutron PUT /v2.0/floatingips/*/tags", Fault::Status(403));
    LoadBalancerService::act(&world);
    LoadBalancerService::expect(&world);
}
