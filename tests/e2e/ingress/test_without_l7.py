"""On the usual lab, whose only provider is OVN. So this has no marker, and `make test-lab` runs it."""

from support.ingress import HANDLED, Tenant, backend, kuryr_ingresses, put_class
from support.lab import inventory, kubectl, kuryrctl, until


def test_an_event_says_that_octavia_has_no_layer_7(configure, undo):
    before = inventory()
    configure("control", HANDLED)
    tenant = Tenant("test")
    undo.callback(tenant.close)
    put_class()
    undo.callback(kubectl, "delete ingressclasses --all")
    tenant.ingress("web", defaultBackend=backend("web"))
    try:
        assert "ovn" in tenant.warning("web", "NoLayer7").lower()
        assert (tenant.addresses("web"), inventory()) == ([], before)
        code, output = kuryrctl(f"explain ingress {tenant.namespace}/web")
        assert code == 3 and "ovn" in output["links"][-1]["detail"].lower()
    finally:
        tenant.kubectl("delete ingress web")
    until(lambda: not kuryr_ingresses(), "the record to go")
