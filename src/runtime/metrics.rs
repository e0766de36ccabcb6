//! Declares every Prometheus metric. A process exports only the metrics that it has used.

use std::sync::{LazyLock, Mutex, OnceLock};

use prometheus_client::encoding::{EncodeMetric, prometheus_text};
use prometheus_client::metrics::TypedMetric;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets, linear_buckets};
use prometheus_client::registry::Registry;

use super::lock;

static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(Mutex::default);

type Labels<const N: usize> = [(&'static str, String); N];

/// A metric that has one series for each combination of values of its `N` labels.
pub struct Metric<M, const N: usize> {
    name: &'static str,
    help: &'static str,
    labels: [&'static str; N],
    make: fn() -> M,
    family: OnceLock<Family<Labels<N>, M>>,
}

impl<M, const N: usize> Metric<M, N>
where
    M: EncodeMetric + TypedMetric + Clone + std::fmt::Debug + Send + Sync + 'static,
{
    pub fn of(&self, values: [&str; N]) -> M {
        self.family().get_or_create_owned(&std::array::from_fn(|at| (self.labels[at], values[at].to_owned())))
    }

    /// Removes every series, so that stale ones disappear when a set of gauges is computed again.
    pub fn clear(&self) {
        self.family().clear();
    }

    fn family(&self) -> &Family<Labels<N>, M> {
        self.family.get_or_init(|| {
            let family = Family::new_with_constructor(self.make);
            // The registry adds its own full stop to the help text.
            lock(&REGISTRY).register(self.name, self.help.trim().trim_end_matches('.'), family.clone());
            family
        })
    }
}

/// Converts a count to a gauge's value. It saturates, because an IPv6 subnet can have more free addresses than fit.
pub fn count(number: usize) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

/// Returns all metrics in Prometheus' text format.
pub fn render() -> String {
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = prometheus_text::encode(&mut text, &lock(&REGISTRY));
    text
}

/// Returns a histogram with `tens` buckets of ten seconds each, as the Python Kuryr had. It has finer buckets below ten
/// seconds too, because nearly all of our times fall there.
fn seconds_histogram(tens: u16) -> Histogram {
    let below_ten = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0];
    Histogram::new(below_ten.into_iter().chain(linear_buckets(10.0, 10.0, tens)))
}

macro_rules! metrics {
    ($($(#[doc = $help:literal])+ $id:ident: $kind:ident = $name:literal [$($label:literal),*] $(, $make:expr)?;)+) => {
        $($(#[doc = $help])+ pub static $id: Metric<$kind, { <[&str]>::len(&[$($label),*]) }> = Metric {
            name: $name,
            help: concat!($($help),+),
            labels: [$($label),*],
            make: metrics!(@make $kind $($make)?),
            family: OnceLock::new(),
        };)+

        /// The name and the type of every metric.
        #[cfg(test)]
        const ALL: &[(&str, &str)] = &[$(($name, stringify!($kind))),+];
    };
    (@make $kind:ident) => { $kind::default };
    (@make $kind:ident $make:expr) => { $make };
}

metrics! {
    /// Always 1, with the version as a label.
    BUILD: Gauge = "kuryr_build_info" ["program", "version"];
    /// 1 while /ready answers 200.
    READY: Gauge = "kuryr_ready" [];
    /// 1 if the last reload was refused.
    RELOAD_FAILED: Gauge = "kuryr_reload_failed" [];
    /// When the Kubernetes token or client certificate in use expires, unless kubelet renews it.
    CREDENTIALS_EXPIRY: Gauge = "kuryr_kubernetes_credentials_expiry_timestamp_seconds" [];
    /// When the service renews its Kubernetes token next. It is in the past while that fails.
    TOKEN_RENEWAL: Gauge = "kuryr_kubernetes_token_renewal_timestamp_seconds" [];
    /// Warning Events, by reason.
    WARNINGS: Counter = "kuryr_warnings" ["reason"];

    /// 1 on the controller that leads.
    LEADER: Gauge = "kuryr_leader" [];
    /// The buckets of nodes and of Services that this controller owns.
    SHARDS: Gauge = "kuryr_controller_shares" ["kind"];
    /// Objects in each work queue: waiting for a pass, in one, or backing off after one has failed.
    QUEUE_DEPTH: Gauge = "kuryr_queue_depth" ["queue", "state"];
    /// Calls to OpenStack.
    OPENSTACK_CALLS: Counter = "kuryr_openstack_calls" ["service", "method", "resource", "outcome"];
    /// How long calls to OpenStack took, without the wait for their turn.
    OPENSTACK_SECONDS: Histogram = "kuryr_openstack_call_duration_seconds" ["service", "method"], || seconds_histogram(6);
    /// Seconds from the controller's first sight of a scheduled pod until its port is active.
    POD_CREATION: Histogram = "kuryr_pod_creation_latency" [], || seconds_histogram(12);
    /// Pods that have found a warm port (hit), or had to wait for one (miss).
    POOL_CLAIMS: Counter = "kuryr_pool_claims" ["result"];
    /// The ports of each node's pools: ready, wanted and in use.
    POOL_PORTS: Gauge = "kuryr_pool_ports" ["node", "state"];
    /// Scheduled pods that need a port, by whether they have one.
    PODS: Gauge = "kuryr_pods" ["state"];
    /// Services' load balancers, by whether they match their plan.
    BALANCERS: Gauge = "kuryr_load_balancers" ["state"];
    /// NetworkPolicies, by whether they are applied.
    POLICIES: Gauge = "kuryr_network_policies" ["state"];
    /// What is left of each Neutron quota. -1 is no limit.
    QUOTA_FREE: Gauge = "kuryr_quota_free_count" ["resource"];
    /// Free addresses in each subnet that pods are on.
    SUBNET_FREE: Gauge = "kuryr_port_quota_per_subnet" ["subnet_id", "subnet_name"];
    /// Members in each pool of the balancers of the API and of cluster DNS.
    CRITICAL_MEMBERS: Gauge = "kuryr_critical_lb_members_count" ["lb_name", "lb_pool_name"];
    /// 1 for the provisioning status that each of those balancers has.
    CRITICAL_STATE: Gauge = "kuryr_critical_lb_state" ["lb_name", "kuryr_critical_lb_state"];
    /// Times that a load balancer was reported stuck.
    BALANCER_TIMEOUTS: Counter = "kuryr_load_balancer_readiness" [];
    /// Times that a port was reported not to become active.
    PORT_TIMEOUTS: Counter = "kuryr_port_readiness" [];

    /// How long CNI calls took.
    CNI_SECONDS: Histogram = "kuryr_cni_request_duration_seconds" ["command", "error"], || seconds_histogram(18);
    /// The phases of a CNI ADD: waiting for the port, plugging it, and waiting for traffic to flow.
    POD_START_SECONDS: Histogram = "kuryr_pod_start_phase_seconds" ["phase"], || seconds_histogram(6);
    /// Pods that are attached on this node.
    ATTACHED_PODS: Gauge = "kuryr_attached_pods" [];
    /// The backends in this node's Service table.
    SERVICE_BACKENDS: Gauge = "kuryr_service_backends" [];
    /// Seconds from the change of a pod or Service until this node's table has the resulting endpoints.
    SERVICE_PROGRAMMING_SECONDS: Histogram = "kuryr_service_programming_duration_seconds" [], || seconds_histogram(6);
    /// The last part of that time, from when the daemon hears of the changed EndpointSlice.
    SERVICE_SYNC_SECONDS: Histogram = "kuryr_service_sync_duration_seconds" [], || Histogram::new(exponential_buckets(0.0001, 4.0, 9));
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn exported_names() -> impl Iterator<Item = String> {
        ALL.iter().map(|(name, kind)| if *kind == "Counter" { format!("{name}_total") } else { name.to_string() })
    }

    fn names_in(file: &str) -> BTreeSet<String> {
        let text = std::fs::read_to_string(format!("{}/{file}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        words.filter(|word| word.starts_with("kuryr_")).map(Into::into).collect()
    }

    #[test]
    fn the_manual_lists_every_metric_and_no_other() {
        assert_eq!(names_in("docs/monitoring.md"), exported_names().collect());
    }

    #[test]
    fn the_alerts_and_the_dashboard_ask_only_for_metrics_that_exist() {
        let series = |name: String| ["", "_bucket", "_count", "_sum"].map(|end| format!("{name}{end}"));
        let known = BTreeSet::from_iter(exported_names().flat_map(series));
        for file in ["etc/kuryr/monitoring/alerts.yaml", "etc/kuryr/monitoring/dashboard.json"] {
            let asked = names_in(file);
            assert!(!asked.is_empty() && asked.is_subset(&known), "{file}: {:?}", asked.difference(&known));
        }
    }

    #[test]
    fn the_python_kuryrs_names_and_buckets_are_kept_and_labels_stay_text() {
        POD_CREATION.of([]).observe(0.2);
        PORT_TIMEOUTS.of([]).inc();
        SUBNET_FREE.of(["id", "a\"b\nc"]).set(3);
        let text = render();
        for series in [
            "kuryr_pod_creation_latency_bucket{le=\"10\"} 1",
            "kuryr_pod_creation_latency_bucket{le=\"120\"} 1",
            "kuryr_port_readiness_total",
            r#"kuryr_port_quota_per_subnet{subnet_id="id",subnet_name="a\"b\nc"} 3"#,
        ] {
            assert!(text.contains(series), "{series} is not in {text}");
        }
    }
}
