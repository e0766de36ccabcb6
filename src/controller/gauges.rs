//! The gauges that only the leader exports. They are computed when Prometheus scrapes.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use prometheus_client::metrics::gauge::Gauge;
use tokio::time::Instant;
use tracing::debug;

use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::pod::Pod;
use crate::api::{ObjectKey, neutron};
use crate::clients::openstack::Error;
use crate::runtime::metrics::count;
use crate::runtime::{Scrapes, metrics};
use crate::shared::context::Context;

/// The gauges that need calls to OpenStack are refreshed at most this often, however many scrapes there are.
const OPENSTACK_REFRESH_INTERVAL: Duration = Duration::from_secs(60);
/// Little else in the cluster works without these Services.
const CRITICAL_SERVICES: [&str; 3] = ["default/kubernetes", "kube-system/kube-dns", "openshift-dns/dns-default"];
const PROVISIONING_STATES: [&str; 6] =
    ["ACTIVE", "DELETED", "ERROR", "PENDING_CREATE", "PENDING_DELETE", "PENDING_UPDATE"];

pub fn reset_for_standby() {
    metrics::LEADER.of([]).set(0);
    // These series are created at zero, so that `rate()` can see their first increase.
    let _ = (metrics::PORT_TIMEOUTS.of([]), metrics::BALANCER_TIMEOUTS.of([]), metrics::POD_CREATION.of([]));
    let _ = ["hit", "miss"].map(|result| metrics::POOL_CLAIMS.of([result]));
    for gauge in [&metrics::PODS, &metrics::BALANCERS, &metrics::POLICIES, &metrics::QUOTA_FREE] {
        gauge.clear();
    }
    let members = &metrics::CRITICAL_MEMBERS;
    let state = &metrics::CRITICAL_STATE;
    for gauge in [&metrics::QUEUE_DEPTH, &metrics::POOL_PORTS, &metrics::SUBNET_FREE, members, state] {
        gauge.clear();
    }
}

pub async fn run_as_leader(context: &Context, scrapes: &Scrapes) -> Infallible {
    metrics::LEADER.of([]).set(1);
    let mut last_refresh: Option<Instant> = None;
    let refresh_from_openstack = async || {
        if last_refresh.is_none_or(|at| at.elapsed() >= OPENSTACK_REFRESH_INTERVAL) {
            last_refresh = Some(Instant::now());
            let outcomes =
                tokio::join!(update_quotas(context), update_subnets(context), update_critical_states(context));
            for error in <[_; 3]>::from(outcomes).into_iter().filter_map(Result::err) {
                debug!("A metric keeps its last value. {error}");
            }
        }
    };
    tokio::select! {
        never = scrapes.run_on_each(async || update_from_caches(context)) => never,
        never = scrapes.run_on_each(refresh_from_openstack) => never,
    }
}

fn update_from_caches(context: &Context) {
    let split = |gauge: &metrics::Metric<Gauge, 1>, states: [&str; 2], verdicts: Vec<bool>| {
        for (state, wanted) in states.into_iter().zip([true, false]) {
            gauge.of([state]).set(count(verdicts.iter().filter(|it| **it == wanted).count()));
        }
    };
    let has_port = |pod: &Pod| context.caches.kuryr_ports.get(&pod.key()).is_some_and(|it| it.has_port_for(pod));
    let pods = context.caches.pods.all().into_iter().filter(|pod| pod.needs_port() && !pod.is_terminating());
    split(&metrics::PODS, ["served", "waiting"], pods.map(|pod| has_port(&pod)).collect());
    let settled = context.caches.kuryr_load_balancers.all().into_iter().map(|it| it.status.settled.is_some());
    split(&metrics::BALANCERS, ["settled", "changing"], settled.collect());
    let applied = context.caches.kuryr_network_policies.all().into_iter().map(|it| it.status.applied);
    split(&metrics::POLICIES, ["applied", "pending"], applied.collect());

    metrics::POOL_PORTS.clear();
    for pool in context.caches.pools.all() {
        let summary = &pool.status.summary;
        let counts = [summary.ready, summary.unchecked, summary.wanted, summary.in_use];
        for (state, ports) in ["ready", "unchecked", "wanted", "in_use"].into_iter().zip(counts) {
            metrics::POOL_PORTS.of([&pool.spec.node_name, state]).inc_by(count(ports.unwrap_or(0)));
        }
    }
    metrics::CRITICAL_MEMBERS.clear();
    for (name, load_balancer) in critical_balancers(context) {
        for pool in &load_balancer.status.pools {
            let members = load_balancer.status.members.iter().filter(|member| member.pool_id == pool.id);
            metrics::CRITICAL_MEMBERS.of([name, &pool.name]).set(count(members.count()));
        }
    }
}

fn critical_balancers(context: &Context) -> impl Iterator<Item = (&'static str, Arc<KuryrLoadBalancer>)> {
    CRITICAL_SERVICES
        .into_iter()
        .filter_map(|name| Some((name, context.caches.kuryr_load_balancers.get(&ObjectKey::parse(name)?)?)))
}

async fn update_quotas(context: &Context) -> Result<(), Error> {
    let quotas = context.clients.neutron.quotas(context.topology.defaults().project.as_ref()).await?;
    for quota in neutron::QUOTAS {
        let free = quotas.get(quota.resource).map_or(-1, |room| count(room.free));
        metrics::QUOTA_FREE.of([&format!("{}s", quota.resource)]).set(free);
    }
    Ok(())
}

async fn update_subnets(context: &Context) -> Result<(), Error> {
    let subnets = context.clients.neutron.ip_availabilities(&context.topology.defaults()).await?;
    metrics::SUBNET_FREE.clear();
    for subnet in subnets {
        metrics::SUBNET_FREE.of([subnet.id.as_str(), &subnet.name]).set(count(subnet.capacity.free));
    }
    Ok(())
}

async fn update_critical_states(context: &Context) -> Result<(), Error> {
    let mut statuses = BTreeMap::new();
    for (name, load_balancer) in critical_balancers(context) {
        if let Some(id) = load_balancer.load_balancer_id() {
            let balancer = context.clients.octavia.load_balancer(id).await?;
            statuses.insert(name, balancer.map_or("DELETED".into(), |it| it.state.provisioning_status));
        }
    }
    metrics::CRITICAL_STATE.clear();
    for (name, status) in statuses {
        for state in PROVISIONING_STATES {
            metrics::CRITICAL_STATE.of([name, state]).set((state == status).into());
        }
    }
    Ok(())
}
