//! Defines the notices that tell a user where a policy allows less than it says, and finds the paths that hide clients.

use super::frontends::{Backend, Frontends};
use super::index::Index;
use super::{Environment, Proxy};
use crate::api::network_policy::{NetworkPolicy, Peer};
use crate::api::notices::Notices;
use crate::api::pod::PortMapping;

/// The reasons of the Events that carry the notices.
pub const NOT_IN_FULL: &str = "PolicyNotInFull";
pub const SERVICE_PARTLY_ALLOWED: &str = "ServicePartlyAllowed";
pub const CLIENT_HIDDEN: &str = "ClientHidden";

/// Adds a notice for each path that hides the client's address. The policy's peers cannot be recognised on such a path,
/// so they are refused.
pub fn add_hidden_client_notices<'a>(
    policy: &'a NetworkPolicy,
    index: &Index<'a>,
    frontends: &Frontends<'a, '_>,
    environment: &Environment,
    notices: &mut Notices,
) {
    let is_anybody = |peer: &Peer| matches!(peer, Peer::Any) || matches!(peer, Peer::Block(it) if it.is_everything());
    if policy.ingress_rules().iter().all(|rule| rule.peers.iter().any(is_anybody)) {
        return;
    }
    let restricts_clients = |backend: &Backend<'_>| {
        let mut peers =
            policy.ingress_rules().iter().filter(|rule| backend.listens_on(rule)).flat_map(|it| &it.peers).peekable();
        backend.pod.is_some_and(|pod| pod.namespace() == policy.namespace() && policy.selector.matches(&pod.labels))
            && peers.peek().is_some()
            && !peers.any(is_anybody)
    };
    let mut add_notice = |path: String| {
        let text = format!("{path} hides the client, so only a rule without `from` admits calls that come that way.");
        notices.add(CLIENT_HIDDEN, text);
    };
    for frontend in
        frontends.with_backends_in([policy.namespace()]).filter(|it| it.backends.iter().any(restricts_clients))
    {
        let service = frontend.service.key();
        let spec = &frontend.service.spec;
        if environment.has_kube_proxy {
            add_notice(format!("For Service {service}, kube-proxy"));
        } else if matches!(environment.proxy, Some(Proxy::Unknown)) {
            add_notice(format!("For Service {service}, Amphora with member_mode = L2"));
        } else if environment.shows_clients && frontend.service.keeps_client_address() {
            continue;
        // A Service of type LoadBalancer also has NodePorts, but its clients come through the load balancer.
        } else if frontend.port.node_port.is_some() && !frontend.service.is_load_balancer() {
            add_notice(format!("The NodePort of Service {service}"));
        } else if !spec.external_ips.is_empty() {
            add_notice(format!("A node that serves an external IP of Service {service}"));
        }
    }
    for pod in index.selected_by(policy).filter(|_| !environment.shows_clients) {
        let backend = |port: &PortMapping| Backend::of_pod(pod, None, port.protocol, port.container_port, index);
        if pod.spec.host_ports.iter().map(backend).any(|backend| restricts_clients(&backend)) {
            return add_notice("A hostPort".into());
        }
    }
}
