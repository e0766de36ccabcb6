//! Which Octavia provider to use, and what it can do.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::config::{Balancers, Located, Problem};

pub const OVN: &str = "ovn";
const AMPHORA: &str = "amphora";
const USUAL_ALGORITHM: &str = "ROUND_ROBIN";
const OVN_ALGORITHM: &str = "SOURCE_IP_PORT";
/// The versions 2.N of the API that brought these.
const SCTP_SINCE: u32 = 23;
const DUAL_STACK_SINCE: u32 = 26;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Provider {
    pub name: String,
    pub algorithm: &'static str,
    pub has_sctp: bool,
    pub has_dual_stack: bool,
}

impl Provider {
    /// Octavia publishes no abilities. Any provider but this one is taken for a proxy, as Amphora is.
    pub fn is_ovn(&self) -> bool {
        self.name == OVN
    }

    /// Amphora goes by several names, and a change between those is no reason to rebuild.
    pub fn is_like(&self, name: &str) -> bool {
        self.name == name || (is_amphora(&self.name) && is_amphora(name))
    }
}

/// Whether the members of this provider's balancers see the balancer in the client's place.
pub fn hides_clients(provider: &str) -> bool {
    !provider.is_empty() && provider != OVN
}

/// The settings, with the provider that most of the cluster's balancers have in the place of `default`. Otherwise a
/// cloud that gains a provider would move the cluster to it. `in_use` has one name for each balancer.
pub fn with_provider_in_use<'a>(
    settings: &Balancers,
    offered: &[String],
    in_use: impl Iterator<Item = &'a str>,
) -> Balancers {
    let mut counts = BTreeMap::<_, usize>::new();
    for name in in_use.filter(|name| offered.iter().any(|offer| offer == name)) {
        *counts.entry(name).or_default() += 1;
    }
    let usual = counts.into_iter().max_by_key(|(_, count)| *count).map(|(name, _)| name.into());
    let value = settings.provider.value.clone().or(usual);
    Balancers { provider: Located { value, ..settings.provider.clone() }, ..settings.clone() }
}

/// The provider among those `offered`, and a warning if the algorithm that is set does not work on it.
pub fn choose_provider(
    settings: &Balancers,
    offered: &[String],
    minor_version: Option<u32>,
) -> Result<(Provider, Option<Problem>), Problem> {
    let candidates = settings.provider.value.as_deref().map_or(vec![AMPHORA, "octavia", OVN], |name| vec![name]);
    let name = candidates.iter().find(|name| offered.iter().any(|offer| offer == *name)).ok_or_else(|| {
        let cause = format!("Octavia has no provider {}", candidates.join(" or "));
        settings.provider.place.problem(cause, format!("Name one that it has: {}", offered.join(", ")))
    })?;
    let algorithm = algorithm_on(name, settings);
    let asked = settings.algorithm.value.unwrap_or(algorithm);
    let warning = (algorithm != asked).then(|| {
        let cause = format!("the provider {name} has no {asked}, so Services get {algorithm}");
        settings.algorithm.place.problem(cause, "Remove the option")
    });
    let has = |since| minor_version.is_none_or(|minor| minor >= since);
    let has_sctp = has(SCTP_SINCE);
    let has_dual_stack = has(DUAL_STACK_SINCE);
    Ok((Provider { name: (*name).into(), algorithm, has_sctp, has_dual_stack }, warning))
}

pub fn algorithm_on(provider: &str, settings: &Balancers) -> &'static str {
    if provider == OVN { OVN_ALGORITHM } else { proxy_algorithm(settings) }
}

/// For a provider other than OVN.
pub fn proxy_algorithm(settings: &Balancers) -> &'static str {
    settings.algorithm.value.filter(|asked| *asked != OVN_ALGORITHM).unwrap_or(USUAL_ALGORITHM)
}

/// The provider of Ingresses among those `offered`. `Err` is the words of an Event.
pub fn choose_proxy<'a>(named: Option<&str>, offered: &'a [String]) -> Result<&'a str, String> {
    let is_meant = |name: &&String| named.map_or(is_amphora(name), |named| named == *name);
    offered.iter().filter(is_meant).find(|name| *name != OVN).map(String::as_str).ok_or_else(|| {
        format!(
            "Ingresses need L7 policies, which the OVN provider lacks, and Octavia offers {}. Enable Amphora there, or \
             name another provider with L7 in [ingress] provider.",
            offered.join(", ")
        )
    })
}

fn is_amphora(name: &str) -> bool {
    name.starts_with(AMPHORA) || name == "octavia"
}
