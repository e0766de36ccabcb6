"""An Ingress on the usual lab, where Octavia's only provider is OVN and so has no layer 7."""

from support.ingress import Tenant, backend, kuryr_ingresses, put_class
from support.lab import kubectl, kuryrctl, until
from support.pools import inventory_without_pools


def test_an_event_says_that_octavia_has_no_layer_7(steady_state, undo):
    before = inventory_without_pools()
    tenant = Tenant("test")
    undo.callback(tenant.close)
    put_class()
    undo.callback(kubectl, "delete ingressclasses --all")
    tenant.ingress("web", defaultBackend=backend("web"))
    try:
        assert all(word in tenant.warning("web", "NoLayer7") for word in ("OVN", "traefik.md"))
        assert (tenant.addresses("web"), inventory_without_pools()) == ([], before)
        code, output = kuryrctl(f"explain ingress {tenant.namespace}/web")
        assert code == 3 and "ovn" in output["links"][-1]["detail"].lower()
    finally:
        tenant.kubectl("delete ingress web")
    until(lambda: not kuryr_ingresses(), "the KuryrIngress to go")
