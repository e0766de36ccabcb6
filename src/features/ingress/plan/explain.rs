//! The checks of `kuryrctl explain` for an Ingress, from its class to the pool members behind each of its paths.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::slice;
use std::sync::Arc;

use super::certificates::{source_name, uncovered_host_warning};
use super::desired::{BackendService, DesiredPolicy, DesiredState, Target, desired_state, empty_pool};
use super::hosts::HostOwners;
use super::matching::Match;
use super::{NO_BACKEND, Scheme};
use crate::api::ObjectKey;
use crate::api::event::Warning;
use crate::api::findings::Verdict::{Failed, Ok as Passed, Skipped};
use crate::api::findings::{Finding, Verdict, listed};
use crate::api::ingress::{CONTROLLER, Ingress, IngressClass, Routing, Tls};
use crate::api::kuryr_ingress::KuryrIngress;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::octavia::{L7Policy, Listener, LoadBalancerTree};
use crate::api::service::{EndpointSlice, Service};
use crate::config::GrantList;
use crate::shared::load_balancer::plan::explain::{load_balancer_finding, state_finding, working_members};
use crate::shared::plan::explain::{FetchResult, REPAIR, kubectl, missing};

/// The objects that the checks examine.
pub struct IngressResources<'a> {
    pub ingress: &'a Ingress,
    pub warning: Option<&'a Warning>,
    pub class: Option<&'a IngressClass>,
    pub kuryr_ingress: Option<KuryrIngress>,
    /// The Services of the Ingress's namespace. The next two fields are also limited to that namespace.
    pub services: Vec<Arc<Service>>,
    pub slices: Vec<Arc<EndpointSlice>>,
    pub kuryr_lbs: Vec<KuryrLoadBalancer>,
    pub tree: FetchResult<Option<LoadBalancerTree>>,
    pub policies: Vec<L7Policy>,
}

/// Plans as if the Ingress were the only one in its class and had no certificate. That is enough to find its L7
/// policies, because a policy's name depends on its rules and not on the object that owns it.
fn plan_alone(
    routing: &Arc<Routing>,
    vip: IpAddr,
    find_service: impl Fn(&ObjectKey) -> Option<BackendService>,
) -> DesiredState {
    let objects = slice::from_ref(routing);
    let shared = GrantList::default();
    desired_state(objects, &HostOwners::new(objects, &[], &shared), &BTreeSet::new(), vip, find_service)
}

impl IngressResources<'_> {
    /// Returns one finding for each check. It stops early if a missing object makes the remaining checks pointless.
    pub fn findings(&self) -> Vec<Finding> {
        let mut findings = vec![self.class_finding()];
        let Some(class) = self.class.filter(|class| class.is_ours) else { return findings };
        let kuryr_ingress = self.kuryr_ingress.as_ref().filter(|it| it.spec.class_uid == class.uid());
        let Some((kuryr_ingress, id)) = kuryr_ingress.zip(kuryr_ingress.and_then(|it| it.status.balancer.as_ref()))
        else {
            let otherwise = "Run `kuryrctl doctor`, and check that [kubernetes] enabled_handlers has ingress.";
            findings.push(missing("KuryrIngress", "The class has no load balancer yet", self.warning, otherwise));
            return findings;
        };
        let finding = match (&kuryr_ingress.status.error, &kuryr_ingress.status.settled) {
            // The error may concern another object of the class. The later checks show whether this one is affected.
            (Some(error), _) => Verdict::Warning.on("KuryrIngress", error),
            (None, None) => Verdict::Warning.on("KuryrIngress", "a change is under way"),
            (None, Some(_)) => Passed.on("KuryrIngress", "up to date"),
        };
        findings.push(finding.with_command(format!("kubectl get kuryringress {} -o yaml", class.name())));
        findings.push(match self.ingress.addresses.as_slice() {
            [] => missing("Address", "The Ingress has none yet", self.warning, "It comes when the rules are in place."),
            addresses => Passed.on("Address", listed(addresses)),
        });
        findings.extend(self.ingress.routing.tls.iter().map(|tls| self.certificate_finding(tls, kuryr_ingress)));
        findings.push(load_balancer_finding(id, &self.tree));
        if let Ok(Some(tree)) = &self.tree {
            findings.extend(self.listener_findings(tree));
        }
        findings
    }

    fn class_finding(&self) -> Finding {
        let finding = match (self.class, self.ingress.class.as_str()) {
            (Some(class), _) if class.is_ours => Passed.on("Ingress", format!("in the class {}", class.name())),
            (Some(class), _) => Skipped.on("Ingress", format!("its class {} is another controller's", class.name())),
            (None, "") => Failed.on("Ingress", "It names no class, and none is the default. Set ingressClassName."),
            (None, name) => {
                let remedy = format!("Make it, with the controller {CONTROLLER}");
                Failed.on("Ingress", format!("There is no IngressClass {name:.253?}. {remedy}."))
            }
        };
        finding.with_command(kubectl("describe", "ingress", &ObjectKey::of(&self.ingress.metadata)))
    }

    fn certificate_finding(&self, tls: &Tls, kuryr_ingress: &KuryrIngress) -> Finding {
        let source = source_name(&self.ingress.routing, tls);
        match kuryr_ingress.status.certificates.iter().find(|entry| entry.source == source) {
            Some(entry) => match entry.error.clone().or_else(|| uncovered_host_warning(entry, tls)) {
                Some(error) => Failed.on("Certificate", error),
                None => Passed.on("Certificate", format!("{source}, for {}", listed(&entry.names))),
            },
            None => Failed.on("Certificate", format!("{source} is not in use. The Ingress's Events say why.")),
        }
    }

    fn backend_service(&self, key: &ObjectKey) -> Option<BackendService> {
        let kuryr_lb = self.kuryr_lbs.iter().find(|it| it.key() == *key);
        Some(BackendService {
            service: self.services.iter().find(|service| service.key() == *key)?.clone(),
            slices: self.slices.iter().filter(|it| it.service_key().as_ref() == Some(key)).cloned().collect(),
            relays: kuryr_lb.map(|it| it.spec.relays.clone()).unwrap_or_default(),
            closed_ports: BTreeSet::new(),
            refused: BTreeMap::new(),
        })
    }

    fn listener_findings(&self, tree: &LoadBalancerTree) -> Vec<Finding> {
        let routing = &self.ingress.routing;
        let mut findings = Vec::new();
        let Some(vip) = tree.load_balancer.addresses().next() else { return findings };
        let plan = plan_alone(routing, vip, |key| self.backend_service(key));
        for (reason, text) in plan.notices.values().flat_map(|notices| notices.iter()) {
            findings.push(if reason == NO_BACKEND { Failed.on("Backend", text) } else { Failed.on("Left out", text) });
        }
        // A redirect does not show which backend a path leads to, so port 443 must be checked too.
        let is_redirected = plan.policies.values().flatten().any(|path| self.redirect_of(path).is_some());
        let has_https = is_redirected || !routing.tls.is_empty();
        for scheme in Scheme::BOTH.into_iter().filter(|it| *it == Scheme::Http || has_https) {
            let subject = format!("Port {}", scheme.port());
            let is_for_scheme = |it: &&Listener| it.protocol_port == scheme.port() && it.protocol == scheme.protocol();
            let Some(listener) = tree.listeners.iter().find(is_for_scheme) else {
                findings.push(missing(&subject, "The load balancer has no such listener", self.warning, REPAIR));
                continue;
            };
            let command = format!("openstack loadbalancer l7policy list --listener {}", listener.id);
            findings.push(
                state_finding(&subject, &listener.state, format!("the listener {}", listener.id)).with_command(command),
            );
            let paths = plan.policies.get(&scheme).into_iter().flatten();
            findings.extend(paths.map(|path| self.path_finding(path, &plan, listener, tree)));
        }
        findings
    }

    /// Finds the L7 policy that redirects this path. Only the end of its name can be predicted, because the digest at
    /// the start depends on the host's other paths.
    fn redirect_of(&self, path: &DesiredPolicy) -> Option<&L7Policy> {
        let name_end = format!(" {:.200}", path.matched);
        self.policies.iter().find(|it| it.redirect_prefix.is_some() && it.name.ends_with(&name_end))
    }

    fn path_finding(
        &self,
        path: &DesiredPolicy,
        plan: &DesiredState,
        listener: &Listener,
        tree: &LoadBalancerTree,
    ) -> Finding {
        const SUBJECT: &str = "Path";
        let matched = &path.matched;
        let mut candidates =
            self.redirect_of(path).into_iter().chain(self.policies.iter().filter(|it| it.name == path.name));
        let Some(policy) = candidates.find(|it| it.listener_id == listener.id) else {
            return missing(SUBJECT, &format!("{matched} has no L7 policy"), self.warning, REPAIR);
        };
        let with_command =
            |finding: Finding| finding.with_command(format!("openstack loadbalancer l7policy show {}", policy.id));
        if let Some(prefix) = &policy.redirect_prefix {
            return with_command(state_finding(SUBJECT, &policy.state, format!("{matched} is redirected to {prefix}")));
        }
        let pool = tree.pools.iter().find(|pool| policy.redirect_pool_id.as_ref() == Some(&pool.id));
        let Some(pool) = pool.filter(|pool| path.target == Target::Pool(pool.name.clone())) else {
            let text = format!("{matched} leads to {}", pool.map_or("no pool", |pool| &pool.name));
            let is_unused_default = *matched == Match::default_backend_of("")
                && self.ingress.routing.paths.iter().any(|it| !it.host.is_empty());
            let is_closed = pool.is_some_and(|pool| pool.name == empty_pool(&self.ingress.routing))
                && listener.protocol_port == Scheme::Http.port();
            return with_command(match () {
                () if is_unused_default => Skipped.on(SUBJECT, format!("{text}, as an older Ingress asks")),
                () if is_closed => {
                    Skipped.on(SUBJECT, format!("{matched} is only on port 443, and cannot be redirected"))
                }
                () => missing(SUBJECT, &text, self.warning, "Another object has it, or a change is under way."),
            });
        };
        let working = working_members(pool);
        let ready = Vec::from_iter(plan.pools.get(&pool.name).into_iter().flat_map(|it| it.members.keys()));
        let lacking = listed(ready.iter().filter(|target| !working.contains(target)));
        let text = format!("{matched} leads to {}", pool.name);
        if let Some(state) = [&policy.state, &pool.state].into_iter().find(|it| it.has_failed() || !it.admin_state_up) {
            return with_command(state_finding(SUBJECT, state, text));
        }
        let finding = match () {
            () if ready.is_empty() => {
                let remedy = "Check the Service's selector, and that its pods are Ready";
                Failed.on(SUBJECT, format!("{text}, which has no ready endpoint. {remedy}."))
            }
            () if !lacking.is_empty() => {
                missing(SUBJECT, &format!("{text}, where no working member is {lacking}"), self.warning, REPAIR)
            }
            () => Passed.on(SUBJECT, format!("{text}: {}", listed(working))),
        };
        finding.with_command(format!("openstack loadbalancer member list {}", pool.id))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::shared::plan::explain::broken;
    use crate::testing::from;

    fn active(mut fields: Value) -> Value {
        fields["provisioning_status"] = "ACTIVE".into();
        fields["admin_state_up"] = true.into();
        fields
    }

    /// Builds a working Ingress, applies `damage` to it, and returns the subjects of the checks that fail.
    fn broken_by(damage: impl FnOnce(&mut IngressResources<'_>, &mut LoadBalancerTree)) -> Vec<String> {
        let metadata =
            json!({"namespace": "shop", "name": "web", "uid": "u", "labels": {"kubernetes.io/service-name": "web"}});
        let spec = json!({"defaultBackend": {"service": {"name": "web", "port": {"number": 80}}}});
        let status = json!({"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}});
        let ingress: Ingress = from(json!({"metadata": metadata, "spec": spec, "status": status}));
        let class = from(json!({"metadata": {"name": "kuryr", "uid": "c"}, "spec": {"controller": CONTROLLER}}));
        let slice =
            json!({"metadata": metadata, "ports": [{"port": 8080}], "endpoints": [{"addresses": ["10.0.0.5"]}]});
        let mut tree = LoadBalancerTree {
            load_balancer: from(active(
                json!({"id": "b", "project_id": "p", "provider": "amphora", "vip_address": "10.96.0.9"}),
            )),
            listeners: vec![from(active(json!({"id": "l", "protocol": "HTTP", "protocol_port": 80})))],
            pools: vec![from(active(
                json!({"id": "p", "name": "shop/web:80", "protocol": "HTTP", "lb_algorithm": ""}),
            ))],
        };
        let member = json!({"id": "m", "address": "10.0.0.5", "protocol_port": 8080, "operating_status": "ONLINE"});
        tree.pools[0].members.push(from(active(member)));
        let plan = plan_alone(&ingress.routing, [10, 96, 0, 9].into(), |_| None);
        let name = &plan.policies[&Scheme::Http][0].name;
        let policy = json!({"id": "7", "name": name, "listener_id": "l", "position": 1, "redirect_pool_id": "p"});
        let mut inputs = IngressResources {
            ingress: &ingress,
            warning: None,
            class: Some(&class),
            kuryr_ingress: Some(from(json!({"spec": {"classUid": "c"}, "status": {"balancer": "b", "settled": "1"}}))),
            services: vec![Arc::new(from(json!({"metadata": metadata, "spec": {"ports": [{"port": 80}]}})))],
            slices: vec![Arc::new(from(slice))],
            kuryr_lbs: Vec::new(),
            tree: Ok(None),
            policies: vec![from(active(policy))],
        };
        damage(&mut inputs, &mut tree);
        inputs.tree = Ok(Some(tree));
        broken(&inputs.findings()).into_iter().map(Into::into).collect()
    }

    #[test]
    fn each_fault_fails_the_matching_check() {
        assert_eq!(broken_by(|_, _| ()), [""; 0]);
        assert_eq!(broken_by(|inputs, _| inputs.class = None), ["Ingress"]);
        assert_eq!(broken_by(|inputs, _| inputs.kuryr_ingress = None), ["KuryrIngress"]);
        assert_eq!(broken_by(|inputs, _| inputs.services.clear()), ["Backend", "Path"]);
        assert_eq!(broken_by(|inputs, _| inputs.slices.clear()), ["Path"]);
        assert_eq!(broken_by(|inputs, _| inputs.policies.clear()), ["Path"]);
        assert_eq!(broken_by(|inputs, _| inputs.policies[0].state.admin_state_up = false), ["Path"]);
        let redirect = |policy: &mut L7Policy| {
            policy.name.insert(0, '0');
            (policy.redirect_pool_id, policy.redirect_prefix) = (None, Some("https://shop".into()));
        };
        assert_eq!(broken_by(|inputs, _| redirect(&mut inputs.policies[0])), ["Port 443"]);
        assert_eq!(broken_by(|_, tree| tree.listeners.clear()), ["Port 80"]);
        assert_eq!(broken_by(|_, tree| tree.pools[0].name = "rival/web:80".into()), ["Path"]);
        assert_eq!(broken_by(|_, tree| tree.pools[0].members[0].operating_status = "ERROR".into()), ["Path"]);
    }
}
