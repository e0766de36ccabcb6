//! The checks of Octavia's objects that `kuryrctl explain` makes for both Services and Ingresses.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use crate::api::Id;
use crate::api::findings::Verdict::{Failed, Ok as Passed, Skipped};
use crate::api::findings::{Finding, Verdict};
use crate::api::octavia::{LoadBalancerTree, Member, Pool, State};
use crate::shared::plan::explain::{FetchResult, REPAIR};

pub fn load_balancer_finding(id: &Id, tree: &FetchResult<Option<LoadBalancerTree>>) -> Finding {
    const SUBJECT: &str = "Load balancer";
    let finding = match tree {
        Err(why) => Skipped.on(SUBJECT, why),
        Ok(None) => Failed.on(SUBJECT, format!("{id} has been deleted. {REPAIR}")),
        Ok(Some(LoadBalancerTree { load_balancer: balancer, .. })) => {
            let status = &balancer.state.provisioning_status;
            let provider = &balancer.provider;
            state_finding(SUBJECT, &balancer.state, format!("{id} is {status}, from the provider {provider}"))
        }
    };
    finding.with_command(format!("openstack loadbalancer status show {id}"))
}

/// Returns the addresses and ports of the members that are enabled and not in ERROR.
pub fn working_members(pool: &Pool) -> BTreeSet<SocketAddr> {
    let works = |it: &&Member| it.state.admin_state_up && !it.state.has_failed() && it.operating_status != "ERROR";
    pool.members.iter().filter(works).map(Member::target).collect()
}

/// Rates an Octavia object by its state. `detail` describes the object, and any problem is appended to it.
pub fn state_finding(subject: &str, state: &State, detail: String) -> Finding {
    match () {
        () if state.has_failed() => {
            Failed.on(subject, format!("{detail}. It is in ERROR; Octavia's log says why. {REPAIR}"))
        }
        () if !state.admin_state_up => Failed.on(subject, format!("{detail}. Somebody has disabled it. {REPAIR}")),
        () if state.is_pending() => Verdict::Warning.on(subject, detail),
        () => Passed.on(subject, detail),
    }
}
