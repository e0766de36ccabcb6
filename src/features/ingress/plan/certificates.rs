//! Decides which certificates the HTTPS listener of an IngressClass gets.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use jiff::Timestamp;
use secrecy::SecretSlice;

use super::hosts::HostOwners;
use super::keys::Bundle;
use super::matching::wildcard_for;
use super::{NO_CERTIFICATE, NoticesByObject};
use crate::api::ingress::{Routing, Source, Tls};
use crate::api::kuryr_ingress::CertificateEntry;

/// The budget for certificates in the KuryrIngress, which is enough for about a thousand typical ones. If the
/// KuryrIngress outgrew etcd's limit, nothing in the class could be changed.
const MAX_CERTIFICATE_BYTES: usize = 256 << 10;
const ENTRY_OVERHEAD: usize = 150;

/// The result of reading a certificate from a Secret or from a Route's own fields.
#[derive(Clone, Debug)]
pub enum SourceContent {
    Valid(Bundle),
    /// The certificate cannot be used, for this reason. The previous one from the same source stays in use.
    Unusable(String),
    Missing,
}

#[derive(Clone, Debug)]
pub struct DesiredCertificate {
    pub entry: CertificateEntry,
    /// `None` if this is the last good certificate of its source, which now exists only in Barbican.
    pub pkcs12: Option<SecretSlice<u8>>,
    /// The UID of the Ingress or Route that asks for the certificate.
    pub object_uid: String,
}

/// Names where a certificate comes from, such as `Secret shop/tls`.
pub fn source_name(routing: &Routing, tls: &Tls) -> String {
    match &tls.source {
        Source::Secret(name) => format!("Secret {}", routing.key_of(name)),
        Source::Inline(_) => routing.to_string(),
    }
}

/// Returns 2 if the certificate has the exact host name, 1 if it has a matching wildcard, and 0 otherwise. HAProxy
/// prefers the better match, and picks arbitrarily between equal ones.
fn match_quality(names: &BTreeSet<String>, host: &str) -> u8 {
    if names.contains(host) { 2 } else { wildcard_for(host).is_some_and(|wildcard| names.contains(&wildcard)).into() }
}

/// Returns the hosts that `tls` may be meant for, leaving out those that its namespace may not serve.
fn hosts_of<'a>(routing: &'a Routing, tls: &'a Tls, hosts: &'a HostOwners<'_>) -> impl Iterator<Item = &'a String> {
    let named = tls.hosts.iter().chain(routing.paths.iter().map(|path| &path.host));
    named.filter(|host| !host.is_empty() && !hosts.is_closed_to(routing.namespace(), host))
}

/// Returns the hosts for which an object that serves them has a matching certificate in `in_use`.
pub fn secured_hosts<'a>(
    objects: &[Arc<Routing>],
    hosts: &HostOwners<'_>,
    in_use: impl IntoIterator<Item = &'a CertificateEntry>,
) -> BTreeSet<String> {
    let names: HashMap<_, _> = in_use.into_iter().map(|entry| (&entry.source, &entry.names)).collect();
    let mut secured = BTreeSet::new();
    for (routing, tls) in objects.iter().flat_map(|routing| routing.tls.iter().map(move |tls| (routing, tls))) {
        let Some(names) = names.get(&source_name(routing, tls)) else { continue };
        secured.extend(hosts_of(routing, tls, hosts).filter(|host| match_quality(names, host) > 0).cloned());
    }
    secured
}

/// Returns a warning if `tls` lists a host that the certificate does not cover.
pub fn uncovered_host_warning(CertificateEntry { source, names, .. }: &CertificateEntry, tls: &Tls) -> Option<String> {
    let host = tls.hosts.iter().find(|host| match_quality(names, host) == 0)?;
    Some(format!(
        "The certificate in {source} is not for {host:.100}, whose clients get another. Have it issued with that name."
    ))
}

/// Picks the certificate to serve for one source, and returns its entry and its PKCS#12 bundle. There is no bundle if
/// it falls back to `last`, the previous certificate. The error says why the source has nothing to serve.
fn entry_for(
    source: &str,
    reading: Option<&SourceContent>,
    last: Option<&CertificateEntry>,
    now: Timestamp,
) -> Result<(CertificateEntry, Option<SecretSlice<u8>>), String> {
    let why = match reading {
        Some(SourceContent::Valid(Bundle { digest, names, expires, pkcs12 })) => {
            let expiry = (*expires < now).then(|| format!("expired on {}. Renew it", expires.strftime("%F")));
            match expiry {
                Some(expiry) if last.is_some_and(|last| last.digest != *digest) => format!("it {expiry}"),
                // With nothing to fall back on, serve even an expired certificate. Some clients accept that, whereas a
                // closed port works for none.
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
        Some(SourceContent::Unusable(why)) => why.clone(),
        Some(SourceContent::Missing) | None => {
            return Err(format!("{source} does not exist. Make it with `kubectl create secret tls`."));
        }
    };
    let unused = format!("The certificate in {source} is not used, since {why}.");
    let error = Some(format!("{unused} The last good one stays."));
    last.map(|last| (CertificateEntry { error, ..last.clone() }, None)).ok_or(unused)
}

/// A usable certificate that an Ingress or Route asks for.
struct Candidate<'a> {
    certificate: DesiredCertificate,
    routing: &'a Routing,
    tls: &'a Tls,
    /// Lower ranks are chosen first: 0 is in use with all its names, 1 is in use but has gained a name, and 2 is new.
    /// This way, editing an older object cannot displace a certificate that is in use.
    rank: u8,
    age: usize,
}

/// Chooses the certificates to serve, and adds a notice for each one that is left out or has a problem. `objects` are
/// sorted oldest first, and so is the result. `readings` and `earlier` identify a source by its [`source_name`].
pub fn choose_certificates(
    objects: &[Arc<Routing>],
    hosts: &HostOwners<'_>,
    readings: &HashMap<String, SourceContent>,
    earlier: &[CertificateEntry],
    now: Timestamp,
    notices: &mut NoticesByObject,
) -> Vec<DesiredCertificate> {
    let mut add_notice =
        |routing: &Routing, text| notices.entry(routing.uid().into()).or_default().add(NO_CERTIFICATE, text);
    let mut candidates = Vec::new();
    for (routing, tls) in objects.iter().flat_map(|routing| routing.tls.iter().map(move |tls| (routing, tls))) {
        let source = source_name(routing, tls);
        let last = earlier.iter().find(|entry| entry.source == source);
        match entry_for(&source, readings.get(&source), last, now) {
            Err(why) => add_notice(routing, why),
            Ok((entry, pkcs12)) => {
                entry
                    .error
                    .iter()
                    .cloned()
                    .chain(uncovered_host_warning(&entry, tls))
                    .for_each(|text| add_notice(routing, text));
                let rank = last.map_or(2, |last| (!entry.names.is_subset(&last.names)).into());
                let certificate = DesiredCertificate { entry, pkcs12, object_uid: routing.uid().into() };
                candidates.push(Candidate { certificate, routing, tls, rank, age: candidates.len() });
            }
        }
    }
    candidates.sort_by_key(|candidate| candidate.rank);
    let mut chosen = Vec::<Candidate<'_>>::new();
    let mut sources = HashSet::new();
    let mut room = MAX_CERTIFICATE_BYTES;
    for candidate in candidates {
        let CertificateEntry { source, names, .. } = &candidate.certificate.entry;
        let size = match sources.contains(source) {
            true => 0,
            false => source.len() + names.iter().map(|name| name.len() + 3).sum::<usize>() + ENTRY_OVERHEAD,
        };
        let conflict = chosen.iter().find_map(|other| Some((other.routing, candidate.conflicting_host(other, hosts)?)));
        let why = match conflict {
            Some((owner, host)) => format!("{owner} has one for {host:.100}. Have it issued without that name"),
            None if size > room => "the class has too many. Use another class".into(),
            None => {
                room -= size;
                sources.insert(source.clone());
                chosen.push(candidate);
                continue;
            }
        };
        add_notice(candidate.routing, format!("The certificate in {source} is not used, since {why}."));
    }
    chosen.sort_by_key(|candidate| candidate.age);
    chosen.into_iter().map(|it| it.certificate).filter(|it| sources.remove(&it.entry.source)).collect()
}

impl<'a> Candidate<'a> {
    /// Returns a host of another namespace for which HAProxy might present this certificate instead of `other`.
    fn conflicting_host(&self, other: &Self, hosts: &'a HostOwners<'_>) -> Option<&'a String> {
        let ours = &self.certificate.entry;
        let theirs = &other.certificate.entry;
        if self.routing.namespace() == other.routing.namespace() || ours.digest == theirs.digest {
            return None;
        }
        hosts_of(other.routing, other.tls, hosts)
            .find(|host| (1..=match_quality(&ours.names, host)).contains(&match_quality(&theirs.names, host)))
    }
}
