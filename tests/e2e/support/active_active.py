"""Three active controllers on `control`, and the membership that they keep in their Lease."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from support.lab import CONTROLLER, SHARE, STANDBY, Service, attempt, sh, until

Membership = dict[str, dict[str, Any]]

ACTIVE = "[kubernetes]\ncontroller_ha = active-active\n"
THIRD = Service("control", "kuryr-third", 8084)
MEMBERS = (CONTROLLER, STANDBY, THIRD)
BUCKETS = 48
CALLS = {"neutron": 8, "octavia": 4}
GET_MEMBERSHIP = (
    "-n kube-system get lease kuryr-controller"
    r""" -o jsonpath='{.metadata.annotations.kuryr\.openstack\.org/roster}{"\n"}'"""
)


def membership() -> Membership:
    """Returns each controller's shards by its identity, or nothing while the API server is unreachable."""
    return json.loads(attempt("control", f"kubectl {GET_MEMBERSHIP} --request-timeout 5s").stdout.strip() or "{}")


def seat(identity: str) -> str:
    """Returns the part of an identity that tells controllers on one host apart. It survives a restart."""
    return identity.split("_")[-2]


def owned_twice(membership: Membership) -> list[str]:
    entries, found = membership.values(), []
    for kind in "nodes", "services":
        buckets = [bucket for it in entries for bucket in it[kind]]
        found += [f"a bucket of {kind}"] * (len(buckets) > len(set(buckets)))
    found += [f"a call to {to}" for to, most in CALLS.items() if sum(it["calls"][to] for it in entries) > most]
    return found + ["the leadership"] * (sum(it["lead"] for it in entries) > 1)


def is_even(membership: Membership) -> bool:
    """Whether every shard has an owner, and the shards are spread evenly."""
    entries = membership.values()
    splits = [([len(it[kind]) for it in entries], BUCKETS) for kind in ("nodes", "services")]
    splits += [([it["calls"][to] for it in entries], most) for to, most in CALLS.items()]
    is_led = any(it["lead"] for it in entries)
    return is_led and all(sum(parts) == whole and max(parts) - min(parts) <= 1 for parts, whole in splits)


def start(member: Service) -> None:
    """Starts or restarts the controller with the current contents of /etc/kuryr/kuryr.conf."""
    if member is CONTROLLER:
        member.systemctl("restart")
    else:
        sh("control", f"/lab/guest/standby {'--third' * (member is THIRD)}")
    member.await_ready()


def serving() -> list[Service]:
    return [it for it in MEMBERS if it.show("ActiveState") == "active" and it.show("StatusText").startswith("Serving")]


class Group:
    def __init__(self) -> None:
        self._seats: dict[str, Service] = {}

    def learn_seat(self, newest: Service) -> None:
        (new,) = until(lambda: set(map(seat, membership())) - self._seats.keys(), f"{newest.unit} to join")
        self._seats[new] = newest

    def leader(self) -> Service | None:
        return next((self._seats[seat(identity)] for identity, entry in membership().items() if entry["lead"]), None)

    def is_split_among(self, *members: Service) -> bool:
        now = membership()
        present = [self._seats[seat(identity)] for identity in now]
        return len(present) == len(members) and set(present) == set(members) and is_even(now)

    def await_split(self, *members: Service) -> None:
        until(lambda: self.is_split_among(*members), f"an even split among {[it.unit for it in members]}")

    def history(self) -> list[Membership]:
        """Returns each version of the membership that the watch has seen. The log's last line may be half written."""
        return [json.loads(line) for line in (SHARE / "memberships.log").read_text().split("\n")[:-1] if line]

    def check(self) -> None:
        for version in self.history():
            assert owned_twice(version) == [], version


@contextlib.contextmanager
def formed() -> Iterator[Group]:
    """Starts two more controllers. The first must already run with `ACTIVE`, and is left running."""
    group = Group()
    (SHARE / "memberships.log").write_text("")
    # The loop outlasts a restart of the API server.
    script = (
        f"while sleep 1; do /opt/kubernetes/bin/kubectl {GET_MEMBERSHIP} --watch; done >>/lab/share/memberships.log"
    )
    sh("control", 'systemd-run -q --collect -u memberships -E KUBECONFIG sh -c "$(cat)"', script)
    try:
        group.learn_seat(CONTROLLER)
        for member in STANDBY, THIRD:
            start(member)
            group.learn_seat(member)
        group.await_split(*MEMBERS)
        yield group
        assert any(len(version) == len(MEMBERS) for version in group.history()), "the watch has seen nothing"
        group.check()
    finally:
        for member in MEMBERS:
            attempt("control", f"systemctl kill -s CONT {member.unit}")
        attempt("control", f"systemctl stop memberships {STANDBY.unit} {THIRD.unit}")
        CONTROLLER.systemctl("start")
