"""A controller that is killed while it applies a pod's options, and the orphans that it might leave."""

import pytest
from support import pools
from support.lab import CONTROLLER, cluster_id, ids, neutron, sh, until
from support.pod_options import (
    OFTEN,
    StatefulSet,
    annotate,
    assert_no_orphans,
    create_pod,
    port,
    port_of,
    qos_policies,
    remove_kuryr_ports,
)
from support.pools import ports_in_use
from support.services import floating_ips

pytestmark = pytest.mark.choices


def hold_back(faults, call):
    faults.inject({"service": "neutron", "match": call, "action": "delay-reply", "seconds": 60, "times": 1})


def kill():
    """Kills the controller, and keeps systemd from starting it again."""
    CONTROLLER.systemctl("kill -s KILL")
    CONTROLLER.systemctl("stop")


def test_a_controller_killed_as_it_moves_a_lasting_port_finishes_the_move(pods, operator, faults):
    operator.grant(faults.CONTROLLER_CONF + OFTEN, lasting=True)
    db = StatefulSet(pods, lasting_address="true")
    address, before = pods.running("db-0").addresses[0], pods.interface("db-0")
    hold_back(faults, f"PUT /v2.0/ports/{before['port_id']}")
    db.move("node2")
    until(lambda: port(before["port_id"])["binding:host_id"] != "node1", "the port to leave node1")
    kill()
    CONTROLLER.restart()
    assert pods.running("db-0").machine == "node2" and pods.interface("db-0") == before
    assert len(ports_in_use()) == 1
    assert pods.start("client").echoes(address)


def test_the_collector_takes_only_orphaned_floating_ips_and_qos_policies(pods, operator):
    operator.floating_ip()
    operator.qos_policy("gold")
    operator.grant("[collector]\nmax_deletions = 0", external_networks="public-net")
    uid = create_pod(pods, "web", floating_network="public-net", ingress_bandwidth="10M")
    pods.running("web")
    (ip,) = (it for it in floating_ips() if it["port_id"])
    (policy,) = (it for it in qos_policies() if it["id"] == port_of(pods, "web")["qos_policy_id"])
    assert_no_orphans()

    def everything():
        return {it["id"] for it in floating_ips() + qos_policies()}

    def copies(cluster):
        """Makes a floating IP and a QoS policy that are marked like the pod's, but for a pod that is gone."""
        ip_mark, policy_mark = (
            it["description"].replace(uid, "gone").replace(cluster_id(), cluster) for it in (ip, policy)
        )
        owner = {"project_id": ids()["PROJECT"]}
        floating = {"floating_network_id": ids()["PUBLIC_NETWORK"], "description": ip_mark, **owner}
        limit = {"name": policy["name"], "description": policy_mark, **owner}
        return (
            neutron("floatingips", "POST", {"floatingip": floating})["floatingip"]["id"],
            neutron("qos/policies", "POST", {"policy": limit})["policy"]["id"],
        )

    for collection, foreign in zip(("floatingips", "qos/policies"), copies("other"), strict=True):
        operator.undo.callback(neutron, f"{collection}/{foreign}", "DELETE")
    kept, orphans = everything(), copies(cluster_id())
    listing = sh("control", "kuryrctl gc")
    assert listing.count("orphan: ") == 2 and all(orphan in listing for orphan in orphans), listing
    operator.grant(OFTEN)
    until(lambda: everything() <= kept, "the orphans to go")
    assert everything() == kept


@pools.WITH_AND_WITHOUT
def test_a_running_pod_whose_kuryr_port_was_forced_out_stays_on_its_port(pods, operator, pooled):
    operator.subnet("office", "10.81.0.0/24")
    operator.subnet("later", "10.82.0.0/24")
    operator.grant(subnets="office,later")
    changes = {"granted": "later", "refused": "public"}
    for name in changes:
        create_pod(pods, name, subnet="office")
    one, other = map(pods.running, changes)
    before = [pods.interface(name) for name in changes]
    for name, subnet in changes.items():
        annotate(pods, f"pod {name}", subnet=subnet)
    remove_kuryr_ports(pods, *changes)
    for name, interface in zip(changes, before, strict=True):
        assert interface["port_id"] in str(pods.get(name, "kuryrport")["status"]["vifs"])
        assert pods.interface(name) == interface
    assert one.echoes(other.addresses[0])
