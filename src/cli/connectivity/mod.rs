//! `kuryrctl connectivity`: starts pods in a namespace of its own, has them call each other, and removes them.

mod scenario;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use k8s_openapi::api::core::v1::{Pod, ServiceAccount};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep};

use self::scenario::{Call, GUARDED, Objects, PORT, SERVICE, TRUSTED, client_script, has_passed};
use super::access::{Kubeconfig, warnings};
use super::output::{Progress, cell, print_line, table};
use super::{Failure, Outcome, check_outcome, duration};
use crate::api::ObjectKey;
use crate::api::findings::{Verdict, counted};
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::kuryr_network_policy::KuryrNetworkPolicy;
use crate::api::kuryr_node::Node;
use crate::api::namespace::Namespace;
use crate::api::service::Service;
use crate::clients::kubernetes::{Cluster, Error, Object};
use crate::config::Sources;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const PROBE_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a client's calls may take, in addition to `--timeout`.
const CALLS_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[command(after_help = "It needs credentials that may create a namespace. Exit code: 3 if a test fails.")]
pub struct Connectivity {
    /// Test between these nodes; may be repeated [default: two nodes that accept pods]
    #[arg(long, value_name = "NAME")]
    node: Vec<String>,
    /// Any image with busybox
    #[arg(long, default_value = "busybox:stable")]
    image: String,
    /// How long to wait for the pods, and then for the load balancer
    #[arg(long, default_value = "3m", value_parser = duration)]
    timeout: Duration,
    /// Keep the test namespace, so that you can inspect it
    #[arg(long)]
    keep: bool,
    #[command(flatten)]
    kubeconfig: Kubeconfig,
}

struct Row {
    test: &'static str,
    from: String,
    to: String,
    verdict: Verdict,
    note: String,
}

struct TestRun<'a> {
    args: &'a Connectivity,
    cluster: &'a Cluster,
    objects: Objects<'a>,
    progress: Progress,
    rows: Vec<Row>,
}

/// The name of a test, the description of its target, and the call that it makes.
type PlannedCall = (&'static str, String, Call);

impl Connectivity {
    pub async fn run(&self) -> Outcome {
        let cluster = self.kubeconfig.connect(&Sources::default()).await?;
        let nodes = self.nodes(&cluster).await?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let namespace =
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"generateName": "kuryr-connectivity-"}});
        let namespace: Namespace = match cluster.create_any(&namespace, false).await {
            Err(Error::Forbidden(cause)) => Err(format!("{cause}. Pass a cluster administrator's --kubeconfig"))?,
            made => serde_json::from_value(made?)?,
        };
        let objects = Objects { namespace: namespace.name(), image: &self.image };
        let mut test_run =
            TestRun { args: self, cluster: &cluster, objects, progress: Progress::default(), rows: Vec::new() };
        let outcome = tokio::select! {
            outcome = test_run.run(&nodes) => outcome,
            _ = interrupt.recv() => Err("Interrupted".into()),
            _ = terminate.recv() => Err("Interrupted".into()),
        };
        let removal = if self.keep { Ok(()) } else { cluster.delete(&namespace).await };
        let rows = test_run.into_rows();
        let name = namespace.name();
        removal.map_err(|error| format!("{error} Run `kubectl delete namespace {name}`"))?;
        if self.keep {
            print_line(format!("The namespace {name} stays, for you to delete.\n"));
        }
        outcome?;
        let count = |verdict| rows.iter().filter(|row| row.verdict == verdict).count();
        let passed = count(Verdict::Ok);
        let failed = count(Verdict::Failed);
        let cells = |Row { test, from, to, verdict, note }| {
            let word = [(Verdict::Ok, "pass"), (Verdict::Failed, "FAIL")].into_iter().find(|it| it.0 == verdict);
            [cell(word.map_or("skip", |it| it.1)).coloured(verdict), cell(test), cell(from), cell(to), cell(note)]
        };
        table("tests", ["RESULT", "TEST", "FROM", "TO", "NOTE"], rows.into_iter().map(cells));
        let advice = if failed > 0 { " Run `kuryrctl doctor`, or use --keep and `kuryrctl explain`." } else { "" };
        print_line(format!("\n{} passed, {failed} failed.{advice}", counted(passed, "test")));
        check_outcome(failed == 0)
    }

    async fn nodes(&self, cluster: &Cluster) -> Result<Vec<String>, Failure> {
        let all: Vec<Node> = cluster.list().await?;
        if let Some(unknown) = self.node.iter().find(|name| all.iter().all(|node| node.key().name != **name)) {
            return Err(format!("There is no node {unknown:?}. See `kubectl get nodes`").into());
        }
        let usable = all.iter().filter(|node| node.is_ready && !node.is_unschedulable()).map(|node| node.key().name);
        let chosen = if self.node.is_empty() { usable.take(2).collect() } else { self.node.clone() };
        Some(chosen).filter(|it| !it.is_empty()).ok_or_else(|| "No node is Ready. Run `kuryrctl doctor` on one".into())
    }
}

fn phase(pod: &Pod) -> &str {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or("Pending")
}

fn addresses(pod: &Pod) -> Vec<IpAddr> {
    let listed = pod.status.iter().flat_map(|status| status.pod_ips.iter().flatten());
    listed.filter_map(|entry| entry.ip.parse().ok()).collect()
}

fn is_ready(pod: &Pod) -> bool {
    pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten()).any(|container| container.ready)
}

fn has_started_or_cannot_pull(pod: &Pod) -> bool {
    let containers = pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
    let mut reasons = containers.filter_map(|container| container.state.as_ref()?.waiting.as_ref()?.reason.as_deref());
    phase(pod) != "Pending" || reasons.any(|reason| ["ImagePullBackOff", "InvalidImageName"].contains(&reason))
}

fn node_of(pod: &Pod) -> String {
    pod.spec.as_ref().and_then(|spec| spec.node_name.clone()).unwrap_or_default()
}

fn role_of(pod: &Pod) -> &str {
    pod.metadata.labels.as_ref().and_then(|labels| labels.get("role")).map_or("", String::as_str)
}

fn termination_message(pod: &Pod) -> Option<String> {
    let container = pod.status.as_ref()?.container_statuses.as_ref()?.first()?;
    Some(container.state.as_ref()?.terminated.as_ref()?.message.clone().unwrap_or_default())
}

impl TestRun<'_> {
    fn into_rows(self) -> Vec<Row> {
        self.rows
    }

    fn note(&mut self, test: &'static str, [from, to]: [&str; 2], verdict: Verdict, note: &str) {
        self.rows.push(Row { test, from: from.into(), to: to.into(), verdict, note: note.into() });
    }

    /// Polls the test namespace's objects of one kind until `is_done` or the time limit, and returns the last list.
    async fn wait<K: Object>(
        &mut self,
        what: &str,
        time_limit: Duration,
        is_done: impl Fn(&[K]) -> bool,
    ) -> Result<Vec<K>, Error> {
        self.progress.show(format_args!("Waiting for {what}"));
        let deadline = Instant::now() + time_limit;
        loop {
            let found = self.cluster.list_where(self.objects.namespace, "").await?;
            if is_done(&found) || Instant::now() > deadline {
                return Ok(found);
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn why_not_running(&self, pod: &Pod) -> String {
        let warnings = warnings(self.cluster, self.objects.namespace).await;
        let otherwise =
            format!("It is {}. Check that kuryr-controller runs, and that --image has busybox.", phase(pod));
        warnings.on(&pod.metadata).map_or(otherwise, |warning| warning.message.clone())
    }

    async fn run(&mut self, nodes: &[String]) -> Result<(), Failure> {
        // Kubernetes refuses pods until it has created the namespace's default ServiceAccount.
        self.wait("the namespace", self.args.timeout, |all: &[ServiceAccount]| !all.is_empty()).await?;
        let servers =
            nodes.iter().enumerate().map(|(n, node)| self.objects.server(&format!("server-{n}"), SERVICE, node));
        let guarded = nodes.last().map(|node| self.objects.server(GUARDED, GUARDED, node));
        for object in [self.objects.policy(), self.objects.service()].into_iter().chain(servers).chain(guarded) {
            self.cluster.create_any(&object, false).await?;
        }
        let running = self.servers().await?;
        if running.is_empty() {
            return Ok(());
        }
        let mut common = self.calls_to_pods(&running);
        let policy = self.policy_targets(&running).await?;
        common.extend(self.calls_to_services(&running).await?);
        // At least two clients are needed, so that the policy can admit one and deny the other.
        let mut clients = Vec::new();
        for (n, node) in nodes.iter().cycle().take(nodes.len().max(2)).enumerate() {
            let name = format!("client-{n}");
            let of_policy = policy.iter().map(|(node, address)| match name == TRUSTED {
                true => ("policy admits", format!("{node} {address}"), Call::Small(SocketAddr::new(*address, PORT))),
                false => ("policy denies", format!("{node} {address}"), Call::Denied(*address)),
            });
            let calls = Vec::from_iter(common.iter().filter(|_| n < nodes.len()).cloned().chain(of_policy));
            let pod = self.objects.pod(&name, &name, node, &client_script(calls.iter().map(|(.., call)| call)));
            self.cluster.create_any(&pod, false).await?;
            clients.push((name, calls));
        }
        self.collect_results(&clients).await
    }

    /// Waits for the server pods, records whether they start and pass their probes, and returns the running ones.
    async fn servers(&mut self) -> Result<Vec<Pod>, Error> {
        self.wait("the servers to start", self.args.timeout, |all| all.iter().all(has_started_or_cannot_pull)).await?;
        let is_probed = |all: &[Pod]| all.iter().all(|pod| phase(pod) != "Running" || is_ready(pod));
        let (running, failed): (Vec<_>, _) = self
            .wait("kubelet's probes", PROBE_TIMEOUT, is_probed)
            .await?
            .into_iter()
            .partition(|pod| phase(pod) == "Running");
        for pod in failed {
            self.note("pod starts", [&node_of(&pod), ""], Verdict::Failed, &self.why_not_running(&pod).await);
        }
        for pod in running.iter().filter(|pod| role_of(pod) == SERVICE || !is_ready(pod)) {
            let node = node_of(pod);
            let remedy = "Check [kubernetes] connect_nodes, and the pods' security group.";
            self.note("pod starts", [&node, ""], Verdict::Ok, "");
            let (verdict, note) = if is_ready(pod) { (Verdict::Ok, "") } else { (Verdict::Failed, remedy) };
            self.note("kubelet's probe", [&node, "its own pod"], verdict, note);
        }
        Ok(running)
    }

    fn calls_to_pods(&self, running: &[Pod]) -> Vec<PlannedCall> {
        let calls = |pod: &Pod, address: IpAddr| {
            let to = format!("{} {address}", node_of(pod));
            let target = SocketAddr::new(address, PORT);
            [("pod to pod", to.clone(), Call::Small(target)), ("large packets", to, Call::Large(target))]
        };
        let servers = running.iter().filter(|pod| role_of(pod) == SERVICE);
        servers.flat_map(|pod| addresses(pod).into_iter().flat_map(move |address| calls(pod, address))).collect()
    }

    async fn calls_to_services(&mut self, running: &[Pod]) -> Result<Vec<PlannedCall>, Error> {
        let has_members = |all: &[KuryrLoadBalancer]| {
            all.iter().all(|it| it.status.settled.is_some() && !it.status.members.is_empty())
        };
        self.wait("the load balancer", self.args.timeout, has_members).await?;
        let all = self.cluster.list::<Service>().await?;
        let mut calls = Vec::new();
        let has_family = |ip: &&IpAddr| running.iter().flat_map(addresses).any(|own| own.is_ipv4() == ip.is_ipv4());
        for service in &all {
            let targets =
                service.spec.cluster_ips.iter().filter(has_family).zip(service.spec.ports.first().into_iter().cycle());
            for target in targets.map(|(address, port)| SocketAddr::new(*address, port.port)) {
                if service.namespace() == self.objects.namespace {
                    calls.push(("Service", target.to_string(), Call::Large(target)));
                } else if service.is_kubernetes_api() {
                    calls.push(("API server", target.to_string(), Call::Connect(target)));
                }
            }
        }
        if all.iter().flat_map(|service| &service.spec.ports).any(|port| port.port == 53) {
            calls.push(("DNS", "the Service by its name".into(), Call::ByName));
        } else {
            self.note("DNS", ["", ""], Verdict::Skipped, "The cluster has no Service on port 53.");
        }
        Ok(calls)
    }

    /// Returns the node and each address of the pod that the policy selects, or nothing if policies are not enforced.
    async fn policy_targets(&mut self, running: &[Pod]) -> Result<Vec<(String, IpAddr)>, Error> {
        let key = ObjectKey { namespace: self.objects.namespace.into(), name: GUARDED.into() };
        if self.cluster.get_by_list::<KuryrNetworkPolicy>(&key).await?.is_none() {
            self.note("policy", ["", ""], Verdict::Skipped, "The controller does not enforce NetworkPolicies.");
            return Ok(Vec::new());
        }
        let guarded = running.iter().filter(|pod| role_of(pod) == GUARDED);
        Ok(guarded.flat_map(|pod| addresses(pod).into_iter().map(|address| (node_of(pod), address))).collect())
    }

    async fn collect_results(&mut self, clients: &[(String, Vec<PlannedCall>)]) -> Result<(), Failure> {
        let is_client = |pod: &&Pod| clients.iter().any(|(name, _)| name == role_of(pod));
        let have_ended = |all: &[Pod]| all.iter().filter(is_client).all(|pod| termination_message(pod).is_some());
        let pods = self.wait("the clients' calls", self.args.timeout + CALLS_TIMEOUT, have_ended).await?;
        for (name, calls) in clients {
            let pod = pods.iter().find(|pod| role_of(pod) == name).ok_or("Somebody has deleted a test pod")?;
            let Some(message) = termination_message(pod) else {
                self.note("pod starts", [&node_of(pod), ""], Verdict::Failed, &self.why_not_running(pod).await);
                continue;
            };
            for (number, (test, to, _)) in calls.iter().enumerate() {
                self.note(
                    test,
                    [&node_of(pod), to],
                    if has_passed(&message, number) { Verdict::Ok } else { Verdict::Failed },
                    "",
                );
            }
        }
        Ok(())
    }
}
