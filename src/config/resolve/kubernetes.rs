//! Reads the settings for reaching the Kubernetes API, and the cluster id.

use std::path::PathBuf;

use super::client_certificate;
use crate::config::options::{Opt, kubernetes as opt};
use crate::config::reader::Reader;
use crate::config::value::InvalidValue;
use crate::config::{ApiAccess, DirectAccess, Kubernetes, Located, Origin, value};

const LOCAL_API: &str = "https://localhost:6443";
const API_VARIABLE: &str = "K8S_API";
const IN_CLUSTER_HOST: &str = "KUBERNETES_SERVICE_HOST";
const MAX_CLUSTER_ID_CHARS: usize = 64;

/// `of_daemon` is the access that `[cni_daemon]` gives, which wins over that in `[kubernetes]`.
pub fn kubernetes(reader: &mut Reader, of_daemon: Option<ApiAccess>) -> Kubernetes {
    Kubernetes {
        access: of_daemon.unwrap_or_else(|| access(reader)),
        connect_timeout: reader.seconds(opt::CONNECT_TIMEOUT),
        read_timeout: reader.seconds(opt::READ_TIMEOUT),
        use_events: reader.switch(opt::USE_EVENTS),
    }
}

/// Returns whether anything but `[cni_daemon]` says how to reach the API server.
pub fn is_access_given(reader: &Reader) -> bool {
    let inputs = reader.inputs();
    // Even an empty `api_root` says something: that the address is in the pod's environment.
    reader.store.lookup(opt::API_ROOT).1 != Origin::Default
        || [opt::KUBECONFIG, opt::TOKEN_FILE, opt::CLIENT_CERTIFICATE].iter().any(|it| reader.store.is_set(it))
        || inputs.variable(API_VARIABLE).is_some()
        || !inputs.service_account_files.is_empty()
}

fn access(reader: &mut Reader) -> ApiAccess {
    let Some(path) = reader.file(opt::KUBECONFIG).transpose() else {
        return ApiAccess::Direct(Box::new(direct(reader)));
    };
    let replaced = [opt::API_ROOT, opt::TOKEN_FILE, opt::CLIENT_CERTIFICATE, opt::CLIENT_KEY, opt::CA_FILE];
    reader.warn_if_set(&replaced, "kubeconfig is set");
    ApiAccess::Kubeconfig(path)
}

fn direct(reader: &mut Reader) -> DirectAccess {
    let token_file = service_account_file(reader, opt::TOKEN_FILE);
    let client_certificate = if token_file.value.is_some() {
        reader.warn_if_set(&[opt::CLIENT_CERTIFICATE], "there is a token, and token_file is not empty");
        None
    } else {
        client_certificate(reader, opt::CLIENT_CERTIFICATE, opt::CLIENT_KEY)
    };
    let url = url(reader, token_file.value.is_some() || client_certificate.is_some());
    let ca_file = service_account_file(reader, opt::CA_FILE);
    let verify_server = reader.switch(opt::VERIFY_SERVER);
    let verify_place = reader.store.place(opt::VERIFY_SERVER, reader.store.lookup(opt::VERIFY_SERVER).1);
    if !verify_server && url.value.starts_with("https:") && !reader.has_error(&verify_place) {
        reader.warn(
            &verify_place,
            "is off, so anyone on the network can pose as the API server",
            "Set it to true, with the cluster's CA in ssl_ca_crt_file",
        );
    }
    DirectAccess { url, token_file, client_certificate, ca_file, verify_server }
}

/// The default files do not exist outside a pod, and that is not an error.
fn service_account_file(reader: &mut Reader, opt: &Opt) -> Located<Option<PathBuf>> {
    let default_exists = opt.default.is_some_and(|path| reader.inputs().service_account_files.contains(&path));
    if default_exists || reader.store.lookup(opt).1 != Origin::Default {
        reader.file(opt)
    } else {
        Located { value: None, place: reader.store.place(opt, Origin::Default) }
    }
}

fn url(reader: &mut Reader, has_credentials: bool) -> Located<String> {
    let mut url = reader.url(opt::API_ROOT);
    if url.value.is_none() && !reader.has_error(&url.place) {
        let inputs = reader.inputs();
        let from = |variable: &str, url: String| (Origin::Environment(variable.to_owned()), url);
        let fallback = if url.place.origin == Origin::Default {
            let local = has_credentials.then(|| (Origin::Default, LOCAL_API.to_owned()));
            inputs.variable(API_VARIABLE).map(|url| from(API_VARIABLE, url.to_owned())).or(local)
        } else {
            let port = inputs.variable("KUBERNETES_SERVICE_PORT_HTTPS").or(inputs.variable("KUBERNETES_SERVICE_PORT"));
            inputs.variable(IN_CLUSTER_HOST).map(|host| from(IN_CLUSTER_HOST, in_cluster_url(host, port)))
        };
        match fallback {
            Some((origin, text)) => {
                url = reader.substitute(opt::API_ROOT, origin, &text, |text| value::url(text).map(Some))
            }
            None => reader.missing(
                opt::API_ROOT,
                "the URL of the Kubernetes API (or set kubeconfig, as `kuryrctl bootstrap` does)",
            ),
        }
    }
    url.map(Option::unwrap_or_default)
}

fn in_cluster_url(host: &str, port: Option<&str>) -> String {
    let port = port.unwrap_or("443");
    if host.contains(':') { format!("https://[{host}]:{port}") } else { format!("https://{host}:{port}") }
}

pub fn cluster_id(reader: &mut Reader) -> Option<String> {
    let check = |id: &str| {
        if id.len() <= MAX_CLUSTER_ID_CHARS && id.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c)) {
            return Ok(id.to_owned());
        }
        let remedy = format!("Use up to {MAX_CLUSTER_ID_CHARS} letters, digits, dots, underscores and hyphens");
        Err(InvalidValue::new("the value cannot serve as an id", remedy))
    };
    reader.optional(opt::CLUSTER_ID, check).value
}
