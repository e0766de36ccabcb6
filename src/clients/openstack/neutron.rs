//! The calls that we make to Neutron.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::http::Reply;
use super::session::{Call, NEUTRON};
use super::{Error, Session};
use crate::api::Id;
use crate::api::neutron::{
    Capacity, Collection, FloatingIp, Named, NewPort, Port, ROUTER_INTERFACE_OWNERS, Rule, SecurityGroupRule, Subnet,
    SubnetCapacity,
};
use crate::api::pod_network::{NeutronDefaults, PodNetwork};
use crate::runtime::KeyedMutex;

/// This keeps a URL under the 8 KiB that common proxies accept.
const IDS_PER_CALL: usize = 100;
const STATEFUL_EXTENSION: &str = "stateful-security-group";
/// A cloud can gain an extension by an upgrade, so its absence is believed only for this long.
const MISSING_EXTENSION_LIFETIME: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub struct Neutron {
    pub(super) session: Arc<Session>,
    /// Serializes the calls that allocate from a subnet pool or change a router, because concurrent ones make each
    /// other fail.
    topology_lock: Arc<Mutex<()>>,
    /// Serializes the calls that change one parent port's trunk or allowed address pairs, for the same reason.
    pub parent_locks: Arc<KeyedMutex<Id>>,
    /// The parent ports that Neutron has refused to change, because of the MAC address of one of their pairs.
    pub blocked_parents: Arc<std::sync::Mutex<BTreeSet<Id>>>,
    /// One lock for each QoS policy's mark, so that pods with the same limits create the policy only once.
    pub(super) qos_policy_locks: Arc<KeyedMutex<String>>,
    known_extensions: Arc<Mutex<KnownExtensions>>,
}

#[derive(Default)]
struct KnownExtensions {
    aliases: BTreeSet<String>,
    read_at: Option<Instant>,
}

#[derive(Deserialize)]
struct OnePort {
    port: Port,
}

impl Neutron {
    pub fn new(session: Arc<Session>) -> Self {
        let (topology_lock, parent_locks, blocked_parents, qos_policy_locks, known_extensions) = Default::default();
        Self { session, topology_lock, parent_locks, blocked_parents, qos_policy_locks, known_extensions }
    }

    /// Reads all pages. A filter that is repeated matches any of its values.
    pub async fn list<T: Collection>(&self, filters: &[(&str, &str)]) -> Result<Vec<T>, Error> {
        self.session.list(&NEUTRON, T::PARENT, filters).await
    }

    /// Lists the resources whose `field` is one of `ids`. If `ids` is empty, no call is made.
    pub async fn list_any<T: Collection>(&self, field: &str, ids: &[impl AsRef<str>]) -> Result<Vec<T>, Error> {
        let mut all = Vec::new();
        for chunk in ids.chunks(IDS_PER_CALL) {
            all.extend(self.list(&chunk.iter().map(|id| (field, id.as_ref())).collect::<Vec<_>>()).await?);
        }
        Ok(all)
    }

    /// Lists a kind of resource that an extension provides. The list is empty if the cloud lacks the extension.
    pub async fn list_if_supported<T: Collection>(&self, filters: &[(&str, &str)]) -> Result<Vec<T>, Error> {
        match self.list(filters).await {
            Err(error) if error.is_not_found() => Ok(Vec::new()),
            listed => listed,
        }
    }

    /// Returns the resource with that id, or else all resources with that name.
    pub async fn find<T: Named>(&self, reference: &str) -> Result<Vec<T>, Error> {
        let is_uuid = reference.len() == 36 && reference.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
        let by_id = if is_uuid { self.list(&[("id", &reference.to_ascii_lowercase())]).await? } else { Vec::new() };
        if by_id.is_empty() { self.list(&[("name", reference)]).await } else { Ok(by_id) }
    }

    pub async fn port(&self, id: &Id) -> Result<Option<Port>, Error> {
        Ok(self.list_any("id", &[id]).await?.pop())
    }

    pub async fn create_port(&self, port: &NewPort) -> Result<Port, Error> {
        self.create(json!(port)).await
    }

    /// If Neutron refuses the request, it creates no port, but an old release may lose addresses. After any other
    /// error, some of the ports may exist.
    pub async fn create_ports(&self, ports: &[NewPort]) -> Result<Vec<Port>, Error> {
        #[derive(Deserialize)]
        struct Made {
            ports: Vec<Port>,
        }
        Ok(self.write(Method::POST, &["ports"], Some(json!({"ports": ports}))).await?.json::<Made>()?.ports)
    }

    pub async fn name_port(&self, id: &Id, name: &str, device_id: &str) -> Result<(), Error> {
        let body = json!({"port": {"name": name, "device_id": device_id}});
        self.write(Method::PUT, &["ports", id.as_str()], Some(body)).await.map(drop)
    }

    /// Returns the total and free addresses of each of the network's pod subnets.
    pub async fn ip_availability(&self, network: &PodNetwork) -> Result<Vec<SubnetCapacity>, Error> {
        let mut all = self.ip_availability_of(&network.id).await?;
        all.retain(|found| network.subnets.iter().any(|subnet| subnet.id == found.id));
        Ok(all)
    }

    /// Returns the total and free addresses of all subnets of the network.
    pub async fn ip_availability_of(&self, network: &Id) -> Result<Vec<SubnetCapacity>, Error> {
        let reply = self.read(&["network-ip-availabilities", network.as_str()]).await?;
        Ok(subnet_capacities(&reply["network_ip_availability"]).collect())
    }

    /// Returns the total and free addresses of the pod subnets, and of the namespaces' own subnets in the pods'
    /// project.
    pub async fn ip_availabilities(&self, defaults: &NeutronDefaults) -> Result<Vec<SubnetCapacity>, Error> {
        if let Some(network) = defaults.default_network() {
            return self.ip_availability(network).await;
        }
        let path = &["network-ip-availabilities"];
        let ranges = defaults.pod_ranges();
        let query = Vec::from_iter(defaults.project.as_ref().map(|id| ("project_id", id.as_str())));
        let call = Call::get(path, &query);
        let reply: Value = self.session.call(&NEUTRON, call).await?.json()?;
        let all = reply["network_ip_availabilities"].as_array().into_iter().flatten().flat_map(subnet_capacities);
        Ok(all.filter(|subnet| ranges.iter().any(|range| range.contains(&subnet.cidr))).collect())
    }

    /// Returns the limit and the remaining quota of each resource that has a limit, keyed by Neutron's name for it,
    /// such as `port`.
    pub async fn quotas(&self, project: Option<&Id>) -> Result<BTreeMap<String, Capacity>, Error> {
        let Some(project) = project else { return Ok(BTreeMap::new()) };
        let reply = self.read(&["quotas", project.as_str(), "details"]).await?;
        let each = reply["quota"].as_object().into_iter().flatten();
        Ok(each.filter_map(|(name, it)| Some((name.clone(), parse_capacity(&it["limit"], &it["used"])?))).collect())
    }

    /// Returns the project's quota limits, and then the cloud's default limits.
    pub async fn quota_limits(&self, project: &Id) -> Result<[Value; 2], Error> {
        let own = ["quotas", project.as_str()];
        let default = ["quotas", project.as_str(), "default"];
        let replies = tokio::try_join!(self.read(&own), self.read(&default))?;
        Ok(<[Value; 2]>::from(replies).map(|reply| reply["quota"].clone()))
    }

    pub async fn set_quota_limits(&self, project: &Id, limits: Value) -> Result<(), Error> {
        self.write(Method::PUT, &["quotas", project.as_str()], Some(json!({"quota": limits}))).await.map(drop)
    }

    /// Returns the aliases of Neutron's extensions.
    pub async fn extensions(&self) -> Result<BTreeSet<String>, Error> {
        let reply = self.read(&["extensions"]).await?;
        let each = reply["extensions"].as_array().into_iter().flatten();
        Ok(each.filter_map(|extension| extension["alias"].as_str().map(Into::into)).collect())
    }

    /// Answers from memory where it can.
    pub async fn has_extension(&self, alias: &str) -> Result<bool, Error> {
        let mut known = self.known_extensions.lock().await;
        if !known.aliases.contains(alias) && known.read_at.is_none_or(|at| at.elapsed() > MISSING_EXTENSION_LIFETIME) {
            *known = KnownExtensions { aliases: self.extensions().await?, read_at: Some(Instant::now()) };
        }
        Ok(known.aliases.contains(alias))
    }

    pub async fn routers_of(&self, subnet: &Id) -> Result<BTreeSet<Id>, Error> {
        let on_subnet = format!("subnet_id={subnet}");
        let owners = ROUTER_INTERFACE_OWNERS.map(|owner| ("device_owner", owner));
        let ports: Vec<Port> = self.list(&[&owners[..], &[("fixed_ips", &on_subnet)]].concat()).await?;
        Ok(ports.iter().filter_map(|port| port.device_id.parse().ok()).collect())
    }

    pub async fn subnets_on(&self, routers: &[Id]) -> Result<Vec<Subnet>, Error> {
        let ports: Vec<Port> = self.list_any("device_id", routers).await?;
        let interfaces = ports.iter().filter(|port| port.is_router_interface()).flat_map(|port| &port.fixed_ips);
        self.list_any("id", &Vec::from_iter(interfaces.map(|ip| &ip.subnet_id))).await
    }

    pub async fn set_gateway(&self, router: &Id, network: &Id) -> Result<(), Error> {
        let body = json!({"router": {"external_gateway_info": {"network_id": network}}});
        self.write(Method::PUT, &["routers", router.as_str()], Some(body)).await.map(drop)
    }

    async fn read(&self, path: &[&str]) -> Result<Value, Error> {
        self.session.call(&NEUTRON, Call::get(path, &[])).await?.json()
    }

    /// An empty `host` unbinds the port.
    pub async fn bind_port(&self, id: &Id, host: &str) -> Result<Port, Error> {
        self.update_port(id, json!({"binding:host_id": host})).await
    }

    pub async fn update_port(&self, id: &Id, changes: Value) -> Result<Port, Error> {
        self.update_port_at(id, None, changes).await
    }

    /// If `revision` is given, the update fails if somebody else has changed the port since that revision.
    pub async fn update_port_at(&self, id: &Id, revision: Option<u64>, changes: Value) -> Result<Port, Error> {
        let path = ["ports", id.as_str()];
        let call = Call { revision, ..Call::write(Method::PUT, &path, Some(json!({"port": changes}))) };
        Ok(self.session.call(&NEUTRON, call).await?.json::<OnePort>()?.port)
    }

    /// Adds the `wanted` tags that are not `present`. This takes a separate call, because most clouds drop or refuse
    /// tags in a create call.
    pub async fn tag<T: Collection>(&self, id: &Id, present: &[String], wanted: &[String]) -> Result<(), Error> {
        if !wanted.iter().all(|tag| present.contains(tag)) {
            let tags: BTreeSet<_> = present.iter().chain(wanted).collect();
            self.write(Method::PUT, &[T::PATH, id.as_str(), "tags"], Some(json!({"tags": tags}))).await?;
        }
        Ok(())
    }

    pub async fn create<T: Collection>(&self, fields: Value) -> Result<T, Error> {
        let key = T::PATH.replace('-', "_");
        let key = key.trim_end_matches('s');
        let reply = self.write(Method::POST, &[T::PATH], Some(json!({key: fields}))).await?;
        T::deserialize(&reply.json::<Value>()?[key]).map_err(|error| reply.unusable(error))
    }

    /// Creates a stateful security group, even where the cloud's default is stateless. Our rules rely on replies being
    /// allowed.
    pub async fn create_security_group<T: Collection>(&self, fields: Value) -> Result<T, Error> {
        self.create(security_group_fields(fields, self.has_extension(STATEFUL_EXTENSION).await?)).await
    }

    /// Creates either all of the rules or none of them. They all go into the security group `group`.
    pub async fn create_rules(
        &self,
        group: &Id,
        project: &str,
        rules: &[Rule],
    ) -> Result<Vec<SecurityGroupRule>, Error> {
        #[derive(Deserialize)]
        struct Made {
            security_group_rules: Vec<SecurityGroupRule>,
        }
        let in_group = |rule: &Rule| {
            let mut fields = json!(rule);
            fields["security_group_id"] = json!(group);
            fields["project_id"] = json!(project);
            fields
        };
        let body = json!({"security_group_rules": Vec::from_iter(rules.iter().map(in_group))});
        Ok(self.write(Method::POST, &[SecurityGroupRule::PATH], Some(body)).await?.json::<Made>()?.security_group_rules)
    }

    pub async fn has_ports_in(&self, group: &Id) -> Result<bool, Error> {
        #[derive(Deserialize)]
        struct Page {
            ports: Vec<IgnoredAny>,
        }
        let query = [("security_groups", group.as_str()), ("fields", "id"), ("limit", "1")];
        let reply = self.session.call(&NEUTRON, Call::get(&["ports"], &query));
        Ok(!reply.await?.json::<Page>()?.ports.is_empty())
    }

    pub async fn update_security_group(&self, id: &Id, name: Option<&str>, description: &str) -> Result<(), Error> {
        let mut body = json!({"security_group": {"description": description}});
        name.iter().for_each(|name| body["security_group"]["name"] = json!(name));
        self.write(Method::PUT, &["security-groups", id.as_str()], Some(body)).await.map(drop)
    }

    pub async fn rename_address_scope(&self, id: &Id, name: &str) -> Result<(), Error> {
        let body = json!({"address_scope": {"name": name}});
        self.write(Method::PUT, &["address-scopes", id.as_str()], Some(body)).await.map(drop)
    }

    pub async fn create_subnet(&self, fields: Value) -> Result<Subnet, Error> {
        let _guard = self.topology_lock.lock().await;
        self.create(fields).await
    }

    pub async fn add_router_interface(&self, router: &Id, subnet: &Id) -> Result<(), Error> {
        let _guard = self.topology_lock.lock().await;
        let path = ["routers", router.as_str(), "add_router_interface"];
        self.write(Method::PUT, &path, Some(json!({"subnet_id": subnet}))).await.map(drop)
    }

    pub async fn remove_router_interface(&self, port: &Port) -> Result<(), Error> {
        let _guard = self.topology_lock.lock().await;
        let path = ["routers", &port.device_id, "remove_router_interface"];
        self.write(Method::PUT, &path, Some(json!({"port_id": port.id}))).await.map(drop)
    }

    /// If `port` is `None`, the floating IP is detached.
    pub async fn attach_floating_ip(&self, id: &Id, port: Option<&Id>) -> Result<(), Error> {
        let body = json!({"floatingip": {"port_id": port}});
        self.write(Method::PUT, &["floatingips", id.as_str()], Some(body)).await.map(drop)
    }

    pub async fn describe_floating_ip(&self, id: &Id, description: &str) -> Result<(), Error> {
        let body = json!({"floatingip": {"description": description}});
        self.write(Method::PUT, &["floatingips", id.as_str()], Some(body)).await.map(drop)
    }

    /// Attaches the floating IP only if it has not changed since it was read. Without that check, Neutron would take it
    /// away from whoever has attached it in the meantime.
    pub async fn attach_floating_ip_if_unchanged(
        &self,
        ip: &FloatingIp,
        port: &Id,
        address: Option<IpAddr>,
    ) -> Result<(), Error> {
        let path = ["floatingips", ip.id.as_str()];
        let body = json!({"floatingip": {"port_id": port, "fixed_ip_address": address}});
        let call = Call { revision: ip.revision_number, ..Call::write(Method::PUT, &path, Some(body)) };
        self.session.call(&NEUTRON, call).await.map(drop)
    }

    /// Succeeds if the resource is already gone.
    pub async fn delete<T: Collection>(&self, id: &Id) -> Result<(), Error> {
        match self.write(Method::DELETE, &[T::PARENT, &[T::PATH, id.as_str()]].concat(), None).await {
            // A 404 from a proxy has no error type, and does not show that the resource is gone.
            Err(error)
                if error.refusal().is_some_and(|it| it.kind.ends_with("NotFound") && it.kind != "HTTPNotFound") =>
            {
                Ok(())
            }
            outcome => outcome.map(drop),
        }
    }

    /// If the port may be nested, the caller must first remove it from its parent port.
    pub async fn delete_port(&self, id: &Id) -> Result<(), Error> {
        match self.delete::<Port>(id).await {
            // Since Neutron 29, a member may not delete a port whose owner begins with `compute:`, but may change that.
            Err(refusal) if refusal.has_status(StatusCode::FORBIDDEN) => {
                let Some(port) = self.port(id).await? else { return Ok(()) };
                let owner = port.owner_for_deletion().ok_or(refusal)?;
                self.update_port_at(id, port.revision_number, json!({"device_owner": owner})).await?;
                self.delete::<Port>(id).await
            }
            outcome => outcome,
        }
    }

    pub async fn write(&self, method: Method, path: &[&str], body: Option<Value>) -> Result<Reply, Error> {
        self.session.call(&NEUTRON, Call::write(method, path, body)).await
    }
}

/// A cloud without the extension refuses the field, and has only stateful security groups anyway.
fn security_group_fields(mut fields: Value, supports_stateful: bool) -> Value {
    if supports_stateful {
        fields["stateful"] = true.into();
    }
    fields
}

fn subnet_capacities(network: &Value) -> impl Iterator<Item = SubnetCapacity> {
    network["subnet_ip_availability"].as_array().into_iter().flatten().filter_map(|subnet| {
        Some(SubnetCapacity {
            id: subnet["subnet_id"].as_str()?.parse().ok()?,
            name: subnet["subnet_name"].as_str().unwrap_or_default().into(),
            cidr: subnet["cidr"].as_str()?.parse().ok()?,
            capacity: parse_capacity(&subnet["total_ips"], &subnet["used_ips"])?,
        })
    })
}

/// Returns `None` if there is no limit, which Neutron writes as -1. An IPv6 subnet's total can exceed `usize`, and the
/// cast then saturates.
fn parse_capacity(total: &Value, used: &Value) -> Option<Capacity> {
    let total = total.as_f64().filter(|total| *total >= 0.0)? as usize;
    Some(Capacity { total, free: total.saturating_sub(used.as_f64()? as usize) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_security_group_is_created_as_stateful_only_where_the_cloud_knows_the_field() {
        assert_eq!(security_group_fields(json!({"name": "a"}), true), json!({"name": "a", "stateful": true}));
        assert_eq!(security_group_fields(json!({"name": "a"}), false), json!({"name": "a"}));
    }

    #[test]
    fn capacity_copes_with_no_limit_a_lowered_quota_and_ipv6() {
        assert_eq!(parse_capacity(&json!(-1), &json!(7)), None);
        assert_eq!(parse_capacity(&json!(5), &json!(7)), Some(Capacity { total: 5, free: 0 }));
        assert_eq!(parse_capacity(&"18446744073709551616".parse().unwrap(), &json!(7)).unwrap().free, usize::MAX - 7);
    }
}
