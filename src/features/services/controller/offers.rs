//! Looks up the external network and the subnets that a Service's annotations name. `kuryrctl` does so too.

use crate::api::neutron::Network;
use crate::clients::openstack::{Error, Neutron};
use crate::features::services::plan::floating_source::{FloatingSource, Offer};
use crate::shared::floating_ip::plan::ExternalNetwork;
use crate::shared::plan::grants::NamespaceGrants;

pub async fn fetch_offer(
    neutron: &Neutron,
    source: &FloatingSource,
    default: Option<&ExternalNetwork>,
    granted: NamespaceGrants<'_>,
) -> Result<Offer, Error> {
    let Some(id) = source.network.as_ref().or(default.map(|it| &it.network)) else { return Ok(Offer::default()) };
    let network = neutron.list_any::<Network>("id", &[id]).await?.into_iter().find(|it| it.identity.id == *id);
    let same_name = match network.as_ref().and_then(|network| granted.matching_name(&network.identity)) {
        Some(name) => neutron.find(name).await?,
        None => Vec::new(),
    };
    Ok(Offer { network, subnets: neutron.list_any("network_id", &[id]).await?, same_name })
}
