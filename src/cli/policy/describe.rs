//! Puts the policy evaluator's results into words.

use std::collections::BTreeMap;

use k8s_openapi::api::networking::v1::NetworkPolicy;

use crate::api::ObjectKey;
use crate::api::kuryr_network_policy::KuryrNetworkPolicy;
use crate::features::policy::plan::evaluator::{Decision, Evaluation};

fn name(policy: &NetworkPolicy) -> String {
    ObjectKey::of(&policy.metadata).to_string()
}

/// Returns the outcome, the reason for egress, and the reason for ingress.
pub fn outcome_and_reasons(judgement: &Evaluation<'_>) -> [String; 3] {
    let reason = |ruling: &Decision<'_>| match ruling {
        Decision::NoPod => "not a pod".into(),
        Decision::NotIsolated => "no policy isolates it".into(),
        Decision::Exempt => "always allowed".into(),
        Decision::Allowed(policy, rule) => format!("rule {rule} of {}", name(policy)),
        Decision::Refused(policies) => {
            format!("no rule of {}", Vec::from_iter(policies.iter().map(|it| name(it))).join(", "))
        }
    };
    [
        if judgement.allows() { "allowed" } else { "refused" }.into(),
        reason(&judgement.egress),
        reason(&judgement.ingress),
    ]
}

/// Returns notes on where real traffic may differ from what the deciding policies say.
pub fn caveats(judgements: &[Evaluation<'_>], kuryr_policies: &[KuryrNetworkPolicy]) -> Vec<String> {
    let deciding =
        judgements.iter().flat_map(|judgement| judgement.egress.policies().iter().chain(judgement.ingress.policies()));
    let mut caveats = Vec::new();
    for (name, policy) in BTreeMap::from_iter(deciding.map(|policy| (name(policy), policy))) {
        let status =
            kuryr_policies.iter().map(|it| &it.status).find(|it| Some(&it.policy_uid) == policy.metadata.uid.as_ref());
        let caveat = match status {
            None => "It is not enforced, or not yet. See `kubectl describe networkpolicy`.".into(),
            Some(status) if status.policy_generation != policy.metadata.generation => {
                "Its last change is not applied yet.".into()
            }
            Some(status) => status.notices.join(" "),
        };
        if !caveat.is_empty() {
            caveats.push(format!("{name}: {caveat}"));
        }
    }
    if judgements.iter().any(|judgement| judgement.ingress == Decision::NoPod) {
        let caveat = "A TO that is not a pod admits all, for all that policies say. If it leads an outside client \
                      on to a pod, as a NodePort does, ask about that pod too, from `hidden`.";
        caveats.push(caveat.into());
    }
    caveats
}
