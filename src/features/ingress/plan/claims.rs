//! Decides which Ingress or Route gets which requests, and in which order a listener must try their rules.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::hosts::{HostOwners, HostRefusal, claimed_by};
use super::matching::{Match, wildcard_for};
use super::{NoticesByObject, Scheme, TAKEN};
use crate::api::event::NOT_HONOURED;
use crate::api::ingress::{Backend, BackendPort, Http, Routing};

/// A certificate authority requests this path over plain HTTP, often before a valid certificate exists.
const ACME_CHALLENGES: &str = "/.well-known/acme-challenge";

/// The backend for requests that nobody may serve. Its pool has no members, so the load balancer answers 503. A REJECT
/// policy would not work, because HAProxy applies those before it chooses a backend, whatever their position.
pub static EMPTY_BACKEND: Backend = Backend { service: String::new(), port: BackendPort::None };

/// A host and path, with the object that owns it and the backend that gets its requests.
#[derive(Clone)]
pub struct Claim<'a> {
    pub matched: Match,
    /// The match as the object declared it. It differs from `matched` in a copy that narrows a rule for a wildcard, or
    /// for any host, to a single host.
    declared: Match,
    pub routing: &'a Routing,
    pub backend: &'a Backend,
}

pub struct Claims<'a> {
    hosts: &'a HostOwners<'a>,
    /// The claims that were granted, by host.
    held: BTreeMap<String, Vec<Claim<'a>>>,
    /// Each host, with the oldest object that may serve it.
    served: BTreeMap<&'a str, &'a Routing>,
}

impl Claim<'_> {
    /// Returns what port 80 does with the claim's requests. `secured` are the hosts that have a certificate on port
    /// 443.
    pub fn over_http(&self, secured: &BTreeSet<String>) -> Http {
        let is_secured = secured.contains(&self.matched.host) && !self.matched.is_under(ACME_CHALLENGES);
        match self.routing.http.unwrap_or(if is_secured { Http::Redirected } else { Http::Served }) {
            // Octavia can redirect only to a fixed host name.
            Http::Redirected if self.matched.host.starts_with('*') => Http::Closed,
            http => http,
        }
    }

    fn is_on(&self, scheme: Scheme) -> bool {
        if scheme == Scheme::Http { self.routing.http != Some(Http::Closed) } else { self.routing.has_https }
    }
}

impl<'a> Claims<'a> {
    /// `objects` are sorted oldest first. If two claim the same host and path, the older one wins.
    pub fn new(objects: &'a [Arc<Routing>], hosts: &'a HostOwners<'a>, notices: &mut NoticesByObject) -> Self {
        let mut holders = BTreeMap::<_, (&Routing, _)>::new();
        let mut served = BTreeMap::new();
        let mut claim = |matched: Match, routing: &'a Routing, backend| {
            let (holder, _) = holders.entry(matched.clone()).or_insert((routing, backend));
            let remedy = "Choose another, or change that one";
            (holder.uid() != routing.uid()).then(|| format!("{matched} belongs to the older {holder}. {remedy}."))
        };
        let names_no_host = |routing: &Routing| routing.paths.iter().all(|path| path.host.is_empty());
        for routing in objects {
            let notices = notices.entry(routing.uid().into()).or_default();
            let mut refused = BTreeSet::new();
            routing.flaws.iter().for_each(|flaw| notices.add(NOT_HONOURED, flaw));
            for host in claimed_by(routing) {
                if let Some(HostRefusal { cause, remedy }) = hosts.refusal(routing.namespace(), host) {
                    notices.add(TAKEN, format!("{cause}. {remedy}."));
                    refused.insert(host);
                } else {
                    served.entry(host).or_insert(&**routing);
                }
            }
            let mut defaults = BTreeSet::from_iter(names_no_host(routing).then(|| Match::default_backend_of("")));
            for path in routing.paths.iter().filter(|path| !refused.contains(&*path.host)) {
                match Match::new(path) {
                    Ok(matched) => {
                        defaults.extend((!matched.host.is_empty()).then(|| Match::default_backend_of(&matched.host)));
                        claim(matched, routing, &path.backend).into_iter().for_each(|text| notices.add(TAKEN, text));
                    }
                    Err(why) => notices.add(NOT_HONOURED, why),
                }
            }
            for (default_match, backend) in defaults.into_iter().zip(routing.default_backend.iter().cycle()) {
                claim(default_match, routing, backend).into_iter().for_each(|text| notices.add(TAKEN, text));
            }
        }
        if let Some((routing, backend)) = objects.iter().find_map(|it| Some((it, it.default_backend.as_ref()?))) {
            claim(Match::default_backend_of(""), routing, backend);
        }
        let mut held = BTreeMap::<_, Vec<_>>::new();
        for (matched, (routing, backend)) in holders {
            let claim = Claim { declared: matched.clone(), matched, routing, backend };
            held.entry(claim.matched.host.clone()).or_default().push(claim);
        }
        Self { hosts, held, served }
    }

    pub fn held(&self) -> impl Iterator<Item = &Claim<'a>> {
        self.held.values().flatten()
    }

    /// Returns the claims in the order in which the listener must try them: exact hosts first, then wildcards, and then
    /// the rules for any host.
    pub fn in_order(&self, scheme: Scheme, secured: &BTreeSet<String>) -> Vec<Claim<'a>> {
        let mut all = Vec::from_iter(self.held().filter(|claim| claim.is_on(scheme)).cloned());
        for (host, routing) in &self.served {
            all.extend(self.fallback_claims(host, routing, scheme, scheme == Scheme::Http && secured.contains(*host)));
        }
        all.sort_by_cached_key(|claim| (claim.matched.generality(), claim.declared.precedence()));
        all
    }

    /// Returns each host together with the wider claims of other namespaces that match it but may not get its requests.
    pub fn blocked_wider_claims(&self) -> impl Iterator<Item = (&'a str, &Claim<'a>)> {
        let of_host = move |host: &'a str| {
            let wider = Scheme::BOTH.into_iter().flat_map(move |scheme| self.wider(host, scheme));
            wider
                .filter(move |claim| self.hosts.is_closed_to(claim.routing.namespace(), host))
                .map(move |it| (host, it))
        };
        self.served.keys().copied().flat_map(of_host)
    }

    fn for_exact_host(&self, host: &str, scheme: Scheme) -> impl Iterator<Item = &Claim<'a>> + use<'_, 'a> {
        self.held.get(host).into_iter().flatten().filter(move |claim| claim.is_on(scheme))
    }

    /// Returns the claims for a wildcard or for any host that would get some of this host's requests, by precedence.
    fn wider(&self, host: &str, scheme: Scheme) -> Vec<&Claim<'a>> {
        let wildcard = wildcard_for(host).filter(|wildcard| wildcard != host);
        let wider =
            wildcard.iter().map(String::as_str).chain([""]).flat_map(|wider| self.for_exact_host(wider, scheme));
        let is_covered = |it: &Claim<'_>| self.for_exact_host(host, scheme).any(|own| own.matched.shadows(&it.matched));
        let mut wider = Vec::from_iter(wider.filter(|claim| !is_covered(claim)));
        wider.sort_by_cached_key(|claim| claim.matched.precedence());
        wider
    }

    /// Returns the extra claims that a host needs when its unmatched requests cannot simply fall through to the wider
    /// rules. That is so if a wider rule belongs to another namespace, if the host's own default backend would come
    /// before the wider rules, or if the host is redirected to HTTPS.
    ///
    /// The host then gets a copy of each wider rule that may serve it. If another namespace's rule would get the
    /// requests that are left, they are answered with 503.
    fn fallback_claims(&self, host: &str, routing: &'a Routing, scheme: Scheme, is_redirected: bool) -> Vec<Claim<'a>> {
        let (foreign, allowed): (Vec<_>, Vec<_>) =
            self.wider(host, scheme).into_iter().partition(|it| self.hosts.is_closed_to(it.routing.namespace(), host));
        let has_default =
            self.for_exact_host(host, scheme).any(|claim| claim.matched == Match::default_backend_of(host));
        if foreign.is_empty() && !has_default && !is_redirected {
            return Vec::new();
        }
        let any = Match::default_backend_of("");
        let last = Claim { matched: any.clone(), declared: any, routing, backend: &EMPTY_BACKEND };
        let mut copies = Vec::<Claim<'a>>::new();
        for claim in allowed.into_iter().chain((!foreign.is_empty() && !has_default).then_some(&last)) {
            if !copies.iter().any(|copy| copy.matched.shadows(&claim.matched)) {
                copies.push(Claim { matched: claim.matched.for_host(host), ..claim.clone() });
            }
        }
        copies
    }
}
