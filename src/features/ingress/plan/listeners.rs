//! Decides which clients the listeners of an IngressClass allow, and which timeouts they have.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::{NoticesByObject, Scheme};
use crate::api::event::NOT_HONOURED;
use crate::api::ingress::Routing;
use crate::api::ingress_access::{Access, Timeouts};
use crate::config::Balancers;

/// What Octavia uses unless the cloud has changed it, in milliseconds.
const DEFAULT_DATA_TIMEOUT: u32 = 50_000;
const DEFAULT_CONNECT_TIMEOUT: u32 = 5_000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ListenerSettings {
    /// An empty set allows every client.
    pub allowed_cidrs: BTreeSet<IpNet>,
    pub timeouts: Timeouts,
}

impl ListenerSettings {
    /// A timeout belongs to the whole listener, so it is the longest that any of the `objects` needs.
    pub fn new(
        class: &Access,
        objects: &[Arc<Routing>],
        configured: &Balancers,
        vip: IpAddr,
        notices: &mut NoticesByObject,
    ) -> Self {
        for routing in objects {
            let notices = notices.entry(routing.uid().into()).or_default();
            class.flaws.iter().for_each(|flaw| notices.add(NOT_HONOURED, format!("On its IngressClass: {flaw}")));
        }
        let mut longest = |name, of: fn(&Timeouts) -> Option<u32>, configured: Option<u32>, default: u32| {
            let usual = of(&class.timeouts).or(configured);
            let needed = objects.iter().map(|it| of(&it.access.timeouts).or(usual));
            let timeout = needed.max_by_key(|it| it.unwrap_or(default)).unwrap_or(usual);
            let effective = timeout.unwrap_or(default);
            for routing in objects.iter().filter(|it| of(&it.access.timeouts).is_some_and(|own| own < effective)) {
                let text = format!(
                    "Its annotation for {name} is ignored: another object on the same load balancer needs {effective} \
                     ms. For a shorter one, put it into an IngressClass of its own."
                );
                notices.entry(routing.uid().into()).or_default().add(NOT_HONOURED, text);
            }
            timeout
        };
        let timeouts = Timeouts {
            client: longest("timeout-client-data", |it| it.client, configured.client_timeout, DEFAULT_DATA_TIMEOUT),
            member: longest("timeout-member-data", |it| it.member, configured.member_timeout, DEFAULT_DATA_TIMEOUT),
            connect: longest("timeout-member-connect", |it| it.connect, None, DEFAULT_CONNECT_TIMEOUT),
        };
        // Octavia refuses a range of the other IP family. It reads an empty list as "allow all", so the list always has
        // the load balancer's own address, which is never a client.
        let allowed = |ranges: &BTreeSet<IpNet>| {
            ranges.iter().copied().filter(|it| it.addr().is_ipv4() == vip.is_ipv4()).chain([vip.into()]).collect()
        };
        Self { allowed_cidrs: class.source_ranges.as_ref().map(allowed).unwrap_or_default(), timeouts }
    }

    /// Returns the listener's name, which lists the timeouts that we have set. Octavia fills in defaults for the
    /// others, so this is the only way to know later that a timeout was ours and must be reset.
    pub fn name(&self, scheme: Scheme) -> String {
        let Timeouts { client, member, connect } = self.timeouts;
        let timeouts = [("client", client), ("member", member), ("connect", connect)].into_iter();
        let timeouts = timeouts.filter_map(|(side, timeout)| Some(format!(", {side} timeout {} ms", timeout?)));
        format!("ingress:{}{}", scheme.port(), String::from_iter(timeouts))
    }
}
