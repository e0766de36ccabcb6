"""What the Helm chart renders. test_tenant.py installs it."""

import json

import pytest
from support.helm import CHART, helm, try_helm
from support.lab import CONTROL, SHARE, kubectl, kuryrctl, sh

VALUES = {"openstack": {"secretName": "cloud"}, "apiServer": f"https://{CONTROL}:6443"}


def parsed(manifests):
    program = "import json, sys, yaml; json.dump(list(filter(None, yaml.safe_load_all(sys.stdin))), sys.stdout)"
    found = json.loads(sh("control", f"python3 -c '{program}'", manifests))
    return {(it["kind"], it["metadata"].get("namespace"), it["metadata"]["name"]): it for it in found}


def rendered(**values):
    done = try_helm("template", "kuryr", CHART, "--no-hooks", "--kube-version", "1.34.0", **VALUES | values)
    assert done.returncode == 0, done.stderr
    return parsed(done.stdout)


def test_the_chart_has_the_objects_of_the_manifests():
    helm("lint", "--strict", CHART, **VALUES)
    ours, theirs = rendered(), parsed(kubectl(f"kustomize {CHART}/manifests"))
    del theirs["Secret", "kube-system", "kuryr-login"]
    assert ours.keys() == theirs.keys()
    for objects in ours, theirs:
        del objects["ConfigMap", "kube-system", "kuryr-config"]
        controller = objects["Deployment", "kube-system", "kuryr-controller"]["spec"]["template"]
        del controller["spec"]["volumes"][0]["projected"]["sources"]
        for pod in controller, objects["DaemonSet", "kube-system", "kuryr-cni-ds"]["spec"]["template"]:
            pod["metadata"].pop("annotations", None)
            pod["spec"]["containers"][0].pop("imagePullPolicy", None)
    assert ours == theirs
    version = sh("control", "kuryrctl --version").split()[1]
    assert f"\nversion: {version}\n" in (SHARE / "chart/Chart.yaml").read_text()


def test_an_option_reaches_the_services_as_it_was_written():
    config = {"cni_daemon": {"neutron_host": 'a $b "c" #d', "max_service_backends": 2_000_000, "docker_mode": False}}
    text = rendered(config=config)["ConfigMap", "kube-system", "kuryr-config"]["data"]["kuryr.conf"]
    (SHARE / "rendered.conf").write_text(text)
    code, said = kuryrctl("config check --role daemon --config-file /lab/share/rendered.conf")
    settings = {it["option"]: it["value"] for it in said["settings"]}
    assert code == 0 and settings["api_root"] == VALUES["apiServer"]
    assert [settings[option] for option in config["cni_daemon"]] == ['a $b "c" #d', "2000000", "false"]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"openstack": {"secretName": ""}}, "openstack.secretName is not set"),
        ({"apiServer": ""}, "apiServer is not set"),
        ({"controler": {"replicas": 2}}, "controler"),
        ({"network": {"podRanges": ["10.244.0.0"]}}, "podRanges"),
        ({"config": {"neutron": {"password": "secret"}}}, "every node reads the config"),
        ({"config": {"neutron": {"cloud": "a\ninsecure = true"}}}, "config/neutron/cloud"),
    ],
)
def test_a_wrong_value_is_named(values, words):
    done = try_helm("template", "kuryr", CHART, "--kube-version", "1.34.0", **VALUES | values)
    assert done.returncode != 0 and words in done.stderr, done.stderr
