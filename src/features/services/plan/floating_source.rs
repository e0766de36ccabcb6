//! Decides from which external network and subnets a Service gets its floating IP, if its annotations name any.

use std::collections::BTreeSet;

use regex::{Regex, RegexBuilder};
use serde::Serialize;

use super::annotations::PREFIX;
use crate::api::Id;
use crate::api::event::{NO_FLOATING_IP, NOT_GRANTED};
use crate::api::neutron::{FloatingIp, Network, Subnet};
use crate::api::notices::WarningEvent;
use crate::shared::floating_ip::plan::{ExternalNetwork, FloatingIpSpec};
use crate::shared::plan::grants::NamespaceGrants;

/// Keeps a tenant's regular expression from taking much memory or time.
const MAX_REGEX_BYTES: usize = 100_000;

/// The annotations `floating-network-id`, `floating-subnet-id`, `floating-subnet` and `floating-subnet-tags`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct FloatingSource {
    pub network: Option<Id>,
    /// If it is set, the two patterns do not count.
    pub subnet: Option<Id>,
    pub name: Option<NamePattern>,
    pub tags: Option<TagPattern>,
}

/// A name with the wildcards `*` and `?`, or `~` and a regular expression. A `!` in front inverts it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct NamePattern {
    is_inverted: bool,
    expression: String,
}

/// Tags with commas between them, of which a subnet needs one, or all if `&` is in front. A `!` before that inverts it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct TagPattern {
    is_inverted: bool,
    needs_all: bool,
    tags: BTreeSet<String>,
}

fn without_prefix(text: &str, prefix: char) -> (bool, &str) {
    text.strip_prefix(prefix).map_or((false, text), |rest| (true, rest))
}

impl NamePattern {
    pub fn new(text: &str) -> Result<Self, String> {
        let (is_inverted, text) = without_prefix(text, '!');
        let expression = match without_prefix(text, '~') {
            (true, expression) => expression.into(),
            (false, name) => regex::escape(name).replace("\\*", ".*").replace("\\?", "."),
        };
        let pattern = Self { is_inverted, expression };
        pattern.regex().ok_or("it is no regular expression, or too large a one. Correct it")?;
        Ok(pattern)
    }

    fn regex(&self) -> Option<Regex> {
        RegexBuilder::new(&format!("^(?:{})$", self.expression)).size_limit(MAX_REGEX_BYTES).build().ok()
    }

    fn matches(&self, name: &str) -> bool {
        self.regex().is_some_and(|regex| regex.is_match(name) != self.is_inverted)
    }
}

impl TagPattern {
    pub fn new(text: &str) -> Result<Self, String> {
        let (is_inverted, text) = without_prefix(text, '!');
        let (needs_all, text) = without_prefix(text, '&');
        let tags = BTreeSet::from_iter(text.split(',').map(str::trim).filter(|tag| !tag.is_empty()).map(String::from));
        if tags.is_empty() {
            Err("it names no tag. Correct it".into())
        } else {
            Ok(Self { is_inverted, needs_all, tags })
        }
    }

    fn matches(&self, tags: &[String]) -> bool {
        let present = self.tags.iter().filter(|tag| tags.contains(tag)).count();
        (present >= if self.needs_all { self.tags.len() } else { 1 }) != self.is_inverted
    }
}

/// What Neutron has for a [`FloatingSource`].
#[derive(Default)]
pub struct Offer {
    /// The network that the Service names, or else `external_svc_net`.
    pub network: Option<Network>,
    pub subnets: Vec<Subnet>,
    /// The networks that have the same name, if the namespace's grant is by name.
    pub same_name: Vec<Network>,
}

impl FloatingSource {
    /// Returns the names of the annotations that are set, for a message.
    pub fn annotations(&self) -> String {
        let all = [
            ("floating-network-id", self.network.is_some()),
            ("floating-subnet-id", self.subnet.is_some()),
            ("floating-subnet", self.name.is_some()),
            ("floating-subnet-tags", self.tags.is_some()),
        ];
        Vec::from_iter(all.iter().filter(|(_, is_set)| *is_set).map(|(name, _)| format!("{PREFIX}{name}")))
            .join(" and ")
    }

    fn names_subnets(&self) -> bool {
        self.subnet.is_some() || self.name.is_some() || self.tags.is_some()
    }

    fn selects(&self, subnet: &Subnet) -> bool {
        let by_patterns = || {
            self.name.as_ref().is_none_or(|it| it.matches(&subnet.identity.name))
                && self.tags.as_ref().is_none_or(|it| it.matches(&subnet.tags))
        };
        subnet.cidr.addr().is_ipv4() && self.subnet.as_ref().map_or_else(by_patterns, |id| *id == subnet.identity.id)
    }

    /// Decides what becomes of a Service that has the floating IP `current`. One that fits stays, even without a grant.
    /// If the request cannot be met, the Service gets no address from elsewhere, because that may have other clients.
    pub fn choose(
        &self,
        offer: &Offer,
        current: Option<&FloatingIp>,
        default: Option<&ExternalNetwork>,
        granted: NamespaceGrants<'_>,
        project: Option<&Id>,
    ) -> Result<FloatingIpSpec, WarningEvent> {
        let refuse = |reason, why: &str| WarningEvent {
            reason,
            message: format!(
                "No floating IP leads to the Service, since {} cannot be applied: {why}.",
                self.annotations()
            ),
        };
        let Some(Network { identity: network, .. }) = offer.network.as_ref().filter(|it| it.external) else {
            let why = "there is no such external network. Take an id from `openstack network list --external`";
            return Err(refuse(NO_FLOATING_IP, why));
        };
        let subnets = Vec::from_iter(offer.subnets.iter().filter(|it| it.network_id == network.id && self.selects(it)));
        if self.names_subnets() && subnets.is_empty() {
            return Err(refuse(
                NO_FLOATING_IP,
                &format!("no IPv4 subnet of network {} matches. Correct that", network.id),
            ));
        }
        let fits = |ip: &FloatingIp| {
            ip.floating_network_id.as_ref() == Some(&network.id)
                && (!self.names_subnets() || subnets.iter().any(|it| it.cidr.contains(&ip.floating_ip_address)))
        };
        if current.is_some_and(fits) {
            return Ok(FloatingIpSpec::Keep);
        }
        let default = default.filter(|default| default.network == network.id);
        let subnets = match self.names_subnets() {
            true => Vec::from_iter(subnets.iter().map(|subnet| subnet.identity.id.clone())),
            false => default.map(|it| it.subnets.clone()).unwrap_or_default(),
        };
        let is_default = default.is_some_and(|it| it.subnets.is_empty() || it.subnets == subnets);
        if !is_default && !granted.allows(network, offer.same_name.clone(), project) {
            let why = format!(
                "namespace {namespace} may not use that. Ask the operator to add `{namespace}:{}` to [grants] \
                 external_networks in kuryr.conf and restart kuryr-controller",
                network.id,
                namespace = granted.namespace
            );
            return Err(refuse(NOT_GRANTED, &why));
        }
        Ok(FloatingIpSpec::New(ExternalNetwork { network: network.id.clone(), subnets }))
    }
}
