"""The controller finds out whether the OVN provider is faster with batches of members."""

import pytest
from support.lab import CONTROLLER, NODES, SHARE, until

pytestmark = [pytest.mark.services, pytest.mark.releases]


def test_many_members_come_and_go_at_the_providers_pace(pods, services):
    names = [f"web-{number}" for number in range(7)]
    for number, name in enumerate(names):
        services.backend(name, NODES[number % 2])
    addresses = [pods.running(name).addresses[0] for name in names]
    client = services.load_balancer_client()
    CONTROLLER.restart()
    cluster_ip = services.create(selector=None)["clusterIP"]

    def resize(count):
        services.set_endpoints(*addresses[:count])
        services.await_members(*addresses[:count])

    def verdicts():
        """A trial proves nothing if the machine is so busy that the polls are far apart. Another one then follows."""
        resize(1)
        resize(len(names))
        return [line for line in CONTROLLER.log().splitlines() if "members of a batch" in line]

    is_newest = (SHARE / "release").read_text().strip() == "newest"
    (verdict,) = until(verdicts, "the controller to know the provider's pace", 300)
    assert ("so it gets batches" if is_newest else "so it gets no batches") in verdict
    client.await_replies(set(names), cluster_ip)
    resize(2)
    client.await_replies(set(names[:2]), cluster_ip)
    assert pods.events() == []
