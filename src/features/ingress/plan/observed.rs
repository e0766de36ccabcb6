//! What Octavia and Barbican hold for an IngressClass. Fetching it takes one call for each pool, so we cache it and
//! apply each of our own calls to the cache.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::Scheme;
use super::desired::Target;
use super::listeners::ListenerSettings;
use super::steps::{Step, starts_enabled};
use crate::api::Id;
use crate::api::barbican::StoredCertificate;
use crate::api::kuryr_ingress::CertificateEntry;
use crate::api::mark::Mark;
use crate::api::octavia::{L7Policy, L7Rule, LoadBalancerTree, State};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ObservedState {
    pub listeners: BTreeMap<Scheme, Listener>,
    /// The schemes whose port is taken by someone else's listener with another protocol.
    pub blocked: BTreeSet<Scheme>,
    /// Only the pools that we created.
    pub pools: Vec<Pool>,
    /// Our certificates in Barbican, or `None` if they could not be listed.
    pub stored: Option<Vec<StoredCertificate>>,
    /// Whether this includes calls that Octavia has accepted since the last fetch, and which may still have failed.
    pub is_unconfirmed: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Listener {
    pub id: Id,
    pub is_ours: bool,
    pub is_healthy: bool,
    pub name: String,
    pub allowed_cidrs: BTreeSet<IpNet>,
    /// The references to the certificates in Barbican, with the default certificate first.
    pub certificates: Vec<String>,
    /// Sorted by position.
    pub policies: Vec<Policy>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub id: Id,
    pub name: String,
    pub is_ours: bool,
    pub has_failed: bool,
    pub is_enabled: bool,
    pub pool: Option<Id>,
    pub redirect: Option<String>,
    /// `None` if the rules were not fetched. They are then assumed to match the digest in the policy's name.
    pub rules: Option<Vec<L7Rule>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    pub id: Id,
    pub name: String,
    pub is_healthy: bool,
    pub members: BTreeSet<SocketAddr>,
    pub are_members_healthy: bool,
}

fn is_healthy(state: &State) -> bool {
    state.admin_state_up && !state.has_failed()
}

impl ObservedState {
    pub fn new(
        tree: LoadBalancerTree,
        mut policies: Vec<L7Policy>,
        stored: Option<Vec<StoredCertificate>>,
        mark: &Mark,
    ) -> Self {
        let mut observed = Self { stored, ..Self::default() };
        let description = mark.to_string();

        policies.sort_by_key(|policy| policy.position);
        let policy = |it: &L7Policy| Policy {
            id: it.id.clone(),
            name: it.name.clone(),
            is_ours: it.description == description,
            has_failed: it.state.has_failed(),
            is_enabled: it.state.admin_state_up,
            pool: it.redirect_pool_id.clone(),
            redirect: it.redirect_prefix.clone(),
            rules: it.rules.clone(),
        };
        for it in tree.listeners.into_iter().filter(|it| !["UDP", "SCTP"].contains(&&*it.protocol)) {
            let Some(scheme) = Scheme::BOTH.into_iter().find(|scheme| scheme.port() == it.protocol_port) else {
                continue;
            };
            if it.protocol != scheme.protocol() {
                observed.blocked.insert(scheme);
                continue;
            }
            let listener = Listener {
                is_ours: it.description == description,
                is_healthy: is_healthy(&it.state),
                name: it.name,
                allowed_cidrs: it.allowed_cidrs.into_iter().collect(),
                certificates: it.default_tls_container_ref.into_iter().chain(it.sni_container_refs).collect(),
                policies: policies.iter().filter(|policy| policy.listener_id == it.id).map(policy).collect(),
                id: it.id,
            };
            observed.listeners.insert(scheme, listener);
        }
        observed.pools.extend(tree.pools.into_iter().filter(|it| it.description == description).map(|it| Pool {
            is_healthy: is_healthy(&it.state),
            members: it.members.iter().map(|member| member.target()).collect(),
            are_members_healthy: it.members.iter().all(|member| is_healthy(&member.state)),
            id: it.id,
            name: it.name,
        }));
        observed
    }

    pub fn pool(&self, name: &str) -> Option<&Pool> {
        self.pools.iter().find(|pool| pool.name == name && pool.is_healthy)
    }

    pub fn member_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.pools.iter().flat_map(|pool| &pool.members).map(SocketAddr::ip)
    }

    pub fn needs_repair(&self) -> bool {
        let is_broken =
            |it: &Listener| (it.is_ours && !it.is_healthy) || it.policies.iter().any(|it| it.is_ours && it.has_failed);
        self.listeners.values().any(is_broken) || self.pools.iter().any(|it| !it.is_healthy || !it.are_members_healthy)
    }

    /// Whether port 443 has someone else's listener, whose certificates we do not manage.
    pub fn has_foreign_tls(&self) -> bool {
        self.blocked.contains(&Scheme::Https) || self.listeners.get(&Scheme::Https).is_some_and(|it| !it.is_ours)
    }

    /// Whether the scheme's listener can get these source ranges. We do not change someone else's.
    pub fn can_enforce(&self, scheme: Scheme, settings: &ListenerSettings) -> bool {
        settings.allowed_cidrs.is_empty() || self.listeners.get(&scheme).is_none_or(|listener| listener.is_ours)
    }

    /// Whether all changes must wait until Barbican answers. Octavia reads our certificates at every change, and if it
    /// cannot, the listener fails or the load balancer stays pending.
    pub fn awaits_barbican(&self) -> bool {
        self.stored.is_none() && self.listeners.get(&Scheme::Https).is_some_and(|it| it.is_ours)
    }

    pub fn stored_as(&self, digest: &str) -> Option<&StoredCertificate> {
        self.stored.as_ref()?.iter().find(|it| it.digest == digest)
    }

    /// Returns the certificate's reference in Barbican, if the HTTPS listener has that certificate.
    pub fn attached_as(&self, digest: &str) -> Option<&String> {
        let reference = &self.stored_as(digest)?.reference;
        self.listeners.get(&Scheme::Https)?.certificates.iter().find(|it| *it == reference)
    }

    /// Whether the listener has this certificate, or the one that it is to replace.
    pub fn serves(&self, entry: &CertificateEntry) -> bool {
        [&entry.digest].into_iter().chain(&entry.replaces).any(|digest| self.attached_as(digest).is_some())
    }

    /// Updates the cached state for a step that was accepted. `created` is the id of the object that the step created.
    pub fn apply(&mut self, step: Step<'_>, created: Option<Id>) {
        self.is_unconfirmed |= !matches!(step, Step::StoreCertificate(_) | Step::DeleteCertificate(_));
        match (step, created) {
            (Step::CreatePool(name), Some(id)) => {
                self.pools.push(Pool {
                    id,
                    name: name.into(),
                    is_healthy: true,
                    members: BTreeSet::new(),
                    are_members_healthy: true,
                });
            }
            (Step::SetMembers(id, desired), _) => {
                for pool in self.pools.iter_mut().filter(|pool| pool.id == id) {
                    pool.members = desired.members.keys().copied().collect();
                    pool.are_members_healthy = true;
                }
            }
            (Step::DeletePool(id), _) => self.pools.retain(|pool| pool.id != id),
            (Step::DeleteCertificate(id), _) => self.stored.iter_mut().for_each(|all| all.retain(|it| it.id != id)),
            (Step::CreateListener(scheme, settings, certificates), Some(id)) => {
                let (name, allowed_cidrs, policies) =
                    (settings.name(scheme), settings.allowed_cidrs.clone(), Vec::new());
                let listener =
                    Listener { id, is_ours: true, is_healthy: true, name, allowed_cidrs, certificates, policies };
                self.listeners.insert(scheme, listener);
            }
            (Step::UpdateListener(id, scheme, settings), _) => self.change_listener(&id, |it| {
                it.name = settings.name(scheme);
                it.allowed_cidrs = settings.allowed_cidrs.clone();
            }),
            (Step::SetCertificates(id, certificates), _) => {
                self.change_listener(&id, |it| it.certificates = certificates)
            }
            (Step::DeleteListener(id), _) => self.listeners.retain(|_, listener| listener.id != id),
            (Step::CreatePolicy { listener, position, policy, pool }, Some(id)) => {
                let redirect = if let Target::Redirect(prefix) = &policy.target { Some(prefix.clone()) } else { None };
                let name = policy.name.clone();
                let is_enabled = starts_enabled(policy);
                let rules = Some(Vec::new());
                let policy = Policy { id, name, is_ours: true, has_failed: false, is_enabled, pool, redirect, rules };
                self.change_listener(&listener, |it| it.policies.insert(position - 1, policy));
            }
            (Step::AddRule(id, rule), _) => {
                self.change_policy(&id, |all, at| all[at].rules.get_or_insert_default().push(rule.clone()))
            }
            (Step::EnablePolicy(id), _) => self.change_policy(&id, |all, at| all[at].is_enabled = true),
            (Step::SetPolicyPool(id, pool), _) => self.change_policy(&id, |all, at| all[at].pool = Some(pool)),
            (Step::MovePolicy(id, position), _) => {
                self.change_policy(&id, |all, at| all[position - 1..=at].rotate_right(1))
            }
            (Step::DeletePolicy(id), _) => self.change_policy(&id, |all, at| drop(all.remove(at))),
            (
                Step::StoreCertificate(_) | Step::CreatePool(_) | Step::CreateListener(..) | Step::CreatePolicy { .. },
                _,
            ) => {}
        }
    }

    fn change_listener(&mut self, id: &Id, change: impl FnOnce(&mut Listener)) {
        self.listeners.values_mut().find(|listener| listener.id == *id).map(change);
    }

    fn change_policy(&mut self, id: &Id, change: impl FnOnce(&mut Vec<Policy>, usize)) {
        let mut lists = self.listeners.values_mut().map(|listener| &mut listener.policies);
        if let Some((at, all)) = lists.find_map(|all| Some((all.iter().position(|it| it.id == *id)?, all))) {
            change(all, at);
        }
    }
}
