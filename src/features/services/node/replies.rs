//! Prepares a pod to see the addresses of the clients that the node forwards to it.
//!
//! The pod would send its replies to such a client to Neutron's router, which knows nothing of the node's translation.
//! So the pod gets an nftables table and a routing rule that send them back to the node.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use tracing::warn;

use crate::api::Mac;
use crate::api::attachment::{Attachment, AttachmentKey};
use crate::api::kuryr_node::NodeInterface;
use crate::api::neutron::Family;
use crate::api::service::Protocol;
use crate::api::vif::Route;
use crate::cni;
use crate::datapath::Doing;
use crate::datapath::links::Links;
use crate::datapath::netns::on_throwaway_thread;
use crate::datapath::nft::ManagedTable;
use crate::features::node_network::plan::{REPLY_MARK, REPLY_TABLE};
use crate::features::services::plan::proxy::nftables::{POD_TABLE, pod_table};
use crate::shared::node::NodeContext;

/// For each sandbox that we have tried to prepare: the MAC address of the node's port then, and whether it worked.
#[derive(Default)]
pub struct PreparedPods(HashMap<AttachmentKey, (Mac, bool)>);

impl PreparedPods {
    /// Prepares the pods behind these ports, and returns the ports of those that are ready. The others go on seeing the
    /// node's forwarding address.
    pub async fn prepare(
        &mut self,
        context: &NodeContext,
        interface: &NodeInterface,
        ports: BTreeSet<(SocketAddr, Protocol)>,
    ) -> Vec<(SocketAddr, Protocol)> {
        let known = std::mem::take(&mut self.0);
        let wanted = BTreeSet::from_iter(ports.iter().map(|(backend, _)| backend.ip()));
        let mut ready = BTreeSet::new();
        for attachment in if wanted.is_empty() { Vec::new() } else { context.attachments.all() } {
            if !addresses(&attachment).any(|address| wanted.contains(&address)) || !can_prepare(context, &attachment) {
                continue;
            }
            let is_ready = match known.get(&attachment.key) {
                Some((mac, is_ready)) if *mac == interface.mac => *is_ready,
                _ => {
                    let object = &attachment.pod;
                    let outcome = route_replies(context, &attachment, interface).await;
                    outcome
                        .inspect_err(
                            |error| warn!(%object, "Pod {object} does not see its clients' addresses. {error}."),
                        )
                        .is_ok()
                }
            };
            ready.extend(addresses(&attachment).filter(|_| is_ready));
            self.0.insert(attachment.key, (interface.mac, is_ready));
        }
        ports.into_iter().filter(|(backend, _)| ready.contains(&backend.ip())).collect()
    }
}

fn addresses(attachment: &Attachment) -> impl Iterator<Item = IpAddr> {
    attachment.wiring.addresses.iter().map(|it| it.address.addr())
}

/// A pod with a network stack of its own would ignore the rule, and security groups that a pod has chosen may admit
/// only the node.
fn can_prepare(context: &NodeContext, attachment: &Attachment) -> bool {
    let (bypass, has_usual_groups) = match context.kuryr_port_of(attachment) {
        Some(kuryr_port) => (kuryr_port.spec.hook_bypass, kuryr_port.pod_options().class.groups.is_none()),
        None => (attachment.hook_bypass, attachment.chosen_by_node),
    };
    has_usual_groups
        && bypass.is_none_or(|bypass| !bypass.udp)
        && attachment.complete
        && attachment.takes_service_routes()
}

async fn route_replies(
    context: &NodeContext,
    attachment: &Attachment,
    interface: &NodeInterface,
) -> Result<(), cni::Error> {
    let netns = context.open_netns(&attachment.netns)?;
    let name = attachment.interface().to_owned();
    let gateways = addresses(attachment).filter_map(|address| Some(interface.subnet_for(address)?.address));
    let routes =
        Vec::from_iter(gateways.map(|hop| Route { destination: Family::of(hop).all_addresses(), gateway: Some(hop) }));
    let mut table = ManagedTable::new(POD_TABLE);
    table.set(pod_table(interface.mac));
    let work = on_throwaway_thread(async move |thread| {
        thread.enter(&netns)?;
        let pod = Links::open(&thread)?;
        pod.set_own_routes(&pod.require(&name).await?, REPLY_TABLE, &routes, None).await.doing("route replies")?;
        for route in &routes {
            pod.route_marked(route.destination.addr().is_ipv4(), REPLY_MARK, REPLY_TABLE)
                .await
                .doing("add a routing rule")?;
        }
        table.apply().await.map(drop)
    });
    Ok(work.await?)
}
