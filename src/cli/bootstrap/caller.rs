//! Finds the caller's own credentials where `openstack` and `kubectl` would.

use std::io::{IsTerminal, stdin};
use std::path::{Path, PathBuf};

use super::Bootstrap;
use crate::cli::Failure;
use crate::cli::access::{default_kubeconfig, kubeconfig_settings};
use crate::clients::kubernetes::Cluster;
use crate::config::{ClientLogin, Cloud, Draft, Kubernetes, environment, read_text};

const KUBEADM_KUBECONFIG: &str = "/etc/kubernetes/admin.conf";

/// Returns no login to OpenStack for a run that needs none.
pub async fn logins(args: &Bootstrap, conf: &Draft) -> Result<(Option<Cloud>, Cluster), Failure> {
    let cloud = match args.config_map {
        Some(_) => Some(conf.cloud()?),
        None if args.is_only_for_credentials() => None,
        None => Some(cloud(args)?),
    };
    let in_a_pod = args.config_map.is_some() && args.kubeconfig.is_none();
    Ok((cloud, Cluster::new(&if in_a_pod { conf.kubernetes()? } else { kubernetes(args)? }).await?))
}

fn cloud(args: &Bootstrap) -> Result<Cloud, Failure> {
    let environment = environment();
    let name = args.os_cloud.as_ref().or(environment.get("OS_CLOUD")).filter(|name| !name.is_empty());
    let login = match (&args.openrc, name) {
        (Some(path), _) => {
            let text = read_text(path)?.ok_or_else(|| format!("There is no file {}", path.display()))?;
            ClientLogin::from_openrc(&path.to_string_lossy(), &text, &environment)?
        }
        (None, Some(name)) => {
            let clouds = find_yaml("clouds", environment.get("OS_CLIENT_CONFIG_FILE"))?;
            let clouds = clouds.ok_or("There is no clouds.yaml here, in ~/.config/openstack or in /etc/openstack")?;
            let secure = find_yaml("secure", environment.get("OS_CLIENT_SECURE_FILE"))?;
            let files = Vec::from_iter([clouds].into_iter().chain(secure));
            let profiles = find_yaml("clouds-public", None)?;
            ClientLogin::from_clouds(&files, profiles.as_ref(), name, &environment)?
        }
        (None, None) => ClientLogin::from_environment(&environment),
    };
    Ok(login.cloud(ask_for_password)?)
}

fn ask_for_password(user: &str) -> Option<String> {
    let prompt = format!("OpenStack password of {}: ", user.escape_debug());
    stdin().is_terminal().then(|| rpassword::prompt_password(prompt).ok())?.filter(|typed| !typed.is_empty())
}

/// Returns the path and the text of the first YAML file with this stem, searching where `openstack` does.
fn find_yaml(stem: &str, named: Option<&String>) -> Result<Option<(String, String)>, Failure> {
    let home = std::env::home_dir().map(|home| home.join(".config/openstack"));
    let usual = [Some(".".into()), home, Some("/etc/openstack".into())].into_iter().flatten();
    let usual = usual.flat_map(|directory| ["yaml", "yml"].map(|ending| directory.join(format!("{stem}.{ending}"))));
    for path in named.map(PathBuf::from).into_iter().chain(usual) {
        if let Some(text) = read_text(&path)? {
            return Ok(Some((path.display().to_string(), text)));
        }
    }
    Ok(None)
}

fn kubernetes(args: &Bootstrap) -> Result<Kubernetes, Failure> {
    let from_kubeadm = || Path::new(KUBEADM_KUBECONFIG).exists().then(|| KUBEADM_KUBECONFIG.into());
    let file = args.kubeconfig.clone().or_else(default_kubeconfig).or_else(from_kubeadm);
    Ok(kubeconfig_settings(&file.ok_or("Pass a cluster administrator's kubeconfig with --kubeconfig")?))
}
