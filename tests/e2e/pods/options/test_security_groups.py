"""Security groups of a pod's own."""

import pytest
from support.pod_options import TWO_PORTS, create_pod, explained, open_ports, port_of, refused

pytestmark = pytest.mark.choices


def test_one_group_blocks_and_another_admits(pods, operator):
    closed, first, second = operator.group("closed"), operator.group("first", 81), operator.group("second", 82)
    operator.grant(security_groups=f"closed,{first},second")
    options = {"closed": "closed", "first": "first", "both": f"first, {second}"}
    for name, groups in options.items():
        create_pod(pods, name, script=TWO_PORTS, security_groups=groups)
    client, servers = pods.start("client", "node2"), {name: pods.running(name) for name in options}
    assert {name: open_ports(client, it) for name, it in servers.items()} == {
        "closed": set(),
        "first": {81},
        "both": {81, 82},
    }
    assert servers["closed"].echoes(client.addresses[0])
    assert port_of(pods, "closed")["security_groups"] == [closed]
    explained(pods, "both")


def test_another_projects_group_and_port_are_had_only_by_id(pods, operator, tenant):
    group = operator.group("theirs", 8080, project_id=tenant)
    theirs = operator.port("theirs", project_id=tenant, security_groups=[group])
    operator.grant(security_groups="theirs", ports="theirs")
    create_pod(pods, "grouped", security_groups=group)
    create_pod(pods, "ported", port=theirs["id"])
    assert "security_groups" in refused(pods, "grouped", "NotGranted")
    assert "ports" in refused(pods, "ported", "NotGranted")

    operator.grant(security_groups=group, ports=theirs["id"])
    client = pods.start("client", "node2")
    for name in "grouped", "ported":
        assert client.echoes(pods.running(name).addresses[0])
        assert port_of(pods, name)["security_groups"] == [group]
