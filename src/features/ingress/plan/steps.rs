//! The calls that would bring a class's balancer closer to what is wanted, with the most urgent first.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::Scheme;
use super::certificates::WantedCertificate;
use super::present::{Listener, Policy, Pool, Present};
use super::wanted::{Target, Wanted, WantedPolicy, WantedPool};
use crate::api::Id;
use crate::api::octavia::L7Rule;

#[derive(Clone, Debug)]
pub enum Step<'w> {
    CreatePool(&'w str),
    SetMembers(Id, &'w WantedPool),
    DeletePool(Id),
    StoreCertificate(&'w WantedCertificate),
    DeleteCertificate(Id),
    /// With Barbican's references, as is the next.
    CreateListener(Scheme, Vec<String>),
    SetCertificates(Id, Vec<String>),
    DeleteListener(Id),
    /// A position counts from 1.
    CreatePolicy {
        listener: Id,
        position: usize,
        policy: &'w WantedPolicy,
        pool: Option<Id>,
    },
    AddRule(Id, &'w L7Rule),
    EnablePolicy(Id),
    PointPolicy(Id, Id),
    MovePolicy(Id, usize),
    DeletePolicy(Id),
}

/// A step, and whom a refusal of it concerns. The others' steps go on meanwhile.
#[derive(Debug)]
pub struct Task<'w> {
    pub step: Step<'w>,
    pub subject: String,
    /// By UID. Empty: the class.
    pub users: Vec<&'w str>,
    pub kind: Kind<'w>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind<'w> {
    /// Clients are being sent where they should not be.
    Urgent,
    Groundwork,
    /// It leads to a rule for this host, which the rules before it should precede.
    Rule(&'w str),
    Surplus,
}

fn for_class(step: Step<'_>, subject: impl ToString) -> Task<'_> {
    let kind = if matches!(step, Step::CreateListener(..)) { Kind::Groundwork } else { Kind::Surplus };
    Task { step, subject: subject.to_string(), users: Vec::new(), kind }
}

/// Each can be taken now. Those that depend on it appear afterwards.
pub fn tasks<'w>(wanted: &'w Wanted, present: &Present) -> Vec<Task<'w>> {
    if present.awaits_barbican() {
        return Vec::new();
    }
    let mut leavers = Vec::new();
    let mut creations = Vec::new();
    let mut deletions = Vec::new();
    let has_tls = present.has_foreign_tls() || !wanted.certificates.is_empty();
    let is_wanted = |scheme: &Scheme| !present.blocked.contains(scheme) && (*scheme == Scheme::Http || has_tls);
    creations.extend(certificate_tasks(wanted, present));
    if let Some(rescue) = rescue(present, &mut creations) {
        return rescue;
    }
    for (name, pool) in &wanted.pools {
        let task = |step, kind| Task {
            step,
            kind,
            subject: name.clone(),
            users: pool.users.iter().map(String::as_str).collect(),
        };
        match present.pool(name) {
            None => creations.push(task(Step::CreatePool(name), Kind::Groundwork)),
            Some(it) if it.members.iter().any(|member| !pool.members.contains_key(member)) => {
                leavers.push(task(Step::SetMembers(it.id.clone(), pool), Kind::Urgent));
            }
            Some(it) if !it.are_members_sound || it.members.len() < pool.members.len() => {
                creations.push(task(Step::SetMembers(it.id.clone(), pool), Kind::Groundwork));
            }
            Some(_) => {}
        }
    }
    for scheme in Scheme::BOTH {
        let policies = wanted.policies.get(&scheme).filter(|_| is_wanted(&scheme));
        match (present.listeners.get(&scheme), policies) {
            (None, Some(_)) if scheme == Scheme::Http => {
                creations.insert(0, for_class(Step::CreateListener(scheme, Vec::new()), scheme.protocol()));
            }
            (None, _) => {}
            (Some(it), _)
                if it.is_ours && (policies.is_none() || !it.is_sound) && it.policies.iter().all(|it| it.is_ours) =>
            {
                deletions.push(for_class(Step::DeleteListener(it.id.clone()), &it.id));
            }
            (Some(it), _) => {
                let (building, surplus) = policy_tasks(policies.map_or(&[], Vec::as_slice), it, present);
                creations.extend(building);
                deletions.extend(surplus);
            }
        }
    }
    let policies = present.listeners.values().flat_map(|listener| &listener.policies);
    let in_use: HashSet<_> = policies.filter(|it| it.is_ours).flat_map(|it| &it.pool).collect();
    let is_kept =
        |it: &Pool| wanted.pools.contains_key(&it.name) && present.pool(&it.name).is_some_and(|kept| kept.id == it.id);
    for pool in present.pools.iter().filter(|pool| !is_kept(pool) && !in_use.contains(&pool.id)) {
        deletions.push(for_class(Step::DeletePool(pool.id.clone()), &pool.id));
    }
    leavers.into_iter().chain(creations).chain(deletions).chain(unused_certificates(wanted, present)).collect()
}

/// While a listener names a secret that somebody has deleted, a call about anything else leaves the balancer pending
/// for ever. So nothing else is done until the listener has been mended, by those of `certificate_tasks` if need be.
fn rescue<'w>(present: &Present, certificate_tasks: &mut Vec<Task<'w>>) -> Option<Vec<Task<'w>>> {
    let listener = present.listeners.get(&Scheme::Https).filter(|it| it.is_ours)?;
    let stored = present.stored.as_ref()?;
    let left = Vec::from_iter(
        listener.certificates.iter().filter(|it| stored.iter().any(|stored| stored.reference == **it)).cloned(),
    );
    let id = listener.id.clone();
    Some(match left.len() {
        count if count == listener.certificates.len() => return None,
        0 if certificate_tasks.is_empty() => vec![for_class(Step::DeleteListener(id), &listener.id)],
        0 => std::mem::take(certificate_tasks),
        _ => vec![for_class(Step::SetCertificates(id, left), &listener.id)],
    })
}

/// What builds the wanted policies, and what removes the rest.
fn policy_tasks<'w>(
    wanted: &'w [WantedPolicy],
    listener: &Listener,
    present: &Present,
) -> (Vec<Task<'w>>, Vec<Task<'w>>) {
    let by_name: HashMap<_, _> = wanted.iter().map(|policy| (&*policy.name, policy)).collect();
    let mut kept = HashMap::new();
    let mut surplus = Vec::new();
    for (at, it) in listener.policies.iter().enumerate().filter(|(_, it)| it.is_ours) {
        if by_name.get(&*it.name).is_some_and(|wanted| can_become(it, wanted)) && !kept.contains_key(&*it.name) {
            kept.insert(&*it.name, (at + 1, it));
        } else {
            surplus.push(for_class(Step::DeletePolicy(it.id.clone()), &it.id));
        }
    }
    // From the last, so that each is placed before the first of those that are to follow it.
    let mut building = Vec::new();
    let mut next = listener.policies.len() + 1;
    for policy in wanted.iter().rev() {
        let pool =
            if let Target::Pool(name) = &policy.target { present.pool(name).map(|it| it.id.clone()) } else { None };
        let task = |step, subject: &String| Task {
            step,
            subject: subject.clone(),
            users: vec![&*policy.user],
            kind: Kind::Rule(&policy.matched.host),
        };
        let step = match kept.get(&*policy.name) {
            None if let (None, Target::Pool(name)) = (&pool, &policy.target) => {
                // It holds the policy's place among the tasks.
                building.push(task(Step::CreatePool(name), name));
                continue;
            }
            None => Some(Step::CreatePolicy { listener: listener.id.clone(), position: next, policy, pool }),
            Some((position, it)) if *position > next => Some(Step::MovePolicy(it.id.clone(), next)),
            Some((position, it)) => {
                next = *position;
                let lacking = policy.rules.iter().find(|rule| it.rules.as_ref().is_some_and(|all| !all.contains(rule)));
                (pool.filter(|pool| it.pool.as_ref() != Some(pool)).map(|pool| Step::PointPolicy(it.id.clone(), pool)))
                    .or(lacking.map(|rule| Step::AddRule(it.id.clone(), rule)))
                    .or((!it.is_enabled).then(|| Step::EnablePolicy(it.id.clone())))
            }
        };
        building.extend(step.map(|step| task(step, &policy.name)));
    }
    // The narrowest go live first, so that no wider one takes their requests meanwhile.
    building.reverse();
    (building, surplus)
}

fn can_become(policy: &Policy, wanted: &WantedPolicy) -> bool {
    let redirect = if let Target::Redirect(prefix) = &wanted.target { Some(prefix) } else { None };
    let has_its_action = policy.redirect.as_ref() == redirect && policy.pool.is_some() == redirect.is_none();
    has_its_action && !policy.has_failed && policy.rules.iter().flatten().all(|rule| wanted.rules.contains(rule))
}

/// They are added one by one, so that a refusal tells which one it is about.
fn certificate_tasks<'w>(wanted: &'w Wanted, present: &Present) -> Vec<Task<'w>> {
    if present.stored.is_none() || present.has_foreign_tls() {
        return Vec::new();
    }
    let listener = present.listeners.get(&Scheme::Https);
    let mut tasks = Vec::new();
    let mut all = Vec::new();
    for certificate in &wanted.certificates {
        let reference = present.stored_as(&certificate.entry.digest).map(|it| it.reference.clone());
        // An old one goes only when its successor is there.
        let digests = [&certificate.entry.digest].into_iter().chain(&certificate.entry.replaces);
        let served = digests.filter_map(|digest| present.attached_as(digest)).next();
        all.extend(served.filter(|it| !all.contains(*it)).cloned());
        let step = match (reference, listener) {
            (None, _) if certificate.pkcs12.is_none() => continue,
            (None, _) => Step::StoreCertificate(certificate),
            (Some(reference), None) => Step::CreateListener(Scheme::Https, vec![reference]),
            (Some(reference), Some(it)) if it.certificates.contains(&reference) => continue,
            (Some(reference), Some(it)) => {
                let exists = |known: &&String| present.stored.iter().flatten().any(|it| it.reference == **known);
                Step::SetCertificates(
                    it.id.clone(),
                    it.certificates.iter().filter(exists).cloned().chain([reference]).collect(),
                )
            }
        };
        tasks.push(Task {
            step,
            subject: certificate.entry.digest.clone(),
            users: vec![&certificate.user],
            kind: Kind::Groundwork,
        });
    }
    let differs = |it: &&Listener| {
        it.certificates.first() != all.first() || BTreeSet::from_iter(&it.certificates) != BTreeSet::from_iter(&all)
    };

    if let Some(listener) = listener.filter(differs).filter(|_| !all.is_empty()) {
        tasks.push(for_class(Step::SetCertificates(listener.id.clone(), all), "certificates"));
    }
    tasks
}

/// A listener fails if a secret that it still has is deleted, so this goes by a look and not by what is assumed.
fn unused_certificates<'w>(wanted: &Wanted, present: &Present) -> Vec<Task<'w>> {
    let kept = wanted
        .certificates
        .iter()
        .filter(|_| !present.has_foreign_tls())
        .filter_map(|it| present.stored_as(&it.entry.digest));
    let attached = present.listeners.values().flat_map(|listener| &listener.certificates);
    let in_use: HashSet<_> = kept.map(|it| &it.reference).chain(attached).collect();
    let unused = present.stored.iter().flatten().filter(|it| !present.is_assumed && !in_use.contains(&it.reference));
    unused.map(|it| for_class(Step::DeleteCertificate(it.id.clone()), &it.id)).collect()
}

/// Octavia renders a policy from its first rule on, when it would match too much.
pub(super) fn starts_enabled(policy: &WantedPolicy) -> bool {
    policy.rules.len() == 1
}
