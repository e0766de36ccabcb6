//! Reads which features the handlers and drivers turn on, the high-availability mode and the project drivers. A value
//! that it would be unsafe to ignore is an error.

use crate::api::Id;
use crate::config::options::{Opt, kubernetes as opt};
use crate::config::reader::Reader;
use crate::config::value::InvalidValue;
use crate::config::{Located, Projects, value};

/// The Python Kuryr ignores pods unless this handler is enabled.
const POD_HANDLER: &str = "vif";
/// The handler that gives Services load balancers, and its name before Victoria.
const SERVICE_HANDLERS: [&str; 2] = ["service", "lbaasspec"];
const POLICY_HANDLER: &str = "policy";
/// The handler of Ingresses and Routes, and the two that the Python Kuryr had until Ussuri.
const INGRESS_HANDLERS: [&str; 3] = ["ingress", "ingresslb", "ocproute"];
/// These handlers of the Python Kuryr are accepted and have no effect. Each did one part of a feature that a handler
/// above, or a driver, turns on completely.
const AUXILIARY_HANDLERS: &[&str] = &[
    "kuryrport",
    "endpoints",
    "kuryrloadbalancer",
    "lb",
    "namespace",
    "kuryrnetwork",
    "kuryrnetwork_population",
    "kuryrnet",
    "kuryrnetworkpolicy",
    "kuryrnetpolicy",
    "pod_label",
];
const MACHINE_HANDLER: &str = "openshift_machine";

#[derive(Default)]
pub struct EnabledFeatures {
    pub services: bool,
    pub policies: bool,
    pub ingress: bool,
}

pub fn enabled_features(reader: &mut Reader) -> EnabledFeatures {
    reader.choice(opt::SERVICE_GROUPS_DRIVER);
    let driver = reader.choice(opt::POD_GROUPS_DRIVER);
    let Some(enabled) = reader.parse(opt::ENABLED_HANDLERS, |text| handlers(text).map(Some)).transpose() else {
        return EnabledFeatures::default();
    };
    if enabled.value.contains(&MACHINE_HANDLER) {
        let cause = format!("{MACHINE_HANDLER} can have no effect: this release does not follow OpenShift Machines");
        reader.warn(&enabled.place, cause, "Take it off the list");
    }
    let has_handler = enabled.value.contains(&POLICY_HANDLER);
    let has_driver = driver.value == Some("policy");
    // Either option can turn policies off. We warn only if the file explicitly turns them on with the other option.
    if has_handler && !has_driver && reader.store.is_set(opt::ENABLED_HANDLERS) && !reader.has_error(&driver.place) {
        let cause = "has policy, but NetworkPolicies are not enforced without its driver";
        reader.warn(&enabled.place, cause, "Set pod_security_groups_driver = policy");
    } else if has_driver && !has_handler && reader.store.is_set(opt::POD_GROUPS_DRIVER) {
        let cause = "NetworkPolicies are not enforced without their handler";
        reader.warn(&driver.place, cause, "Add policy to enabled_handlers");
    }
    let is_any_enabled = |names: &[&str]| enabled.value.iter().any(|name| names.contains(name));
    EnabledFeatures {
        services: is_any_enabled(&SERVICE_HANDLERS),
        policies: has_handler && has_driver,
        ingress: is_any_enabled(&INGRESS_HANDLERS),
    }
}

fn handlers(text: &str) -> Result<Vec<&'static str>, InvalidValue> {
    let all = || {
        let main = [POD_HANDLER, POLICY_HANDLER, MACHINE_HANDLER].into_iter().chain(SERVICE_HANDLERS);
        main.chain(INGRESS_HANDLERS).chain(AUXILIARY_HANDLERS.iter().copied())
    };
    let known = |name: &String| {
        all().find(|known| known == name).ok_or_else(|| {
            let remedy = match value::nearest(name, all().map(|known| (known, known))) {
                Some(meant) => format!("The nearest name is {meant}"),
                None => "List names such as vif,kuryrport, with commas between them".to_owned(),
            };
            InvalidValue::new("one of the names is not a handler", remedy)
        })
    };
    let enabled: Vec<_> = value::list(&text.to_ascii_lowercase()).iter().map(known).collect::<Result<_, _>>()?;
    if !enabled.contains(&POD_HANDLER) {
        return Err(InvalidValue::new("leaving pods alone is not supported by this release", "Add vif to the list"));
    }
    Ok(enabled)
}

pub fn are_all_active(reader: &mut Reader) -> bool {
    let mode = |text: &str| match text.to_ascii_lowercase().replace(['/', '_'], "-").as_str() {
        "active-active" => Ok(true),
        "standby" => Ok(false),
        // In the Python Kuryr this option was a boolean. Both values mean standby.
        _ => value::switch(text)
            .map(|_| false)
            .map_err(|_| InvalidValue::new("there is no such mode", "Write standby or active-active")),
    };
    reader.or_default(opt::CONTROLLER_HA, mode).value
}

pub fn projects(reader: &mut Reader) -> Projects {
    let mut by_annotation = |driver: &Opt| reader.choice(driver).value == Some("annotation");
    let mut projects = Projects {
        of_pods: by_annotation(opt::POD_PROJECT_DRIVER),
        of_services: by_annotation(opt::SERVICE_PROJECT_DRIVER),
        of_networks: by_annotation(opt::NAMESPACE_PROJECT_DRIVER),
        of_policies: by_annotation(opt::POLICY_PROJECT_DRIVER),
        ..Projects::default()
    };
    let Located { value: allowed, place } = reader.list(opt::ALLOWED_PROJECTS);
    let is_id = |text: &String| text.parse::<Id>().is_ok_and(|id| id.is_keystone_id());
    if allowed.is_empty() {
        if projects != Projects::default() {
            let cause = "is not set, so a namespace may name no project but Kuryr's own";
            reader.warn(&place, cause, "List the projects' ids, or write *");
        }
    } else if allowed.iter().all(is_id) {
        projects.allowed = allowed;
    } else if allowed == ["*"] {
        projects.allows_any = true;
    } else {
        reader.error(
            &place,
            "holds something that is no project's id",
            "Take ids from `openstack project list`, or write only *",
        );
    }
    projects
}
