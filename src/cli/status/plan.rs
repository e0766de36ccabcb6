//! Decides what `kuryrctl status` says: a line for each part of the cluster's network, and the objects that are stuck.

use std::collections::{BTreeSet, HashMap, HashSet};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::ObjectMeta;
use serde::Serialize;

use crate::api::Object;
use crate::api::ObjectKey;
use crate::api::event::{PORT_LOST, Warnings};
use crate::api::findings::{Finding, HealthResponse, Verdict, counted, listed};
use crate::api::kuryr_cluster::LoadBalancerUse;
use crate::api::kuryr_ingress::{IngressStatus, KuryrIngress};
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::kuryr_network_policy::KuryrNetworkPolicy;
use crate::api::kuryr_node::{KuryrNode, Node};
use crate::api::kuryr_port::KuryrPort;
use crate::api::kuryr_port_pool::{KuryrPortPool, Summary};
use crate::api::membership::{Assignment, CallLimits, Membership, Shard, host_of};
use crate::api::network_policy::NetworkPolicy;
use crate::api::pod::Pod;
use crate::api::service::Service;
use crate::features::services::plan::explain::node_proxy_finding;
use crate::shared::plan::explain::UNENFORCED;

/// An object that has waited for the controller for this long counts as stuck, even without a warning Event.
const STUCK_TIMEOUT: SignedDuration = SignedDuration::from_secs(30);
const NO_REASON: &str = "Nothing has said why. Check that kuryr-controller runs.";

#[derive(Default)]
pub struct ClusterState {
    pub now: Timestamp,
    /// Whether the controller's settings could be read, and enable load balancers for Services.
    pub wants_balancers: bool,
    /// Which Services get a load balancer, if the controller has said so.
    pub balancer_use: Option<LoadBalancerUse>,
    /// Each Node with its KuryrNode and its daemon's answer.
    pub nodes: Vec<(Node, Option<KuryrNode>, HealthResponse)>,
    pub pods: Vec<Pod>,
    pub ports: Vec<KuryrPort>,
    pub pools: Vec<KuryrPortPool>,
    pub services: Vec<Service>,
    pub balancers: Vec<KuryrLoadBalancer>,
    pub kuryr_ingresses: Vec<KuryrIngress>,
    pub policies: Vec<NetworkPolicy>,
    pub kuryr_policies: Vec<KuryrNetworkPolicy>,
    pub warnings: Warnings,
}

#[derive(Debug, PartialEq)]
pub struct Stuck {
    /// The kind, as `kuryrctl explain` spells it.
    pub kind: &'static str,
    pub name: String,
    pub cause: String,
}

/// How many objects of a kind are healthy, and how many there are.
#[derive(Debug, PartialEq, Serialize)]
pub struct Counts {
    pub well: usize,
    pub all: usize,
}

pub struct Section {
    pub finding: Finding,
    pub counts: Counts,
    pub stuck: Vec<Stuck>,
}

/// What one of the active controllers owns.
pub struct Ownership {
    pub host: String,
    pub is_lead: bool,
    pub nodes: Vec<String>,
    pub services: Vec<String>,
    pub classes: Vec<String>,
    pub calls: CallLimits,
}

enum State {
    Ready,
    InProgress,
    Stuck(String),
}

fn leader(host: Option<String>) -> Finding {
    let nobody = "No controller holds the Lease. See `systemctl status kuryr-controller`, and start it.";
    Finding::of("Controller", host.map(|host| format!("the one on {host} leads")).ok_or(nobody))
}

pub fn controllers(leader_host: Option<String>, members: &Membership) -> Finding {
    let mut finding = leader(leader_host);
    if members.is_empty() {
        return finding;
    }
    let hosts = listed(members.keys().map(|identity| host_of(identity)));
    if finding.has_failed() {
        return Verdict::Warning
            .on("Controller", format!("those on {hosts} are active, and one is about to become the leader"));
    }
    finding.detail += &format!(", of {} active", members.len());
    let leader_settings = members.values().find(|member| member.assignment.lead).map(|lead| &lead.settings);
    let differing = members.iter().filter(|(_, member)| Some(&member.settings) != leader_settings);
    let differing = listed(BTreeSet::from_iter(differing.map(|(identity, _)| host_of(identity))));
    let owned = BTreeSet::from_iter(members.values().flat_map(|member| member.assignment.shards()));
    let remark = match () {
        () if !differing.is_empty() => {
            format!("Settings on {differing} differ from the leader's. Give all the same kuryr.conf")
        }
        () if owned != Assignment::everything().shards() => {
            "Some nodes or Services have no controller, since one has just stopped or joined. Look again in 15 s".into()
        }
        () => return finding,
    };
    finding.detail += &format!(". {remark}.");
    finding.verdict = Verdict::Warning;
    finding
}

fn section(
    subject: &str,
    kind: &'static str,
    states: impl Iterator<Item = (ObjectKey, State)>,
    healthy_phrase: &str,
) -> Section {
    let mut tally = Counts { well: 0, all: 0 };
    let mut stuck = Vec::new();
    for (key, state) in states {
        tally.all += 1;
        match state {
            State::Ready => tally.well += 1,
            State::InProgress => {}
            State::Stuck(cause) => stuck.push(Stuck { kind, name: key.to_string(), cause }),
        }
    }
    let detail = match (tally.all, tally.all - tally.well - stuck.len()) {
        (0, _) => "none".into(),
        (all, 0) => format!("{} of {all} {healthy_phrase}", tally.well),
        (all, in_progress) => format!("{} of {all} {healthy_phrase}; {in_progress} in progress", tally.well),
    };
    Section {
        finding: if stuck.is_empty() { Verdict::Ok } else { Verdict::Failed }.on(subject, detail),
        counts: tally,
        stuck,
    }
}

impl ClusterState {
    pub fn sections(&self) -> Vec<Section> {
        let ingress = (!self.kuryr_ingresses.is_empty()).then(|| self.ingress());
        [self.nodes(), self.pods(), self.pools(), self.balancers(), self.policies()]
            .into_iter()
            .chain(ingress)
            .collect()
    }

    pub fn owners(&self, members: &Membership) -> Vec<Ownership> {
        let nodes = self.nodes.iter().map(|(node, ..)| node.key().name).map(|name| (Shard::of_node(&name), name));
        let services = self.balancers.iter().map(|it| (it.shard(), it.key().to_string()));
        let classes =
            self.kuryr_ingresses.iter().map(|it| it.key().name).map(|name| (Shard::of_ingress_class(&name), name));
        let all: [Vec<_>; 3] = [nodes.collect(), services.collect(), classes.collect()];
        let owners = members.iter().map(|(identity, member)| {
            let assignment = &member.assignment;
            let shards = member.assignment.shards();
            let [nodes, services, classes] = all.each_ref().map(|objects| {
                objects.iter().filter(|(shard, _)| shards.contains(shard)).map(|(_, name)| name.clone()).collect()
            });
            Ownership {
                host: host_of(identity).into(),
                is_lead: assignment.lead,
                nodes,
                services,
                classes,
                calls: assignment.calls,
            }
        });
        owners.collect()
    }

    fn is_overdue(&self, since: &Option<Time>) -> bool {
        since.as_ref().is_some_and(|since| since.0.duration_until(self.now) > STUCK_TIMEOUT)
    }

    /// Returns the state of an object that is not ready. `is_untouched` says that the controller has not started on it.
    fn waiting(&self, object: &ObjectMeta, is_untouched: bool) -> State {
        match self.warnings.on(object).filter(|warning| warning.is_about_the_network()) {
            Some(warning) => State::Stuck(warning.message.clone()),
            None if is_untouched && self.is_overdue(&object.creation_timestamp) => State::Stuck(NO_REASON.into()),
            None => State::InProgress,
        }
    }

    fn nodes(&self) -> Section {
        let state = |kuryr_node: &Option<KuryrNode>, answer: &HealthResponse| match (
            kuryr_node,
            answer.clone().into_finding("", "kuryr-daemon"),
        ) {
            (None, _) => {
                State::Stuck("kuryr-daemon has never reported. Start it, and run `kuryrctl doctor` there.".into())
            }
            (_, finding) if finding.has_failed() => State::Stuck(finding.detail),
            (Some(kuryr_node), finding) => match kuryr_node.error() {
                Some(error) => State::Stuck(error.into()),
                None if finding.verdict == Verdict::Ok => State::Ready,
                None => State::InProgress,
            },
        };
        let living = || self.nodes.iter().filter(|(node, ..)| !node.is_dead());
        let states = living().map(|(node, kuryr_node, answer)| (node.key(), state(kuryr_node, answer)));
        let mut nodes = section("Nodes", "node", states, "daemons are ready");
        let versions = BTreeSet::from_iter(
            living().filter_map(|(_, kuryr_node, _)| Some(&kuryr_node.as_ref()?.status.host.version)),
        );
        nodes.finding.detail.extend((!versions.is_empty()).then(|| format!(", version {}", listed(versions))));
        let silent = living()
            .filter(|(_, kuryr_node, answer)| kuryr_node.is_some() && matches!(answer, HealthResponse::Unknown(_)));
        if let Some(names) = Some(listed(silent.map(|(node, ..)| node.key()))).filter(|names| !names.is_empty()) {
            nodes.finding.detail += &format!("; no answer from {names}, which is down or behind a firewall");
            nodes.finding.verdict = nodes.finding.verdict.max(Verdict::Warning);
        }
        nodes
    }

    fn pods(&self) -> Section {
        let kuryr_ports = HashMap::<_, _>::from_iter(self.ports.iter().map(|it| (it.key(), it)));
        let chosen_by_nodes: HashSet<_> =
            self.pools.iter().flat_map(|pool| pool.status.report.claims.keys()).map(String::as_str).collect();
        let state = |pod: &Pod| {
            let has_port = chosen_by_nodes.contains(pod.uid())
                || kuryr_ports.get(&pod.key()).is_some_and(|it| it.has_port_for(pod));
            match self.warnings.on(&pod.object_meta()) {
                Some(warning) if warning.reason == PORT_LOST => State::Stuck(warning.message.clone()),
                _ if has_port && pod.has_network() => State::Ready,
                _ => self.waiting(&pod.object_meta(), !has_port),
            }
        };
        let pods = self.pods.iter().filter(|pod| pod.needs_port() && !pod.is_terminating());
        let mut pods = section("Pods", "pod", pods.map(|pod| (pod.key(), state(pod))), "have their network");
        let alive = BTreeSet::from_iter(self.pods.iter().map(Pod::key));
        let left = self
            .ports
            .iter()
            .filter(|it| self.is_overdue(&it.metadata.deletion_timestamp()) && !alive.contains(&it.key()));
        for kuryr_port in left {
            let cause = "It is gone, and its port has not been released. See `journalctl -u kuryr-controller`.".into();
            pods.stuck.push(Stuck { kind: "pod", name: kuryr_port.key().to_string(), cause });
            pods.finding.verdict = Verdict::Failed;
        }
        pods
    }

    fn pools(&self) -> Section {
        let state = |pool: &KuryrPortPool| match &pool.status.summary {
            Summary { error: Some(error), .. } => State::Stuck(error.clone()),
            summary if summary.idle() >= summary.wanted.unwrap_or(0) => State::Ready,
            _ => State::InProgress,
        };
        let mut pools = section("Pools", "pool", self.pools.iter().map(|pool| (pool.key(), state(pool))), "are full");
        let summaries = || self.pools.iter().map(|pool| &pool.status.summary);
        let ready: usize = summaries().filter_map(|it| it.ready).sum();
        let in_use: usize = summaries().filter_map(|it| it.in_use).sum();
        if !self.pools.is_empty() {
            pools.finding.detail += &format!("; {} ready, {in_use} in use", counted(ready, "port"));
        }
        pools
    }

    fn balancers(&self) -> Section {
        let load_balancers = HashMap::<_, _>::from_iter(self.balancers.iter().map(|it| (it.key(), it)));
        let state = |service: &Service| match load_balancers.get(&service.key()).filter(|it| it.is_for(service)) {
            Some(found) if found.status.settled.is_some() => State::Ready,
            Some(found) if self.warnings.on(&service.metadata).is_some_and(|it| !found.may_wait_for(it)) => {
                State::InProgress
            }
            found => self.waiting(&service.metadata, found.is_none()),
        };
        let usage = self.balancer_use.filter(|it| *it != LoadBalancerUse::None).unwrap_or(LoadBalancerUse::All);
        let services =
            self.services.iter().filter(|service| service.needs_load_balancer(usage) && !load_balancers.is_empty());
        let mut all = section("Balancers", "service", services.map(|it| (it.key(), state(it))), "are up to date");
        if load_balancers.is_empty() {
            let kuryr_nodes = self
                .nodes
                .iter()
                .filter(|(node, ..)| !node.is_dead())
                .filter_map(|(_, kuryr_node, _)| kuryr_node.as_ref());
            let verdict = if self.wants_balancers { Verdict::Failed } else { Verdict::Warning };
            let unserved =
                verdict.on("Balancers", "There is none, and no node serves Services. Run `kuryrctl doctor`.");
            all.finding = node_proxy_finding("Balancers", kuryr_nodes).unwrap_or(unserved);
        }
        all
    }

    fn ingress(&self) -> Section {
        let state = |kuryr_ingress: &KuryrIngress| match (&kuryr_ingress.status.error, &kuryr_ingress.status.settled) {
            (Some(error), _) => State::Stuck(error.clone()),
            (None, Some(_)) => State::Ready,
            (None, None) => self.waiting(&kuryr_ingress.metadata, kuryr_ingress.status == IngressStatus::default()),
        };
        section(
            "Ingress",
            "class",
            self.kuryr_ingresses.iter().map(|it| (it.key(), state(it))),
            "classes are up to date",
        )
    }

    fn policies(&self) -> Section {
        let statuses = HashMap::<_, _>::from_iter(self.kuryr_policies.iter().map(|it| (it.key(), &it.status)));
        let state = |policy: &NetworkPolicy| match statuses.get(&policy.key()) {
            Some(status) if status.has_applied(policy) => State::Ready,
            None if statuses.is_empty() => State::InProgress,
            status => self.waiting(&policy.metadata, status.is_none()),
        };
        let mut policies =
            section("Policies", "policy", self.policies.iter().map(|it| (it.key(), state(it))), "are applied");
        if statuses.is_empty() && !self.policies.is_empty() {
            policies.finding.detail += &format!(". {}", UNENFORCED);
            policies.finding.verdict = Verdict::Warning;
        }
        policies
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Event;
    use serde_json::json;

    use super::*;
    use crate::api::membership::Member;
    use crate::testing;
    use crate::testing::from;

    fn waiting_pod(seconds: i64, events: &[(&str, &str, &str)]) -> Section {
        let mut pod = testing::pod("uid");
        pod.metadata.creation_timestamp = Some(Time(Timestamp::UNIX_EPOCH));
        let event = |(component, reason, message): &(&str, &str, &str)| -> Event {
            let source = json!({"component": component});
            from(
                json!({"metadata": {}, "involvedObject": {"uid": "uid"}, "source": source, "reason": reason, "message": message}),
            )
        };
        let warnings = Vec::from_iter(events.iter().map(event)).into();
        ClusterState {
            now: Timestamp::from_second(seconds).unwrap(),
            pods: vec![pod],
            warnings,
            ..ClusterState::default()
        }
        .pods()
    }

    #[test]
    fn a_pod_without_a_port_is_stuck_after_half_a_minute() {
        let young = waiting_pod(30, &[]);
        let old = waiting_pod(31, &[]);
        assert_eq!((young.finding.verdict, young.counts), (Verdict::Ok, Counts { well: 0, all: 1 }));
        assert_eq!((old.finding.verdict, old.stuck[0].cause.as_str()), (Verdict::Failed, NO_REASON));
    }

    #[test]
    fn a_pod_that_runs_on_a_port_which_its_node_chose_has_its_network() {
        let mut pod = testing::pod("uid");
        pod.metadata.creation_timestamp = Some(Time(Timestamp::UNIX_EPOCH));
        pod.status.address = "10.0.0.5".parse().ok();
        let claim = json!({"namespace": "shop", "name": "web", "port": "a", "generation": 1});
        let pool = from(json!({"metadata": {}, "status": {"claims": {"uid": claim}}}));
        let now = Timestamp::from_second(600).unwrap();
        let pods = ClusterState { now, pods: vec![pod], pools: vec![pool], ..ClusterState::default() }.pods();
        assert_eq!((pods.counts, pods.stuck), (Counts { well: 1, all: 1 }, vec![]));
    }

    #[test]
    fn the_controllers_event_is_the_cause_and_a_volumes_is_not() {
        let events =
            [("kuryr-controller", "QuotaExceeded", "quota"), ("kubelet", "FailedCreatePodSandBox", "timed out")];
        assert_eq!(waiting_pod(1, &events).stuck[0].cause, "quota");
        assert_eq!(waiting_pod(1, &[("kubelet", "FailedMount", "volume")]).stuck, []);
    }

    #[test]
    fn differing_settings_and_unowned_shards_of_active_controllers_are_reported() {
        let warning = |assignment, settings: &str| {
            let other = Member { settings: settings.into(), ..Member::default() };
            let members = [("a_1_1".into(), Member { assignment, ..Member::default() }), ("b_1_1".into(), other)];
            let finding = controllers(Some("a".into()), &members.into());
            (finding.verdict == Verdict::Warning).then_some(finding.detail)
        };
        assert_eq!(warning(Assignment::everything(), ""), None);
        assert!(warning(Assignment::everything(), "other").unwrap().contains("Settings on b differ"));
        assert!(
            warning(Assignment { lead: true, ..Assignment::default() }, "").unwrap().contains("have no controller")
        );
    }

    #[test]
    fn objects_that_are_neither_ready_nor_stuck_are_counted_as_in_progress() {
        let detail = |states: Vec<State>| {
            let states = states.into_iter().map(|state| (ObjectKey::cluster_wide("one"), state));
            section("Pods", "pod", states, "run").finding.detail
        };
        assert_eq!(detail(vec![State::Ready, State::Stuck(String::new())]), "1 of 2 run");
        assert_eq!(detail(vec![State::Ready, State::InProgress, State::InProgress]), "1 of 3 run; 2 in progress");
    }

    #[test]
    fn a_silent_daemon_is_a_warning_and_an_absent_one_a_failure() {
        let with = |answer| {
            let node = (from(json!({"metadata": {"name": "n"}})), Some(KuryrNode::default()), answer);
            ClusterState { nodes: vec![node], ..ClusterState::default() }.nodes().finding.verdict
        };
        let answers =
            [HealthResponse::Healthy(String::new()), HealthResponse::Unknown(String::new()), HealthResponse::Down];
        assert_eq!(answers.map(with), [Verdict::Ok, Verdict::Warning, Verdict::Failed]);
    }
}
