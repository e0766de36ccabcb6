//! From a NetworkPolicy to its security groups, their rules and the ports that are in them.

use std::collections::BTreeSet;

use super::gaps::gap_in_policies;
use super::record::MOST_RULES_LISTED;
use crate::api::event::Warning;
use crate::api::findings::Verdict::{Failed, Ok as Well, Skipped};
use crate::api::findings::{Finding, Verdict, counted, listed};
use crate::api::kuryr_network_policy::{DescribedGroup, PolicyRecordInFull};
use crate::api::kuryr_port::KuryrPort;
use crate::api::network_policy::NetworkPolicy;
use crate::api::neutron::{Direction, GroupWithRules, Port, Rule};
use crate::shared::plan::explain::{REPAIR, Seen, UNENFORCED, kubectl, missing};

const MOST_RULES_SHOWN: usize = 20;

pub struct Links<'a> {
    pub policy: &'a NetworkPolicy,
    pub warning: Option<&'a Warning>,
    pub record: Option<PolicyRecordInFull>,
    /// Of the pods that it selects.
    pub selected: Vec<KuryrPort>,
    pub neutron: Seen<(Vec<GroupWithRules>, Vec<Port>)>,
}

fn in_words(rule: &Rule) -> String {
    let ports = match (rule.port_range_min, rule.port_range_max) {
        (Some(first), Some(last)) if first != last => format!(" {first}-{last}"),
        (port, _) => port.map(|port| format!(" {port}")).unwrap_or_default(),
    };
    let peer = rule.remote_group_id.as_ref().map(|group| format!("the group {group}, over {:?}", rule.ethertype));
    let peer = peer.unwrap_or_else(|| rule.remote_ip_prefix.unwrap_or(rule.ethertype.everything()).to_string());
    let way = if rule.direction == Direction::Ingress { "from" } else { "to" };
    format!("{}{ports} {way} {peer}", rule.protocol.as_deref().unwrap_or("all"))
}

impl Links<'_> {
    pub fn chain(&self) -> Vec<Finding> {
        let policy = self.policy;
        let key = self.policy.key();
        let state = format!("{} selects {}", policy.selector, counted(self.selected.len(), "pod"));
        let mut chain = vec![Well.on("NetworkPolicy", state).shown_by(kubectl("describe", "networkpolicy", &key))];
        let Some(PolicyRecordInFull { status, .. }) = &self.record else {
            chain.push(missing(
                "KuryrNetworkPolicy",
                "There is none, so the policy has no effect",
                self.warning,
                UNENFORCED,
            ));
            return chain;
        };
        let is_applied = status.brief.has_applied(policy);
        let link = match () {
            () if is_applied => Well.on("KuryrNetworkPolicy", "applied"),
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
        chain.push(link.shown_by(kubectl("get", "kuryrnetworkpolicy", &key)));
        chain.extend(status.brief.notices.iter().map(|notice| Verdict::Warning.on("Notice", notice)));
        for DescribedGroup { id, purpose } in &status.groups {
            let shown = |link: Finding| link.shown_by(format!("openstack security group rule list {id}"));
            let group = match self.neutron.as_ref().map(|(groups, _)| groups.iter().find(|group| group.id == *id)) {
                Err(why) => Err(Skipped.on("Security group", why)),
                Ok(found) => {
                    found.ok_or_else(|| Failed.on("Security group", format!("{id} has been deleted. {REPAIR}")))
                }
            };
            chain.push(shown(
                group.clone().map_or_else(|link| link, |_| Well.on("Security group", format!("{id}, for {purpose}"))),
            ));
            let Ok(group) = group else { continue };
            // The record lags behind Neutron while rules are being changed.
            if is_applied && Some(id) == status.brief.security_group_id.as_ref() {
                let recorded = BTreeSet::from_iter(status.security_group_rules.iter().map(|it| &it.rule));
                chain.extend(rule_links(&recorded, &group.rules.iter().map(|it| &it.rule).collect()));
            }
        }
        if let Ok((_, ports)) = &self.neutron {
            chain.push(self.ports_link(ports, is_applied));
        }
        let gaps =
            Vec::from_iter(self.selected.iter().filter_map(|record| Some((record.key(), gap_in_policies(record)?))));
        if let Some((_, gap)) = gaps.first() {
            let pods = listed(gaps.iter().map(|(pod, _)| pod));
            chain.push(Failed.on("Enforcement", format!("It does not hold on every interface of {pods}. {gap}")));
        }
        chain
    }

    fn ports_link(&self, ports: &[Port], is_applied: bool) -> Finding {
        let main = self.record.as_ref().and_then(|it| it.status.brief.security_group_id.as_ref());
        let is_in_groups = |record: &KuryrPort, port: &Port| {
            record.status.security_groups.as_deref().is_some_and(|groups| port.has_groups(groups))
                && main.is_none_or(|main| port.security_groups.contains(main))
        };
        let is_astray = |record: &&KuryrPort| {
            let takes_groups =
                |port: &&Port| port.has_port_security() || record.further_vifs().all(|(_, vif)| vif.port != port.id);
            ports
                .iter()
                .filter(takes_groups)
                .any(|port| record.ports().any(|id| id == port.id) && !is_in_groups(record, port))
        };
        let link = match listed(self.selected.iter().filter(is_astray).map(KuryrPort::key)) {
            none if none.is_empty() => Well.on("Ports", format!("{} in the right groups", ports.len())),
            some if !is_applied => Verdict::Warning.on("Ports", format!("Those of {some} are yet to join the groups")),
            some => Failed.on("Ports", format!("Those of {some} are in the wrong groups. {REPAIR}")),
        };
        main.iter().fold(link, |link, main| link.shown_by(format!("openstack port list --security-group {main}")))
    }
}

fn rule_links(recorded: &BTreeSet<&Rule>, present: &BTreeSet<&Rule>) -> Vec<Finding> {
    let wrong = |what: &str, rule: &Rule| Failed.on("Rule", format!("{} {what}. {REPAIR}", in_words(rule)));
    let lost = recorded.difference(present).map(|rule| wrong("is missing", rule));
    // A record lists only so many.
    let added = present.difference(recorded).filter(|_| recorded.len() < MOST_RULES_LISTED);
    let well = recorded.intersection(present).map(|rule| Well.on("Rule", in_words(rule)));
    let mut links = Vec::from_iter(lost.chain(added.map(|rule| wrong("is not the policy's", rule))).chain(well));
    if let Some(more) = links.len().checked_sub(MOST_RULES_SHOWN).filter(|more| *more > 0) {
        links.truncate(MOST_RULES_SHOWN);
        links.push(Skipped.on("Rule", format!("and {more} more")));
    }
    links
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
        let said = |applied: bool| {
            let status = json!({
                "policyUid": "u1", "policyGeneration": 1, "applied": applied, "rulesMade": 30, "rulesPlanned": 5000,
                "securityGroupId": "main", "groups": [{"id": "main", "purpose": "rules/u1"}],
            });
            let neutron = Ok((from(json!([{"id": "main", "security_group_rules": [rule]}])), Vec::new()));
            let record = Some(from(json!({"status": status})));
            let chain = Links { policy: &policy, warning: None, record, selected: Vec::new(), neutron }.chain();
            String::from_iter(chain.into_iter().map(|link| link.detail))
        };
        assert!(said(false).contains("has 30 of its 5000 rules") && !said(false).contains("not the policy's"));
        assert!(said(true).contains("not the policy's"));
    }

    #[test]
    fn a_rule_that_is_lost_or_added_comes_first() {
        let [web, dns, all] = [Some(80), Some(53), None].map(|port| Rule {
            protocol: port.map(|_| "tcp".into()),
            port_range_min: port,
            port_range_max: port,
            ..Rule::any(Direction::Ingress, Family::IPv4)
        });
        let links = rule_links(&[&web, &dns].into(), &[&web, &all].into());
        let said = Vec::from_iter(links.iter().map(|link| link.detail.trim_end_matches(REPAIR)));
        assert_eq!(
            said,
            ["tcp 53 from 0.0.0.0/0 is missing. ", "all from 0.0.0.0/0 is not the policy's. ", "tcp 80 from 0.0.0.0/0"]
        );
    }
}
