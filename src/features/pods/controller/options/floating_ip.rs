//! Allocates, attaches and releases a pod's floating IP.

use tracing::info;

use super::PodOptions;
use crate::api::Id;
use crate::api::kuryr_port::KuryrPort;
use crate::api::neutron::{FloatingIp, Port};
use crate::api::pod_options::PodFloatingIp;
use crate::clients::openstack::Error;
use crate::features::pods::controller::error::PodError;
use crate::features::pods::plan::options::floating_ip::{
    FloatingIpSource, borrowed_floating_ip, existing_floating_ip, require_free, split_surplus, status_entry,
};
use crate::features::pods::plan::options::{OptionError, ResolvedOptions};
use crate::shared::floating_ip::controller::{NewFloatingIp, allocate, detach_floating_ip, tag_if_ours};

impl PodOptions<'_> {
    /// Attaches the requested floating IP to the port. Any other that Kuryr allocated for the same owner is deleted,
    /// because an ordinal's previous pod may have asked for a different one.
    pub async fn ensure_floating_ip(
        &self,
        kuryr_port: &KuryrPort,
        resolved: &ResolvedOptions,
        port: &Port,
    ) -> Result<Option<PodFloatingIp>, PodError> {
        let neutron = &self.clients.neutron;
        let pod_options = kuryr_port.pod_options();
        let allocated = self.prune_floating_ips(kuryr_port, &[&port.id], pod_options.floating_network.as_ref()).await?;
        let address = port.addresses().find(|address| address.is_ipv4());
        let mark = self.clients.mark(kuryr_port.primary_owner());
        let ip = match (&resolved.floating, allocated) {
            (None, _) => return Ok(None),
            _ if address.is_none() => {
                return Err(OptionError::NoFloatingIp("it has no IPv4 address. Choose another subnet".into()).into());
            }
            (Some(FloatingIpSource::Existing(own)), _) => {
                existing_floating_ip(&neutron.list_any("id", &[&own.id]).await?, own.address)?.clone()
            }
            (Some(FloatingIpSource::New(_)), Some(allocated)) => allocated,
            (Some(FloatingIpSource::New(network)), None) => {
                let wanted = NewFloatingIp {
                    network,
                    subnet: None,
                    port: Some(&port.id),
                    fixed_address: address,
                    project: resolved.class.project.as_ref(),
                    mark: &mark,
                };
                allocate(neutron, &wanted).await.map_err(floating_ip_error)?
            }
        };
        require_free(&ip, &port.id)?;
        if ip.port_id.is_none() {
            neutron.attach_floating_ip_if_unchanged(&ip, &port.id, address).await.map_err(floating_ip_error)?;
        }
        tag_if_ours(neutron, &ip, &mark, &self.settings.pods.resource_tags).await?;
        let object = kuryr_port.key();
        info!(%object, "Pod {object} has the floating IP {}", ip.floating_ip_address);
        Ok(Some(status_entry(&ip)))
    }

    /// Detaches the user's floating IP. Deletes one that Kuryr allocated, unless it `stays` with a StatefulSet's
    /// ordinal.
    pub(super) async fn release_floating_ip(
        &self,
        kuryr_port: &KuryrPort,
        ports: &[&Id],
        stays: bool,
    ) -> Result<(), PodError> {
        if let Some(own) = borrowed_floating_ip(kuryr_port.pod_options()) {
            detach_floating_ip(&self.clients.neutron, own, ports).await?;
        }
        if !stays {
            self.prune_floating_ips(kuryr_port, ports, None).await?;
        }
        Ok(())
    }

    /// Deletes the floating IPs that Kuryr allocated for the pod, except for one from `network`, which it returns.
    async fn prune_floating_ips(
        &self,
        kuryr_port: &KuryrPort,
        ports: &[&Id],
        network: Option<&Id>,
    ) -> Result<Option<FloatingIp>, PodError> {
        let neutron = &self.clients.neutron;
        let object = kuryr_port.key();
        let pod_options = kuryr_port.pod_options();
        if pod_options.floating_network.is_none() && !pod_options.lasting {
            return Ok(None);
        }
        let mark = self.clients.mark(kuryr_port.primary_owner());
        let mut marked: Vec<FloatingIp> = neutron.list_if_supported(&[("description", &mark.to_string())]).await?;
        marked.retain(|ip| ip.mark().as_ref() == Some(&mark));
        let (kept, surplus) = split_surplus(&marked, ports, network);
        for ip in surplus {
            neutron.delete::<FloatingIp>(&ip.id).await?;
            info!(%object, "Deleted floating IP {} of pod {object}", ip.floating_ip_address);
        }
        Ok(kept.cloned())
    }
}

/// Adds a remedy that fits floating IPs. The default remedies are about ports, and would mislead.
fn floating_ip_error(error: Error) -> PodError {
    let remedy = match error.refusal().filter(|_| !error.is_outage()).map(|refusal| &*refusal.kind) {
        None => return error.into(),
        Some("OverQuota") => "Raise the project's quota with `openstack quota set --floating-ips`",
        Some("ExternalGatewayForFloatingIPNotFound") => "Add the pod's subnet to a router with a gateway there",
        Some("IpAddressGenerationFailure") => "Free an address of the external network",
        Some(_) => "The call is retried",
    };
    OptionError::NoFloatingIp(format!("{error} {remedy}")).into()
}
