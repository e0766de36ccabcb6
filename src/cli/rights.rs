//! Asks the cloud what Kuryr's user may do, for `doctor` and `bootstrap`.
//!
//! No call of OpenStack's answers that. But Neutron applies its policy before it looks for the resources that a request
//! names. A request that names one that does not exist is therefore refused with 403 or 404, and creates nothing.

use std::sync::Arc;

use reqwest::StatusCode;
use serde_json::{Value, json};

use crate::api::Id;
use crate::api::neutron::{Collection, Port, ROUTER_INTERFACE_OWNERS, Subnet, Trunk};
use crate::api::qos::QosPolicy;
use crate::clients::openstack::{Error, Neutron, Octavia, Session};
use crate::shared::plan::rights::Right;

const NO_SUCH_ID: &str = "00000000-0000-4000-8000-000000000000";
const TRIAL: &str = "kuryrctl-trial";

/// `subnet` is the one that the right is about. Its network's owner has more rights there than others do.
pub async fn has_right(session: &Arc<Session>, right: Right, subnet: Option<&Subnet>) -> Result<bool, Error> {
    let neutron = Neutron::new(session.clone());
    let may_create_port = async |field: &str, value: Value| {
        let network = subnet.map_or(NO_SUCH_ID, |subnet| subnet.network_id.as_str());
        let fields = json!({"name": TRIAL, "network_id": network, "security_groups": [NO_SUCH_ID], field: value});
        passes_policy(&neutron, neutron.create::<Port>(fields).await.map(|port| (port.id.clone(), port))).await
    };
    let address = subnet.and_then(|subnet| subnet.cidr.hosts().nth(1));
    match right {
        Right::BindPorts => {
            Ok(may_create_port("binding:host_id", json!(TRIAL)).await? && sees_bindings(&neutron, subnet).await?)
        }
        Right::AllowAddressPairs => may_create_port("allowed_address_pairs", json!([{"ip_address": address}])).await,
        Right::ChooseAddresses => may_create_port("fixed_ips", json!([{"ip_address": address}])).await,
        Right::CreateTrunks => {
            let made = neutron.create::<Trunk>(json!({"port_id": NO_SUCH_ID})).await;
            passes_policy(&neutron, made.map(|trunk| (trunk.id.clone(), trunk))).await
        }
        // A QoS policy names nothing else, so a user who has this right does create one for a moment. An
        // administrator is spared that.
        Right::CreateQosPolicies => {
            if session.account().auth_token().await?.bearer.role_names().contains(&"admin") {
                return Ok(true);
            }
            let made = neutron.create_qos_policy(TRIAL, "", None).await;
            passes_policy::<QosPolicy>(&neutron, made.map(|policy| (policy.identity.id.clone(), policy))).await
        }
        Right::UseOctavia => match Octavia::new(session.clone()).providers().await {
            Err(error) if error.has_status(StatusCode::FORBIDDEN) => Ok(false),
            listed => listed.map(|_| true),
        },
    }
}

async fn passes_policy<T: Collection>(neutron: &Neutron, outcome: Result<(Id, T), Error>) -> Result<bool, Error> {
    match outcome {
        Ok((id, _)) => neutron.delete::<T>(&id).await.map(|()| true),
        Err(error) if error.has_status(StatusCode::FORBIDDEN) => Ok(false),
        // The quota and the form of the request are checked before the policy, so those errors say nothing about it.
        Err(error) if ["OverQuota", "HTTPBadRequest", "HTTPNotFound"].iter().any(|it| error.is_kind(it)) => Err(error),
        Err(error) if error.is_lasting_refusal() => Ok(true),
        Err(error) => Err(error),
    }
}

/// The controller must also read the binding, which a policy may hide. A router's interface serves as the example.
async fn sees_bindings(neutron: &Neutron, subnet: Option<&Subnet>) -> Result<bool, Error> {
    let Some(subnet) = subnet else { return Ok(true) };
    let owners = ROUTER_INTERFACE_OWNERS.map(|owner| ("device_owner", owner));
    let ports: Vec<Port> = neutron.list(&[&owners[..], &[("network_id", subnet.network_id.as_str())]].concat()).await?;
    Ok(ports.iter().all(|port| !port.vif_type.is_empty()))
}
