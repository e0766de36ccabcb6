//! Gives a node's port its allowed address pairs. Only a refusal shows the limits of a cloud, so one that Neutron has
//! sent for any node is remembered for all.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::Duration;

use ipnet::IpNet;
use serde_json::json;
use tokio::time::Instant;

use super::NodeNetwork;
use crate::api::findings::listed;
use crate::api::kuryr_node::KuryrNode;
use crate::api::neutron::{METADATA_OWNER, Port};
use crate::api::{Id, Object};
use crate::clients::openstack::Error;
use crate::features::node_network::plan::pairs::{Limits, Pairs, Sources, max_pairs_in, plan};
use crate::runtime::lock;

/// After this time the whole ranges are tried again, because the cloud may have been mended.
const LIMITS_LIFETIME: Duration = Duration::from_secs(3600);
const CLIENT_HIDDEN: &str = "ClientHidden";

#[derive(Default)]
pub struct KnownLimits(Mutex<Option<(Limits, Instant)>>);

impl KnownLimits {
    fn get(&self) -> Limits {
        let known = lock(&self.0).clone().filter(|(_, since)| since.elapsed() < LIMITS_LIFETIME);
        known.map(|(limits, _)| limits).unwrap_or_default()
    }
}

impl NodeNetwork<'_> {
    /// Enables the port, puts it in `group`, and allows as much of `sources` as Neutron accepts. The node gets an Event
    /// about the rest.
    pub(super) async fn update_node_port(
        &self,
        node: &KuryrNode,
        port: &Port,
        group: &Id,
        mut sources: Sources,
    ) -> Result<Pairs, Error> {
        let mut limits = self.pair_limits.get();
        loop {
            let pairs = plan(&sources, &limits);
            let error = match self.write_pairs(port, group, &pairs.allowed).await {
                Ok(()) => {
                    self.report_losses(node, &pairs, &limits);
                    return Ok(pairs);
                }
                Err(error) if error.is_lasting_refusal() => error,
                Err(error) => return Err(error),
            };
            if self.learn(&mut limits, &error, &port.network_id).await? {
                *lock(&self.pair_limits.0) = Some((limits.clone(), Instant::now()));
            } else if sources.clients.is_empty() {
                return Err(error);
            } else {
                // A cloud may forbid such wide pairs. Hiding the clients is better than not connecting the node.
                let message = format!("Pods do not see the clients of hostPorts and NodePorts on this node. {error}");
                self.clients.events.warn(node.reference(), CLIENT_HIDDEN, message, error.request_id());
                sources.clients.clear();
            }
        }
    }

    async fn write_pairs(&self, port: &Port, group: &Id, ranges: &BTreeSet<IpNet>) -> Result<(), Error> {
        let present = BTreeSet::from_iter(port.allowed_address_pairs.iter().map(|pair| pair.ip_address.clone()));
        let has_pairs = present == ranges.iter().map(ToString::to_string).collect();
        if !has_pairs || !port.admin_state_up || port.security_groups != [group.clone()] {
            let pairs: Vec<_> = ranges.iter().map(|range| json!({"ip_address": range})).collect();
            let changes = json!({"allowed_address_pairs": pairs, "security_groups": [group], "admin_state_up": true});
            self.clients.neutron.update_port(&port.id, changes).await?;
        }
        Ok(())
    }

    /// Adds what the error shows to `limits`, and returns whether that is news.
    async fn learn(&self, limits: &mut Limits, error: &Error, network: &Id) -> Result<bool, Error> {
        let before = limits.clone();
        let message = error.refusal().map_or("", |refusal| &refusal.message);
        if error.is_kind("AllowedAddressPairExhausted") {
            limits.max_pairs = max_pairs_in(message);
        } else if message.contains(METADATA_OWNER) {
            let filters = [("network_id", network.as_str()), ("device_owner", METADATA_OWNER)];
            let ports: Vec<Port> = self.clients.neutron.list(&filters).await?;
            limits.metadata = ports.iter().flat_map(Port::addresses).collect();
        }
        Ok(*limits != before)
    }

    fn report_losses(&self, node: &KuryrNode, pairs: &Pairs, limits: &Limits) {
        let raise = format!("have max_allowed_address_pair raised to {} in neutron.conf", pairs.needed);
        let remedy = match &limits.metadata[..] {
            [] => format!("The port has too few address pairs, so {raise}."),
            addresses => format!(
                "This release of Neutron refuses an address pair that contains its metadata port ({}). Have it \
                 upgraded to 25.2.2, 26.0.3, 27.0.2 or later, or {raise}.",
                listed(addresses)
            ),
        };
        let warn = |reason, loss: &str, ranges: &[IpNet]| {
            if !ranges.is_empty() {
                let message = format!("{loss} {}. {remedy}", listed(ranges));
                self.clients.events.warn(node.reference(), reason, message, None);
            }
        };
        let through_kube_proxy =
            "If a Service has an OVN load balancer, this node's pods cannot call through kube-proxy its backends in";
        warn("AddressPairRefused", through_kube_proxy, &pairs.lost_pods);
        let of_node_ports = "Behind this node's hostPorts and NodePorts, pods do not see the addresses of clients in";
        warn(CLIENT_HIDDEN, of_node_ports, &pairs.hidden_clients);
    }
}
