//! Compares the observed state of an IngressClass with the desired state, and lists the calls that are needed.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::Scheme;
use super::certificates::DesiredCertificate;
use super::desired::{DesiredPolicy, DesiredPool, DesiredState, Target};
use super::listeners::ListenerSettings;
use super::observed::{Listener, ObservedState, Policy, Pool};
use crate::api::Id;
use crate::api::octavia::L7Rule;

#[derive(Clone, Debug)]
pub enum Step<'w> {
    CreatePool(&'w str),
    SetMembers(Id, &'w DesiredPool),
    DeletePool(Id),
    StoreCertificate(&'w DesiredCertificate),
    DeleteCertificate(Id),
    /// The last field, here and in `SetCertificates`, holds the references to the certificates in Barbican.
    CreateListener(Scheme, &'w ListenerSettings, Vec<String>),
    UpdateListener(Id, Scheme, &'w ListenerSettings),
    SetCertificates(Id, Vec<String>),
    DeleteListener(Id),
    /// Positions start at 1.
    CreatePolicy {
        listener: Id,
        position: usize,
        policy: &'w DesiredPolicy,
        pool: Option<Id>,
    },
    AddRule(Id, &'w L7Rule),
    EnablePolicy(Id),
    SetPolicyPool(Id, Id),
    MovePolicy(Id, usize),
    DeletePolicy(Id),
}

/// A step, with the objects that depend on it. If OpenStack rejects the step, the steps of other objects go on.
#[derive(Debug)]
pub struct Task<'w> {
    pub step: Step<'w>,
    /// Identifies the task from one pass to the next.
    pub subject: String,
    /// The UIDs of the objects that wait for this step. It is empty if the step concerns the whole class.
    pub object_uids: Vec<&'w str>,
    pub kind: TaskKind<'w>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TaskKind<'w> {
    /// Removes a member that must no longer get traffic, or changes which clients a listener allows.
    Urgent,
    /// Sets up something that L7 policies need: a listener, a pool, its members or a certificate.
    Prerequisite,
    /// Builds an L7 policy for this host. It should wait for earlier tasks whose hosts overlap with this one.
    Rule(&'w str),
    /// Removes something that is no longer needed.
    Cleanup,
}

fn class_task(step: Step<'_>, subject: impl ToString) -> Task<'_> {
    let kind = match step {
        Step::CreateListener(..) => TaskKind::Prerequisite,
        Step::UpdateListener(..) => TaskKind::Urgent,
        _ => TaskKind::Cleanup,
    };
    Task { step, subject: subject.to_string(), object_uids: Vec::new(), kind }
}

/// Returns the steps that can be taken now, with the most urgent first. Steps that depend on them appear in a later
/// call.
pub fn tasks<'w>(desired: &'w DesiredState, observed: &ObservedState) -> Vec<Task<'w>> {
    if observed.awaits_barbican() {
        return Vec::new();
    }
    let mut urgent = Vec::new();
    let mut creations = Vec::new();
    let mut deletions = Vec::new();
    let has_tls = observed.has_foreign_tls() || !desired.certificates.is_empty();
    let is_desired = |scheme: &Scheme| {
        let is_usable = !observed.blocked.contains(scheme) && observed.can_enforce(*scheme, &desired.listeners);
        is_usable && (*scheme == Scheme::Http || has_tls)
    };
    creations.extend(certificate_tasks(desired, observed));
    if let Some(repair) = missing_secret_repair(observed, &mut creations) {
        return repair;
    }
    for (&scheme, it) in observed.listeners.iter().filter(|(it, _)| desired.policies.contains_key(it)) {
        let settings = &desired.listeners;
        if it.is_ours
            && it.is_healthy
            && (it.name != settings.name(scheme) || it.allowed_cidrs != settings.allowed_cidrs)
        {
            urgent.push(class_task(Step::UpdateListener(it.id.clone(), scheme, settings), &it.id));
        }
    }
    for (name, pool) in &desired.pools {
        let task = |step, kind| Task {
            step,
            kind,
            subject: name.clone(),
            object_uids: pool.object_uids.iter().map(String::as_str).collect(),
        };
        match observed.pool(name) {
            None => creations.push(task(Step::CreatePool(name), TaskKind::Prerequisite)),
            Some(it) if it.members.iter().any(|member| !pool.members.contains_key(member)) => {
                urgent.push(task(Step::SetMembers(it.id.clone(), pool), TaskKind::Urgent));
            }
            Some(it) if !it.are_members_healthy || it.members.len() < pool.members.len() => {
                creations.push(task(Step::SetMembers(it.id.clone(), pool), TaskKind::Prerequisite));
            }
            Some(_) => {}
        }
    }
    for scheme in Scheme::BOTH {
        let policies = desired.policies.get(&scheme).filter(|_| is_desired(&scheme));
        match (observed.listeners.get(&scheme), policies) {
            (None, Some(_)) if scheme == Scheme::Http => {
                creations.insert(
                    0,
                    class_task(Step::CreateListener(scheme, &desired.listeners, Vec::new()), scheme.protocol()),
                );
            }
            (None, _) => {}
            (Some(it), _)
                if it.is_ours && (policies.is_none() || !it.is_healthy) && it.policies.iter().all(|it| it.is_ours) =>
            {
                deletions.push(class_task(Step::DeleteListener(it.id.clone()), &it.id));
            }
            (Some(it), _) => {
                let (building, deleting) = policy_tasks(policies.map_or(&[], Vec::as_slice), it, observed);
                creations.extend(building);
                deletions.extend(deleting);
            }
        }
    }
    let policies = observed.listeners.values().flat_map(|listener| &listener.policies);
    let in_use: HashSet<_> = policies.filter(|it| it.is_ours).flat_map(|it| &it.pool).collect();
    let is_kept = |it: &Pool| {
        desired.pools.contains_key(&it.name) && observed.pool(&it.name).is_some_and(|kept| kept.id == it.id)
    };
    for pool in observed.pools.iter().filter(|pool| !is_kept(pool) && !in_use.contains(&pool.id)) {
        deletions.push(class_task(Step::DeletePool(pool.id.clone()), &pool.id));
    }
    urgent.into_iter().chain(creations).chain(deletions).chain(unused_certificates(desired, observed)).collect()
}

/// Returns the only tasks that may run while the HTTPS listener refers to a secret that someone has deleted from
/// Barbican. Any other call would leave the load balancer pending forever. If none of the listener's secrets is left,
/// `certificate_tasks` provide new ones, and without those the listener is deleted.
fn missing_secret_repair<'w>(observed: &ObservedState, certificate_tasks: &mut Vec<Task<'w>>) -> Option<Vec<Task<'w>>> {
    let listener = observed.listeners.get(&Scheme::Https).filter(|it| it.is_ours)?;
    let stored = observed.stored.as_ref()?;
    let left = Vec::from_iter(
        listener.certificates.iter().filter(|it| stored.iter().any(|stored| stored.reference == **it)).cloned(),
    );
    let id = listener.id.clone();
    Some(match left.len() {
        count if count == listener.certificates.len() => return None,
        0 if certificate_tasks.is_empty() => vec![class_task(Step::DeleteListener(id), &listener.id)],
        0 => std::mem::take(certificate_tasks),
        _ => vec![class_task(Step::SetCertificates(id, left), &listener.id)],
    })
}

/// Returns the tasks that build the desired L7 policies, and the tasks that delete our other ones.
fn policy_tasks<'w>(
    desired: &'w [DesiredPolicy],
    listener: &Listener,
    observed: &ObservedState,
) -> (Vec<Task<'w>>, Vec<Task<'w>>) {
    let by_name: HashMap<_, _> = desired.iter().map(|policy| (&*policy.name, policy)).collect();
    let mut kept = HashMap::new();
    let mut deleting = Vec::new();
    for (at, it) in listener.policies.iter().enumerate().filter(|(_, it)| it.is_ours) {
        if by_name.get(&*it.name).is_some_and(|desired| can_become(it, desired)) && !kept.contains_key(&*it.name) {
            kept.insert(&*it.name, (at + 1, it));
        } else {
            deleting.push(class_task(Step::DeletePolicy(it.id.clone()), &it.id));
        }
    }
    // Go backwards, so that each policy can be placed just before the one that must follow it.
    let mut building = Vec::new();
    let mut next = listener.policies.len() + 1;
    for policy in desired.iter().rev() {
        let pool =
            if let Target::Pool(name) = &policy.target { observed.pool(name).map(|it| it.id.clone()) } else { None };
        let task = |step, subject: &String| Task {
            step,
            subject: subject.clone(),
            object_uids: vec![&*policy.object_uid],
            kind: TaskKind::Rule(&policy.matched.host),
        };
        let step = match kept.get(&*policy.name) {
            None if let (None, Target::Pool(name)) = (&pool, &policy.target) => {
                // The pool must be created first. This task keeps the policy's place in the order until then.
                building.push(task(Step::CreatePool(name), name));
                continue;
            }
            None => Some(Step::CreatePolicy { listener: listener.id.clone(), position: next, policy, pool }),
            Some((position, it)) if *position > next => Some(Step::MovePolicy(it.id.clone(), next)),
            Some((position, it)) => {
                next = *position;
                let lacking = policy.rules.iter().find(|rule| it.rules.as_ref().is_some_and(|all| !all.contains(rule)));
                (pool
                    .filter(|pool| it.pool.as_ref() != Some(pool))
                    .map(|pool| Step::SetPolicyPool(it.id.clone(), pool)))
                .or(lacking.map(|rule| Step::AddRule(it.id.clone(), rule)))
                .or((!it.is_enabled).then(|| Step::EnablePolicy(it.id.clone())))
            }
        };
        building.extend(step.map(|step| task(step, &policy.name)));
    }
    // The most specific policies go live first, so that no wider one takes their requests in the meantime.
    building.reverse();
    (building, deleting)
}

/// Whether the existing policy can be updated to the desired one, instead of being replaced.
fn can_become(policy: &Policy, desired: &DesiredPolicy) -> bool {
    let redirect = if let Target::Redirect(prefix) = &desired.target { Some(prefix) } else { None };
    let has_its_action = policy.redirect.as_ref() == redirect && policy.pool.is_some() == redirect.is_none();
    has_its_action && !policy.has_failed && policy.rules.iter().flatten().all(|rule| desired.rules.contains(rule))
}

/// Adds certificates to the listener one at a time, so that we know which one is at fault if Octavia rejects a call.
fn certificate_tasks<'w>(desired: &'w DesiredState, observed: &ObservedState) -> Vec<Task<'w>> {
    if observed.stored.is_none() || observed.has_foreign_tls() {
        return Vec::new();
    }
    let listener = observed.listeners.get(&Scheme::Https);
    let mut tasks = Vec::new();
    let mut all = Vec::new();
    for certificate in &desired.certificates {
        let reference = observed.stored_as(&certificate.entry.digest).map(|it| it.reference.clone());
        // An old certificate stays on the listener until its replacement is there.
        let digests = [&certificate.entry.digest].into_iter().chain(&certificate.entry.replaces);
        let served = digests.filter_map(|digest| observed.attached_as(digest)).next();
        all.extend(served.filter(|it| !all.contains(*it)).cloned());
        let step = match (reference, listener) {
            (None, _) if certificate.pkcs12.is_none() => continue,
            (None, _) => Step::StoreCertificate(certificate),
            (Some(reference), None) => Step::CreateListener(Scheme::Https, &desired.listeners, vec![reference]),
            (Some(reference), Some(it)) if it.certificates.contains(&reference) => continue,
            (Some(reference), Some(it)) => {
                let exists = |known: &&String| observed.stored.iter().flatten().any(|it| it.reference == **known);
                Step::SetCertificates(
                    it.id.clone(),
                    it.certificates.iter().filter(exists).cloned().chain([reference]).collect(),
                )
            }
        };
        tasks.push(Task {
            step,
            subject: certificate.entry.digest.clone(),
            object_uids: vec![&certificate.object_uid],
            kind: TaskKind::Prerequisite,
        });
    }
    let differs = |it: &&Listener| {
        it.certificates.first() != all.first() || BTreeSet::from_iter(&it.certificates) != BTreeSet::from_iter(&all)
    };

    if let Some(listener) = listener.filter(differs).filter(|_| !all.is_empty()) {
        tasks.push(class_task(Step::SetCertificates(listener.id.clone(), all), "certificates"));
    }
    tasks
}

/// Deletes unused certificates from Barbican. A listener fails if one of its secrets is deleted, so this waits until a
/// fetch has confirmed what the listeners use.
fn unused_certificates<'w>(desired: &DesiredState, observed: &ObservedState) -> Vec<Task<'w>> {
    let kept = desired
        .certificates
        .iter()
        .filter(|_| !observed.has_foreign_tls())
        .filter_map(|it| observed.stored_as(&it.entry.digest));
    let attached = observed.listeners.values().flat_map(|listener| &listener.certificates);
    let in_use: HashSet<_> = kept.map(|it| &it.reference).chain(attached).collect();
    let unused =
        observed.stored.iter().flatten().filter(|it| !observed.is_unconfirmed && !in_use.contains(&it.reference));
    unused.map(|it| class_task(Step::DeleteCertificate(it.id.clone()), &it.id)).collect()
}

/// Octavia applies an enabled policy as soon as it has its first rule, when it would still match too much. A policy
/// with several rules is therefore created disabled.
pub(super) fn starts_enabled(policy: &DesiredPolicy) -> bool {
    policy.rules.len() == 1
}
