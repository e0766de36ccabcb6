//! Reads the API server's address and credentials from the options or a kubeconfig, and detects changes to those files.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use kube::Config;
use kube::config::{AuthInfo, Cluster, Kubeconfig};
use secrecy::{ExposeSecret, SecretString};
use tracing::warn;

use super::token::{Token, Tokens};
use super::token_store;
use crate::config::{DirectAccess, Located, Place, Problem};
use crate::runtime::read_credential_file;

/// A file's inode and ctime, which change when it is rewritten or replaced.
type Stamp = Option<(u64, i64, i64)>;

fn stamp(path: &Path) -> Stamp {
    path.metadata().ok().map(|file| (file.ino(), file.ctime(), file.ctime_nsec()))
}

/// The files that a client was built from. Each stamp is taken before the file is read, so that no change is missed.
#[derive(Clone, Default)]
pub struct CredentialFiles(Vec<(PathBuf, Stamp)>);

impl CredentialFiles {
    pub fn paths(&self) -> Vec<PathBuf> {
        self.0.iter().map(|(path, _)| path.clone()).collect()
    }

    /// Returns whether any file has changed since it was read, or since the last call.
    pub fn have_changed(&mut self) -> bool {
        let mut changed = false;
        for (path, known) in &mut self.0 {
            changed |= std::mem::replace(known, stamp(path)) != *known;
        }
        changed
    }

    pub fn read_options(&mut self, direct: &DirectAccess) -> Result<Config, Problem> {
        let Located { value: url, place } = &direct.url;
        let mut config =
            Config::new(url.parse().map_err(|_| place.problem("it is not a URL", "Write https://HOST:PORT"))?);
        config.accept_invalid_certs = !direct.verify_server;
        if let Some(path) = direct.ca_file.value.as_ref().filter(|_| direct.verify_server) {
            config.root_cert = Some(self.authorities(path, &direct.ca_file.place)?);
        }
        if let Some(path) = &direct.token_file.value {
            config.auth_info.token = Some(self.token(path, &direct.token_file.place)?);
        }
        if let Some(files) = &direct.client_certificate {
            config.auth_info.client_certificate = self.track(&files.certificate)?;
            config.auth_info.client_key = self.track(&files.key)?;
        }
        Ok(config)
    }

    /// Returns the configuration and the file's `proxy-url`. kube's own loader is not used, because it fails on values
    /// of `no_proxy` that kubectl accepts.
    pub fn read_kubeconfig(&mut self, file: &Located<PathBuf>) -> Result<(Config, Option<String>), Problem> {
        let Located { value: path, place } = file;
        self.read(path, place)?;
        let remedy = format!("Check it with `kubectl --kubeconfig {} get nodes`", path.display());
        let invalid = |cause: &str| place.problem(cause, &remedy);
        // The parser's message is left out because it quotes the file, which may hold a private key.
        let kubeconfig = Kubeconfig::read_from(path).map_err(|_| invalid("the file is not a kubeconfig"))?;
        let (cluster, mut auth) = current_context(kubeconfig).map_err(invalid)?;
        let url = cluster.server.as_ref().and_then(|url| url.parse().ok());
        let mut config = Config::new(url.ok_or_else(|| invalid("its cluster has no URL as its server"))?);
        config.root_cert = match (&cluster.certificate_authority_data, &cluster.certificate_authority) {
            (Some(encoded), _) => {
                let found = BASE64_STANDARD.decode(encoded.replace(['\r', '\n'], "")).ok().and_then(certificates_in);
                Some(found.ok_or_else(|| invalid("its certificate-authority-data holds no certificate"))?)
            }
            (None, named) => named.as_ref().map(|named| self.authorities(named.as_ref(), place)).transpose()?,
        };
        config.accept_invalid_certs = cluster.insecure_skip_tls_verify == Some(true);
        if config.accept_invalid_certs {
            let cause = "it has insecure-skip-tls-verify, so anyone on the network can pose as the API server";
            warn!("{}", place.problem(cause, "Give it the cluster's certificate-authority instead"));
        }
        for named in [&auth.client_certificate, &auth.client_key].into_iter().flatten() {
            self.read(named.as_ref(), place)?;
        }
        if let Some(named) = auth.token_file.take() {
            auth.token = Some(self.token(named.as_ref(), place)?);
        }
        if let Some(exec) = auth.exec.as_mut().filter(|exec| exec.provide_cluster_info) {
            exec.cluster = Some((&cluster).try_into().map_err(|error| place.problem(error, &remedy))?);
        }
        config.auth_info = auth;
        config.tls_server_name = cluster.tls_server_name;
        Ok((config, cluster.proxy_url))
    }

    /// Returns `None` for credentials that we do not renew. The stored token's file is tracked even if it does not
    /// exist yet, so that its creation counts as a change.
    pub fn read_stored_token(&mut self, auth: &AuthInfo) -> Option<Tokens> {
        let configured = Token::parse(auth.token.as_ref()?.expose_secret())?;
        let path = token_store::path_for(&configured);
        self.0.push((path.clone(), stamp(&path)));
        Some(Tokens { stored: token_store::read(&path).filter(|it| it.account == configured.account), configured })
    }

    fn read(&mut self, path: &Path, place: &Place) -> Result<Vec<u8>, Problem> {
        self.0.push((path.into(), stamp(path)));
        read_credential_file(path, place)
    }

    /// Checks and tracks a file that kube reads by itself, and returns its path. kube's own error would not name the
    /// file.
    fn track(&mut self, file: &Located<PathBuf>) -> Result<Option<String>, Problem> {
        self.read(&file.value, &file.place)?;
        Ok(Some(file.value.to_string_lossy().into_owned()))
    }

    fn authorities(&mut self, path: &Path, place: &Place) -> Result<Vec<Vec<u8>>, Problem> {
        certificates_in(self.read(path, place)?).ok_or_else(|| {
            place.problem(format!("{} holds no certificate", path.display()), "Name a file in PEM format")
        })
    }

    fn token(&mut self, path: &Path, place: &Place) -> Result<SecretString, Problem> {
        let content = self.read(path, place)?;
        let token = content.trim_ascii();
        if token.is_empty() || !token.iter().all(u8::is_ascii_graphic) {
            return Err(place.problem(format!("{} holds no token", path.display()), "Put the token alone in it"));
        }
        Ok(String::from_utf8_lossy(token).into_owned().into())
    }
}

/// Returns the client certificate in PEM format, whether a kubeconfig holds it or names its file.
pub fn client_certificate(auth: &AuthInfo, place: &Place) -> Result<Option<Vec<u8>>, Problem> {
    match &auth.client_certificate_data {
        Some(encoded) => Ok(BASE64_STANDARD.decode(encoded).ok()),
        None => auth.client_certificate.as_ref().map(|path| read_credential_file(path.as_ref(), place)).transpose(),
    }
}

/// Returns the certificates in DER format, or `None` if there are none.
fn certificates_in(pem: Vec<u8>) -> Option<Vec<Vec<u8>>> {
    let certificates = pem::parse_many(pem).ok()?.into_iter().filter(|block| block.tag() == "CERTIFICATE");
    Some(Vec::from_iter(certificates.map(pem::Pem::into_contents))).filter(|found| !found.is_empty())
}

/// Returns the cluster and the user of the current context. A context need not have a user.
fn current_context(kubeconfig: Kubeconfig) -> Result<(Cluster, AuthInfo), &'static str> {
    let Kubeconfig { current_context, contexts, clusters, auth_infos, .. } = kubeconfig;
    let context = contexts.into_iter().find(|it| Some(&it.name) == current_context.as_ref()).and_then(|it| it.context);
    let context = context.ok_or("its current-context names none of its contexts")?;
    let cluster = clusters.into_iter().find(|it| it.name == context.cluster).and_then(|it| it.cluster);
    let user = auth_infos.into_iter().find(|it| Some(&it.name) == context.user.as_ref()).and_then(|it| it.auth_info);
    Ok((cluster.ok_or("its current context names none of its clusters")?, user.unwrap_or_default()))
}
