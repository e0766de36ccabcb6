//! Installs the CustomResourceDefinitions, roles and admission policies, and issues each service's Kubernetes
//! credentials.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::Timestamp;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};

use super::files::{ETC, Files, Readers};
use super::journal::Action;
use super::{Bootstrap, Run, files};
use crate::api::ObjectKey;
use crate::api::kuryr_node::Node;
use crate::api::service::EndpointSlice;
use crate::cli::Failure;
use crate::cli::access::kubeconfig_settings;
use crate::cli::doctor::plan::EXPIRY_WARNING_PERIOD;
use crate::clients::kubernetes::accounts::{NODES_NAMESPACE, Owner, ServiceAccount};
use crate::clients::kubernetes::manifests::{ADMISSION, RBAC, objects};
use crate::clients::kubernetes::{Cluster, ConnectionInfo, Error, Presence, accounts, expiry, manifests};
use crate::config::options::kubernetes as opt;
use crate::config::options::neutron_defaults::POD_SECURITY_GROUPS;
use crate::config::options::node::cni_daemon;
use crate::config::{Draft, Role, StoredSecrets};
use crate::datapath::link_with;
use crate::runtime::clock;

const WITHOUT_POLICIES: &str = "any node can change another's status, and tenants can forge Kuryr's custom resources";
const CONTROLLER_KUBECONFIG: &str = "kubeconfig";
const NODE_KUBECONFIG: &str = "node.kubeconfig";

fn in_etc(name: &str) -> String {
    format!("{ETC}/{name}")
}

fn kubeconfig(server: &ConnectionInfo, token: &SecretString) -> String {
    let certificates = Vec::from_iter(server.authorities.iter().map(|der| pem::Pem::new("CERTIFICATE", der.clone())));
    let mut cluster = json!({"server": server.url});
    if !certificates.is_empty() {
        cluster["certificate-authority-data"] = BASE64_STANDARD.encode(pem::encode_many(&certificates)).into();
    }
    let document = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "kuryr", "cluster": cluster}],
        "users": [{"name": "kuryr", "user": {"token": token.expose_secret()}}],
        "contexts": [{"name": "kuryr", "context": {"cluster": "kuryr", "user": "kuryr"}}],
        "current-context": "kuryr",
    });
    format!("{document:#}\n")
}

/// Returns when the credentials in a kubeconfig of ours expire, or `None` if they do not work or are due for renewal.
async fn good_until(path: &Path, server: &ConnectionInfo) -> Option<Timestamp> {
    let cluster = Cluster::new(&kubeconfig_settings(path)).await.ok()?;
    let origin = cluster.connection_info().await;
    let end = origin
        .expiry
        .filter(|end| origin.url == server.url && clock::now().duration_until(*end) > EXPIRY_WARNING_PERIOD)?;
    cluster.check_credentials().await.ok().map(|()| end)
}

/// Returns the name of the node that this machine is. Its daemon shares `kuryr.conf` with the controller.
pub fn own_node(args: &Bootstrap, nodes: &[Node], files: &Files) -> Option<String> {
    let host = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().to_lowercase();
    let has_own_address = |node: &&Node| node.addresses.iter().any(|address| link_with(*address).is_some());
    let found = nodes.iter().find(|node| node.key().name == host).or_else(|| nodes.iter().find(has_own_address));
    let named = files.conf.get(cni_daemon::NODE_NAME).or(found.map(|node| node.key().name));
    named.or(args.node.contains(&host).then_some(host)).filter(|_| files.are_for_this_machine())
}

impl Run<'_> {
    pub(super) async fn install_manifests(&mut self) -> Result<(), Failure> {
        let mut kept = 0;
        for object in manifests::definitions().chain(objects(RBAC)).chain(self.admission_policies()) {
            let presence = match object["kind"] == "CustomResourceDefinition" {
                true => manifests::presence_of_definition(self.cluster, &object).await?,
                false => self.cluster.presence_of(&object).await?,
            };
            kept += usize::from(presence == Presence::Current);
            self.apply(&object, presence).await?;
        }
        if kept > 0 {
            self.journal.note(
                Action::Keep,
                "objects",
                "in Kubernetes",
                format!("{kept} definitions, roles and the like"),
            );
        }
        Ok(())
    }

    fn admission_policies(&mut self) -> Vec<Value> {
        if !self.args.no_admission_policies {
            return objects(ADMISSION);
        }
        self.journal.note(Action::Skip, "objects", "admission policies", WITHOUT_POLICIES);
        Vec::new()
    }

    pub(super) async fn apply(&mut self, object: &Value, presence: Presence) -> Result<(), Failure> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_lowercase();
        let name = format!("{}/{}", text(&object["kind"]), text(&object["metadata"]["name"]));
        let action = match presence {
            Presence::Current => return Ok(()),
            Presence::Unsupported => {
                let cause = format!("This Kubernetes cannot store {name}, and without it {WITHOUT_POLICIES}");
                return Err(format!("{cause}. Upgrade to 1.30, or accept that with --no-admission-policies").into());
            }
            Presence::Absent => Action::Create,
            Presence::Outdated => Action::Update,
        };
        self.journal.change((action, "object", &name), "", self.cluster.apply_any(object, false)).await?;
        Ok(())
    }

    pub(super) async fn ensure_credentials(&mut self) -> Result<(), Failure> {
        let args = self.args;
        let server = self.server().await?;
        if args.in_pods {
            if args.api_root.is_some() || self.files.conf.get(opt::API_ROOT).is_none() {
                self.files.conf.set(opt::API_ROOT, &server.url)?;
            }
            return Ok(());
        }
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NODES_NAMESPACE}});
        if args.is_only_for_credentials() && self.cluster.presence_of(&namespace).await? == Presence::Absent {
            return Err("This cluster lacks Kuryr's roles. Run `kuryrctl bootstrap` without --node or --renew".into());
        }
        if !args.node.is_empty() {
            for node in &args.node {
                if self.nodes.iter().all(|known| known.key().name != *node) {
                    self.journal.note(
                        Action::Create,
                        "node",
                        node,
                        "it has not joined the cluster yet; check the name",
                    );
                }
                self.node_credentials(node, &server).await?;
            }
            return Ok(());
        }
        if args.renew && self.files.conf.get(POD_SECURITY_GROUPS).is_none() {
            let file = self.files.conf.path().display();
            return Err(format!("{file} is not a controller's. Run this on its machine, or pass --node").into());
        }
        self.controller_credentials(&server).await?;
        for node in self.nodes {
            self.node_credentials(&node.key().name, &server).await?;
        }
        Ok(())
    }

    /// Returns the API server's URL as an earlier run for this cluster wrote it, which may have come from `--api-root`.
    async fn earlier_url(&self, origin: &ConnectionInfo) -> Option<String> {
        let of_nodes = self.args.node.iter().map(|node| format!("nodes/{node}/{NODE_KUBECONFIG}"));
        for name in [CONTROLLER_KUBECONFIG, NODE_KUBECONFIG].map(String::from).into_iter().chain(of_nodes) {
            let Ok(cluster) = Cluster::new(&kubeconfig_settings(&self.files.directory.join(name))).await else {
                continue;
            };
            let earlier = cluster.connection_info().await;
            if earlier.authorities == origin.authorities {
                return Some(earlier.url);
            }
        }
        None
    }

    /// Returns the API server's address as other machines reach it, with its CA certificates.
    async fn server(&self) -> Result<ConnectionInfo, Failure> {
        let origin = self.cluster.connection_info().await;
        if !origin.is_verified || !origin.url.starts_with("https:") {
            return Err(
                "The kubeconfig does not verify the API server. Give it the cluster's certificate-authority".into()
            );
        }
        let host = reqwest::Url::parse(&origin.url)?.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        let url = match self.args.api_root.clone().or(self.earlier_url(&origin).await) {
            Some(url) => url,
            None if host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback()) => {
                let slice = self
                    .cluster
                    .get_by_list::<EndpointSlice>(&ObjectKey { namespace: "default".into(), name: "kubernetes".into() })
                    .await?;
                let first =
                    |it: EndpointSlice| Some((it.endpoints.first()?.address, it.ports.first()?.port?.try_into().ok()?));
                let address = slice.and_then(first).ok_or("The kubeconfig names loopback. Pass --api-root")?;
                format!("https://{}", SocketAddr::from(address))
            }
            None => origin.url.clone(),
        };
        Ok(origin.with_url(url))
    }

    async fn controller_credentials(&mut self, server: &ConnectionInfo) -> Result<(), Failure> {
        let own = in_etc(CONTROLLER_KUBECONFIG);
        if self.files.conf.get(opt::KUBECONFIG).as_ref() != Some(&own) {
            if !self.args.renew
                && let Ok(configured) = self.files.conf.kubernetes()
                && let Ok(cluster) = Cluster::new(&configured).await
                && cluster.missing_permissions(Role::Controller).await.is_ok_and(|lacking| lacking.is_empty())
            {
                self.journal.note(Action::Keep, "credentials", "the controller's", "those in the file work");
                return Ok(());
            }
            let replaced = [opt::API_ROOT, opt::TOKEN_FILE, opt::CLIENT_CERTIFICATE, opt::CLIENT_KEY, opt::CA_FILE];
            replaced.into_iter().for_each(|opt| self.files.conf.unset(opt));
            self.files.conf.set(opt::KUBECONFIG, &own)?;
        }
        let account = ObjectKey { namespace: "kube-system".into(), name: "kuryr-controller".into() };
        self.issue(&account, &self.files.directory.join(CONTROLLER_KUBECONFIG), server, Readers::Controller).await
    }

    async fn node_account(&self, name: &str) -> Result<(), Failure> {
        // The Node is read again, because it may have joined since the Nodes were listed.
        let cluster = self.cluster;
        let node = self.cluster.get::<Node>(&ObjectKey::cluster_wide(name)).await?;
        let node = node.as_ref();
        if let Some(account) = cluster.get::<ServiceAccount>(&accounts::key_of(name)).await? {
            match (account.owner(node), node) {
                (Owner::ThisNode, _) | (Owner::None, None) => return Ok(()),
                (Owner::None, Some(node)) => return Ok(cluster.set_owner(&account, node).await.map(drop)?),
                // Kubernetes is about to delete this account, which would invalidate a new token too.
                (Owner::EarlierNode, _) => cluster.delete(&account).await?,
            }
        }
        match cluster.create_any(&accounts::service_account(name, node), false).await {
            // The controller has created it in the meantime.
            Ok(_) | Err(Error::Conflict(_)) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    async fn node_credentials(&mut self, node: &str, server: &ConnectionInfo) -> Result<(), Failure> {
        let account = accounts::key_of(node);
        if self.journal.is_real {
            self.node_account(node).await?;
        }
        let configure = |conf: &mut Draft| {
            conf.set(cni_daemon::KUBECONFIG, &in_etc(NODE_KUBECONFIG))
                .and_then(|()| conf.set(cni_daemon::NODE_NAME, node))
        };
        if self.own_node.as_deref() == Some(node) {
            configure(&mut self.files.conf)?;
            return self.issue(&account, &self.files.directory.join(NODE_KUBECONFIG), server, Readers::Nobody).await;
        }
        let directory = self.files.directory.join("nodes").join(node);
        let mut conf = files::draft(&directory.join("kuryr.conf"), "", StoredSecrets::default())?;
        configure(&mut conf)?;
        files::write(&mut self.journal, conf.path(), &conf.text(), Readers::Nobody)?;
        self.issue(&account, &directory.join(NODE_KUBECONFIG), server, Readers::Nobody).await
    }

    async fn issue(
        &mut self,
        account: &ObjectKey,
        path: &Path,
        server: &ConnectionInfo,
        readers: Readers,
    ) -> Result<(), Failure> {
        let name = path.display().to_string();
        let valid_for = self.args.valid_for;
        let until = |end: Timestamp| format!("for {}, until {}", server.url, end.strftime("%F %R UTC"));
        if !self.args.is_only_for_credentials()
            && let Some(end) = good_until(path, server).await
        {
            self.journal.note(Action::Keep, "credentials", name, until(end));
            return Ok(());
        }
        let token =
            if self.journal.is_real { Some(self.cluster.issue_token(account, valid_for, None).await?) } else { None };
        let end = token.as_ref().and_then(|token| expiry::of_token(token.expose_secret()));
        let write = async { token.map_or(Ok(()), |token| files::replace(path, &kubeconfig(server, &token), readers)) };
        let action = if path.exists() { Action::Update } else { Action::Create };
        self.journal.change((action, "credentials", &name), end.map(until).unwrap_or_default(), write).await?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use axum::http::{StatusCode, Uri};
    use clap::Parser;

    use super::*;
    use crate::cli::bootstrap::journal::Journal;

    #[derive(Parser)]
    struct CommandLine {
        #[command(flatten)]
        bootstrap: Bootstrap,
    }

    /// Answers like an empty Kubernetes 1.29, which can list every kind except the admission policies.
    async fn answer(uri: Uri) -> (StatusCode, &'static str) {
        if uri.query().is_some_and(|query| query.contains("limit")) && !uri.path().contains("admission") {
            return (StatusCode::OK, r#"{"items": []}"#);
        }
        (StatusCode::NOT_FOUND, r#"{"status": "Failure", "code": 404, "reason": "NotFound", "message": "no"}"#)
    }

    async fn dry_run_on_1_29(flags: &[&str]) -> Result<(), String> {
        let directory = tempfile::tempdir().unwrap();
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await;
        let listener = listener.unwrap();
        let file = directory.path().join("admin.conf");
        let document = json!({
            "clusters": [{"name": "c", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}}],
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
            "current-context": "c",
        });
        std::fs::write(&file, document.to_string()).unwrap();
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
        let words = [&["bootstrap", "--directory", directory.path().to_str().unwrap()], flags].concat();
        let bootstrap = &CommandLine::parse_from(words).bootstrap;
        let cluster = &Cluster::new(&kubeconfig_settings(&file)).await.unwrap();
        let journal = Journal::new(false);
        let files = Files::open(bootstrap).map_err(|it| it.to_string())?;
        let mut run = Run { args: bootstrap, cluster, cluster_id: "c", nodes: &[], own_node: None, journal, files };
        run.install_manifests().await.map_err(|failure| failure.to_string())
    }

    #[tokio::test]
    async fn a_kubernetes_without_admission_policies_is_refused_unless_that_is_accepted() {
        let refusal = dry_run_on_1_29(&[]).await.unwrap_err();
        assert!(refusal.contains("validatingadmissionpolicy/") && refusal.contains("--no-admission-policies"));
        assert_eq!(dry_run_on_1_29(&["--no-admission-policies"]).await, Ok(()));
    }
}
