//! Checks that valid configurations give the right settings.

use std::path::PathBuf;
use std::time::Duration;

use secrecy::ExposeSecret;

use super::*;
use crate::config::options::kubernetes::{CA_FILE, TOKEN_FILE};
use crate::config::reader::Reader;
use crate::config::{
    ApiAccess, Credentials, DirectAccess, Domain, Identity, Interface, Origin, OvsdbAddress, SHIPPED_FILE, Scope,
};

#[track_caller]
fn direct(inputs: &Inputs) -> DirectAccess {
    let ApiAccess::Direct(access) = inputs.daemon().kubernetes.access else { panic!("a kubeconfig") };
    *access
}

fn in_pod(text: &str) -> Inputs {
    Inputs { service_account_files: vec![TOKEN_FILE.default.unwrap(), CA_FILE.default.unwrap()], ..files(&[text]) }
}

fn login(text: &str) -> Inputs {
    files(&[NODE, PLACEMENT, KEYSTONE, text])
}

fn named(name: &str, domain: Domain) -> Identity {
    Identity::Name { name: name.into(), domain }
}

#[test]
fn a_node_needs_only_api_root() {
    let inputs = files(&[NODE]);
    let settings = inputs.daemon();
    assert_eq!(inputs.report(Role::Daemon).warnings, []);
    assert_eq!(settings.node_name.value, "node-1");
    assert_eq!(settings.bridge.value, "br-int");
    assert_eq!(settings.run_dir.value, PathBuf::from("/run/kuryr"));
    assert_eq!(settings.cni_conf_dir.value, Some("/etc/cni/net.d".into()));
    assert_eq!((settings.ports.health.value, settings.mtu_limit, settings.host_proc), (8090, None, None));
    assert_eq!(settings.port_timeout, Duration::from_secs(60));
    let local = OvsdbAddress::Tcp("127.0.0.1:6640".parse().unwrap());
    assert_eq!(settings.ovsdb.value, [OvsdbAddress::Unix("/run/openvswitch/db.sock".into()), local]);
    let access = direct(&inputs);
    assert_eq!(access.url.value, "http://api.test:8080");
    assert_eq!(access.url.place.origin, Origin::File { path: "kuryr.conf".into(), line: 2 });
    assert_eq!((access.token_file.value, access.ca_file.value), (None, None));
}

#[test]
fn a_node_that_is_given_no_access_joins_with_kubelets_credentials() {
    let kubelets = |inputs: Inputs| match inputs.daemon().kubernetes.access {
        ApiAccess::Kubelet { kubeconfig, node } => Some((kubeconfig.value, node)),
        _ => None,
    };
    assert_eq!(kubelets(files(&[SHIPPED_FILE])), Some(("/etc/kubernetes/kubelet.conf".into(), "node-1".into())));
    assert_eq!(kubelets(valid_and("[cni_daemon]\nkubelet_kubeconfig = /k")), Some(("/k".into(), "node-1".into())));
    let own = "[cni_daemon]\nkubeconfig = /own";
    for given in [files(&[NODE]), files(&[own]), in_pod(""), files(&[]).with("K8S_API", "http://env.test")] {
        assert_eq!(kubelets(given), None);
    }
}

fn with_clouds(clouds: &str, options: &str) -> Inputs {
    let options = format!("[neutron]\nclouds_file = /clouds.yaml\n{options}");
    Inputs { clouds: Some(Ok(clouds.into())), ..files(&[NODE, PLACEMENT, &options]) }
}

const CLUSTER_API_CLOUD: &str = "clouds:
  openstack:
    auth_type: v3applicationcredential
    auth: {auth_url: 'https://k.test/v3', application_credential_id: abc, application_credential_secret: 's$1'}
    region_name: One
    interface: internal
    cacert: /etc/config/cacert
";

#[test]
fn the_login_can_come_from_a_clouds_yaml_whose_connection_the_options_override() {
    let cloud = with_clouds(CLUSTER_API_CLOUD, "").controller().cloud;
    let Credentials::ApplicationCredential { id, secret } = cloud.credentials.value else { panic!("another method") };
    assert_eq!((&*id, secret.expose_secret(), &*cloud.auth_url.value), ("abc", "s$1", "https://k.test/v3"));
    assert_eq!((cloud.region.value.as_deref(), cloud.interface.value), (Some("One"), Interface::Internal));
    assert_eq!(cloud.ca_file.value, Some("/etc/config/cacert".into()));

    let cloud = with_clouds(CLUSTER_API_CLOUD, "cafile = /ca\nendpoint_type = public").controller().cloud;
    assert_eq!((cloud.ca_file.value, cloud.interface.value), (Some("/ca".into()), Interface::Public));
}

#[test]
fn a_clouds_yaml_with_several_clouds_needs_a_name() {
    let two = format!("{CLUSTER_API_CLOUD}  other: {{}}\n");
    assert_one(&with_clouds(&two, "").report(Role::Controller).errors, &["/clouds.yaml", "openstack, other"]);
    assert_eq!(with_clouds(&two, "cloud = openstack").report(Role::Controller).errors, []);
}

#[test]
fn node_options_are_applied() {
    let text = "[cni_daemon]\ncni_conf_dir =\ndocker_mode = on\nnetns_proc_dir = /host_proc\nneutron_host = N.test\n\
                [os_vif_ovs]\novsdb_connection = tcp:localhost:1, tcp:[::1]\n\
                [neutron_defaults]\novs_bridge =\nnetwork_device_mtu = 1400\n";
    let settings = valid_and(text).daemon();
    assert_eq!((settings.cni_conf_dir.value, settings.host_proc), (None, Some("/host_proc".into())));
    assert_eq!(settings.neutron_host.value.as_deref(), Some("N.test"));
    assert_eq!(settings.ovsdb.value, ["127.0.0.1:1", "[::1]:6640"].map(|tcp| OvsdbAddress::Tcp(tcp.parse().unwrap())));
    assert_eq!((settings.bridge.value.as_str(), settings.mtu_limit), ("br-int", Some(1400)));
}

#[test]
fn the_node_name_option_beats_the_variable() {
    let name = |text| valid_and(text).with("KUBERNETES_NODE_NAME", "Two").daemon().node_name.value;
    assert_eq!(name(""), "two");
    assert_eq!(name("[cni_daemon]\nnode_name = Three"), "three");
}

#[test]
fn controller_options_are_applied() {
    let text = "[neutron_defaults]\npod_subnet = v4, v6\nproject = p\nservice_subnet = s\nexternal_svc_net = public\n\
                resource_tags = a,b\n[namespace_subnet]\npod_router = r\n\
                [kubernetes]\nport_debug = true\ncluster_id = c-1\n\
                [neutron]\nendpoint_type = internal\nregion_name = One\ncertfile = /c.pem\ntimeout = 5\n";
    let ControllerSettings { pods, services, cloud, cluster_id, ports, .. } = valid_and(text).controller();
    assert_eq!([pods.subnets.value, pods.resource_tags], [["v4", "v6"], ["a", "b"]]);
    assert_eq!([pods.security_groups.value, services.subnets.value], [["open"], ["s"]]);
    let names =
        [pods.project.value, pods.router.value, services.external_network.value, cluster_id, cloud.region.value];
    assert_eq!(names.map(Option::unwrap), ["p", "r", "public", "c-1", "One"]);
    assert_eq!((pods.name_ports, ports.health.value, ports.metrics.value), (true, 8082, 9654));
    assert_eq!((cloud.interface.value, cloud.timeout), (Interface::Internal, Duration::from_secs(5)));
    assert_eq!(cloud.client_certificate.unwrap().key.value, PathBuf::from("/c.pem"));
}

#[test]
fn the_api_is_found_without_api_root() {
    assert_eq!(direct(&files(&[]).with("K8S_API", "http://env.test/")).url.value, "http://env.test");
    assert_eq!(direct(&in_pod("")).url.value, "https://localhost:6443");
    let in_cluster = in_pod("[kubernetes]\napi_root = \"\"")
        .with("KUBERNETES_SERVICE_HOST", "fd00::1")
        .with("KUBERNETES_SERVICE_PORT_HTTPS", "444");
    let access = direct(&in_cluster);
    assert_eq!(access.url.value, "https://[fd00::1]:444");
    assert_eq!(access.ca_file.value, CA_FILE.default.map(PathBuf::from));
    let access = files(&["[kubernetes]\nkubeconfig = /k"]).daemon().kubernetes.access;
    assert!(matches!(access, ApiAccess::Kubeconfig(path) if path.value.as_os_str() == "/k"));
}

#[test]
fn a_client_certificate_is_used_only_without_a_token() {
    let text = format!("{NODE}ssl_client_crt_file = /c\nssl_client_key_file = /k\n");
    let key = |inputs: Inputs| direct(&inputs).client_certificate.map(|certificate| certificate.key.value);
    assert_eq!(key(files(&[&text])), Some("/k".into()));
    assert_eq!(key(in_pod(&format!("{text}token_file ="))), Some("/k".into()));
    assert_eq!(key(in_pod(&text)), None);
    assert_eq!(key(files(&[&format!("{text}token_file = /t")])), None);
}

#[test]
fn a_password_login_takes_ids_before_names() {
    let text = "[neutron]\nusername = u\npassword = p#1\ndefault_domain_name = D\ntenant_name = t\n\
                project_domain_id = d\nproject_domain_name = other\n";
    let cloud = login(text).controller().cloud;
    let Credentials::Password { user, password } = cloud.credentials.value else { panic!("another method") };
    assert_eq!((user, password.expose_secret()), (named("u", Domain::Name("D".into())), "p#1"));
    assert_eq!(cloud.credentials.place.option, "password");
    assert_eq!(cloud.scope, Some(Scope::Project(named("t", Domain::Id("d".into())))));
}

#[test]
fn a_token_login_has_any_one_scope() {
    for (option, scope) in [
        ("project_id = p", Some(Scope::Project(Identity::Id("p".into())))),
        ("domain_name = d", Some(Scope::Domain(Domain::Name("d".into())))),
        ("trust_id = t", Some(Scope::Trust("t".into()))),
        ("system_scope = all", Some(Scope::System)),
        ("", None),
    ] {
        let cloud = login(&format!("[neutron]\ntoken = abc\n{option}")).controller().cloud;
        assert!(matches!(cloud.credentials.value, Credentials::Token(token) if token.expose_secret() == "abc"));
        assert_eq!(cloud.scope, scope);
    }
}

#[test]
fn an_application_credential_has_no_scope() {
    let text = "[neutron]\napplication_credential_secret = s\nproject_id = p\nuser_id = u\n";
    let cloud = login(&format!("{text}application_credential_id = i")).controller().cloud;
    assert!(matches!(cloud.credentials.value, Credentials::ApplicationCredential { id, .. } if id == "i"));
    assert_eq!(cloud.scope, None);
    let cloud = login(&format!("{text}application_credential_name = n")).controller().cloud;
    let Credentials::NamedApplicationCredential { name, user, secret } = cloud.credentials.value else { panic!() };
    assert_eq!((name.as_str(), user, secret.expose_secret()), ("n", Identity::Id("u".into()), "s"));
}

#[test]
fn a_systemd_credential_serves_verbatim_when_the_option_is_unset() {
    for (text, wanted) in [("", "'pa$word' # x"), (PASSWORD, "hunter2")] {
        let mut inputs = login(&format!("{USER}{text}"));
        inputs.credentials.insert("kuryr.password", Ok("'pa$word' # x".into()));
        let Credentials::Password { password, .. } = inputs.controller().cloud.credentials.value else { panic!() };
        assert_eq!(password.expose_secret(), wanted);
    }
}

#[test]
fn auth_section_moves_the_login_but_not_the_session() {
    let text = "[neutron]\nauth_section = Shared\nregion_name = One\n\
                [shared]\nauth_url = http://k.test\nuser_id = u\npassword = $user_id\nmemcached_servers = m\n";
    let inputs = files(&[NODE, PLACEMENT, text]);
    let cloud = inputs.controller().cloud;
    assert_eq!(cloud.auth_url.place.to_string(), "kuryr.conf:5: [shared] auth_url");
    assert_eq!(cloud.region.value.as_deref(), Some("One"));
    assert!(
        matches!(cloud.credentials.value, Credentials::Password { password, .. } if password.expose_secret() == "u")
    );
    assert_eq!(inputs.report(Role::Controller).warnings, []);
}

#[test]
fn the_log_file_is_named_as_oslo_log_names_it() {
    let file = |text| valid_and(&format!("[DEFAULT]\n{text}")).daemon().logging.file.value;
    assert_eq!(file(""), None);
    assert_eq!(file("log_dir = /d"), Some("/d/kuryr-daemon.log".into()));
    assert_eq!(file("log_dir = /d\nlog_file = f"), Some("/d/f".into()));
    assert_eq!(file("log_dir = /d\nlog_file = /f"), Some("/f".into()));
}

#[test]
fn utf16_and_latin1_comments_are_read() {
    let utf16 = format!("\u{feff}{NODE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [utf16, [b"# caf\xe9\n", NODE.as_bytes()].concat()] {
        let inputs = Inputs { layers: vec![Layer::File { path: "f".into(), bytes }], ..files(&[]) };
        assert_eq!(direct(&inputs).url.value, "http://api.test:8080");
    }
}

#[test]
fn the_role_follows_from_the_content() {
    let role = |text| resolve::likely_role(&Reader::new(&files(&[NODE, text])).store);
    assert_eq!(role("[neutron_defaults]\novs_bridge = br-x\n[neutron]\n"), Role::Daemon);
    assert_eq!([role(KEYSTONE), role(PLACEMENT)], [Role::Controller; 2]);
}

#[test]
fn multi_pool_says_which_drivers_have_pools() {
    use crate::api::plug::Driver::{NestedVlan, NeutronVif};
    for (mapping, pooled) in [
        ("vif_pool_mapping = nested-vlan:nested, neutron-vif: neutron, sriov:noop", &[NestedVlan, NeutronVif][..]),
        ("vif_pool_mapping = neutron-vif:noop\npools_vif_drivers = neutron:neutron-vif", &[]),
        ("pools_vif_drivers = nested:nested-vlan", &[NestedVlan]),
        ("", &[]),
    ] {
        let text = format!("[kubernetes]\nvif_pool_driver = multi_pool\n[vif_pool]\n{mapping}");
        let settings = valid_and(&text).controller();
        let enabled = !pooled.is_empty();
        assert_eq!((&settings.drivers.pooled[..], settings.drivers.by_label), (pooled, true), "{mapping}");
        assert_eq!(settings.pools.enabled, enabled, "{mapping}");
    }
}

#[test]
fn a_file_that_sets_the_python_kuryrs_defaults_keeps_them() {
    let inputs = valid_and(
        "[kubernetes]\nenabled_handlers = vif,endpoints,service,kuryrloadbalancer,kuryrport\nvif_pool_driver = noop\n\
         multi_vif_drivers = noop\nconnect_nodes = false",
    );
    assert_eq!(features(&inputs.controller()), [true, false, false, false, false, false]);
    assert_eq!(inputs.report(Role::Controller).warnings, []);
}

#[test]
fn a_default_that_the_other_settings_rule_out_is_dropped_without_a_warning() {
    let inputs = valid_and("[kubernetes]\npod_vif_driver = nested-macvlan");
    assert!(!inputs.controller().pools.enabled);
    assert_eq!(inputs.report(Role::Controller).warnings, []);
    let inputs = valid_and("[kubernetes]\npod_security_groups_driver = default");
    assert!(!inputs.controller().enforce_policies);
    assert_eq!(inputs.report(Role::Controller).warnings, []);
    let no_shared_subnet = "[kubernetes]\npod_subnets_driver = namespace\n[neutron_defaults]\npod_subnet =\n\
                            [namespace_subnet]\npod_router = r\npod_subnet_pool = p";
    assert!(!valid_and(no_shared_subnet).controller().services.connect_nodes);
}

#[test]
fn the_api_server_is_verified_unless_the_file_says_otherwise() {
    let verifies = |text: &str| direct(&files(&["[kubernetes]\napi_root = https://a.test", text])).verify_server;
    assert_eq!([verifies(""), verifies("[kubernetes]\nssl_verify_server_crt = false")], [true, false]);
}

#[test]
fn kube_proxy_is_neither_chosen_nor_ruled_out_unless_the_file_says_so() {
    let choice = |line: &str| valid_and(&format!("[kubernetes]\n{line}")).controller().services.kube_proxy;
    assert_eq!(["", "use_kube_proxy = yes", "use_kube_proxy = no"].map(choice), [None, Some(true), Some(false)]);
}

#[test]
fn a_namespace_may_name_no_other_project_unless_the_file_says_so() {
    let theirs = "b".repeat(32);
    let may_name_theirs = |line: &str| {
        let settings = valid_and(&format!("[kubernetes]\npod_project_driver = annotation\n{line}")).controller();
        crate::shared::topology::plan::projects::is_allowed(&crate::testing::id(&theirs), &settings.projects, None)
    };
    let lines = ["", "allowed_projects = *", &format!("allowed_projects = {theirs}")];
    assert_eq!(lines.map(may_name_theirs), [false, true, true]);
}
