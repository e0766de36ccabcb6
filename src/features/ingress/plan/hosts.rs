//! Decides which namespace owns each host of an IngressClass. The first namespace to claim a host keeps it for as long
//! as it claims it.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::matching::{Match, is_valid_host, wildcard_for};
use crate::api::ingress::Routing;
use crate::api::kuryr_ingress::HostEntry;
use crate::config::GrantList;
use crate::shared::plan::grants::NamespaceGrants;

/// The budget for hosts in the KuryrIngress, which is enough for about five thousand typical ones. If the KuryrIngress
/// outgrew etcd's limit, nothing in the class could be changed.
const MAX_HOST_BYTES: usize = 512 << 10;
const ENTRY_OVERHEAD: usize = 40;

pub struct HostOwners<'a> {
    /// The namespace that owns each host. A wildcard covers the hosts under it that have no entry of their own.
    owners: BTreeMap<String, String>,
    /// The option `[grants] shared_hosts`.
    shared: &'a GrantList,
}

/// Why an object cannot serve a host.
pub struct HostRefusal {
    pub cause: String,
    pub remedy: String,
}

/// Returns the hosts that the object claims. A wildcard in `tls.hosts` does not count, because many namespaces may have
/// a copy of the same wildcard certificate.
pub fn claimed_by(routing: &Routing) -> impl Iterator<Item = &str> {
    let of_rules = routing.paths.iter().filter(|path| Match::new(path).is_ok()).map(|path| &*path.host);
    let of_tls = routing.tls.iter().flat_map(|tls| &tls.hosts).map(String::as_str);
    let of_tls = of_tls.filter(|host| !host.starts_with('*') && is_valid_host(host));
    of_rules.chain(of_tls).filter(|host| !host.is_empty())
}

impl<'a> HostOwners<'a> {
    /// `objects` are sorted oldest first. Age decides only for hosts that have no owner in `recorded`, or whose owner
    /// no longer claims them.
    pub fn new(objects: &[Arc<Routing>], recorded: &[HostEntry], shared: &'a GrantList) -> Self {
        let claims = Vec::from_iter(objects.iter().flat_map(|it| claimed_by(it).map(|host| (host, it.namespace()))));
        let still_claimed: HashSet<_> = claims.iter().collect();
        let kept = recorded.iter().map(|it| (&*it.host, &*it.namespace)).filter(|claim| still_claimed.contains(claim));
        let mut hosts = Self { owners: BTreeMap::new(), shared };
        let mut room = MAX_HOST_BYTES;
        let claims = kept.map(|claim| (claim, true)).chain(claims.iter().map(|claim| (*claim, false)));
        for ((host, namespace), is_recorded) in claims {
            let is_free = !hosts.owners.contains_key(host)
                && (is_recorded || hosts.owner(host).is_none_or(|owner| owner == namespace));
            if let Some(rest) = room.checked_sub(host.len() + namespace.len() + ENTRY_OVERHEAD).filter(|_| is_free) {
                room = rest;
                hosts.owners.insert(host.into(), namespace.into());
            }
        }
        hosts
    }

    pub fn entries(&self) -> Vec<HostEntry> {
        let entry =
            |(host, namespace): (&String, &String)| HostEntry { host: host.clone(), namespace: namespace.clone() };
        self.owners.iter().map(entry).collect()
    }

    pub fn owner(&self, host: &str) -> Option<&str> {
        self.owners.get(host).or_else(|| self.owners.get(&wildcard_for(host)?)).map(String::as_str)
    }

    /// Whether the host belongs to another namespace and is not shared with this one.
    pub fn is_closed_to(&self, namespace: &str, host: &str) -> bool {
        self.owner(host).is_some_and(|owner| owner != namespace)
            && !NamespaceGrants { list: self.shared, namespace }.has_name(host)
    }

    /// Returns why the namespace may not serve `host`, which one of its objects must have claimed.
    pub fn refusal(&self, namespace: &str, host: &str) -> Option<HostRefusal> {
        let Some(owner) = self.owner(host) else {
            let cause = format!("{host} is not served, since the class has too many hosts");
            return Some(HostRefusal { cause, remedy: "Use another class".into() });
        };
        self.is_closed_to(namespace, host).then(|| HostRefusal {
            cause: format!("{host} belongs to namespace {owner}, which claimed it first"),
            remedy: format!(
                "Choose another host, or ask the operator to add `{namespace}:{host}` to [grants] shared_hosts"
            ),
        })
    }
}
