//! Checks that each mistake gives exactly one message, with its place and its remedy.

use super::*;

#[test]
fn a_bad_value_stops_the_controller() {
    for (section, line, says) in [
        ("neutron_defaults", "project = {id_of_project}", "placeholder"),
        ("neutron_defaults", "pod_security_groups = a, <id>", "placeholder"),
        ("neutron_defaults", "pod_security_groups = {id_of_group(s), comma separated}", "placeholder"),
        ("neutron_defaults", "pod_subnet = a,b,c", "has 3 names"),
        ("neutron_defaults", "pod_subnet =", "is not set"),
        ("neutron_defaults", "network_device_mtu = 9", "at least 68"),
        ("neutron", "auth_url = http://{keystone}:5000", "placeholder"),
        ("neutron", "auth_url = keystone:5000", "does not start with http"),
        ("neutron", "auth_url = http://k.test:5000/v2.0/", "/v3"),
        ("neutron", "auth_type = v3oidcpassword", "Use password or"),
        ("neutron", "password = pa$word", "Write $$"),
        ("neutron", "timeout = 30s", "from 1 to 86400: \"30s\""),
        ("neutron", "region_name = $region_name", "circle"),
        ("neutron", "trust_id = t\nproject_id = p", "cannot be combined with project_id"),
        ("kubernetes", "api_root = https://a.test:99999", "invalid port"),
        ("kubernetes", "api_root = https://a.test\n  token_file = /t", "indented line"),
        ("kubernetes", "use_events = maybe", "true or false"),
        ("kubernetes", "cluster_id = my cluster", "letters, digits"),
        ("kubernetes", "pod_vif_driver = nested-dpdk", "did not work in the Python Kuryr's last release"),
        ("kubernetes", "pod_vif_driver = sriov", "Multus with the SR-IOV plugin"),
        ("kubernetes", "multi_vif_drivers = noop,npwg", "Use noop or npwg_multiple_interfaces"),
        ("kubernetes", "additional_ifname_prefix = net/", "no interface can have this name"),
        ("neutron_defaults", "subnet_mapping = storage", "an item has no colon"),
        ("kubernetes", "pod_security_groups_driver = namespace", "not supported by this release"),
        ("kubernetes", "allowed_projects = admin", "no project's id"),
        ("kubernetes", "enabled_handlers = service,endpoints", "not supported by this release"),
        ("kubernetes", "enabled_handlers = vif,kuryrprot", "nearest name is kuryrport"),
        ("health_server", "port = 65536", "from 0 to 65535"),
    ] {
        let place = format!("kuryr.conf:2: [{section}] {}:", line.split(' ').next().unwrap());
        assert_one(&valid_and(&format!("[{section}]\n{line}\n")).report(Role::Controller).errors, &[&place, says]);
    }
}

#[test]
fn namespace_networks_need_a_router_and_a_pool_and_pod_subnet_only_for_the_nodes() {
    let errors = |text: &str| {
        let text = format!("[kubernetes]\npod_subnets_driver = namespace\n{text}\n[neutron_defaults]\npod_subnet =\n");
        valid_and(&text).report(Role::Controller).errors
    };
    let complete = "[namespace_subnet]\npod_router = r\npod_subnet_pool = p";
    assert_eq!(errors(complete), []);
    assert_one(&errors("[namespace_subnet]\npod_router = r"), &["pod_subnet_pool"]);
    assert_one(&errors("[namespace_subnet]\npod_subnet_pool = p"), &["pod_router"]);
    assert_one(&errors(&format!("connect_nodes = true\n{complete}")), &["pod_subnet", "the nodes' own ports"]);
}

#[test]
fn a_bad_value_stops_the_daemon() {
    for (text, says) in [
        ("[os_vif_ovs]\novsdb_connection = ssl:192.0.2.1:6640", "unix:PATH or tcp:IP:PORT"),
        ("[os_vif_ovs]\novsdb_connection = ,", "unix:PATH or tcp:IP:PORT"),
        ("[cni_daemon]\nrun_dir = run", "not absolute"),
        ("[cni_daemon]\nnode_name = a/b", "kubectl get nodes"),
        ("[neutron_defaults]\novs_bridge = br int", "list-br"),
        ("[kubernetes]\napi_root =", "is not set"),
    ] {
        assert_one(&valid_and(text).report(Role::Daemon).errors, &["kuryr.conf:2: [", says]);
    }
}

#[test]
fn a_syntax_error_names_its_line_and_nothing_else_is_blamed() {
    for (text, says) in [
        ("\r\n\r\napi_root = x", "in no section"),
        ("[a]\n\nwords\nb = c", "has no \"=\""),
        ("#\n#\n[a\nb = c", "section header"),
        ("[a]\n\nb = \0", "not plain UTF-8"),
    ] {
        assert_one(&files(&[text]).report(Role::Controller).errors, &["kuryr.conf:3: ", says]);
    }
}

#[test]
fn an_ambiguous_line_or_an_option_without_effect_gives_one_warning() {
    for (text, says) in [
        ("[DEFAULT]use_stderr = true", "read as an option"),
        ("[neutron] # login", "read as a comment"),
        ("[kubernetes]\nenabled_handlers = vif,kuryrport  # lb, lbaasspec", "read as a comment"),
        ("[kubernetes]\nPort-Debug = true", "read as [kubernetes] port_debug"),
        ("[default]\ndebug = true", "read as [DEFAULT] debug"),
        ("[neutron]\nUSERNAME = other", "is ignored"),
        ("[kubernetes]\napi_rot = x", "nearest name is api_root"),
        ("[kubernetes]\nfavourite_colour = x", "favourite_colour: is not an option"),
        ("[DEFAULT]\napi_root = x", "belongs in [kubernetes]"),
        ("[neutron_default]\na = 1\nb = 2", "nearest name is [neutron_defaults]"),
        ("[neutron]\nauth_plugin = password", "old name of auth_type"),
        ("[neutron]\npassword = abc # mine", "part of the secret"),
        ("[neutron]\npassword = <password>", "placeholder"),
        ("[neutron]\nproject_name = p", "default domain is assumed"),
        ("[neutron]\nauth_url = https://k.test\ninsecure = true", "pose as Keystone"),
        ("[kubernetes]\napi_root = https://a.test\nssl_verify_server_crt = false", "pose as the API server"),
        ("[kubernetes]\napi_root = http://u:p@a.test", "user and password in the URL"),
        ("[kubernetes]\nkubeconfig = /k", "api_root: has no effect, because kubeconfig is set"),
        ("[kubernetes]\nenable_manager = true\nenable_manager = true", "kuryrctl pool"),
        ("[vif_pool]\nports_pool_min = 5\nports_pool_max = 3", "pools hold 3"),
        (
            "[kubernetes]\nenabled_handlers = vif,lb,lbaasspec,policy\npod_security_groups_driver = default",
            "not enforced without its driver",
        ),
        (
            "[kubernetes]\nenabled_handlers = vif\npod_security_groups_driver = policy",
            "not enforced without their handler",
        ),
        ("[kubernetes]\nconnect_nodes = false", "kubelet's probes"),
        ("[kubernetes]\nenabled_handlers = vif,openshift_machine", "does not follow OpenShift Machines"),
        ("[kubernetes]\nenabled_handlers = vif\n[ingress]\nl7_router_uuid = abc", "Add ingress to enabled_handlers"),
        ("[kubernetes]\npod_project_driver = annotation", "no project but Kuryr's own"),
        ("[kubernetes]\nwatch_retry_timeout = 5\n  port_debug = true", "which is lost"),
        ("[DEFAULT]\nlog_date_format = %", "strftime"),
    ] {
        let report = valid_and(text).report(Role::Controller);
        assert_eq!(report.errors, [], "{text}");
        assert_one(&report.warnings, &[says]);
    }
}

#[test]
fn options_that_nobody_would_miss_are_accepted_silently() {
    let text = "[kubernetes]\nenable_manager = No\nvif_pool_driver = noop\nwatch_retry_timeout = 5\n\
                [oslo_concurrency]\nlock_path = /l\n[subnet_caching]\ncaching = true\n\
                [DEFAULT]\nbindir = $pybasedir/bin\n";
    let report = valid_and(text).report(Role::Controller);
    assert_eq!((report.errors, report.warnings), (vec![], vec![]));
}

#[test]
fn the_daemon_is_silent_about_the_controllers_options() {
    let text = "[kubernetes]\npod_vif_driver = nested-vlan\nvif_pool_driver = nested\nenabled_handlers = x # y\n\
                [neutron]\npassword = pa$word\nusernme = u\nsome_thing = 1\nauth_plugin = x\n\
                [neutron_defaults]\nproject = {id_of_project}\n[vif_pool]\nports_pool_min = 9\n";
    let report = files(&[NODE, text]).report(Role::Daemon);
    assert_eq!((report.errors, report.warnings), (vec![], vec![]));
}

#[test]
fn a_bad_variable_or_credential_is_named() {
    let errors = valid_and("").with("OS_DEFAULT__DEBUG", "loud").report(Role::Daemon).errors;
    assert_one(&errors, &["$OS_DEFAULT__DEBUG: [DEFAULT] debug"]);
    let mut inputs = files(&[NODE, PLACEMENT, KEYSTONE, USER]);
    inputs.credentials.insert("kuryr.password", Err("it is not UTF-8 text".into()));
    assert_one(&inputs.report(Role::Controller).errors, &["systemd credential kuryr.password", "not UTF-8"]);
}

#[test]
fn values_and_references_have_limits() {
    let long = format!("[neutron]\nregion_name = {}", "x".repeat(65_537));
    assert_one(&valid_and(&long).report(Role::Controller).errors, &["longer than 65536 bytes"]);
    let wide =
        format!("[neutron]\nregion_name = {}\n[DEFAULT]\nbindir = {}", "$bindir".repeat(20), "$pybasedir".repeat(20));
    assert_one(&valid_and(&wide).report(Role::Controller).errors, &["too many"]);
    assert_eq!(files(&[&"noise\n".repeat(1000)]).report(Role::Daemon).errors.len(), 10);
}

#[test]
fn the_old_shim_is_served_only_when_asked_and_only_on_loopback() {
    let address = |text: &str| valid_and(text).daemon().old_shim.map(|it| it.value.to_string());
    assert_eq!(address("[cni_daemon]\nbind_address = 127.0.0.1:5036"), None);
    let on = "[cni_daemon]\nserve_old_shim = true\n";
    assert_eq!(address(on).as_deref(), Some("127.0.0.1:5036"));
    assert_eq!(address(&format!("{on}bind_address = localhost:7")).as_deref(), Some("127.0.0.1:7"));
    let exposed = valid_and(&format!("{on}bind_address = 0.0.0.0:5036"));
    assert_one(&exposed.report(Role::Daemon).errors, &["bind_address", "loopback"]);
}
