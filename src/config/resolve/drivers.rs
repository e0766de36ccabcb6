//! Checks that the handlers and drivers ask for nothing which it would be unsafe to leave undone.

use crate::config::options::kubernetes as opt;
use crate::config::reader::Reader;
use crate::config::value::{self, Complaint};

/// The handler without which the Python Kuryr leaves pods alone.
const POD_HANDLER: &str = "vif";
/// The handler that gives Services load balancers, and its name before Victoria.
const SERVICE_HANDLERS: [&str; 2] = ["service", "lbaasspec"];

const NAMESPACES: Option<&str> = Some("give namespaces their own subnets");
const POLICIES: Option<&str> = Some("enforce NetworkPolicies");
const INGRESSES: Option<&str> = Some("handle Ingresses or Routes");

struct Handler {
    name: &'static str,
    /// What this release does not do, if the handler has no effect.
    lacking: Option<&'static str>,
    successor: Option<&'static str>,
}

const fn handler(name: &'static str, lacking: Option<&'static str>) -> Handler {
    Handler { name, lacking, successor: None }
}

const fn renamed(name: &'static str, lacking: Option<&'static str>, successor: &'static str) -> Handler {
    Handler { name, lacking, successor: Some(successor) }
}

const HANDLERS: &[Handler] = &[
    handler(POD_HANDLER, None),
    handler("kuryrport", None),
    handler("service", None),
    handler("endpoints", None),
    handler("kuryrloadbalancer", None),
    handler("lbaasspec", None),
    handler("lb", None),
    handler("namespace", NAMESPACES),
    handler("kuryrnetwork", NAMESPACES),
    handler("kuryrnetwork_population", NAMESPACES),
    renamed("kuryrnet", NAMESPACES, "kuryrnetwork_population"),
    handler("policy", POLICIES),
    handler("kuryrnetworkpolicy", POLICIES),
    handler("pod_label", POLICIES),
    renamed("kuryrnetpolicy", POLICIES, "kuryrnetworkpolicy"),
    handler("ingresslb", INGRESSES),
    handler("ocproute", INGRESSES),
    handler("openshift_machine", Some("follow OpenShift Machines")),
];

pub fn check(reader: &mut Reader) {
    for driver in [
        opt::POD_VIF_DRIVER,
        opt::POD_SUBNETS_DRIVER,
        opt::POD_GROUPS_DRIVER,
        opt::SERVICE_GROUPS_DRIVER,
        opt::POD_PROJECT_DRIVER,
        opt::SERVICE_PROJECT_DRIVER,
        opt::NAMESPACE_PROJECT_DRIVER,
        opt::POLICY_PROJECT_DRIVER,
    ] {
        reader.choice(driver);
    }
}

/// Also warns about the handlers that have no effect.
pub fn handles_services(reader: &mut Reader) -> bool {
    let Some(enabled) = reader.parse(opt::ENABLED_HANDLERS, |text| handlers(text).map(Some)).transpose() else {
        return false;
    };
    let idle = || HANDLERS.iter().filter(|handler| handler.lacking.is_some() && enabled.value.contains(&handler.name));
    let names: Vec<_> = idle()
        .map(|handler| match handler.successor {
            Some(successor) => format!("{} (now {successor})", handler.name),
            None => handler.name.to_owned(),
        })
        .collect();
    let mut lacking: Vec<_> = idle().filter_map(|handler| handler.lacking).collect();
    lacking.dedup();
    if !names.is_empty() {
        let cause = format!("{} can have no effect: this release does not {}", names.join(", "), lacking.join(" or "));
        reader.warn(&enabled.place, cause, "Take them off the list");
    }
    enabled.value.iter().any(|name| SERVICE_HANDLERS.contains(name))
}

fn handlers(text: &str) -> Result<Vec<&'static str>, Complaint> {
    let known = |name: &String| {
        HANDLERS.iter().map(|handler| handler.name).find(|known| known == name).ok_or_else(|| {
            let cure = match value::nearest(name, HANDLERS.iter().map(|handler| (handler.name, handler.name))) {
                Some(meant) => format!("The nearest name is {meant}"),
                None => "List names such as vif,kuryrport, with commas between them".to_owned(),
            };
            Complaint::new("one of the names is not a handler", cure)
        })
    };
    let enabled: Vec<_> = value::list(&text.to_ascii_lowercase()).iter().map(known).collect::<Result<_, _>>()?;
    if !enabled.contains(&POD_HANDLER) {
        return Err(Complaint::new("leaving pods alone is not supported by this release", "Add vif to the list"));
    }
    Ok(enabled)
}
