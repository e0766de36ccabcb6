//! Looks up the Neutron resources that a pod's annotations name, and checks that its namespace has a grant for them.

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::Instant;

use super::PodOptions;
use crate::api::Id;
use crate::api::mark::Mark;
use crate::api::neutron::{Named, Network, SecurityGroup, Subnet};
use crate::api::pod_network::PodNetwork;
use crate::api::pod_options::Chosen;
use crate::config::{GrantList, InvalidValue};
use crate::features::pods::controller::error::PodError;
use crate::features::pods::plan::options::OptionError;
use crate::features::pods::plan::options::network::check_subnet_pair;
use crate::features::pods::plan::options::request::{Request, SECURITY_GROUPS, SUBNET};
use crate::runtime::{KeyedMutex, lock};
use crate::shared::plan::grants::NamespaceGrants;
use crate::shared::ports::plan::pod_network::pod_network;
use crate::shared::topology::plan::resources::resolve_reference;

const CACHE_TTL: Duration = Duration::from_secs(60);
/// An expired entry is kept this long, so that pods can still take warm ports while OpenStack is down.
const CACHE_RETENTION: Duration = Duration::from_secs(24 * 3600);

/// Caches looked-up subnets and security groups, so that a pod which takes a warm port needs no call to Neutron.
#[derive(Default)]
pub struct PlacementCache {
    entries: Mutex<HashMap<CacheKey, (Instant, Placement)>>,
    locks: KeyedMutex<CacheKey>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct CacheKey {
    namespace: String,
    project: Option<Id>,
    subnets: Vec<String>,
    groups: Vec<String>,
}

/// The network and the security groups that a pod has asked for. A field is `None` if the pod uses the default.
#[derive(Clone, Default)]
pub(super) struct Placement {
    pub network: Option<PodNetwork>,
    pub groups: Option<Vec<Id>>,
}

/// The namespace whose grants apply, and the project whose resources are preferred when a name is ambiguous.
#[derive(Clone, Copy)]
pub struct Requester<'a> {
    pub namespace: &'a str,
    pub project: Option<&'a Id>,
}

impl PlacementCache {
    pub fn invalidate(&self) {
        lock(&self.entries).clear();
    }
}

impl PodOptions<'_> {
    /// Finds a resource by id or name, if the namespace has a grant for it. Without a grant the error is always the
    /// same, so a namespace cannot even learn whether the resource exists.
    pub async fn find_granted<T: Named>(
        &self,
        list: &GrantList,
        Requester { namespace, project }: Requester<'_>,
        reference: &str,
    ) -> Result<Result<T, InvalidValue>, PodError> {
        let neutron = &self.clients.neutron;
        let grant = NamespaceGrants { list, namespace };
        let refused = || Err(grant.refuse(T::NOUN, reference).into());
        if grant.is_empty() {
            return refused();
        }
        let found = match resolve_reference(neutron.find::<T>(reference).await?, reference, project) {
            Ok(found) => found,
            Err(flaw) if grant.has_name(reference) => return Ok(Err(flaw)),
            Err(_) => return refused(),
        };
        let same_name = match grant.matching_name(found.identity()) {
            Some(name) => neutron.find::<T>(name).await?,
            None => Vec::new(),
        };
        if grant.allows(found.identity(), same_name, project) { Ok(Ok(found)) } else { refused() }
    }

    /// Works like `find_granted`, but reports a failed lookup as an error in the annotation `key`.
    pub(super) async fn find_for_annotation<T: Named>(
        &self,
        key: &str,
        list: &GrantList,
        requester: Requester<'_>,
        reference: &str,
    ) -> Result<T, PodError> {
        let found = self.find_granted(list, requester, reference).await?;
        Ok(found.map_err(|InvalidValue { cause, remedy }| OptionError::invalid(key, format!("{cause}. {remedy}")))?)
    }

    pub(super) async fn placement(&self, requester: Requester<'_>, request: &Request) -> Result<Placement, PodError> {
        if request.subnets.is_empty() && request.groups.is_empty() {
            return Ok(Placement::default());
        }
        let subnets = request.subnets.clone();
        let groups = request.groups.clone();
        let cache_key =
            CacheKey { namespace: requester.namespace.into(), project: requester.project.cloned(), subnets, groups };
        let _guard = self.placement_cache.locks.lock(&cache_key).await;
        if self.wakeups.pod_options_outdated.swap(false, Ordering::Relaxed) {
            self.placement_cache.invalidate();
        }
        let cached = lock(&self.placement_cache.entries).get(&cache_key).cloned();
        let placement = match cached {
            Some((since, cached)) if since.elapsed() < CACHE_TTL => return Ok(cached),
            cached => match (self.look_up_placement(requester, request).await, cached) {
                (Err(PodError::OpenStack(error)), Some((_, cached))) if error.is_outage() => cached,
                (found, _) => found?,
            },
        };
        let mut entries = lock(&self.placement_cache.entries);
        entries.retain(|_, (since, _)| since.elapsed() < CACHE_RETENTION);
        entries.insert(cache_key, (Instant::now(), placement.clone()));
        Ok(placement)
    }

    async fn look_up_placement(&self, requester: Requester<'_>, request: &Request) -> Result<Placement, PodError> {
        let grants = &self.settings.grants;
        let mut subnets = Vec::new();
        let mut groups = BTreeSet::new();
        for reference in &request.subnets {
            subnets.push(self.find_for_annotation(SUBNET, &grants.subnets, requester, reference).await?);
        }
        check_subnet_pair(&mut subnets)?;
        for reference in &request.groups {
            let group: SecurityGroup =
                self.find_for_annotation(SECURITY_GROUPS, &grants.security_groups, requester, reference).await?;
            // A pod in one of Kuryr's own security groups could pose as a pod that a policy admits.
            if Mark::parse(&group.description).is_some() {
                let why = format!("Kuryr keeps the group {reference:?} for policies or nodes. Choose another");
                return Err(OptionError::invalid(SECURITY_GROUPS, why).into());
            }
            groups.insert(group.identity.id);
        }
        let network = if subnets.is_empty() { None } else { Some(self.chosen_network(SUBNET, subnets).await?) };
        Ok(Placement { network, groups: (!groups.is_empty()).then(|| Vec::from_iter(groups)) })
    }

    /// Fetches the network of these subnets, without a project or security groups. Returns `None` if Neutron hides the
    /// network from Kuryr.
    pub async fn network_of(&self, subnets: Vec<Subnet>) -> Result<Option<PodNetwork>, PodError> {
        let id = subnets.first().map(|subnet| &subnet.network_id);
        let network: Option<Network> = self.clients.neutron.list_any("id", id.as_slice()).await?.pop();
        Ok(network.map(|network| {
            let chosen =
                Chosen { subnets: true, unfiltered: network.port_security_enabled == Some(false), ..Chosen::default() };
            PodNetwork { chosen, ..pod_network(&self.settings.pods, None, network, subnets, Vec::new()) }
        }))
    }

    /// Fetches and validates the network that a pod has asked for on its first interface. Errors name the annotation
    /// `key`.
    pub(super) async fn chosen_network(&self, key: &str, subnets: Vec<Subnet>) -> Result<PodNetwork, PodError> {
        let hidden = || OptionError::invalid(key, "Neutron hides its network from the user in [neutron]. Share that");
        let mut network = self.network_of(subnets).await?.ok_or_else(hidden)?;
        self.check_subnets(&mut network).await?.map_err(|why| OptionError::invalid(key, why))?;
        Ok(network)
    }
}
