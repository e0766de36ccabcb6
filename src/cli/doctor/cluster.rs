//! Checks a service's access to Kubernetes: its credentials, its rights and the CustomResourceDefinitions.

use super::plan;
use crate::api::findings::{Finding, Verdict, listed};
use crate::clients::kubernetes::manifests::{definitions, presence_of_definition};
use crate::clients::kubernetes::{Cluster, Error, Presence};
use crate::config::{Kubernetes, Role};
use crate::runtime::clock;

const APPLY: &str = "Run `kuryrctl manifests | kubectl apply -f -`";

/// Returns the client if it works. `renewal` is the command that issues new credentials, for the remedy.
pub async fn check(settings: &Kubernetes, role: Role, renewal: &str, found: &mut Vec<Finding>) -> Option<Cluster> {
    let cluster =
        Cluster::new(settings).await.inspect_err(|it| found.push(Verdict::Failed.on("Kubernetes", it))).ok()?;
    let origin = cluster.connection_info().await;
    let remedy = format!("Issue new ones with {renewal}");
    let subject = "Kubernetes credentials";
    let now = clock::now();
    // A short-lived token is always close to its expiry, which does no harm as long as the service renews it.
    let expiry = match origin.expiry.filter(|_| origin.is_renewed_in_time(now)) {
        Some(end) => Verdict::Ok.on(subject, format!("renewed, and valid until {}", end.strftime("%F %R UTC"))),
        None if origin.joins_as.is_some() => Verdict::Ok.on(subject, "fetched with those of kubelet"),
        None => plan::expiry(subject, origin.expiry, now, &remedy),
    };
    let lacking = match cluster.missing_permissions(role).await {
        Ok(lacking) => lacking,
        Err(error) => {
            found.push(match error {
                Error::Unauthorized if expiry.has_failed() => expiry,
                Error::Unauthorized => {
                    Verdict::Failed.on(expiry.subject, format!("Kubernetes does not accept them. {remedy}."))
                }
                error => Verdict::Failed.on("Kubernetes", error),
            });
            return None;
        }
    };
    found.extend([Verdict::Ok.on("Kubernetes", &origin.url), expiry]);
    if !lacking.is_empty() {
        let remedy = format!("{APPLY}, and use credentials that are meant for {}", role.program());
        found.push(Verdict::Failed.on("Kubernetes roles", format!("We may not {}. {remedy}.", listed(&lacking))));
        return None;
    }
    found.push(Verdict::Ok.on("Kubernetes roles", "they grant all that is needed"));
    if role == Role::Controller {
        found.push(match stale_definitions(&cluster).await {
            Ok(stale) if stale.is_empty() => Verdict::Ok.on("Definitions", "current"),
            Ok(stale) => Verdict::Failed.on("Definitions", format!("Missing or outdated: {}. {APPLY}.", listed(stale))),
            Err(error) => Verdict::Skipped.on("Definitions", error),
        });
    }
    Some(cluster)
}

async fn stale_definitions(cluster: &Cluster) -> Result<Vec<String>, Error> {
    let mut stale = Vec::new();
    for definition in definitions() {
        if presence_of_definition(cluster, &definition).await? != Presence::Current {
            stale.extend(definition["metadata"]["name"].as_str().map(String::from));
        }
    }
    Ok(stale)
}
