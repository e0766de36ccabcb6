//! From an Ingress to the members behind each of its paths.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::slice;
use std::sync::Arc;

use super::certificates::{source_name, uncovered};
use super::hosts::Hosts;
use super::matching::Match;
use super::wanted::{Backing, Target, Wanted, WantedPolicy, empty_pool, wanted};
use super::{NO_BACKEND, Scheme};
use crate::api::ObjectKey;
use crate::api::event::Warning;
use crate::api::findings::Verdict::{Failed, Ok as Well, Skipped};
use crate::api::findings::{Finding, Verdict, listed};
use crate::api::ingress::{CONTROLLER, Ingress, IngressClass, Routing, Tls};
use crate::api::kuryr_ingress::KuryrIngress;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::octavia::{L7Policy, Listener, Tree};
use crate::api::service::{EndpointSlice, Service};
use crate::config::GrantList;
use crate::shared::load_balancer::plan::explain::{balancer_link, link_of, working_members};
use crate::shared::plan::explain::{REPAIR, Seen, kubectl, missing};

pub struct Links<'a> {
    pub ingress: &'a Ingress,
    pub warning: Option<&'a Warning>,
    pub class: Option<&'a IngressClass>,
    pub record: Option<KuryrIngress>,
    /// Those of its namespace, as are the next two.
    pub services: Vec<Arc<Service>>,
    pub slices: Vec<Arc<EndpointSlice>>,
    pub balancer_records: Vec<KuryrLoadBalancer>,
    pub tree: Seen<Option<Tree>>,
    pub policies: Vec<L7Policy>,
}

/// As if the Ingress were alone and had no certificate. A policy's name stands for its rules, whoever holds the claim.
fn plan_alone(routing: &Arc<Routing>, vip: IpAddr, backing: impl Fn(&ObjectKey) -> Option<Backing>) -> Wanted {
    let objects = slice::from_ref(routing);
    let shared = GrantList::default();
    wanted(objects, &Hosts::new(objects, &[], &shared), &BTreeSet::new(), vip, backing)
}

impl Links<'_> {
    pub fn chain(&self) -> Vec<Finding> {
        let mut chain = vec![self.class_link()];
        let Some(class) = self.class.filter(|class| class.is_ours) else { return chain };
        let record = self.record.as_ref().filter(|record| record.spec.class_uid == class.uid());
        let Some((record, id)) = record.zip(record.and_then(|it| it.status.balancer.as_ref())) else {
            let otherwise = "Run `kuryrctl doctor`, and check that [kubernetes] enabled_handlers has ingress.";
            chain.push(missing("KuryrIngress", "The class has no balancer yet", self.warning, otherwise));
            return chain;
        };
        let link = match (&record.status.error, &record.status.settled) {
            // It may be about another object of the class. The links below tell.
            (Some(error), _) => Verdict::Warning.on("KuryrIngress", error),
            (None, None) => Verdict::Warning.on("KuryrIngress", "a change is under way"),
            (None, Some(_)) => Well.on("KuryrIngress", "settled"),
        };
        chain.push(link.shown_by(format!("kubectl get kuryringress {} -o yaml", class.name())));
        chain.push(match self.ingress.addresses.as_slice() {
            [] => missing("Address", "The Ingress has none yet", self.warning, "It comes when the rules are in place."),
            addresses => Well.on("Address", listed(addresses)),
        });
        chain.extend(self.ingress.routing.tls.iter().map(|tls| self.certificate_link(tls, record)));
        chain.push(balancer_link(id, &self.tree));
        if let Ok(Some(tree)) = &self.tree {
            chain.extend(self.balancer_links(tree));
        }
        chain
    }

    fn class_link(&self) -> Finding {
        let link = match (self.class, self.ingress.class.as_str()) {
            (Some(class), _) if class.is_ours => Well.on("Ingress", format!("in the class {}", class.name())),
            (Some(class), _) => Skipped.on("Ingress", format!("its class {} is another controller's", class.name())),
            (None, "") => Failed.on("Ingress", "It names no class, and none is the default. Set ingressClassName."),
            (None, name) => {
                let remedy = format!("Make it, with the controller {CONTROLLER}");
                Failed.on("Ingress", format!("There is no IngressClass {name:.253?}. {remedy}."))
            }
        };
        link.shown_by(kubectl("describe", "ingress", &ObjectKey::of(&self.ingress.metadata)))
    }

    fn certificate_link(&self, tls: &Tls, record: &KuryrIngress) -> Finding {
        let source = source_name(&self.ingress.routing, tls);
        match record.status.certificates.iter().find(|entry| entry.source == source) {
            Some(entry) => match entry.error.clone().or_else(|| uncovered(entry, tls)) {
                Some(error) => Failed.on("Certificate", error),
                None => Well.on("Certificate", format!("{source}, for {}", listed(&entry.names))),
            },
            None => Failed.on("Certificate", format!("{source} is not in use. The Ingress's Events say why.")),
        }
    }

    fn backing(&self, key: &ObjectKey) -> Option<Backing> {
        let record = self.balancer_records.iter().find(|record| record.key() == *key);
        Some(Backing {
            service: self.services.iter().find(|service| service.key() == *key)?.clone(),
            slices: self.slices.iter().filter(|it| it.service_key().as_ref() == Some(key)).cloned().collect(),
            relays: record.map(|record| record.spec.relays.clone()).unwrap_or_default(),
            closed_ports: BTreeSet::new(),
            refused: BTreeMap::new(),
        })
    }

    fn balancer_links(&self, tree: &Tree) -> Vec<Finding> {
        let routing = &self.ingress.routing;
        let mut links = Vec::new();
        let Some(vip) = tree.balancer.addresses().next() else { return links };
        let plan = plan_alone(routing, vip, |key| self.backing(key));
        for (reason, text) in plan.notices.values().flat_map(|notices| notices.iter()) {
            links.push(if reason == NO_BACKEND { Failed.on("Backend", text) } else { Failed.on("Left out", text) });
        }
        // A redirect does not say whose path it is. Port 443 does.
        let is_redirected = plan.policies.values().flatten().any(|path| self.redirect_of(path).is_some());
        let has_https = is_redirected || !routing.tls.is_empty();
        for scheme in Scheme::BOTH.into_iter().filter(|it| *it == Scheme::Http || has_https) {
            let subject = format!("Port {}", scheme.port());
            let is_it = |it: &&Listener| it.protocol_port == scheme.port() && it.protocol == scheme.protocol();
            let Some(listener) = tree.listeners.iter().find(is_it) else {
                links.push(missing(&subject, "The balancer has no such listener", self.warning, REPAIR));
                continue;
            };
            let command = format!("openstack loadbalancer l7policy list --listener {}", listener.id);
            links.push(link_of(&subject, &listener.state, format!("the listener {}", listener.id)).shown_by(command));
            let paths = plan.policies.get(&scheme).into_iter().flatten();
            links.extend(paths.map(|path| self.path_link(path, &plan, listener, tree)));
        }
        links
    }

    /// A redirect's rules depend on the other paths of its host, so only the end of its name is known.
    fn redirect_of(&self, path: &WantedPolicy) -> Option<&L7Policy> {
        let name_end = format!(" {:.200}", path.matched);
        self.policies.iter().find(|it| it.redirect_prefix.is_some() && it.name.ends_with(&name_end))
    }

    fn path_link(&self, path: &WantedPolicy, plan: &Wanted, listener: &Listener, tree: &Tree) -> Finding {
        const SUBJECT: &str = "Path";
        let matched = &path.matched;
        let mut candidates =
            self.redirect_of(path).into_iter().chain(self.policies.iter().filter(|it| it.name == path.name));
        let Some(policy) = candidates.find(|it| it.listener_id == listener.id) else {
            return missing(SUBJECT, &format!("{matched} has no L7 policy"), self.warning, REPAIR);
        };
        let shown = |link: Finding| link.shown_by(format!("openstack loadbalancer l7policy show {}", policy.id));
        if let Some(prefix) = &policy.redirect_prefix {
            return shown(link_of(SUBJECT, &policy.state, format!("{matched} is redirected to {prefix}")));
        }
        let pool = tree.pools.iter().find(|pool| policy.redirect_pool_id.as_ref() == Some(&pool.id));
        let Some(pool) = pool.filter(|pool| path.target == Target::Pool(pool.name.clone())) else {
            let text = format!("{matched} leads to {}", pool.map_or("no pool", |pool| &pool.name));
            let is_spare =
                *matched == Match::rest_of("") && self.ingress.routing.paths.iter().any(|it| !it.host.is_empty());
            let is_closed = pool.is_some_and(|pool| pool.name == empty_pool(&self.ingress.routing))
                && listener.protocol_port == Scheme::Http.port();
            return shown(match () {
                () if is_spare => Skipped.on(SUBJECT, format!("{text}, as an older Ingress asks")),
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
            return shown(link_of(SUBJECT, state, text));
        }
        let link = match () {
            () if ready.is_empty() => {
                let remedy = "Check the Service's selector, and that its pods are Ready";
                Failed.on(SUBJECT, format!("{text}, which has no ready endpoint. {remedy}."))
            }
            () if !lacking.is_empty() => {
                missing(SUBJECT, &format!("{text}, where no working member is {lacking}"), self.warning, REPAIR)
            }
            () => Well.on(SUBJECT, format!("{text}: {}", listed(working))),
        };
        link.shown_by(format!("openstack loadbalancer member list {}", pool.id))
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

    /// The subjects of the broken links, after `spoil` has changed a chain that is whole.
    fn broken_by(spoil: impl FnOnce(&mut Links<'_>, &mut Tree)) -> Vec<String> {
        let metadata =
            json!({"namespace": "shop", "name": "web", "uid": "u", "labels": {"kubernetes.io/service-name": "web"}});
        let spec = json!({"defaultBackend": {"service": {"name": "web", "port": {"number": 80}}}});
        let status = json!({"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}});
        let ingress: Ingress = from(json!({"metadata": metadata, "spec": spec, "status": status}));
        let class = from(json!({"metadata": {"name": "kuryr", "uid": "c"}, "spec": {"controller": CONTROLLER}}));
        let slice =
            json!({"metadata": metadata, "ports": [{"port": 8080}], "endpoints": [{"addresses": ["10.0.0.5"]}]});
        let mut tree = Tree {
            balancer: from(active(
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
        let mut links = Links {
            ingress: &ingress,
            warning: None,
            class: Some(&class),
            record: Some(from(json!({"spec": {"classUid": "c"}, "status": {"balancer": "b", "settled": "1"}}))),
            services: vec![Arc::new(from(json!({"metadata": metadata, "spec": {"ports": [{"port": 80}]}})))],
            slices: vec![Arc::new(from(slice))],
            balancer_records: Vec::new(),
            tree: Ok(None),
            policies: vec![from(active(policy))],
        };
        spoil(&mut links, &mut tree);
        links.tree = Ok(Some(tree));
        broken(&links.chain()).into_iter().map(Into::into).collect()
    }

    #[test]
    fn each_broken_link_is_named() {
        assert_eq!(broken_by(|_, _| ()), [""; 0]);
        assert_eq!(broken_by(|links, _| links.class = None), ["Ingress"]);
        assert_eq!(broken_by(|links, _| links.record = None), ["KuryrIngress"]);
        assert_eq!(broken_by(|links, _| links.services.clear()), ["Backend", "Path"]);
        assert_eq!(broken_by(|links, _| links.slices.clear()), ["Path"]);
        assert_eq!(broken_by(|links, _| links.policies.clear()), ["Path"]);
        assert_eq!(broken_by(|links, _| links.policies[0].state.admin_state_up = false), ["Path"]);
        let redirect = |policy: &mut L7Policy| {
            policy.name.insert(0, '0');
            (policy.redirect_pool_id, policy.redirect_prefix) = (None, Some("https://shop".into()));
        };
        assert_eq!(broken_by(|links, _| redirect(&mut links.policies[0])), ["Port 443"]);
        assert_eq!(broken_by(|_, tree| tree.listeners.clear()), ["Port 80"]);
        assert_eq!(broken_by(|_, tree| tree.pools[0].name = "rival/web:80".into()), ["Path"]);
        assert_eq!(broken_by(|_, tree| tree.pools[0].members[0].operating_status = "ERROR".into()), ["Path"]);
    }
}
