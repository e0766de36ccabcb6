"""The state and rules of the stand-in Neutron: ML2/OVN, IPv4, as an admin sees it.

tests/e2e/contracts/test_neutron.py holds it to the behaviour of the real one.
"""

import ipaddress
import uuid
from collections import Counter
from collections.abc import Iterable
from copy import deepcopy
from itertools import count

from scale.common import Json
from scale.groups import Groups
from scale.table import Refusal, Table

DEFAULT_PORT_QUOTA = 500
# What a client may change on a port, with the value that it has if the client says nothing.
PORT_DEFAULTS: Json = {
    "name": "",
    "description": "",
    "device_id": "",
    "device_owner": "",
    "admin_state_up": True,
    "security_groups": [],
    "allowed_address_pairs": [],
    "port_security_enabled": True,
    "qos_policy_id": None,
    "binding:host_id": "",
}
SET_AT_CREATION = {"project_id", "network_id", "fixed_ips", "tags"}
PORT_FILTERS = {"id", "name", "description", "device_id", "device_owner", "network_id", "project_id", "status"}
PORT_FILTERS |= {"mac_address", "binding:host_id"}
DEFAULTS: dict[str, Json] = {
    "networks": {"mtu": 1442, "router:external": False},
    "subnets": {"dns_nameservers": [], "host_routes": []},
    "floatingips": {"port_id": None},
}


def refuse_unknown(given: set[str], known: set[str]) -> None:
    if unknown := sorted(given - known):
        raise Refusal(400, "HTTPBadRequest", f"The stand-in does not know {unknown}: see tests/scale/neutron.py")


class Neutron:
    def __init__(self) -> None:
        self.ports = Table("Port", "device_id", "description", "device_owner", "project_id")
        self.groups = Groups()
        self.tables = {
            "ports": self.ports,
            "networks": Table("Network"),
            "subnets": Table("Subnet"),
            "security-groups": self.groups.table,
            "security-group-rules": self.groups.rules,
            "routers": Table("Router"),
            "agents": Table("Agent", "host"),
            "floatingips": Table("FloatingIP"),
            "address-scopes": Table("AddressScope"),
        }
        self.project = uuid.uuid4().hex
        self.port_quotas = {self.project: -1}
        self._free_addresses: dict[str, list[str]] = {}
        self._pool_sizes: dict[str, int] = {}
        self._macs = count(1)
        network = self.create("networks", {"name": "pod-net"})["id"]
        services = {"name": "service", "network_id": self.create("networks", {})["id"], "cidr": "10.96.0.0/16"}
        # Named as in the lab's ids.env.
        self.ids: dict[str, str] = {
            "PROJECT": self.project,
            "POD_NETWORK": network,
            "POD_SUBNET": self.create("subnets", {"name": "pod", "network_id": network, "cidr": "10.128.0.0/14"})["id"],
            "SERVICE_SUBNET": self.create("subnets", services)["id"],
            "PUBLIC_NETWORK": self.create("networks", {"name": "public-net", "router:external": True})["id"],
            "ROUTER": self.create("routers", {"name": "kuryr"})["id"],
            "POD_SECURITY_GROUP": self.create("security-groups", {"name": "kuryr-sg"})["id"],
        }
        above_cluster_ips = [{"start": "10.96.128.1", "end": "10.96.255.253"}]
        self.tables["subnets"].get(self.ids["SERVICE_SUBNET"])["allocation_pools"] = above_cluster_ips

    def create(self, collection: str, fields: Json) -> Json:
        """Anything but a port."""
        row = {"id": str(uuid.uuid4()), "name": "", "project_id": self.project}
        row |= deepcopy(DEFAULTS.get(collection, {})) | fields
        if collection == "subnets":
            self._lay_out(row)
        return self.groups.add(row) if collection == "security-groups" else self.tables[collection].add(row)

    def _lay_out(self, subnet: Json) -> None:
        gateway, *pool = map(str, ipaddress.IPv4Network(subnet["cidr"]).hosts())
        subnet |= {"ip_version": 4, "gateway_ip": gateway, "allocation_pools": [{"start": pool[0], "end": pool[-1]}]}
        self._free_addresses[subnet["id"]], self._pool_sizes[subnet["id"]] = pool[::-1], len(pool)

    def add_host(self, host: str) -> None:
        self.create("agents", {"host": host, "alive": True, "agent_type": "OVN Controller agent"})

    def delete(self, collection: str, key: str) -> None:
        if collection == "security-groups":
            return self.groups.remove(key)
        if collection == "security-group-rules":
            return self.groups.remove_rule(key)
        row = self.tables[collection].remove(key)
        if collection == "ports":
            self.groups.leave(row)
            for fixed in row["fixed_ips"]:
                self._free_addresses[fixed["subnet_id"]].append(fixed["ip_address"])

    def create_ports(self, requests: list[Json]) -> list[Json]:
        """All or nothing: whatever can be refused is refused before the first port is made."""
        for request in requests:
            refuse_unknown(set(request), {*PORT_DEFAULTS, *SET_AT_CREATION})
            self.tables["networks"].get(request["network_id"])
            for group in request.get("security_groups", ()):
                self.tables["security-groups"].get(group)
        for project, wanted in Counter(request.get("project_id", self.project) for request in requests).items():
            quota = self.quota_details(project)["port"]
            if 0 <= quota["limit"] < quota["used"] + wanted:
                raise Refusal(409, "OverQuota", "Quota exceeded for resources: ['port'].")
        subnets = Counter(fixed["subnet_id"] for request in requests for fixed in request["fixed_ips"])
        for subnet, wanted in subnets.items():
            network = self.tables["subnets"].get(subnet)["network_id"]
            if wanted > len(self._free_addresses[subnet]):
                raise Refusal(
                    409, "IpAddressGenerationFailure", f"No more IP addresses available on network {network}."
                )
        return [self.ports.add(self._new_port(request)) for request in requests]

    def _new_port(self, request: Json) -> Json:
        port: Json = {"id": str(uuid.uuid4()), "project_id": self.project, **deepcopy(PORT_DEFAULTS), **request}
        port["mac_address"] = "fa:16:3e:" + next(self._macs).to_bytes(3).hex(":")
        subnets = [fixed["subnet_id"] for fixed in request["fixed_ips"]]
        port["fixed_ips"] = [{"subnet_id": key, "ip_address": self._free_addresses[key].pop()} for key in subnets]
        # Without the extension driver tag_ports_during_bulk_creation, Neutron drops them without a word.
        port["tags"] = []
        self.groups.join(port)
        self._bind(port)
        return port

    def _bind(self, port: Json) -> None:
        host = port["binding:host_id"]
        bound = self.tables["agents"].count("host", host) > 0
        port["status"] = "DOWN"
        port["binding:vif_type"] = "ovs" if bound else "binding_failed" if host else "unbound"
        port["binding:vif_details"] = {"port_filter": True, "bridge_name": "br-int"} if bound else {}

    def update_port(self, key: str, changes: Json) -> Json:
        refuse_unknown(set(changes), set(PORT_DEFAULTS))
        for group in changes.get("security_groups", ()):
            self.groups.table.get(group)
        old = self.ports.remove(key)
        port = old | changes
        self.groups.leave(old)
        self.groups.join(port)
        port["allowed_address_pairs"] = [
            {"mac_address": port["mac_address"], **pair} for pair in port["allowed_address_pairs"]
        ]
        if port["binding:host_id"] != old["binding:host_id"]:
            self._bind(port)
        return self.ports.add(port)

    def ports_at(self, conditions: list[str], among: Iterable[str]) -> list[str]:
        """A condition is like "ip_address=10.0.0.1". One fixed IP must have one of the values of each field."""
        wanted: dict[str, set[str]] = {}
        for field, _, value in (condition.partition("=") for condition in conditions):
            wanted.setdefault(field, set()).add(value)
        refuse_unknown(set(wanted), {"ip_address", "subnet_id"})
        each = ((key, fixed) for key in among for fixed in self.ports.rows.get(key, {}).get("fixed_ips", ()))
        return [key for key, fixed in each if all(fixed[field] in values for field, values in wanted.items())]

    def set_plugged(self, key: str, plugged: bool) -> None:
        """What OVN reports when a node plugs or unplugs the port."""
        if (port := self.ports.rows.get(key)) and port["binding:vif_type"] == "ovs":
            port["status"] = "ACTIVE" if plugged else "DOWN"

    def quota_details(self, project: str) -> Json:
        limit = self.port_quotas.get(project, DEFAULT_PORT_QUOTA)
        return {"port": {"limit": limit, "used": self.ports.count("project_id", project), "reserved": 0}}

    def availability(self, key: str) -> Json:
        network = self.tables["networks"].get(key)
        subnets = [
            {
                "subnet_id": subnet["id"],
                "subnet_name": subnet["name"],
                "cidr": subnet["cidr"],
                "ip_version": 4,
                "total_ips": self._pool_sizes[subnet["id"]],
                "used_ips": self._pool_sizes[subnet["id"]] - len(self._free_addresses[subnet["id"]]),
            }
            for subnet in self.tables["subnets"].page({"network_id": [key]}, "", None)
        ]
        totals = {name: sum(subnet[name] for subnet in subnets) for name in ("total_ips", "used_ips")}
        return {"network_id": key, "network_name": network["name"], "subnet_ip_availability": subnets, **totals}
