//! Decides whether the section `[grants]` of `kuryr.conf` lets a namespace use a resource.

use std::net::IpAddr;

use crate::api::Id;
use crate::api::neutron::{Identity, Named};
use crate::config::{GrantList, Grants};
use crate::shared::topology::plan::resources::resolve_reference;

fn matches(pattern: &str, text: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => text.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => pattern == text,
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error(
    "Namespace {namespace} may not use {what}. Ask the operator to add `{item}` to [grants] {option} in kuryr.conf \
     and restart kuryr-controller, or remove the annotation from the pod and its namespace."
)]
pub struct NotGranted {
    namespace: String,
    pub what: String,
    option: &'static str,
    item: String,
}

/// The resources that one option of `[grants]` lets one namespace use.
#[derive(Clone, Copy)]
pub struct NamespaceGrants<'a> {
    pub list: &'a GrantList,
    pub namespace: &'a str,
}

/// Whether the namespace has any grant that its pods could use through their options.
pub fn has_any(grants: &Grants, namespace: &str) -> bool {
    let Grants {
        subnets,
        security_groups,
        ports,
        external_networks,
        floating_ips,
        qos_policies,
        dns_names,
        lasting_addresses,
        certificates: _,
        node_addresses: _,
        shared_hosts: _,
    } = grants;
    [subnets, security_groups, ports, external_networks, floating_ips, qos_policies, dns_names, lasting_addresses]
        .into_iter()
        .any(|list| !NamespaceGrants { list, namespace }.is_empty())
}

impl NamespaceGrants<'_> {
    fn patterns(&self) -> impl Iterator<Item = &str> {
        self.list.items.iter().filter(|(namespaces, _)| matches(namespaces, self.namespace)).map(|(_, what)| &**what)
    }

    pub fn is_empty(&self) -> bool {
        self.patterns().next().is_none()
    }

    pub fn has_name(&self, name: &str) -> bool {
        self.patterns().any(|pattern| matches(pattern, name))
    }

    /// Whether an item spells out this name, and does not merely match it with a `*`.
    pub fn has_exactly(&self, name: &str) -> bool {
        self.patterns().any(|pattern| pattern == name)
    }

    pub fn has_id(&self, id: &Id) -> bool {
        self.patterns().any(|pattern| pattern == "*" || pattern.eq_ignore_ascii_case(id.as_str()))
    }

    /// Fails unless `text` is granted. This is for values that need no lookup in Neutron.
    pub fn require(&self, noun: &str, text: &str) -> Result<(), NotGranted> {
        if self.has_name(text) { Ok(()) } else { Err(self.refuse(noun, text)) }
    }

    pub fn require_any(&self, what: &str) -> Result<(), NotGranted> {
        if self.is_empty() { Err(self.refusal(what.into(), self.namespace.into())) } else { Ok(()) }
    }

    pub fn refuse(&self, noun: &str, reference: &str) -> NotGranted {
        self.refusal(format!("the {noun} {reference:?}"), format!("{}:{reference}", self.namespace))
    }

    fn refusal(&self, what: String, item: String) -> NotGranted {
        NotGranted { namespace: self.namespace.into(), what, option: self.list.option, item }
    }

    /// Returns the resource's name if it is granted by name and not by id. The caller must then pass all resources with
    /// that name to [`Self::allows`].
    pub fn matching_name<'i>(&self, resource: &'i Identity) -> Option<&'i str> {
        (!self.has_id(&resource.id) && !resource.name.is_empty() && self.has_name(&resource.name))
            .then_some(&resource.name)
    }

    /// Whether the namespace may use `resource`. A granted name covers only the one resource that it resolves to among
    /// `same_name`. Any project could give its own resource that name, and every project has a security group called
    /// `default`.
    pub fn allows<T: Named>(&self, resource: &Identity, same_name: Vec<T>, project: Option<&Id>) -> bool {
        let is_meant =
            |name| resolve_reference(same_name, name, project).is_ok_and(|meant| meant.identity().id == resource.id);
        self.has_id(&resource.id) || self.matching_name(resource).is_some_and(is_meant)
    }
}

/// Returns the remedy for an address that `option` in `[grants]` does not grant to the namespace.
pub fn grant_remedy(namespace: &str, address: IpAddr, option: &str) -> String {
    format!(
        "Ask the operator to add `{namespace}:{address}` to [grants] {option} in kuryr.conf and restart \
         kuryr-controller, or remove the address from the Service"
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::neutron::{NamedPort, SecurityGroup};
    use crate::testing::{from, id};

    fn list(items: &[(&str, &str)]) -> GrantList {
        GrantList { option: "security_groups", items: items.iter().map(|&(a, b)| (a.into(), b.into())).collect() }
    }

    #[test]
    fn a_star_stands_for_any_text_and_nothing_else_does() {
        for (pattern, text) in [("*", ""), ("team-*", "team-a"), ("*-db", "a-db"), ("a*a", "aa"), ("a.b", "a.b")] {
            assert!(matches(pattern, text), "{pattern} {text}");
        }
        for (pattern, text) in [("team", "team-a"), ("team-*", "my-team-a"), ("a*a", "a"), ("a.b", "axb"), ("a", "*")] {
            assert!(!matches(pattern, text), "{pattern} {text}");
        }
    }

    #[test]
    fn a_namespace_has_only_its_own_items_and_none_by_default() {
        let list = list(&[("shop", "web"), ("team-*", "db")]);
        let may = |namespace, name| NamespaceGrants { list: &list, namespace }.require("group", name).is_ok();
        assert_eq!(
            [may("shop", "web"), may("team-a", "db"), may("shop", "db"), may("bar", "web")],
            [true, true, false, false]
        );
        assert!(!has_any(&crate::testing::controller_settings().grants, "default"));
        let refusal = NamespaceGrants { list: &list, namespace: "bar" }.refuse("group", "web").to_string();
        assert!(refusal.contains("`bar:web` to [grants] security_groups"), "{refusal}");
    }

    fn admitted<T: Named + Clone>(pattern: &str, projects: &[&str]) -> Vec<String> {
        let one = |project: &&str| {
            from::<T>(json!({"id": format!("of-{project}"), "name": "default", "project_id": project}))
        };
        let all = Vec::from_iter(projects.iter().map(one));
        let list = list(&[("shop", pattern)]);
        let granted = NamespaceGrants { list: &list, namespace: "shop" };
        let admitted = all.iter().map(T::identity).filter(|it| granted.allows(it, all.clone(), Some(&id("ours"))));
        admitted.map(|it| it.id.to_string()).collect()
    }

    #[test]
    fn a_granted_name_does_not_cover_another_projects_resource_with_that_name() {
        for pattern in ["default", "def*"] {
            assert_eq!(admitted::<SecurityGroup>(pattern, &["theirs", "ours"]), ["of-ours"]);
            assert!(admitted::<SecurityGroup>(pattern, &["theirs"]).is_empty());
            assert!(admitted::<NamedPort>(pattern, &["theirs"]).is_empty());
        }
        assert_eq!(admitted::<SecurityGroup>("of-theirs", &["theirs", "ours"]), ["of-theirs"]);
        assert!(admitted::<SecurityGroup>("of-*", &["theirs", "ours"]).is_empty());
    }
}
