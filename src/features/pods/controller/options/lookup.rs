//! Finds what a pod names in Neutron, if its namespace may use that.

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
use crate::config::{Flaw, GrantList};
use crate::features::pods::controller::error::PodError;
use crate::features::pods::plan::options::Refusal;
use crate::features::pods::plan::options::network::check_pair;
use crate::features::pods::plan::options::request::{GROUPS, Request, SUBNET};
use crate::runtime::{KeyedMutex, lock};
use crate::shared::plan::grants::Granted;
use crate::shared::ports::plan::pod_network::pod_network;
use crate::shared::topology::plan::resources::single;

const TRUST: Duration = Duration::from_secs(60);
/// While OpenStack is down, warm ports go on serving what was last looked up.
const TRUST_IN_OUTAGE: Duration = Duration::from_secs(24 * 3600);

/// Spares a pod that takes a warm port every call to Neutron.
#[derive(Default)]
pub struct Catalog {
    known: Mutex<HashMap<Question, (Instant, Placement)>>,
    turns: KeyedMutex<Question>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Question {
    namespace: String,
    project: Option<Id>,
    subnets: Vec<String>,
    groups: Vec<String>,
}

/// `None` for what the pod has not chosen.
#[derive(Clone, Default)]
pub(super) struct Placement {
    pub network: Option<PodNetwork>,
    pub groups: Option<Vec<Id>>,
}

/// Whose grants count, and whose resources a name prefers.
#[derive(Clone, Copy)]
pub struct Asker<'a> {
    pub namespace: &'a str,
    pub project: Option<&'a Id>,
}

impl Catalog {
    pub fn invalidate(&self) {
        lock(&self.known).clear();
    }
}

impl PodOptions<'_> {
    /// A namespace learns nothing of what it may not use, not even whether that exists.
    pub async fn granted<T: Named>(
        &self,
        list: &GrantList,
        Asker { namespace, project }: Asker<'_>,
        reference: &str,
    ) -> Result<Result<T, Flaw>, PodError> {
        let neutron = &self.clients.neutron;
        let allowance = Granted { list, namespace };
        let refused = || Err(allowance.refuse(T::NOUN, reference).into());
        if allowance.is_empty() {
            return refused();
        }
        let found = match single(neutron.find::<T>(reference).await?, reference, project) {
            Ok(found) => found,
            Err(flaw) if allowance.has_name(reference) => return Ok(Err(flaw)),
            Err(_) => return refused(),
        };
        let namesakes = match allowance.name_in_question(found.identity()) {
            Some(name) => neutron.find::<T>(name).await?,
            None => Vec::new(),
        };
        if allowance.admits(found.identity(), namesakes, project) { Ok(Ok(found)) } else { refused() }
    }

    /// The same for what the annotation `key` names.
    pub(super) async fn named_in<T: Named>(
        &self,
        key: &str,
        list: &GrantList,
        asker: Asker<'_>,
        reference: &str,
    ) -> Result<T, PodError> {
        let found = self.granted(list, asker, reference).await?;
        Ok(found.map_err(|Flaw { cause, remedy }| Refusal::invalid(key, format!("{cause}. {remedy}")))?)
    }

    pub(super) async fn placement(&self, asker: Asker<'_>, request: &Request) -> Result<Placement, PodError> {
        if request.subnets.is_empty() && request.groups.is_empty() {
            return Ok(Placement::default());
        }
        let subnets = request.subnets.clone();
        let groups = request.groups.clone();
        let question = Question { namespace: asker.namespace.into(), project: asker.project.cloned(), subnets, groups };
        let _guard = self.catalog.turns.take(&question).await;
        if self.wakeups.pod_options_outdated.swap(false, Ordering::Relaxed) {
            self.catalog.invalidate();
        }
        let known = lock(&self.catalog.known).get(&question).cloned();
        let placement = match known {
            Some((since, known)) if since.elapsed() < TRUST => return Ok(known),
            known => match (self.look_up_placement(asker, request).await, known) {
                (Err(PodError::OpenStack(error)), Some((_, known))) if error.is_outage() => known,
                (found, _) => found?,
            },
        };
        let mut known = lock(&self.catalog.known);
        known.retain(|_, (since, _)| since.elapsed() < TRUST_IN_OUTAGE);
        known.insert(question, (Instant::now(), placement.clone()));
        Ok(placement)
    }

    async fn look_up_placement(&self, asker: Asker<'_>, request: &Request) -> Result<Placement, PodError> {
        let grants = &self.settings.grants;
        let mut subnets = Vec::new();
        let mut groups = BTreeSet::new();
        for reference in &request.subnets {
            subnets.push(self.named_in(SUBNET, &grants.subnets, asker, reference).await?);
        }
        check_pair(&mut subnets)?;
        for reference in &request.groups {
            let group: SecurityGroup = self.named_in(GROUPS, &grants.security_groups, asker, reference).await?;
            // To join one would be to pass for a pod that a policy admits.
            if Mark::parse(&group.description).is_some() {
                let why = format!("Kuryr keeps the group {reference:?} for policies or nodes. Choose another");
                return Err(Refusal::invalid(GROUPS, why).into());
            }
            groups.insert(group.identity.id);
        }
        let network = if subnets.is_empty() { None } else { Some(self.chosen_network(SUBNET, subnets).await?) };
        Ok(Placement { network, groups: (!groups.is_empty()).then(|| Vec::from_iter(groups)) })
    }

    /// With no project and no groups yet. `None` if Neutron hides the network.
    pub async fn network_of(&self, subnets: Vec<Subnet>) -> Result<Option<PodNetwork>, PodError> {
        let id = subnets.first().map(|subnet| &subnet.network_id);
        let network: Option<Network> = self.clients.neutron.list_any("id", id.as_slice()).await?.pop();
        Ok(network.map(|network| {
            let chosen =
                Chosen { subnets: true, unfiltered: network.port_security_enabled == Some(false), ..Chosen::default() };
            PodNetwork { chosen, ..pod_network(&self.settings.pods, None, network, subnets, Vec::new()) }
        }))
    }

    /// For the first interface.
    pub(super) async fn chosen_network(&self, key: &str, subnets: Vec<Subnet>) -> Result<PodNetwork, PodError> {
        let hidden = || Refusal::invalid(key, "Neutron hides its network from the user in [neutron]. Share that");
        let mut network = self.network_of(subnets).await?.ok_or_else(hidden)?;
        self.fit_in(&mut network).await?.map_err(|why| Refusal::invalid(key, why))?;
        Ok(network)
    }
}
