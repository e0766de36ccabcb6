"""What must hold of a pod, however it is attached."""

from support.lab import kuryrctl, sh, until
from support.pods import MTU, Host, Pods


def assert_traffic(one: Host, other: Host) -> None:
    """Sends full-size pings and a TCP stream, both ways and in each family. Both hosts must run the echo server."""
    for caller, called in (one, other), (other, one):
        for address in called.addresses:
            assert caller.pings(address, MTU), f"no ping from {caller.addresses} to {address}"
            assert caller.echoes(address), f"no TCP from {caller.addresses} to {address}"


def assert_kuryrctl_finds_no_problem(pods: Pods, name: str, node: str) -> None:
    for machine in "control", node:
        _await_success(f"explain pod {name} -n {pods.namespace}", machine)
        _await_success("doctor", machine)
    report = sh("control", "kuryrctl gc")
    assert "orphan: " not in report and "0 orphans" in report, report


def _await_success(command: str, machine: str) -> None:
    """Retries, because Neutron marks a port ACTIVE only some time after it carries traffic."""
    answers = []
    try:
        until(lambda: answers.append(kuryrctl(command, machine)) or answers[-1][0] == 0, "success", 20)
    except AssertionError as error:
        raise AssertionError(f"kuryrctl {command} on {machine}: {answers[-1:]}") from error
