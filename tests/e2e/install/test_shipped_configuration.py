"""The lab's configuration must be the one that `kuryrctl bootstrap` writes, or the tests would prove another."""

from support.lab import CONF, NODES, keystone, kuryrctl, sh

STAGED = "/root/bootstrapped"
EXISTING = "--pod-subnet pod,pod-v6 --service-subnet service,service-v6 --security-group kuryr-sg"
POOL_MIN = ("vif_pool", "ports_pool_min")
# The lab and bootstrap may differ in these, which are addresses, names and the details of logging in.
PARTICULARS = {
    "kubernetes": "api_root kubeconfig token_file ssl_ca_crt_file ssl_verify_server_crt"
    " ssl_client_crt_file ssl_client_key_file",
    "neutron": "auth_type auth_url region_name username password user_domain_name user_domain_id"
    " project_id project_name project_domain_name project_domain_id",
    "neutron_defaults": "project pod_subnet pod_security_groups service_subnet external_svc_net",
    "cni_daemon": "kubeconfig node_name",
}


def behaviour(machine, path):
    """Returns the effective value of every other option."""
    program = "controller" if machine == "control" else "daemon"
    report = kuryrctl(f"config check --config-file {path}", machine)[1]
    assert report["program"] == f"kuryr-{program}"
    settings = (it for it in report["settings"] if it["option"] not in PARTICULARS.get(it["section"], "").split())
    return {(it["section"], it["option"]): it["value"] for it in settings}


def test_the_lab_has_the_options_that_bootstrap_writes(undo):
    def delete_user():
        for user in keystone("users?name=bootstrapped")["users"]:
            keystone(f"users/{user['id']}", "DELETE")

    undo.callback(delete_user)
    undo.callback(sh, "control", f"rm -rf {STAGED}")
    login = "--openrc /root/keystonerc_admin --user bootstrapped"
    sh("control", f"kuryrctl bootstrap {login} --directory {STAGED} {EXISTING}")
    shipped = behaviour("control", f"{STAGED}/kuryr.conf")
    assert shipped["kubernetes", "vif_pool_driver"] == "neutron"
    # The tests keep the pools small, and `pools/test_budget.py` covers the sizes that Kuryr ships.
    assert not shipped.get(POOL_MIN)
    assert behaviour("control", CONF) == shipped | {POOL_MIN: "5"}
    for node in NODES:
        undo.callback(sh, node, f"rm -f {STAGED}.conf")
        sh(node, f"cat >{STAGED}.conf", sh("control", f"cat {STAGED}/nodes/{node}/kuryr.conf"))
        assert behaviour(node, CONF) == behaviour(node, f"{STAGED}.conf") != {}
