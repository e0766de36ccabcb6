//! Reads the annotations with which a Service configures its load balancer. Most are those of cloud-provider-openstack.
//! `api::service` keeps only the annotations with a known prefix in the cache.

use std::net::IpAddr;

use serde::Serialize;

use super::floating_source::{FloatingSource, NamePattern, TagPattern};
use crate::api::event::{NOT_GRANTED, NOT_HONOURED};
use crate::api::labels::Labels;
use crate::api::notices::Notices;
use crate::api::octavia::Probes;
use crate::api::service::Service;
use crate::api::{Id, parse_switch};
use crate::config::GrantList;
use crate::shared::load_balancer::plan::provider::{OVN_ALGORITHM, PROXY_ALGORITHMS};
use crate::shared::plan::grants::NamespaceGrants;

pub const PREFIX: &str = "loadbalancer.openstack.org/";
pub const CLIENT_TIMEOUT_ANNOTATION: &str = "openstack.org/kuryr-timeout-client-data";
pub const MEMBER_TIMEOUT_ANNOTATION: &str = "openstack.org/kuryr-timeout-member-data";
pub const SOURCE_RANGES_ANNOTATION: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
pub const INTERNAL_ANNOTATION: &str = "service.beta.kubernetes.io/openstack-internal-load-balancer";
pub const ADDRESS_ANNOTATION: &str = "loadbalancer.openstack.org/load-balancer-address";

/// Octavia takes no longer name or reference.
const MAX_VALUE_BYTES: usize = 255;
/// The defaults of cloud-provider-openstack.
const DEFAULT_PROBES: Probes = Probes { delay: 5, timeout: 3, max_retries: 1, max_retries_down: 3 };
const MAX_RETRIES: u32 = 10;
const ON_CLUSTER_IP: &str = "the load balancer is always on the cluster IP. Remove the annotation";

/// What a Service's annotations ask for, reduced to what its provider can do.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Annotations {
    pub listener: ListenerSettings,
    /// Octavia's name for the version of the PROXY protocol.
    pub proxy_protocol: Option<&'static str>,
    pub algorithm: Option<&'static str>,
    pub probes: Option<Probes>,
    pub flavor: Option<Id>,
    pub zone: Option<String>,
    pub hostname: Option<String>,
    pub keeps_floating_ip: bool,
    pub floating_source: Option<FloatingSource>,
    pub node_selector: NodeSelector,
    /// Why a floating IP would make the Service more open than it has asked to be. Each entry names an annotation, the
    /// cause and the remedy, and comes with the reason for its Event.
    pub unenforceable: Vec<(&'static str, String)>,
}

/// The settings of a TCP listener. `None` leaves one to Octavia, and the timeouts are in milliseconds.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct ListenerSettings {
    pub client_timeout: Option<u32>,
    pub member_timeout: Option<u32>,
    pub connect_timeout: Option<u32>,
    pub inspect_timeout: Option<u32>,
    pub connection_limit: Option<u32>,
    /// The reference to the certificate in Barbican with which the listener ends TLS.
    pub certificate: Option<String>,
    pub adds_forwarded_for: bool,
}

/// The labels that a node must have. A label without a value may have any.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeSelector(Vec<(String, Option<String>)>);

impl NodeSelector {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|(key, value)| labels.get(key).is_some_and(|has| value.as_deref().is_none_or(|it| it == has)))
    }
}

impl Annotations {
    /// Whether the load balancer changes what a client sends, so that a backend would not understand a direct call.
    pub fn changes_traffic(&self) -> bool {
        self.proxy_protocol.is_some() || self.listener.certificate.is_some() || self.listener.adds_forwarded_for
    }
}

/// Reads the annotations of a Service. Those of cloud-provider-openstack count only if the Service `is_published` by
/// us.
pub fn read_annotations(
    service: &Service,
    is_published: bool,
    is_ovn: bool,
    certificates: &GrantList,
    notices: &mut Notices,
) -> Annotations {
    let mut reader = Reader { service, is_ovn, notices, read: Vec::new(), unenforceable: Vec::new() };
    let client_timeout = reader.timeout(CLIENT_TIMEOUT_ANNOTATION);
    let member_timeout = reader.timeout(MEMBER_TIMEOUT_ANNOTATION);
    let mut annotations = if is_published { reader.of_cloud_provider(certificates) } else { Annotations::default() };
    annotations.listener.client_timeout = client_timeout.or(annotations.listener.client_timeout);
    annotations.listener.member_timeout = member_timeout.or(annotations.listener.member_timeout);
    annotations
}

/// The error says why a value is not used, and what to do about it.
type Parsed<T> = Result<T, String>;

struct Reader<'a> {
    service: &'a Service,
    is_ovn: bool,
    notices: &'a mut Notices,
    /// The annotations that have been looked at.
    read: Vec<String>,
    unenforceable: Vec<(&'static str, String)>,
}

impl Reader<'_> {
    fn of_cloud_provider(&mut self, certificates: &GrantList) -> Annotations {
        let is_ovn = self.is_ovn;
        let listener = ListenerSettings {
            client_timeout: self.timeout("timeout-client-data"),
            member_timeout: self.timeout("timeout-member-data"),
            connect_timeout: self.timeout("timeout-member-connect"),
            inspect_timeout: self.timeout("timeout-tcp-inspect"),
            connection_limit: self.optional("connection-limit", |text| match text {
                "-1" => Ok(None),
                _ => on_proxy(is_ovn, "limits no connections", number(text, 1, u32::MAX, "or -1 for no limit")),
            }),
            certificate: self.certificate(certificates),
            adds_forwarded_for: self
                .optional("x-forwarded-for", |text| match switch(text)? {
                    true => on_proxy(is_ovn, "does not read HTTP", Ok(())),
                    false => Ok(None),
                })
                .is_some(),
        };
        let annotations = Annotations {
            listener,
            // A backend that expects the header would believe one that a client has written.
            proxy_protocol: self.required("proxy-protocol", |text| match &*text.to_ascii_lowercase() {
                "false" => Ok(None),
                "true" | "v1" => on_proxy(is_ovn, "sends no PROXY header", Ok("PROXY")),
                "v2" => on_proxy(is_ovn, "sends no PROXY header", Ok("PROXYV2")),
                _ => Err("it is not v1, v2, true or false. Correct it".into()),
            }),
            algorithm: self.optional("lb-method", |text| {
                let offered: &[_] = if is_ovn { &[OVN_ALGORITHM] } else { &PROXY_ALGORITHMS };
                let named = offered.iter().find(|name| name.eq_ignore_ascii_case(text));
                named
                    .map(|it| Some(*it))
                    .ok_or_else(|| format!("the provider has only {}. Choose one", offered.join(", ")))
            }),
            probes: self.probes(),
            flavor: self.optional("flavor-id", |text| on_proxy(is_ovn, "has no flavors", id(text))),
            zone: self.optional("availability-zone", |text| on_proxy(is_ovn, "has no zones", Ok(text.into()))),
            hostname: self.optional("hostname", |text| hostname(text).map(Some)),
            keeps_floating_ip: self.keeps_floating_ip(),
            floating_source: self.floating_source(),
            node_selector: self.optional("node-selector", |text| node_selector(text).map(Some)).unwrap_or_default(),
            unenforceable: std::mem::take(&mut self.unenforceable),
        };
        self.report_the_rest();
        annotations
    }

    /// Returns the annotation's full name, and `None` if it is absent or empty. `name` may lack [`PREFIX`].
    fn parse<T>(&mut self, name: &str, parse: impl FnOnce(&str) -> Parsed<Option<T>>) -> (String, Parsed<Option<T>>) {
        let key = if name.contains('/') { name.into() } else { format!("{PREFIX}{name}") };
        let parsed = match self.service.annotation(&key).map(str::trim) {
            None | Some("") => Ok(None),
            Some(text) if text.len() > MAX_VALUE_BYTES => {
                Err(format!("it is over {MAX_VALUE_BYTES} bytes. Shorten it"))
            }
            Some(text) => parse(text),
        };
        self.read.push(key.clone());
        (key, parsed)
    }

    /// Reads an annotation without which the Service is no more open.
    fn optional<T>(&mut self, name: &str, parse: impl FnOnce(&str) -> Parsed<Option<T>>) -> Option<T> {
        let (key, parsed) = self.parse(name, parse);
        parsed.inspect_err(|why| self.notices.add_about(NOT_HONOURED, &key, why)).ok()?
    }

    /// Reads an annotation without which the Service must not be public.
    fn required<T>(&mut self, name: &str, parse: impl FnOnce(&str) -> Parsed<Option<T>>) -> Option<T> {
        let (key, parsed) = self.parse(name, parse);
        let refusal = |why: &String| (NOT_HONOURED, format!("the annotation {key} cannot be applied: {why}"));
        parsed.inspect_err(|why| self.unenforceable.push(refusal(why))).ok()?
    }

    fn timeout(&mut self, name: &str) -> Option<u32> {
        let is_ovn = self.is_ovn;
        self.optional(name, |text| match text {
            "0" => Ok(None),
            _ => on_proxy(is_ovn, "has no timeouts", number(text, 1, u32::MAX, "in milliseconds")),
        })
    }

    /// Octavia reads the certificate with Kuryr's rights, which cover those of every tenant. So it needs a grant.
    fn certificate(&mut self, list: &GrantList) -> Option<String> {
        const NAME: &str = "default-tls-container-ref";
        let is_ovn = self.is_ovn;
        let (reference, id) = self.required(NAME, |text| {
            let parsed = barbican_id(text).map(|id| (text.to_owned(), id));
            on_proxy(is_ovn, "cannot end TLS", parsed.ok_or("it is no URL of a secret or container. Correct it".into()))
        })?;
        let namespace = self.service.namespace();
        if (NamespaceGrants { list, namespace }).has_id(&id) {
            return Some(reference);
        }
        let text = format!(
            "namespace {namespace} may not use the certificate in {PREFIX}{NAME}. Ask the operator to add \
             `{namespace}:{id}` to [grants] certificates in kuryr.conf and restart kuryr-controller"
        );
        self.unenforceable.push((NOT_GRANTED, text));
        None
    }

    fn probes(&mut self) -> Option<Probes> {
        const SWITCH: &str = "enable-health-monitor";
        let is_enabled = self.optional(SWITCH, |text| switch(text).map(Some));
        let mut read = |name, most, unit| {
            self.optional(name, |text| match is_enabled {
                None => Err(format!("it needs {PREFIX}{SWITCH}. Set that to true")),
                Some(_) => number(text, 1, most, unit).map(Some),
            })
        };
        let delay = read("health-monitor-delay", u32::MAX, "in seconds");
        let timeout = read("health-monitor-timeout", u32::MAX, "in seconds");
        let max_retries = read("health-monitor-max-retries", MAX_RETRIES, "without a unit");
        let max_retries_down = read("health-monitor-max-retries-down", MAX_RETRIES, "without a unit");
        is_enabled?.then_some(Probes {
            delay: delay.unwrap_or(DEFAULT_PROBES.delay),
            timeout: timeout.unwrap_or(DEFAULT_PROBES.timeout),
            max_retries: max_retries.unwrap_or(DEFAULT_PROBES.max_retries),
            max_retries_down: max_retries_down.unwrap_or(DEFAULT_PROBES.max_retries_down),
        })
    }

    /// A value that cannot be read keeps the address, because a deleted one cannot be brought back.
    fn keeps_floating_ip(&mut self) -> bool {
        let (key, parsed) = self.parse("keep-floatingip", |text| switch(text).map(Some));
        let parsed = parsed.inspect_err(|why| {
            self.notices.add(NOT_HONOURED, format!("The annotation {key} counts as true, since {why}."));
        });
        parsed.map_or(true, |value| value == Some(true))
    }

    fn floating_source(&mut self) -> Option<FloatingSource> {
        // A Service that names its address has chosen the network with it.
        let is_chosen = !self.service.spec.load_balancer_ip.is_empty();
        self.required::<()>("class", |_| match is_chosen {
            true => Ok(None),
            false => Err(format!("Kuryr has no classes. Name the network in {PREFIX}floating-network-id instead")),
        });
        let source = FloatingSource {
            network: self.required("floating-network-id", |text| id(text).map(Some)),
            subnet: self.required("floating-subnet-id", |text| id(text).map(Some)),
            name: self.required("floating-subnet", |text| NamePattern::new(text).map(Some)),
            tags: self.required("floating-subnet-tags", |text| TagPattern::new(text).map(Some)),
        };
        Some(source).filter(|source| *source != FloatingSource::default())
    }

    fn report_the_rest(&mut self) {
        let keys = self.service.metadata.annotations.iter().flatten().filter(|(_, value)| !value.trim().is_empty());
        for key in keys.map(|(key, _)| key).filter(|key| !self.read.contains(key)) {
            let why = match key.strip_prefix(PREFIX) {
                // cloud-provider-openstack writes these two itself. `sharing` reads the first, and we update the
                // second.
                None | Some("load-balancer-id" | "load-balancer-address") => continue,
                Some("network-id" | "subnet-id" | "port-id") => ON_CLUSTER_IP,
                Some("member-subnet-id") => "[octavia_defaults] member_mode decides that. Remove the annotation",
                Some(_) => "Kuryr does not know it. Correct or remove it",
            };
            self.notices.add_about(NOT_HONOURED, key, why);
        }
    }
}

/// Refuses a setting that only a proxy such as Amphora has. `lack` says what the OVN provider does not do.
fn on_proxy<T>(is_ovn: bool, lack: &str, parsed: Parsed<T>) -> Parsed<Option<T>> {
    if is_ovn {
        Err(format!("the OVN provider {lack}. Remove the annotation, or use Amphora"))
    } else {
        parsed.map(Some)
    }
}

fn switch(text: &str) -> Parsed<bool> {
    parse_switch(text).ok_or_else(|| "it is neither true nor false. Correct it".into())
}

/// Octavia stores its numbers in 31 bits.
fn number(text: &str, least: u32, most: u32, unit: &str) -> Parsed<u32> {
    let most = most.min(i32::MAX.unsigned_abs());
    let parsed = text.parse().ok().filter(|number| (least..=most).contains(number));
    parsed.ok_or_else(|| format!("it is no number from {least} to {most}. Write one, {unit}"))
}

fn id(text: &str) -> Parsed<Id> {
    text.to_ascii_lowercase().parse().map_err(|_| "it is no id. Correct it".into())
}

fn barbican_id(reference: &str) -> Option<Id> {
    let url: http::Uri = reference.parse().ok()?;
    let mut segments = url.path().rsplit('/');
    let (id, kind) = segments.next().zip(segments.next())?;
    let is_plain = matches!(url.scheme_str(), Some("http" | "https")) && reference.ends_with(url.path());
    id.parse().ok().filter(|_| is_plain && ["secrets", "containers"].contains(&kind))
}

/// The API server refuses a status with a host name that is not in this form.
fn hostname(text: &str) -> Parsed<String> {
    let name = text.trim_end_matches('.').to_ascii_lowercase();
    let is_label = |label: &str| {
        let is_plain = label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        is_plain && (1..64).contains(&label.len()) && !label.starts_with('-') && !label.ends_with('-')
    };
    let is_valid = name.len() < 254 && name.split('.').all(is_label) && name.parse::<IpAddr>().is_err();
    is_valid.then_some(name).ok_or_else(|| "it is no DNS name. Correct it".into())
}

fn node_selector(text: &str) -> Parsed<NodeSelector> {
    let term = |item: &str| match item.split_once('=') {
        Some((key, value)) => (key.trim().into(), Some(value.trim().to_owned()).filter(|value| !value.is_empty())),
        None => (item.trim().into(), None),
    };
    let terms: Vec<(String, _)> = text.split(',').filter(|item| !item.trim().is_empty()).map(term).collect();
    let is_plain = |word: &str| word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte));
    match terms.iter().all(|(key, value)| !key.is_empty() && is_plain(key) && value.as_deref().is_none_or(is_plain)) {
        true => Ok(NodeSelector(terms)),
        false => Err("it takes only labels as key=value or key, with commas between them. Correct it".into()),
    }
}
