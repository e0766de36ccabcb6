//! Ingresses and OpenShift Routes, which are both converted to a [`Routing`], and the IngressClasses and Secrets that
//! they refer to.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::api::ObjectMeta;
use secrecy::{ExposeSecret, SecretSlice};
use serde::Deserialize;
use serde_json::{Value, json};

use super::ingress_access::Access;
use super::pod_options::FLOATING_IP;
use super::prefixes::intersect;
use super::{ObjectKey, api_resource, strong_digest};

/// The `spec.controller` of the IngressClasses that Kuryr serves.
pub const CONTROLLER: &str = "kuryr.openstack.org/ingress";
pub const LOAD_BALANCER_ANNOTATION: &str = "kuryr.openstack.org/load-balancer";
const DEFAULT_ANNOTATION: &str = "ingressclass.kubernetes.io/is-default-class";
const CLASS_ANNOTATION: &str = "kubernetes.io/ingress.class";
/// With the value `false`, an Ingress that has a certificate is served on port 80 instead of being redirected. The
/// first of these that is set decides. The last two are accepted because Helm charts already use them.
pub const REDIRECT_ANNOTATIONS: [&str; 3] = [
    "kuryr.openstack.org/ssl-redirect",
    "ingress.kubernetes.io/ssl-redirect",
    "nginx.ingress.kubernetes.io/ssl-redirect",
];

/// The most paths that one Ingress may have. There is a limit because each path takes up to eight calls to Octavia.
pub const MAX_PATHS: usize = 200;
const MAX_SECRETS: usize = 50;

/// Any object as untyped JSON. Parsing it this way means that one malformed object cannot fail a whole list, and that
/// no error message quotes a private key.
#[derive(Deserialize)]
struct Whole {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Value,
    #[serde(default)]
    status: Value,
    #[serde(default)]
    data: Value,
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Whole")]
pub struct IngressClass {
    pub metadata: ObjectMeta,
    pub is_ours: bool,
    pub access: Access,
    /// It is set if this stands for the load balancer that one Ingress of the class has to itself.
    dedicated: Option<Dedicated>,
}

#[derive(Clone, Debug)]
struct Dedicated {
    name: String,
    /// The UID of the Ingress.
    uid: String,
}

api_resource!(IngressClass, "networking.k8s.io", "IngressClass", "ingressclasses", ClusterResourceScope);

impl From<Whole> for IngressClass {
    fn from(Whole { metadata, spec, .. }: Whole) -> Self {
        Self {
            is_ours: spec["controller"] == CONTROLLER && metadata.deletion_timestamp.is_none(),
            access: metadata.annotations.as_ref().map(Access::read).unwrap_or_default(),
            dedicated: None,
            metadata,
        }
    }
}

impl IngressClass {
    /// Returns the name of the KuryrIngress.
    pub fn name(&self) -> &str {
        self.dedicated.as_ref().map_or(self.metadata.name.as_deref().unwrap_or_default(), |it| &it.name)
    }

    /// Returns the UID for the marks of the load balancer.
    pub fn uid(&self) -> &str {
        self.dedicated.as_ref().map_or(self.metadata.uid.as_deref().unwrap_or_default(), |it| &it.uid)
    }

    /// The annotations that name a floating IP or a load balancer are only for the class's shared one.
    pub fn annotation(&self, key: &str) -> Option<&str> {
        let annotations = self.metadata.annotations.as_ref().filter(|_| self.dedicated.is_none())?;
        annotations.get(key).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    pub fn is_default(&self) -> bool {
        self.annotation(DEFAULT_ANNOTATION) == Some("true")
    }

    /// Whether the load balancer gets no floating IP.
    pub fn is_internal(&self) -> bool {
        self.access.is_internal || self.annotation(FLOATING_IP) == Some("none")
    }

    /// Whether the Ingress must have fewer clients than the class has. Octavia can limit only a whole listener, so such
    /// an Ingress gets a load balancer of its own.
    fn is_too_open_for(&self, ingress: &Ingress) -> bool {
        let own = &ingress.routing.access;
        let is_narrower = own.source_ranges.is_some() && own.source_ranges != self.access.source_ranges;
        self.is_ours && (is_narrower || (own.is_internal && !self.is_internal()))
    }

    /// Returns the class as it applies to the load balancer of this one Ingress, with the limits of both.
    fn dedicated_to(&self, ingress: &Ingress) -> Self {
        let (own, uid) = (&ingress.routing.access, ingress.routing.uid());
        let source_ranges = match (&self.access.source_ranges, &own.source_ranges) {
            (Some(of_class), Some(own)) => Some(intersect(of_class, own)),
            (of_class, own) => of_class.clone().or(own.clone()),
        };
        let access =
            Access { source_ranges, is_internal: self.is_internal() || own.is_internal, ..self.access.clone() };
        let ObjectKey { namespace, name } = ObjectKey::of(&ingress.metadata);
        let digest = strong_digest(&json!([self.uid(), uid]));
        let name = format!("{:.60}-{namespace}-{name:.100}-{digest:.12}", self.name()).replace('.', "-");
        Self { access, dedicated: Some(Dedicated { name, uid: uid.into() }), ..self.clone() }
    }
}

/// Returns the classes, and after them a class for each Ingress that needs a load balancer of its own.
pub fn with_dedicated<'a>(
    classes: impl IntoIterator<Item = &'a IngressClass>,
    ingresses: impl IntoIterator<Item = &'a Ingress>,
) -> Vec<IngressClass> {
    let mut all = Vec::from_iter(classes.into_iter().cloned());
    all.sort_by(|a, b| a.name().cmp(b.name()));
    let dedicated = |ingress: &Ingress| {
        let class = all.iter().find(|class| ingress.names_class(class) && class.is_too_open_for(ingress))?;
        Some(class.dedicated_to(ingress))
    };
    let dedicated =
        Vec::from_iter(ingresses.into_iter().filter(|it| it.routing.access.is_restricted()).filter_map(dedicated));
    all.extend(dedicated);
    all
}

/// What one Ingress or Route asks for.
#[derive(Debug, Default)]
pub struct Routing {
    pub object: ObjectReference,
    pub created: Timestamp,
    pub paths: Vec<Path>,
    pub default_backend: Option<Backend>,
    pub tls: Vec<Tls>,
    /// What happens on port 80. With `None`, a host is redirected while it has a certificate, and is served otherwise.
    pub http: Option<Http>,
    pub has_https: bool,
    pub access: Access,
    /// One sentence for each part of the object that is not served, together with the remedy.
    pub flaws: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Path {
    /// The host in lower case. An empty host matches every host.
    pub host: String,
    pub path: String,
    pub is_exact: bool,
    pub backend: Backend,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Backend {
    pub service: String,
    pub port: BackendPort,
}

#[derive(Clone, Debug, PartialEq)]
pub enum BackendPort {
    Named(String),
    Numbered(i64),
    /// The port number on the pods, which is how a Route gives it.
    Target(i64),
    /// The first port of the Service.
    First,
    /// The backend gets no traffic, but its object still claims the host and path.
    None,
}

/// What happens to a request on port 80.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Http {
    Served,
    Redirected,
    Closed,
}

#[derive(Debug)]
pub struct Tls {
    /// The hosts that the certificate is for, in addition to those of the object's paths.
    pub hosts: Vec<String>,
    pub source: Source,
}

#[derive(Debug)]
pub enum Source {
    Secret(String),
    Inline(KeyPair),
}

/// A certificate chain and its private key, both in PEM format.
#[derive(Clone)]
pub struct KeyPair {
    pub chain: Vec<u8>,
    key: SecretSlice<u8>,
}

impl KeyPair {
    pub fn new(chain: Vec<u8>, key: Vec<u8>) -> Self {
        Self { chain, key: key.into() }
    }

    pub fn expose_key(&self) -> &[u8] {
        self.key.expose_secret()
    }
}

impl fmt::Debug for KeyPair {
    /// Hides the chain too, because some people put the private key into the certificate's file.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("KeyPair")
    }
}

impl Routing {
    fn of(metadata: &ObjectMeta, api_version: &str, kind: &str) -> Self {
        let ObjectMeta { namespace, name, uid, resource_version, creation_timestamp, .. } = metadata.clone();
        let api_version = Some(api_version.into());
        let kind = Some(kind.into());
        let object = ObjectReference { api_version, kind, namespace, name, uid, resource_version, field_path: None };
        let created = creation_timestamp.map(|time| time.0).unwrap_or_default();
        Self { object, created, has_https: true, ..Self::default() }
    }

    pub fn uid(&self) -> &str {
        self.object.uid.as_deref().unwrap_or_default()
    }

    pub fn namespace(&self) -> &str {
        self.object.namespace.as_deref().unwrap_or_default()
    }

    pub fn is_route(&self) -> bool {
        self.object.kind.as_deref() == Some("Route")
    }

    /// Returns the key of the object called `name` in the same namespace.
    pub fn key_of(&self, name: &str) -> ObjectKey {
        ObjectKey { namespace: self.namespace().into(), name: name.into() }
    }
}

impl fmt::Display for Routing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [kind, name] = [&self.object.kind, &self.object.name].map(|it| it.as_deref().unwrap_or_default());
        write!(f, "{kind} {}", self.key_of(name))
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Whole")]
pub struct Ingress {
    pub metadata: ObjectMeta,
    /// The name of the IngressClass. It is empty if the Ingress uses the default class.
    pub class: String,
    pub routing: Arc<Routing>,
    /// The addresses and host names in `status.loadBalancer.ingress`.
    pub addresses: Vec<String>,
}

api_resource!(Ingress, "networking.k8s.io", "Ingress", "ingresses", NamespaceResourceScope);

impl From<Whole> for Ingress {
    fn from(Whole { mut metadata, spec, status, .. }: Whole) -> Self {
        let mut routing = Routing::of(&metadata, "networking.k8s.io/v1", "Ingress");
        let mut flaws = Vec::new();
        let mut backend = |backend: &Value| {
            let port = &backend["service"]["port"];
            let service = text(&backend["service"]["name"]);
            let port = match port["number"].as_i64().filter(|number| *number != 0) {
                _ if service.is_empty() => {
                    flaws.push("A backend that is a resource answers 503. Name a Service.".into());
                    BackendPort::None
                }
                Some(number) => BackendPort::Numbered(number),
                None => BackendPort::Named(text(&port["name"])),
            };
            Backend { service, port }
        };
        for rule in items(&spec["rules"]) {
            let remaining = (MAX_PATHS + 1).saturating_sub(routing.paths.len());
            routing.paths.extend(items(&rule["http"]["paths"]).take(remaining).map(|path| Path {
                host: text(&rule["host"]).to_ascii_lowercase(),
                path: text(&path["path"]),
                is_exact: path["pathType"] == "Exact",
                backend: backend(&path["backend"]),
            }));
        }
        routing.default_backend = spec["defaultBackend"].is_object().then(|| backend(&spec["defaultBackend"]));
        let mut named = items(&spec["tls"]).filter(|tls| !text(&tls["secretName"]).is_empty());
        routing.tls.extend(named.by_ref().take(MAX_SECRETS).map(|tls| Tls {
            hosts: items(&tls["hosts"]).take(MAX_PATHS).map(|host| text(host).to_ascii_lowercase()).collect(),
            source: Source::Secret(text(&tls["secretName"])),
        }));
        flaws.extend(named.next().map(|_| format!("Only its first {MAX_SECRETS} Secrets are used. Split it.")));
        if routing.paths.len() > MAX_PATHS {
            routing.paths.truncate(MAX_PATHS);
            flaws.push(format!("Only its first {MAX_PATHS} paths are served. Split it."));
        }
        flaws.dedup();
        let mut annotations = metadata.annotations.take().unwrap_or_default();
        let redirects = REDIRECT_ANNOTATIONS.iter().find_map(|name| annotations.get(*name));
        routing.http = redirects.is_some_and(|text| text.trim().eq_ignore_ascii_case("false")).then_some(Http::Served);
        routing.access = Access::read(&annotations);
        flaws.extend(routing.access.flaws.iter().cloned());
        let annotated = annotations.remove(CLASS_ANNOTATION);
        let entries = items(&status["loadBalancer"]["ingress"]);
        Self {
            class: spec["ingressClassName"].as_str().map(Into::into).or(annotated).unwrap_or_default(),
            addresses: entries.map(|entry| text(&entry["ip"]) + &text(&entry["hostname"])).collect(),
            routing: Routing { flaws, ..routing }.into(),
            metadata,
        }
    }
}

impl Ingress {
    /// Whether the load balancer of this class serves the Ingress.
    pub fn is_in_class(&self, class: &IngressClass) -> bool {
        match &class.dedicated {
            Some(dedicated) => dedicated.uid == self.routing.uid(),
            None => self.names_class(class) && !class.is_too_open_for(self),
        }
    }

    fn names_class(&self, class: &IngressClass) -> bool {
        let is_named = self.class == class.name() || (self.class.is_empty() && class.is_default());
        is_named && self.metadata.deletion_timestamp.is_none()
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Whole")]
pub struct Route {
    pub metadata: ObjectMeta,
    pub host: String,
    pub routing: Arc<Routing>,
    /// The entries of `status.ingress`, including those of other routers.
    pub routers: Vec<Value>,
}

api_resource!(Route, "route.openshift.io", "Route", "routes", NamespaceResourceScope);

impl From<Whole> for Route {
    fn from(Whole { metadata, spec, status, .. }: Whole) -> Self {
        let mut routing = Routing::of(&metadata, "route.openshift.io/v1", "Route");
        let host = text(&spec["host"]).to_ascii_lowercase();
        let tls = &spec["tls"];
        let target = &spec["port"]["targetPort"];
        let port = match (target.as_i64(), target.as_str().filter(|name| !name.is_empty())) {
            _ if spec["to"]["weight"] == 0 => BackendPort::None,
            (Some(number), _) => BackendPort::Target(number),
            (_, Some(name)) => BackendPort::Named(name.into()),
            (None, None) => BackendPort::First,
        };
        routing.has_https = tls.is_object();
        routing.http = Some(match tls["insecureEdgeTerminationPolicy"].as_str() {
            _ if !routing.has_https => Http::Served,
            Some("Allow") => Http::Served,
            Some("Redirect") => Http::Redirected,
            _ => Http::Closed,
        });
        if routing.has_https && tls["termination"] != "edge" {
            routing.flaws.push("It is not served, since only edge termination is. Use that.".into());
        } else if host.is_empty() {
            routing.flaws.push("It is not served, since it has no host. Set spec.host.".into());
        } else {
            let backend = Backend { service: text(&spec["to"]["name"]), port };
            routing.paths.push(Path { host: host.clone(), path: text(&spec["path"]), is_exact: false, backend });
            let [certificate, authority, key] = ["certificate", "caCertificate", "key"].map(|name| text(&tls[name]));
            if !certificate.is_empty() || !key.is_empty() {
                let source = Source::Inline(KeyPair::new(format!("{certificate}\n{authority}").into(), key.into()));
                routing.tls.push(Tls { hosts: Vec::new(), source });
            }
        }
        let ignored = BTreeMap::from([
            ("alternateBackends", items(&spec["alternateBackends"]).next().is_some()),
            ("wildcardPolicy", spec["wildcardPolicy"] == "Subdomain"),
            ("externalCertificate", tls["externalCertificate"].is_object()),
        ]);
        let ignored = ignored.into_iter().filter(|(_, is_set)| *is_set);
        routing.flaws.extend(ignored.map(|(field, _)| format!("{field} is ignored. Remove it.")));
        // The annotations are dropped because kubectl keeps a copy of the whole object in one, including the private
        // key.
        let metadata = ObjectMeta { annotations: None, ..metadata };
        Self { metadata, host, routing: routing.into(), routers: items(&status["ingress"]).cloned().collect() }
    }
}

/// Returns the paths of the class's Ingresses that have load balancers of their own, as objects without backends. On
/// the class's load balancer, a wider rule of one of `served` would otherwise open those paths to every client.
pub fn closed_paths<'a>(
    class: &IngressClass,
    ingresses: impl IntoIterator<Item = &'a Ingress>,
    served: &[Arc<Routing>],
) -> Vec<Arc<Routing>> {
    let is_served = |path: &Path| {
        served
            .iter()
            .flat_map(|it| &it.paths)
            .any(|it| (&it.host, &it.path, it.is_exact) == (&path.host, &path.path, path.is_exact))
    };
    let is_for_all = |path: &Path| path.host.is_empty() && path.path.trim_matches('/').is_empty();
    let closed = |Ingress { routing, .. }: &Ingress| {
        let backend = Backend { service: String::new(), port: BackendPort::None };
        let paths = routing.paths.iter().filter(|path| !is_served(path) && !is_for_all(path));
        let paths = paths.map(|path| Path { backend: backend.clone(), ..path.clone() }).collect();
        let (object, created) = (routing.object.clone(), routing.created);
        Arc::new(Routing { object, created, paths, has_https: true, ..Routing::default() })
    };
    let is_elsewhere = |it: &&Ingress| class.dedicated.is_none() && it.names_class(class) && class.is_too_open_for(it);
    ingresses.into_iter().filter(is_elsewhere).map(closed).collect()
}

/// Returns the routing of all objects that `class` serves. It filters `ingresses` by class, but the caller must have
/// filtered `routes`.
pub fn objects_in_class<'a>(
    class: &IngressClass,
    ingresses: impl IntoIterator<Item = &'a Ingress>,
    routes: impl IntoIterator<Item = &'a Route>,
) -> Vec<Arc<Routing>> {
    let ingresses = ingresses.into_iter().filter(|ingress| ingress.is_in_class(class)).map(|ingress| &ingress.routing);
    ingresses.chain(routes.into_iter().map(|route| &route.routing)).cloned().collect()
}

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Whole")]
pub struct Secret {
    metadata: ObjectMeta,
    pub pair: KeyPair,
}

api_resource!(Secret, "", "Secret", "secrets", NamespaceResourceScope);

impl From<Whole> for Secret {
    fn from(Whole { metadata, data, .. }: Whole) -> Self {
        let [chain, key] =
            ["tls.crt", "tls.key"].map(|name| BASE64_STANDARD.decode(text(&data[name])).unwrap_or_default());
        Self { metadata: ObjectMeta { annotations: None, ..metadata }, pair: KeyPair::new(chain, key) }
    }
}
