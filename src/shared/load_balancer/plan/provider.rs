//! Chooses the Octavia provider and the algorithm, and works out which features are available.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::config::{Balancers, Located, Problem};

pub const OVN: &str = "ovn";
const AMPHORA: &str = "amphora";
const DEFAULT_ALGORITHM: &str = "ROUND_ROBIN";
pub const OVN_ALGORITHM: &str = "SOURCE_IP_PORT";
pub const PROXY_ALGORITHMS: [&str; 3] = [DEFAULT_ALGORITHM, "LEAST_CONNECTIONS", "SOURCE_IP"];
pub const L7_ALTERNATIVE: &str =
    "Run Traefik behind a Service of type LoadBalancer, as the page traefik.md of Kuryr's manual shows";
pub const NO_AFFINITY: &str = "the OVN provider has session affinity from OpenStack 2023.2";
pub const NO_MONITORS: &str = "the OVN provider's health monitors are usable from OpenStack 2023.2";
pub const NO_DUAL_STACK: &str = "the OVN provider serves a second address from OpenStack 2024.1";
/// The minor version of Octavia's API 2 that introduced SCTP.
const SCTP_SINCE: u32 = 23;
/// The minor version that introduced additional VIPs, which dual stack needs. A provider may still ignore them.
const DUAL_STACK_SINCE: u32 = 26;
/// The minor version of 2023.2. The OVN provider runs inside Octavia and is released with it, so this stands in for
/// what we cannot try out. Earlier providers accept session affinity and ignore it, which leaves no trace in any
/// API. And Zed's never finishes the call that creates a health monitor, which holds up the whole load balancer.
const MATURE_OVN_SINCE: u32 = 27;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Provider {
    pub name: String,
    pub algorithm: &'static str,
    pub has_sctp: bool,
    pub has_dual_stack: bool,
    /// Whether Octavia is at least [`MATURE_OVN_SINCE`]. It is not in the digest of a plan, where it would make an
    /// upgrade read every load balancer again.
    #[serde(skip)]
    is_ovn_mature: bool,
}

impl Provider {
    /// Octavia does not report what a provider can do, so we assume that every provider except OVN is a proxy like
    /// Amphora.
    pub fn is_ovn(&self) -> bool {
        self.name == OVN
    }

    pub fn has_affinity(&self) -> bool {
        !self.is_ovn() || self.is_ovn_mature
    }

    pub fn has_health_monitors(&self) -> bool {
        !self.is_ovn() || self.is_ovn_mature
    }

    /// Whether a batch can show how the OVN provider works. Before 2023.2 its reports are so short that members which
    /// come one by one look as if they came together.
    pub fn may_try_batches(&self) -> bool {
        self.is_ovn() && self.is_ovn_mature
    }

    /// The Amphora provider has several names, and switching between them is no reason to rebuild a load balancer.
    pub fn is_equivalent_to(&self, name: &str) -> bool {
        self.name == name || (is_amphora(&self.name) && is_amphora(name))
    }
}

fn candidates(named: Option<&str>) -> Vec<&str> {
    named.map_or(vec![AMPHORA, "octavia", OVN], |name| vec![name])
}

/// Returns the provider that a cluster without load balancers gets.
pub fn first_offered<'a>(named: Option<&'a str>, offered: &[String]) -> Option<&'a str> {
    candidates(named).into_iter().find(|name| offered.iter().any(|offer| offer == name))
}

/// Whether this provider is a proxy, so that members see the load balancer's address instead of the client's.
pub fn hides_client_addresses(provider: &str) -> bool {
    !provider.is_empty() && provider != OVN
}

/// Returns the settings with the provider filled in, if the operator has not named one: the provider that most of the
/// cluster's load balancers already use. Otherwise the cluster could switch as soon as the cloud gains another
/// provider. `in_use` has one provider name for each load balancer.
pub fn with_provider_in_use<'a>(
    settings: &Balancers,
    offered: &[String],
    in_use: impl Iterator<Item = &'a str>,
) -> Balancers {
    let mut counts = BTreeMap::<_, usize>::new();
    for name in in_use.filter(|name| offered.iter().any(|offer| offer == name)) {
        *counts.entry(name).or_default() += 1;
    }
    let most_used = counts.into_iter().max_by_key(|(_, count)| *count).map(|(name, _)| name.into());
    let value = settings.provider.value.clone().or(most_used);
    Balancers { provider: Located { value, ..settings.provider.clone() }, ..settings.clone() }
}

/// Picks a provider from those `offered`. Also returns a warning if it does not support the configured algorithm.
pub fn choose_provider(
    settings: &Balancers,
    offered: &[String],
    minor_version: Option<u32>,
) -> Result<(Provider, Option<Problem>), Problem> {
    let named = settings.provider.value.as_deref();
    let name = &first_offered(named, offered).ok_or_else(|| {
        let cause = format!("Octavia has no provider {}", candidates(named).join(" or "));
        settings.provider.place.problem(cause, format!("Name one that it has: {}", offered.join(", ")))
    })?;
    let algorithm = algorithm_for(name, settings);
    let configured = settings.algorithm.value.unwrap_or(algorithm);
    let warning = (algorithm != configured).then(|| {
        let cause = format!("the provider {name} has no {configured}, so Services get {algorithm}");
        settings.algorithm.place.problem(cause, "Remove the option")
    });
    let has = |since| minor_version.is_none_or(|minor| minor >= since);
    let has_sctp = has(SCTP_SINCE);
    let has_dual_stack = has(DUAL_STACK_SINCE);
    let is_ovn_mature = has(MATURE_OVN_SINCE);
    Ok((Provider { name: (*name).into(), algorithm, has_sctp, has_dual_stack, is_ovn_mature }, warning))
}

pub fn algorithm_for(provider: &str, settings: &Balancers) -> &'static str {
    if provider == OVN { OVN_ALGORITHM } else { proxy_algorithm(settings) }
}

/// Returns the algorithm for any provider other than OVN.
pub fn proxy_algorithm(settings: &Balancers) -> &'static str {
    settings.algorithm.value.filter(|configured| *configured != OVN_ALGORITHM).unwrap_or(DEFAULT_ALGORITHM)
}

/// Picks the provider for Ingresses from those `offered`. The error is the message for an Event.
pub fn choose_l7_provider<'a>(named: Option<&str>, offered: &'a [String]) -> Result<&'a str, String> {
    let is_requested = |name: &&String| named.map_or(is_amphora(name), |named| named == *name);
    offered.iter().filter(is_requested).find(|name| *name != OVN).map(String::as_str).ok_or_else(|| {
        format!(
            "Ingresses need L7 policies, which the OVN provider lacks, and Octavia offers {}. {L7_ALTERNATIVE}. Or \
             enable Amphora in Octavia, or name another provider with L7 in [ingress] provider.",
            offered.join(", ")
        )
    })
}

fn is_amphora(name: &str) -> bool {
    name.starts_with(AMPHORA) || name == "octavia"
}
