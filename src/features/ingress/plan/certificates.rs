//! Which certificates a class's listener gets.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use jiff::Timestamp;
use secrecy::SecretSlice;

use super::hosts::Hosts;
use super::keys::Bundle;
use super::matching::wildcard_over;
use super::{NO_CERTIFICATE, NoticesByObject};
use crate::api::ingress::{Routing, Source, Tls};
use crate::api::kuryr_ingress::CertificateEntry;

/// In bytes, for about a thousand usual entries. The class's record must fit into etcd, or nothing can be changed.
const ROOM_IN_RECORD: usize = 256 << 10;
const ENTRY_OVERHEAD: usize = 150;

/// What a Secret, or a Route's own fields, turned out to hold.
#[derive(Clone, Debug)]
pub enum Reading {
    Good(Bundle),
    /// For this reason. What it held before stays in use.
    Unusable(String),
    Missing,
}

#[derive(Clone, Debug)]
pub struct WantedCertificate {
    pub entry: CertificateEntry,
    /// `None` for an earlier one, which only Barbican has now.
    pub pkcs12: Option<SecretSlice<u8>>,
    /// The UID of its object.
    pub user: String,
}

pub fn source_name(routing: &Routing, tls: &Tls) -> String {
    match &tls.source {
        Source::Secret(name) => format!("Secret {}", routing.key_of(name)),
        Source::Inline(_) => routing.to_string(),
    }
}

/// HAProxy prefers a certificate that has the very name to one with a wildcard, and picks among equals at will.
fn fit(names: &BTreeSet<String>, host: &str) -> u8 {
    if names.contains(host) { 2 } else { wildcard_over(host).is_some_and(|wildcard| names.contains(&wildcard)).into() }
}

/// The hosts that `tls` may be meant for, and that its namespace may serve.
fn hosts_of<'a>(routing: &'a Routing, tls: &'a Tls, hosts: &'a Hosts<'_>) -> impl Iterator<Item = &'a String> {
    let named = tls.hosts.iter().chain(routing.paths.iter().map(|path| &path.host));
    named.filter(|host| !host.is_empty() && !hosts.is_closed_to(routing.namespace(), host))
}

/// The hosts for which one of their own objects has a certificate among those `in_use`.
pub fn secured_hosts<'a>(
    objects: &[Arc<Routing>],
    hosts: &Hosts<'_>,
    in_use: impl IntoIterator<Item = &'a CertificateEntry>,
) -> BTreeSet<String> {
    let names: HashMap<_, _> = in_use.into_iter().map(|entry| (&entry.source, &entry.names)).collect();
    let mut secured = BTreeSet::new();
    for (routing, tls) in objects.iter().flat_map(|routing| routing.tls.iter().map(move |tls| (routing, tls))) {
        let Some(names) = names.get(&source_name(routing, tls)) else { continue };
        secured.extend(hosts_of(routing, tls, hosts).filter(|host| fit(names, host) > 0).cloned());
    }
    secured
}

/// Says so if `tls` has a host that the certificate is not for.
pub fn uncovered(CertificateEntry { source, names, .. }: &CertificateEntry, tls: &Tls) -> Option<String> {
    let host = tls.hosts.iter().find(|host| fit(names, host) == 0)?;
    Some(format!(
        "The certificate in {source} is not for {host:.100}, whose clients get another. Have it issued with that name."
    ))
}

/// What is served for one source, with its bundle unless that is the `last` one. `Err` says why nothing is.
fn entry_for(
    source: &str,
    reading: Option<&Reading>,
    last: Option<&CertificateEntry>,
    now: Timestamp,
) -> Result<(CertificateEntry, Option<SecretSlice<u8>>), String> {
    let why = match reading {
        Some(Reading::Good(Bundle { digest, names, expires, pkcs12 })) => {
            let expiry = (*expires < now).then(|| format!("expired on {}. Renew it", expires.strftime("%F")));
            match expiry {
                Some(expiry) if last.is_some_and(|last| last.digest != *digest) => format!("it {expiry}"),
                // Some clients take an expired one, and none takes a closed port.
                expiry => {
                    let error = expiry.map(|expiry| format!("The certificate in {source} {expiry}."));
                    let replaces = last
                        .and_then(|it| it.replaces.as_ref().or(Some(&it.digest)))
                        .filter(|it| *it != digest)
                        .cloned();
                    let source = source.into();
                    let digest = digest.clone();
                    let names = names.clone();
                    return Ok((CertificateEntry { source, digest, names, replaces, error }, Some(pkcs12.clone())));
                }
            }
        }
        Some(Reading::Unusable(why)) => why.clone(),
        Some(Reading::Missing) | None => {
            return Err(format!("{source} does not exist. Make it with `kubectl create secret tls`."));
        }
    };
    let unused = format!("The certificate in {source} is not used, since {why}.");
    let error = Some(format!("{unused} The last good one stays."));
    last.map(|last| (CertificateEntry { error, ..last.clone() }, None)).ok_or(unused)
}

/// A certificate that an object asks for, and that is fit to be served.
struct Candidate<'a> {
    certificate: WantedCertificate,
    routing: &'a Routing,
    tls: &'a Tls,
    /// The least is chosen first: those that are in use with all their names, then those that have gained a name, and
    /// then new ones. So no edit of an older object displaces a certificate.
    novelty: u8,
    age: usize,
}

/// `objects` are in order of age, and so is the result. `readings` and `earlier` go by [`source_name`].
pub fn certificates(
    objects: &[Arc<Routing>],
    hosts: &Hosts<'_>,
    readings: &HashMap<String, Reading>,
    earlier: &[CertificateEntry],
    now: Timestamp,
    notices: &mut NoticesByObject,
) -> Vec<WantedCertificate> {
    let mut tell = |routing: &Routing, text| notices.entry(routing.uid().into()).or_default().add(NO_CERTIFICATE, text);
    let mut candidates = Vec::new();
    for (routing, tls) in objects.iter().flat_map(|routing| routing.tls.iter().map(move |tls| (routing, tls))) {
        let source = source_name(routing, tls);
        let last = earlier.iter().find(|entry| entry.source == source);
        match entry_for(&source, readings.get(&source), last, now) {
            Err(why) => tell(routing, why),
            Ok((entry, pkcs12)) => {
                entry.error.iter().cloned().chain(uncovered(&entry, tls)).for_each(|text| tell(routing, text));
                let novelty = last.map_or(2, |last| (!entry.names.is_subset(&last.names)).into());
                let certificate = WantedCertificate { entry, pkcs12, user: routing.uid().into() };
                candidates.push(Candidate { certificate, routing, tls, novelty, age: candidates.len() });
            }
        }
    }
    candidates.sort_by_key(|candidate| candidate.novelty);
    let mut chosen = Vec::<Candidate<'_>>::new();
    let mut sources = HashSet::new();
    let mut room = ROOM_IN_RECORD;
    for candidate in candidates {
        let CertificateEntry { source, names, .. } = &candidate.certificate.entry;
        let size = match sources.contains(source) {
            true => 0,
            false => source.len() + names.iter().map(|name| name.len() + 3).sum::<usize>() + ENTRY_OVERHEAD,
        };
        let rival = chosen.iter().find_map(|other| Some((other.routing, candidate.contested(other, hosts)?)));
        let why = match rival {
            Some((owner, host)) => format!("{owner} has one for {host:.100}. Have it issued without that name"),
            None if size > room => "the class has too many. Use another class".into(),
            None => {
                room -= size;
                sources.insert(source.clone());
                chosen.push(candidate);
                continue;
            }
        };
        tell(candidate.routing, format!("The certificate in {source} is not used, since {why}."));
    }
    chosen.sort_by_key(|candidate| candidate.age);
    chosen.into_iter().map(|it| it.certificate).filter(|it| sources.remove(&it.entry.source)).collect()
}

impl<'a> Candidate<'a> {
    /// A host of another namespace's for which HAProxy might show this certificate in place of the `other`.
    fn contested(&self, other: &Self, hosts: &'a Hosts<'_>) -> Option<&'a String> {
        let ours = &self.certificate.entry;
        let theirs = &other.certificate.entry;
        if self.routing.namespace() == other.routing.namespace() || ours.digest == theirs.digest {
            return None;
        }
        hosts_of(other.routing, other.tls, hosts)
            .find(|host| (1..=fit(&ours.names, host)).contains(&fit(&theirs.names, host)))
    }
}
