//! Takes the policies over from the Python Kuryr without interrupting allowed traffic.
//!
//! The Python Kuryr's rules name addresses, while ours name groups that the peers have yet to join. So its groups keep
//! their rules and their ports until all of ours are in place. Its KuryrNetworkPolicies also stay unchanged until then,
//! so that a new leader can resume the takeover.

use std::collections::HashSet;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::PolicyReconciler;
use crate::api::Id;
use crate::api::neutron::SecurityGroupWithRules;
use crate::clients::openstack::Error;
use crate::config::ControllerSettings;
use crate::features::policy::plan::changes::MAX_RULES_BEFORE_REPLACING;
use crate::features::policy::plan::groups::{GroupKey, QuotaCut};
use crate::features::policy::plan::kuryr_network_policy::inherited_description;
use crate::features::policy::plan::membership::has_main_group;
use crate::framework::caches::Caches;
use crate::runtime::lock;

/// The old rules may allow too much, so they are removed after this time even if a pod or a group is not ready.
const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(300);
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The time allowed for every node to get the flows for what Neutron has accepted. Nothing reports when they have.
const PROPAGATION_DELAY: Duration = Duration::from_secs(3);

pub fn inherited_groups(settings: &ControllerSettings, caches: &Caches) -> HashSet<Id> {
    let kuryr_policies = caches.kuryr_network_policies.all().into_iter().filter(|_| settings.enforce_policies);
    kuryr_policies.filter(|it| it.is_inherited()).filter_map(|it| it.status.security_group_id.clone()).collect()
}

impl PolicyReconciler<'_> {
    pub fn is_taking_over(&self) -> bool {
        !lock(&self.state).inherited.is_empty()
    }

    /// Writes our mark on the Python Kuryr's groups. Each one becomes its policy's main group, or else is retired.
    pub(super) async fn adopt_inherited(&self, found: &mut [SecurityGroupWithRules]) -> Result<(), Error> {
        for kuryr_policy in self.kuryr_policies.all().iter().filter(|kuryr_policy| kuryr_policy.is_inherited()) {
            let key = kuryr_policy.key();
            let id = kuryr_policy.status.security_group_id.as_ref();
            let description = inherited_description(&key.namespace, &key.name);
            let policy = self.policies.get(&key).filter(|policy| self.are_enforced() && has_main_group(policy));
            let mark = policy.map(|policy| GroupKey::of_policy(&policy).mark(&self.clients.cluster_id).to_string());
            let mark = mark.filter(|mark| found.iter().all(|group| group.description != *mark));
            let Some(group) = found.iter_mut().find(|it| Some(&it.id) == id && it.description == description) else {
                continue;
            };
            // A group with many rules is retired, because Neutron deletes rules one at a time and new pods would have
            // to wait for that.
            match mark.filter(|_| group.rules.len() <= MAX_RULES_BEFORE_REPLACING) {
                Some(mark) => {
                    self.clients.neutron.update_security_group(&group.id, None, &mark).await?;
                    group.description = mark;
                    info!("NetworkPolicy {key} keeps security group {} from the Python Kuryr", group.id);
                }
                None => {
                    group.description = self.retire_group(&group.id).await?;
                    info!(
                        "Security group {} of NetworkPolicy {key} is the Python Kuryr's, and will be deleted",
                        group.id
                    );
                }
            }
        }
        Ok(())
    }

    pub(super) async fn finish_takeover(&self) {
        if !self.is_taking_over() {
            return;
        }
        while self.plan_as_leader().is_none() {
            sleep(POLL_INTERVAL).await;
        }
        let prepared = async {
            while !self.is_prepared() {
                sleep(POLL_INTERVAL).await;
            }
            sleep(PROPAGATION_DELAY).await;
        };
        match timeout(TAKEOVER_TIMEOUT, prepared).await {
            Ok(()) => info!("Every pod is in its new security groups, and the Python Kuryr's rules are removed"),
            Err(_) => warn!(
                "The Python Kuryr's rules are removed although a pod or group is not ready, which may stop traffic \
                 that should pass. See `kubectl get kuryrnetworkpolicies -A`."
            ),
        }
        let mut state = lock(&self.state);
        state.inherited.clear();
        state.group_state.existing().keys().for_each(|key| self.group_queue.push(key.clone()));
        self.kuryr_policies.all().iter().for_each(|it| self.status_queue.push(it.key()));
        self.caches.pods.all().iter().for_each(|pod| self.wakeups.pods.push(pod.key()));
    }

    /// Whether every group has its new rules, and every running pod is in its new groups.
    fn is_prepared(&self) -> bool {
        let state = &*lock(&self.state);
        let Some(plan) = &state.plan else { return false };
        let has_rules =
            plan.groups.iter().filter(|(key, it)| !key.is_spare() && it.cut() != Some(QuotaCut::Group)).all(
                |(key, wanted)| {
                    let remaining = state.group_state.changes(key, wanted);
                    state.group_state.id_of(key).is_some() && remaining.create.is_empty() && !remaining.lacks_peers
                },
            );
        has_rules
            && self.caches.pods.all().iter().filter(|pod| pod.has_network() && !pod.is_finished()).all(|pod| {
                let kuryr_port = self.caches.kuryr_ports.get(&pod.key());
                let scope = state.scopes.get(pod.namespace());
                let Some((kuryr_port, scope)) = kuryr_port.filter(|it| it.is_for(pod)).zip(scope) else { return true };
                let present = kuryr_port.status.security_groups.as_deref().unwrap_or_default();
                let wanted =
                    scope.membership(pod, kuryr_port.pod_options().class.groups.as_deref(), &state.original_groups);
                wanted.is_some_and(|it| {
                    it.groups.iter().filter_map(|key| state.group_state.id_of(key)).all(|id| present.contains(&id))
                })
            })
    }
}
