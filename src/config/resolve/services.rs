//! Reads how Services and Ingresses are served, and whether the nodes join the pod network.

use super::network;
use crate::api::service::Protocol;
use crate::config::options::network::neutron_defaults;
use crate::config::options::{ingress, kubernetes, octavia as opt};
use crate::config::reader::Reader;
use crate::config::{Balancers, Ingress, InvalidValue, Pods, Services, value};

/// In the Python Kuryr, this value means that no particular provider is chosen.
const ANY_PROVIDER: &str = "default";

pub fn services(reader: &mut Reader, enabled: bool, pods: &Pods) -> Services {
    let mut timeout = |opt| Some(reader.number(opt).value).filter(|milliseconds| *milliseconds > 0);
    let balancers = Balancers {
        client_timeout: timeout(opt::CLIENT_TIMEOUT),
        member_timeout: timeout(opt::MEMBER_TIMEOUT),
        for_all_services: reader.switch(opt::FOR_ALL_SERVICES),
        provider: reader.text(kubernetes::PROVIDER).map(|name| name.filter(|name| name != ANY_PROVIDER)),
        algorithm: reader.choice(opt::ALGORITHM),
        members_on_own_subnet: reader.choice(opt::MEMBER_MODE).value == Some("L2"),
        nodes_as_members: reader.switch(opt::NODES_AS_MEMBERS),
        cloud_provider_cluster: reader.text(opt::CLOUD_PROVIDER_CLUSTER).value,
        require_class: reader.switch(opt::REQUIRE_CLASS),
        activation_timeout: reader.seconds(neutron_defaults::BALANCER_TIMEOUT),
    };
    let host_ports =
        reader.optional(kubernetes::HOST_PORTS, |text| value::list(text).iter().map(|it| port(it)).collect());
    Services {
        enabled,
        socket_hooks: reader.switch(kubernetes::SOCKET_HOOKS),
        extra_host_ports: host_ports.value.unwrap_or_default(),
        subnets: network::subnets(reader, neutron_defaults::SERVICE_SUBNET),
        external_network: reader.text(neutron_defaults::EXTERNAL_NETWORK),
        external_subnet: reader.text(neutron_defaults::EXTERNAL_SUBNET),
        connect_nodes: connects_nodes(reader, pods),
        kube_proxy: reader.optional(kubernetes::USE_KUBE_PROXY, value::switch).value,
        balancers,
    }
}

fn port(item: &str) -> Result<(Protocol, u16), InvalidValue> {
    let (number, name) = item.split_once('/').unwrap_or((item, "tcp"));
    let protocol = [Protocol::Tcp, Protocol::Udp].into_iter().find(|it| it.name().eq_ignore_ascii_case(name.trim()));
    protocol.zip(number.trim().parse().ok().filter(|number| *number > 0)).ok_or_else(|| {
        InvalidValue::new("an item is no TCP or UDP port", "Write it like 9100 or 53/udp, and put commas between items")
    })
}

/// The Python Kuryr needs no `pod_subnet` if namespaces have their own networks. Such a file must keep working, so in
/// that case `connect_nodes` is off unless it is set.
fn connects_nodes(reader: &mut Reader, pods: &Pods) -> bool {
    let has_no_subnet = pods.per_namespace && pods.subnets.value.is_empty();
    (!has_no_subnet || reader.store.is_set(kubernetes::CONNECT_NODES)) && reader.switch(kubernetes::CONNECT_NODES)
}

pub fn ingress(reader: &mut Reader, enabled: bool) -> Ingress {
    let no_id = |_| InvalidValue::new("the value is no id", "Take one from `openstack loadbalancer list`");
    let balancer = reader.optional(ingress::BALANCER, |text| text.parse().map_err(no_id));
    if balancer.value.is_some() && !enabled {
        reader.warn(
            &balancer.place,
            "has no effect, since Ingresses are not served",
            "Add ingress to enabled_handlers",
        );
    }
    Ingress {
        enabled,
        provider: reader.text(ingress::PROVIDER).value,
        subnet: reader.text(ingress::SUBNET),
        main_class: reader.text(ingress::MAIN_CLASS).value,
        balancer: balancer.value,
    }
}
