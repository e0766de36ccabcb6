//! Tests of the controls, which the contract tests cannot reach over HTTP.

use std::time::Duration;

use axum::body::Body;
use axum::http::Request;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::fields::Fields;
use super::{OpenStack, Options, Plugging};

const SECOND: Duration = Duration::from_secs(1);

fn cloud(options: Options) -> OpenStack {
    OpenStack::new("http://openstack.test", options)
}

fn port(cloud: &OpenStack, host: &str) -> String {
    cloud.create("ports", json!({"network_id": cloud.ids().pod_network, "binding:host_id": host})).id().into()
}

fn load_balancer(cloud: &OpenStack, algorithm: &str) -> String {
    let member = json!({"address": "10.244.255.1", "protocol_port": 80, "subnet_id": cloud.ids().pod_subnet});
    let pool = json!({"name": "pool", "protocol": "TCP", "lb_algorithm": algorithm, "members": [member]});
    let listener = json!({"protocol": "TCP", "protocol_port": 80, "default_pool": pool});
    let fields = json!({"vip_subnet_id": cloud.ids().service_subnet, "listeners": [listener]});
    cloud.create("loadbalancers", fields).id().into()
}

fn statuses(cloud: &OpenStack) -> [Value; 2] {
    ["loadbalancers", "members"].map(|collection| cloud.list(collection)[0]["provisioning_status"].clone())
}

#[tokio::test(start_paused = true)]
async fn a_port_is_active_only_while_it_is_plugged_on_the_host_that_it_is_bound_to() {
    let cloud = cloud(Options::default());
    let id = port(&cloud, "node1");
    let subport = port(&cloud, "");
    let entry = json!({"port_id": subport, "segmentation_type": "vlan", "segmentation_id": 7});
    cloud.create("trunks", json!({"port_id": id, "sub_ports": [entry]}));
    let both = || [&id, &subport].map(|id| cloud.get("ports", id)["status"].clone());
    cloud.plug(&id, "node2.lab.test");
    assert_eq!(both(), ["DOWN"; 2]);
    cloud.update("ports", &id, json!({"binding:host_id": "node2.lab.test"}));
    assert_eq!(both(), ["ACTIVE"; 2]);
    cloud.unplug(&id, "node2.lab.test");
    assert_eq!(both(), ["DOWN"; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_binding_follows_the_agent_of_its_host() {
    let cloud = cloud(Options::default());
    cloud.add_host("fast", Plugging::VhostUser);
    cloud.set_agent_alive("node1", false);
    let vif_type = |host| cloud.get("ports", &port(&cloud, host))["binding:vif_type"].clone();
    assert_eq!(["fast", "node1"].map(vif_type), ["vhostuser", "binding_failed"]);
}

#[tokio::test(start_paused = true)]
async fn a_load_balancer_is_pending_for_its_time_or_until_it_is_released() {
    let cloud = cloud(Options::default());
    let id = load_balancer(&cloud, "SOURCE_IP_PORT");
    assert_eq!(statuses(&cloud), ["PENDING_CREATE"; 2]);
    sleep(SECOND).await;
    assert_eq!(statuses(&cloud), ["ACTIVE", "PENDING_CREATE"]);
    sleep(SECOND).await;
    cloud.hold(&id);
    sleep(60 * SECOND).await;
    assert_eq!(statuses(&cloud), ["PENDING_UPDATE", "ACTIVE"]);
    cloud.release(&id);
    assert_eq!(statuses(&cloud), ["ACTIVE"; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_load_balancer_that_has_failed_goes_with_its_port() {
    let cloud = cloud(Options::amphora());
    cloud.fail_provisioning("loadbalancers", 1);
    let id = load_balancer(&cloud, "ROUND_ROBIN");
    cloud.finish_provisioning();
    assert_eq!(statuses(&cloud)[0], "ERROR");
    let port = cloud.find("ports", &format!("octavia-lb-{id}"));
    cloud.delete("loadbalancers", &id);
    cloud.finish_provisioning();
    assert_eq!((cloud.try_get("ports", port.id()), cloud.list("pools")), (None, vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_token_ends_with_its_lifetime_or_when_it_is_revoked() {
    let cloud = cloud(Options::default());
    let status = async |token: &str| {
        let request = Request::get("/network/v2.0/routers").header("x-auth-token", token);
        cloud.handle(request.body(Body::empty()).unwrap()).await.status()
    };
    let lasting = cloud.issue_token("kuryr", "kuryr");
    cloud.set_token_lifetime(SECOND);
    let brief = cloud.issue_token("kuryr", "kuryr");
    sleep(SECOND).await;
    assert_eq!([status(&lasting).await, status(&brief).await], [200, 401]);
    cloud.revoke_tokens();
    assert_eq!(status(&lasting).await, 401);
}

#[tokio::test(start_paused = true)]
async fn what_is_not_imitated_is_refused_and_listed_but_what_the_cloud_lacks_is_only_refused() {
    let cloud = cloud(Options::default());
    cloud.remove_extension("qos");
    let status = |path| cloud.call("GET", path, Value::Null).unwrap_err().status;
    assert_eq!(
        ["qos/policies", "segments", "ports?sort_key=name", "ports?fields=hints"].map(status),
        [404, 501, 501, 501]
    );
    assert_eq!(cloud.not_imitated().len(), 3);
    assert!(!cloud.get("ports", &port(&cloud, "")).has("qos_policy_id"));
}
