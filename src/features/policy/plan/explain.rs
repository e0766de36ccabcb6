//! Explains a NetworkPolicy for `kuryrctl explain`, by checking its security groups, their rules and their ports.

use std::collections::BTreeSet;

use super::gaps::enforcement_gap;
use super::groups::GroupKey;
use super::kuryr_network_policy::MAX_RULES_LISTED;
use crate::api::event::Warning;
use crate::api::findings::Verdict::{Failed, Ok as Passed, Skipped};
use crate::api::findings::{Finding, Verdict, counted, listed};
use crate::api::kuryr_network_policy::{DescribedGroup, FullKuryrNetworkPolicy};
use crate::api::kuryr_port::KuryrPort;
use crate::api::network_policy::NetworkPolicy;
use crate::api::neutron::{Direction, Port, Rule, SecurityGroupWithRules};
use crate::shared::plan::explain::{FetchResult, REPAIR, UNENFORCED, kubectl, missing};

const MAX_RULES_SHOWN: usize = 20;

pub struct PolicyResources<'a> {
    pub policy: &'a NetworkPolicy,
    pub warning: Option<&'a Warning>,
    pub kuryr_network_policy: Option<FullKuryrNetworkPolicy>,
    /// The KuryrPorts of the pods that the policy selects.
    pub selected: Vec<KuryrPort>,
    pub neutron: FetchResult<(Vec<SecurityGroupWithRules>, Vec<Port>)>,
}

fn describe_rule(rule: &Rule) -> String {
    let ports = match (rule.port_range_min, rule.port_range_max) {
        (Some(first), Some(last)) if first != last => format!(" {first}-{last}"),
        (port, _) => port.map(|port| format!(" {port}")).unwrap_or_default(),
    };
    let peer = rule.remote_group_id.as_ref().map(|group| format!("the group {group}, over {:?}", rule.ethertype));
    let peer = peer.unwrap_or_else(|| rule.remote_ip_prefix.unwrap_or(rule.ethertype.all_addresses()).to_string());
    let preposition = if rule.direction == Direction::Ingress { "from" } else { "to" };
    format!("{}{ports} {preposition} {peer}", rule.protocol.as_deref().unwrap_or("all"))
}

fn describe_purpose(purpose: &str) -> String {
    match GroupKey::from_purpose(purpose) {
        key if key.is_rule_group() => "which has rules of the policy".into(),
        key if key.is_peer_group() => "which holds the pods that a peer selects".into(),
        key => format!("for {key}"),
    }
}

impl PolicyResources<'_> {
    pub fn findings(&self) -> Vec<Finding> {
        let policy = self.policy;
        let key = self.policy.key();
        let state = format!("{} selects {}", policy.selector, counted(self.selected.len(), "pod"));
        let mut findings =
            vec![Passed.on("NetworkPolicy", state).with_command(kubectl("describe", "networkpolicy", &key))];
        let Some(FullKuryrNetworkPolicy { status, .. }) = &self.kuryr_network_policy else {
            findings.push(missing(
                "KuryrNetworkPolicy",
                "There is none, so the policy has no effect",
                self.warning,
                UNENFORCED,
            ));
            return findings;
        };
        let is_applied = status.brief.has_applied(policy);
        let finding = match () {
            () if is_applied => Passed.on("KuryrNetworkPolicy", "applied"),
            () if status.rules_made < status.rules_planned => {
                let made = status.rules_made;
                let planned = status.rules_planned;
                let progress = format!("It is being applied, and has {made} of its {planned} rules");
                missing("KuryrNetworkPolicy", &progress, self.warning, "Ask again in a minute.")
            }
            () => missing(
                "KuryrNetworkPolicy",
                "It is not applied yet",
                self.warning,
                "Check that kuryr-controller runs.",
            ),
        };
        findings.push(finding.with_command(kubectl("get", "kuryrnetworkpolicy", &key)));
        findings.extend(status.brief.notices.iter().map(|notice| Verdict::Warning.on("Notice", notice)));
        for DescribedGroup { id, purpose } in &status.groups {
            let shown = |finding: Finding| finding.with_command(format!("openstack security group rule list {id}"));
            let group = match self.neutron.as_ref().map(|(groups, _)| groups.iter().find(|group| group.id == *id)) {
                Err(why) => Err(Skipped.on("Security group", why)),
                Ok(found) => {
                    found.ok_or_else(|| Failed.on("Security group", format!("{id} has been deleted. {REPAIR}")))
                }
            };
            findings.push(shown(group.clone().map_or_else(
                |finding| finding,
                |_| Passed.on("Security group", format!("{id}, {}", describe_purpose(purpose))),
            )));
            let Ok(group) = group else { continue };
            // The KuryrNetworkPolicy lags behind Neutron while rules are being changed.
            if is_applied && Some(id) == status.brief.security_group_id.as_ref() {
                let recorded = BTreeSet::from_iter(status.security_group_rules.iter().map(|it| &it.rule));
                findings.extend(rule_findings(&recorded, &group.rules.iter().map(|it| &it.rule).collect()));
            }
        }
        if let Ok((_, ports)) = &self.neutron {
            findings.push(self.ports_finding(ports, is_applied));
        }
        let gaps = Vec::from_iter(
            self.selected.iter().filter_map(|kuryr_port| Some((kuryr_port.key(), enforcement_gap(kuryr_port)?))),
        );
        if let Some((_, gap)) = gaps.first() {
            let pods = listed(gaps.iter().map(|(pod, _)| pod));
            findings.push(Failed.on("Enforcement", format!("It does not hold on every interface of {pods}. {gap}")));
        }
        findings
    }

    fn ports_finding(&self, ports: &[Port], is_applied: bool) -> Finding {
        let main = self.kuryr_network_policy.as_ref().and_then(|it| it.status.brief.security_group_id.as_ref());
        let is_in_groups = |kuryr_port: &KuryrPort, port: &Port| {
            kuryr_port.status.security_groups.as_deref().is_some_and(|groups| port.has_security_groups(groups))
                && main.is_none_or(|main| port.security_groups.contains(main))
        };
        let has_wrong_groups = |kuryr_port: &&KuryrPort| {
            let takes_groups = |port: &&Port| {
                port.has_port_security() || kuryr_port.further_vifs().all(|(_, vif)| vif.port != port.id)
            };
            ports
                .iter()
                .filter(takes_groups)
                .any(|port| kuryr_port.ports().any(|id| id == port.id) && !is_in_groups(kuryr_port, port))
        };
        let finding = match listed(self.selected.iter().filter(has_wrong_groups).map(KuryrPort::key)) {
            none if none.is_empty() => Passed.on("Ports", format!("{} in the right groups", ports.len())),
            some if !is_applied => Verdict::Warning.on("Ports", format!("Those of {some} are yet to join the groups")),
            some => Failed.on("Ports", format!("Those of {some} are in the wrong groups. {REPAIR}")),
        };
        main.iter()
            .fold(finding, |finding, main| finding.with_command(format!("openstack port list --security-group {main}")))
    }
}

fn rule_findings(recorded: &BTreeSet<&Rule>, present: &BTreeSet<&Rule>) -> Vec<Finding> {
    let wrong = |what: &str, rule: &Rule| Failed.on("Rule", format!("{} {what}. {REPAIR}", describe_rule(rule)));
    let lost = recorded.difference(present).map(|rule| wrong("is missing", rule));
    // If the KuryrNetworkPolicy's list was truncated, a rule that is not in it may still be the policy's.
    let added = present.difference(recorded).filter(|_| recorded.len() < MAX_RULES_LISTED);
    let correct = recorded.intersection(present).map(|rule| Passed.on("Rule", describe_rule(rule)));
    let mut findings = Vec::from_iter(lost.chain(added.map(|rule| wrong("is not the policy's", rule))).chain(correct));
    if let Some(more) = findings.len().checked_sub(MAX_RULES_SHOWN).filter(|more| *more > 0) {
        findings.truncate(MAX_RULES_SHOWN);
        findings.push(Skipped.on("Rule", format!("and {more} more")));
    }
    findings
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::neutron::Family;
    use crate::testing::from;

    #[test]
    fn a_policy_that_is_being_applied_says_how_far_it_is_and_no_rule_is_blamed() {
        let policy = from(json!({"metadata": {"uid": "u1", "generation": 1}}));
        let rule = json!({"id": "r1", "security_group_id": "main", "direction": "ingress", "ethertype": "IPv4"});
        let details = |applied: bool| {
            let status = json!({
                "policyUid": "u1", "policyGeneration": 1, "applied": applied, "rulesMade": 30, "rulesPlanned": 5000,
                "securityGroupId": "main", "groups": [{"id": "main", "purpose": "rules/u1"}],
            });
            let neutron = Ok((from(json!([{"id": "main", "security_group_rules": [rule]}])), Vec::new()));
            let stored = Some(from(json!({"status": status})));
            let findings = PolicyResources {
                policy: &policy,
                warning: None,
                kuryr_network_policy: stored,
                selected: Vec::new(),
                neutron,
            }
            .findings();
            String::from_iter(findings.into_iter().map(|finding| finding.detail))
        };
        assert!(details(false).contains("has 30 of its 5000 rules") && !details(false).contains("not the policy's"));
        assert!(details(true).contains("not the policy's") && details(true).contains("main, which has rules of"));
    }

    #[test]
    fn a_rule_that_is_lost_or_added_comes_first() {
        let [web, dns, all] = [Some(80), Some(53), None].map(|port| Rule {
            protocol: port.map(|_| "tcp".into()),
            port_range_min: port,
            port_range_max: port,
            ..Rule::any(Direction::Ingress, Family::IPv4)
        });
        let findings = rule_findings(&[&web, &dns].into(), &[&web, &all].into());
        let details = Vec::from_iter(findings.iter().map(|finding| finding.detail.trim_end_matches(REPAIR)));
        assert_eq!(
            details,
            ["tcp 53 from 0.0.0.0/0 is missing. ", "all from 0.0.0.0/0 is not the policy's. ", "tcp 80 from 0.0.0.0/0"]
        );
    }
}
