"""A NetworkPolicy that denies and allows. The other files here go into the details."""

from support import policies
from support.policies import await_access, labelled, start_server


def test_a_policy_admits_only_its_peers_directly_and_through_a_service(pods, services):
    start_server(pods, "web", role="web")
    start_server(pods, "client", "node2", role="client")
    ports = [{"name": it.lower(), "port": 8080, "targetPort": 80, "protocol": it} for it in ("TCP", "UDP")]
    cluster_ip = services.create(ports=ports)["clusterIP"]
    stranger, web, client = pods.start("stranger"), pods.running("web"), pods.running("client")
    services.await_members(web.addresses[0])
    to_web = [f"{address} 80" for address in web.addresses] + [f"{cluster_ip} 8080"]
    to_client = [f"{address} 80" for address in client.addresses]
    await_access(stranger, to_web, [])
    await_access(web, to_client, [])

    from_client = [{"from": [{"podSelector": labelled(role="client")}]}]
    spec = {"podSelector": labelled(role="web"), "policyTypes": policies.BOTH_WAYS, "ingress": from_client}
    policies.apply(policies.document(pods.namespace, "guard", spec))
    await_access(stranger, to_client, to_web)
    await_access(client, to_web, [])
    await_access(web, [], to_client)

    pods.kubectl("delete networkpolicy guard")
    await_access(stranger, to_web, [])
