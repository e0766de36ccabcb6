//! The fixture for the tests of the node's plans: the Service `shop/web` on 10.96.0.7, as node1 sees it.

mod forwarding;
mod frontends;
mod hosts;
mod table;

use serde_json::{Value, json};

use super::view::ClusterView;
use super::{ServicePlan, plan};
use crate::api::kuryr_cluster::{KuryrCluster, KuryrClusterSpec};
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::kuryr_node::KuryrNode;
use crate::api::service::EndpointSlice;
use crate::testing::{STORED_HOST, from};

#[derive(Clone)]
struct Case {
    service: Value,
    endpoints: Vec<Value>,
    target_port: u16,
    own: KuryrNode,
    kuryr_lb: Option<KuryrLoadBalancer>,
    cluster: KuryrClusterSpec,
}

fn web(spec: Value) -> Case {
    let mut service = json!({
        "metadata": {"namespace": "shop", "name": "web"},
        "spec": {"clusterIPs": ["10.96.0.7"], "ports": [{"port": 80}]},
    });
    service["spec"].as_object_mut().unwrap().extend(spec.as_object().unwrap().clone());
    let cluster: KuryrCluster =
        from(include_str!("../../../../../../tests/fixtures/kuryrcluster.json").parse().unwrap());
    Case {
        service,
        endpoints: Vec::new(),
        target_port: 8080,
        own: from(STORED_HOST.parse().unwrap()),
        cluster: cluster.spec,
        kuryr_lb: None,
    }
}

/// node2 has the address 192.0.2.12, and 10.244.0.21 on the pod network. It relays to no API server.
fn node2() -> KuryrNode {
    let text =
        STORED_HOST.replace("node1", "node2").replace("2.11", "2.12").replace("0.12", "0.22").replace("0.11", "0.21");
    let mut node: KuryrNode = from(text.parse().unwrap());
    node.spec.host.as_mut().unwrap().ports.pop();
    node
}

impl Case {
    fn endpoint(mut self, address: &str, node: &str, mut more: Value) -> Self {
        more["addresses"] = json!([address]);
        more["nodeName"] = json!(node);
        self.endpoints.push(more);
        self
    }

    fn ready(self, address: &str, node: &str) -> Self {
        self.endpoint(address, node, json!({}))
    }

    fn terminating(self, address: &str, node: &str) -> Self {
        self.endpoint(address, node, json!({"conditions": {"ready": false, "serving": true, "terminating": true}}))
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// Makes the Service one of type LoadBalancer, with the floating IP 203.0.113.9.
    fn published(mut self) -> Self {
        self.service["spec"]["type"] = json!("LoadBalancer");
        let ip = json!({"ip_id": "ip", "ip_addr": "203.0.113.9", "alloc_method": "pool"});
        self.kuryr_lb = Some(from(json!({"spec": {"ip": "10.96.0.7"}, "status": {"service_pub_ip_info": ip}})));
        self
    }

    fn in_namespace(self, namespace: &str) -> Self {
        self.with(|it| it.service["metadata"]["namespace"] = json!(namespace))
    }

    fn view(&self) -> ClusterView {
        ClusterView::new(&self.own, &[&self.own, &node2()], self.cluster.clone(), vec![[192, 0, 2, 10].into()])
    }

    fn plan(&self) -> ServicePlan {
        let ports = ["TCP", "UDP", "SCTP"].map(|protocol| json!({"port": self.target_port, "protocol": protocol}));
        let slice: EndpointSlice = from(json!({"metadata": {}, "ports": ports, "endpoints": self.endpoints}));
        plan(&from(self.service.clone()), &[&slice], self.kuryr_lb.as_ref(), &self.view())
    }

    /// Returns the frontends as `kuryrctl explain` shows them.
    fn table(&self) -> String {
        super::table::describe(self.plan().frontends.into_iter().map(|(key, frontend)| (key, frontend.backends)))
    }
}
