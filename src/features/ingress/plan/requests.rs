//! Builds the requests that create the load balancer of an IngressClass and carry out each [`Step`].

use http::Method;
use serde_json::{Value, json};

use super::desired::Target;
use super::listeners::ListenerSettings;
use super::steps::{Step, starts_enabled};
use crate::api::Id;
use crate::api::kuryr_ingress::VIP_PORT_NAME;
use crate::api::mark::Mark;
use crate::api::neutron::{Port, Subnet};
use crate::api::octavia::Request;
use crate::config::Balancers;
use crate::shared::load_balancer::plan::provider::proxy_algorithm;
use crate::shared::load_balancer::plan::requests::{merge_fields, without_nulls};

/// Holds the mark, settings and tags that every part of the load balancer shares.
pub struct RequestBuilder<'a> {
    pub mark: &'a Mark,
    pub settings: &'a Balancers,
    pub tags: &'a [String],
}

fn call<'a>(method: Method, path: &[&'a str], body: Option<Value>) -> Request<'a> {
    Request { method, path: path.into(), body }
}

fn certificates(references: &[String]) -> Value {
    json!({"default_tls_container_ref": references.first(), "sni_container_refs": references.get(1..)})
}

/// In an update, null restores Octavia's default.
fn listener_settings(ListenerSettings { allowed_cidrs, timeouts }: &ListenerSettings) -> Value {
    json!({
        "allowed_cidrs": Some(allowed_cidrs).filter(|cidrs| !cidrs.is_empty()),
        "timeout_client_data": timeouts.client,
        "timeout_member_data": timeouts.member,
        "timeout_member_connect": timeouts.connect,
    })
}

impl RequestBuilder<'_> {
    fn marked(&self, name: &str, fields: Value) -> Value {
        let tags = Some(self.tags).filter(|tags| !tags.is_empty());
        without_nulls(merge_fields(fields, json!({"name": name, "description": self.mark.to_string(), "tags": tags})))
    }

    /// Returns the fields of the VIP port for Neutron. It has no security group, because Octavia adds its own.
    pub fn vip_port(&self, subnet: &Subnet, project: Option<&Id>) -> Value {
        without_nulls(json!({
            "name": VIP_PORT_NAME, "description": self.mark.to_string(), "project_id": project, "security_groups": [],
            "network_id": subnet.network_id, "fixed_ips": [{"subnet_id": subnet.identity.id}],
        }))
    }

    pub fn load_balancer(&self, class: &str, provider: &str, port: &Port) -> Request<'static> {
        let (address, subnet) = port.fixed_ips.first().map(|ip| (ip.ip_address, &ip.subnet_id)).unzip();
        let fields = json!({
            "provider": provider, "project_id": port.project_id,
            "vip_port_id": port.id, "vip_address": address, "vip_subnet_id": subnet,
        });
        let balancer = self.marked(&format!("ingress-class-{class:.200}"), fields);
        call(Method::POST, &["loadbalancers"], Some(json!({"loadbalancer": balancer})))
    }

    /// Returns `None` for a step that goes to Barbican instead of Octavia.
    pub fn request<'s>(&self, step: &'s Step<'_>, balancer: &Id) -> Option<Request<'s>> {
        let post = |path: &[&'s str], body| call(Method::POST, path, Some(body));
        let put = |path: &[&'s str], body| call(Method::PUT, path, Some(body));
        let change_policy = |id: &'s Id, fields: Value| put(&["l7policies", id.as_str()], json!({"l7policy": fields}));
        Some(match step {
            Step::StoreCertificate(_) | Step::DeleteCertificate(_) => return None,
            Step::CreatePool(name) => {
                let algorithm = proxy_algorithm(self.settings);
                let fields = json!({"loadbalancer_id": balancer, "protocol": "HTTP", "lb_algorithm": algorithm});
                post(&["pools"], json!({"pool": self.marked(name, fields)}))
            }
            Step::SetMembers(id, pool) => {
                let members = pool.members.iter().map(|(target, name)| {
                    let address = target.ip();
                    let port = target.port();
                    json!({"name": name, "address": address, "protocol_port": port, "admin_state_up": true})
                });
                put(&["pools", id.as_str(), "members"], json!({"members": Vec::from_iter(members)}))
            }
            Step::CreateListener(scheme, settings, references) => {
                let fields = json!({
                    "loadbalancer_id": balancer, "protocol": scheme.protocol(), "protocol_port": scheme.port(),
                    "insert_headers": {
                        "X-Forwarded-For": "true", "X-Forwarded-Proto": "true", "X-Forwarded-Port": "true",
                    },
                });
                let fields = merge_fields(merge_fields(fields, listener_settings(settings)), certificates(references));
                post(&["listeners"], json!({"listener": self.marked(&settings.name(*scheme), fields)}))
            }
            Step::UpdateListener(id, scheme, settings) => {
                let fields = merge_fields(listener_settings(settings), json!({"name": settings.name(*scheme)}));
                put(&["listeners", id.as_str()], json!({"listener": fields}))
            }
            Step::SetCertificates(id, references) => {
                put(&["listeners", id.as_str()], json!({"listener": certificates(references)}))
            }
            Step::CreatePolicy { listener, position, policy, pool } => {
                let action = match &policy.target {
                    Target::Pool(_) => json!({"action": "REDIRECT_TO_POOL", "redirect_pool_id": pool}),
                    Target::Redirect(prefix) => json!({"action": "REDIRECT_PREFIX", "redirect_prefix": prefix}),
                };
                // The rules are added by separate calls. Octavia's API documents a `rules` field here, but answers 500
                // if it is set.
                let fields =
                    json!({"listener_id": listener, "position": position, "admin_state_up": starts_enabled(policy)});
                post(&["l7policies"], json!({"l7policy": self.marked(&policy.name, merge_fields(fields, action))}))
            }
            Step::AddRule(id, rule) => post(&["l7policies", id.as_str(), "rules"], json!({"rule": rule})),
            Step::EnablePolicy(id) => change_policy(id, json!({"admin_state_up": true})),
            Step::SetPolicyPool(id, pool) => change_policy(id, json!({"redirect_pool_id": pool})),
            Step::MovePolicy(id, position) => change_policy(id, json!({"position": position})),
            Step::DeletePool(id) => call(Method::DELETE, &["pools", id.as_str()], None),
            Step::DeleteListener(id) => call(Method::DELETE, &["listeners", id.as_str()], None),
            Step::DeletePolicy(id) => call(Method::DELETE, &["l7policies", id.as_str()], None),
        })
    }
}
