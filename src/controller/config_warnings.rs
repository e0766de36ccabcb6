//! Logs warnings about settings that are wrong, but not so wrong that the controller must stop. It runs once each time
//! this controller becomes the leader.

use tracing::{debug, warn};

use crate::api::neutron::{Network, Router};
use crate::clients::openstack::Error;
use crate::config::Problem;
use crate::features::node_network::plan::port::range_not_admitted;
use crate::shared::context::Context;
use crate::shared::topology::plan::resources;

pub async fn warn_about_settings(context: &Context) {
    warn_about_security_groups(context).await;
    let pods = &context.settings.pods;
    let services = &context.settings.services;
    let log = |finding: Result<Option<Problem>, Error>| match finding {
        Ok(None) => {}
        Ok(Some(problem)) | Err(Error::Config(problem)) => warn!("{problem}"),
        Err(error) => warn!("A setting could not be checked. {error}"),
    };
    log(Ok(context
        .topology
        .defaults()
        .shared
        .as_ref()
        .and_then(|network| resources::check_mtu(&pods.mtu_limit, network))));
    if let Some(reference) = &pods.router.value {
        log(context.topology.find::<Router>(reference, &pods.router.place).await.map(|_| None));
    }
    if let Some(reference) = &services.external_network.value {
        let place = &services.external_network.place;
        log(context
            .topology
            .find::<Network>(reference, place)
            .await
            .map(|network| resources::check_external(&network, place)));
    }
    let ranges = context.clients.kubernetes.service_ranges().await;
    let ranges = ranges.inspect_err(|error| debug!("The Service range is unknown. {error}")).unwrap_or_default();
    for reference in &services.subnets.value {
        let place = &services.subnets.place;
        log(context
            .topology
            .find(reference, place)
            .await
            .map(|subnet| resources::check_service_range(&subnet, &ranges, place)));
    }
}

/// Warns if the pods' security groups block kubelet's probes, or the pods that are in other security groups.
async fn warn_about_security_groups(context: &Context) {
    let settings = &context.settings;
    let defaults = context.topology.defaults();
    let (ranges, effect) = match () {
        () if settings.enforce_policies => {
            (defaults.pod_ranges(), "probes, and calls from pods that a policy selects,")
        }
        () if settings.services.connect_nodes => {
            (defaults.shared_subnets().iter().map(|subnet| subnet.cidr).collect(), "kubelet's probes and NodePorts")
        }
        () => return,
    };
    if let Ok(rules) = context.clients.neutron.list_any("security_group_id", &defaults.security_groups).await
        && let Some(cidr) = range_not_admitted(&ranges, &rules)
    {
        let cause = format!("no rule of these groups admits {cidr}, so {effect} fail");
        let remedy = format!("Add one with `openstack security group rule create --remote-ip {cidr} --protocol any`");
        warn!("{}", settings.pods.security_groups.place.problem(cause, remedy));
    }
}
