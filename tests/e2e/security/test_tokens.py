"""The services renew their Kubernetes tokens, and a node's tokens end with its Node."""

import base64
import json
import time

import pytest
from support.lab import CONF, CONTROL, CONTROLLER, SERVICES, attempt, kubectl, kuryrctl, sh, until, write

pytestmark = pytest.mark.operations
DAY = 86400
TOKEN = "/etc/kuryr/other-token"
STAGED = "/root/staged-nodes"


def claims_of(token):
    return json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))


def aged(account, *, age, left):
    """A token as the API server would have issued it `age` seconds ago, signed with the lab's key."""
    token, now = kubectl(f"-n {account[0]} create token {account[1]}"), int(time.time())
    claims = claims_of(token) | {"iat": now - age, "nbf": now - age, "exp": now + left}
    signed = f"{token.split('.')[0]}.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}"
    sign = "openssl dgst -sha256 -sign /lab/share/pki/sa.key | basenc --base64url -w 0 | tr -d ="
    return f"{signed}.{sh('control', sign, signed)}"


def kubeconfig(token):
    cluster = {"server": f"https://{CONTROL}:6443", "certificate-authority": "/etc/kuryr/ca.crt"}
    whole = {
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "current-context": "lab",
    }
    return json.dumps(whole)


def put(machine, text):
    sh(machine, f"install -m 640 -g kuryr /dev/stdin {TOKEN}.new; mv {TOKEN}.new {TOKEN}", text)


def run_as(token, arguments):
    login = f"--kubeconfig /dev/null --server https://{CONTROL}:6443 --certificate-authority /etc/kuryr/ca.crt"
    return attempt("control", f"kubectl {login} --token {token} {arguments}")


def is_refused(token):
    return "Unauthorized" in run_as(token, "get node node1").stderr


def metric(machine, name):
    text = sh(machine, f"curl -fsS http://127.0.0.1:{9654 if machine == 'control' else 9655}/metrics")
    lines = (line for line in text.splitlines() if line.startswith(f"kuryr_kubernetes_{name}_timestamp_seconds"))
    return next((int(line.split()[-1]) for line in lines), None)


def doctor_on_credentials(machine):
    said = kuryrctl("doctor", machine)[1]
    (found,) = (it for it in said.get("controller") or said["daemon"] if it["subject"] == "Kubernetes credentials")
    return found["verdict"], found["detail"]


def owners_of(account):
    found = json.loads(kubectl(f"-n kuryr-nodes get serviceaccount {account} -o json"))
    return [owner["uid"] for owner in found["metadata"].get("ownerReferences", [])]


def register(node):
    whole = json.dumps(
        {"apiVersion": "v1", "kind": "Node", "metadata": {"name": node}, "spec": {"unschedulable": True}}
    )
    return kubectl("create -f - -o jsonpath={.metadata.uid}", whole)


def test_both_services_and_kuryrctl_outlive_the_configured_tokens(pods, configure, undo):
    # The API server accepts a token for a minute past its end, and the services may be slow to start.
    old = {
        "control": aged(("kube-system", "kuryr-controller"), age=365 * DAY, left=30),
        "node2": aged(("kuryr-nodes", "node2"), age=365 * DAY, left=30),
    }
    for machine, option, text in (
        ("control", "token_file", old["control"]),
        ("node2", "kubeconfig", kubeconfig(old["node2"])),
    ):
        undo.callback(sh, machine, f"rm {TOKEN}")
        put(machine, text)
        configure(machine, f"[kubernetes]\n{option} = {TOKEN}")
    until(lambda: all(map(is_refused, old.values())), "the configured tokens to end", 180, pause=3)
    for machine in old:
        SERVICES[machine].restart()
        end, due = metric(machine, "credentials_expiry"), metric(machine, "token_renewal")
        assert end > time.time() + 364 * DAY and (end - due) // DAY == 292
        assert doctor_on_credentials(machine)[0] == "ok"
        assert "Renewed" not in SERVICES[machine].log()
    assert pods.start("web", "node2").addresses
    assert sh("control", "stat -c '%a %U:%G' /var/lib/kuryr-controller") == "750 kuryr:kuryr"


def test_a_new_token_wins_over_the_stored_one_and_a_short_one_is_renewed_again(configure, undo):
    account = "kube-system", "kuryr-controller"
    undo.callback(sh, "control", f"rm {TOKEN}")
    put("control", aged(account, age=0, left=900 * DAY))
    configure("control", f"[kubernetes]\ntoken_file = {TOKEN}")
    until(lambda: metric("control", "token_renewal"), "the first renewal")
    before = set(sh("control", "ls /var/lib/kuryr-controller/*").split())

    put("control", aged(account, age=600, left=3000))
    assert metric("control", "credentials_expiry") < time.time() + 3700
    first = until(lambda: metric("control", "token_renewal"), "the new token to be renewed")
    assert metric("control", "credentials_expiry") - first == 2880
    assert doctor_on_credentials("control")[0] == "ok"

    (stored,) = set(sh("control", "ls /var/lib/kuryr-controller/*").split()) - before
    CONTROLLER.systemctl("stop")
    write("control", stored, aged(account, age=1000, left=2600) + "\n")
    assert "expire soon" in doctor_on_credentials("control")[1]
    CONTROLLER.restart()
    until(lambda: metric("control", "token_renewal") > time.time(), "the stored token to be renewed")


def test_a_node_gets_only_its_own_token_and_a_pod_gets_none(pods):
    own = kubectl("-n kuryr-nodes create token node2")
    until(lambda: run_as(own, "-n kuryr-nodes create token node2").returncode == 0, "the node's Role")
    for other in "kuryr-nodes create token node1", "kube-system create token kuryr-controller":
        assert "forbidden" in run_as(own, f"-n {other}").stderr
    pod = {
        "serviceAccountName": "kuryr-controller",
        "schedulerName": "none",
        "containers": [{"name": "c", "image": "c"}],
    }
    kubectl(
        "create -f -",
        json.dumps(
            {
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": {"name": pods.namespace, "namespace": "kube-system"},
                "spec": pod,
            }
        ),
    )
    try:
        bound = f"--bound-object-kind Pod --bound-object-name {pods.namespace}"
        of_a_pod = kubectl(f"-n kube-system create token kuryr-controller {bound}")
        assert "gets its tokens from kubelet" in run_as(of_a_pod, "-n kube-system create token kuryr-controller").stderr
    finally:
        kubectl(f"-n kube-system delete pod {pods.namespace}")


def test_a_nodes_tokens_end_with_its_node_and_bootstrap_issues_a_new_one(undo):
    def bootstrap():
        sh("control", f"kuryrctl bootstrap --node spare --directory {STAGED}")
        return sh("control", f"jq -r .users[0].user.token {STAGED}/nodes/spare/node.kubeconfig")

    def may_renew(token):
        return run_as(token, "-n kuryr-nodes create token spare").returncode == 0

    undo.callback(sh, "control", f"rm -rf {STAGED}; kubectl delete node spare --ignore-not-found")
    undo.callback(kubectl, "-n kuryr-nodes delete serviceaccount spare --ignore-not-found")
    first = bootstrap()
    assert (owners_of("spare"), is_refused(first), may_renew(first)) == ([], False, False)
    uid = register("spare")
    until(lambda: owners_of("spare") == [uid] and may_renew(first), "the controller to set the account up")

    kubectl("delete node spare")
    uid = register("spare")
    until(lambda: is_refused(first), "the token to end")
    said = attempt("control", f"kuryrctl status --kubeconfig {STAGED}/nodes/spare/node.kubeconfig")
    assert "Run `kuryrctl bootstrap --node spare`" in said.stdout + said.stderr

    CONTROLLER.systemctl("stop")
    try:
        second = bootstrap()
        assert owners_of("spare") == [uid]
    finally:
        CONTROLLER.restart()
    until(lambda: may_renew(second), "the new Role")
    assert is_refused(first)
    assert "now ends with its Node" not in CONTROLLER.log(), "an account that has its owner was written again"


def test_kuryrctl_takes_https_proxy_unless_no_proxy_names_the_api_server():
    def status(no_proxy):
        done = attempt(
            "node2",
            f"unset KUBECONFIG; https_proxy=127.0.0.1:1 no_proxy={no_proxy} kuryrctl doctor --config-file {CONF}",
        )
        return done.stdout + done.stderr

    assert "(through the proxy 127.0.0.1:1) cannot be reached" in " ".join(status("other.test").split())
    assert "they grant all that is needed" in status(f",{CONTROL}:6443")
