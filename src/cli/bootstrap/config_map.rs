//! Keeps what `bootstrap` has decided in a ConfigMap, for the Helm chart. The chart owns `kuryr.conf`, so the ConfigMap
//! holds only the options that it leaves unset. A later run starts from them, and so decides nothing twice.

use std::path::Path;

use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;

use super::Run;
use crate::api::ObjectKey;
use crate::cli::Failure;
use crate::clients::kubernetes::{Cluster, Presence};
use crate::config::{Draft, Problem, StoredSecrets, options};

/// The controller reads its directory in the order of the names, so `kuryr.conf` overrides this file.
const FILE: &str = "bootstrap.conf";
const NAMESPACE: &str = "kube-system";

fn draft(text: &str) -> Result<Draft, Problem> {
    Draft::new(Path::new(FILE), text, StoredSecrets::default())
}

pub async fn read(cluster: &Cluster, name: &str) -> Result<Draft, Failure> {
    let stored: Option<ConfigMap> = cluster.get(&ObjectKey { namespace: NAMESPACE.into(), name: name.into() }).await?;
    Ok(draft(&stored.and_then(|it| it.data?.remove(FILE)).unwrap_or_default())?)
}

/// Copies into `target` the options that `source` sets and `given` does not.
fn copy_unset(source: &Draft, given: &Draft, mut target: Draft) -> Result<Draft, Problem> {
    for opt in options::all().filter(|opt| source.is_set(opt) && !given.is_set(opt)) {
        target.set(opt, &source.get(opt).unwrap_or_default())?;
    }
    Ok(target)
}

pub fn with_earlier_decisions(given: &Draft, earlier: &Draft) -> Result<Draft, Problem> {
    copy_unset(earlier, given, given.clone())
}

fn decisions(given: &Draft, completed: &Draft) -> Result<Draft, Problem> {
    copy_unset(completed, given, draft("")?)
}

impl Run<'_> {
    pub(super) async fn save_config_map(&mut self, name: &str) -> Result<(), Failure> {
        let text = decisions(&self.files.original, &self.files.conf)?.text();
        let metadata = json!({"namespace": NAMESPACE, "name": name});
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {FILE: text}});
        let earlier = read(self.cluster, name).await?.text();
        self.apply(&object, if earlier == text { Presence::Current } else { Presence::Outdated }).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decision_is_kept_until_the_operator_sets_that_option() {
        let earlier = draft("[neutron_defaults]\npod_subnet = made\nservice_subnet = also-made\n").unwrap();
        let given = draft("[neutron_defaults]\npod_subnet = mine\n[neutron]\npassword = secret\n").unwrap();
        let completed = with_earlier_decisions(&given, &earlier).unwrap();
        assert_eq!(completed.get(options::neutron_defaults::POD_SUBNET).as_deref(), Some("mine"));
        assert_eq!(decisions(&given, &completed).unwrap().text(), "[neutron_defaults]\nservice_subnet = also-made\n");
    }
}
