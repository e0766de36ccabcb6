"""A project of a test's own in Neutron. Keystone does not know it, which Neutron and Octavia do not mind."""

import uuid
from typing import Any

from contracts.clients import Api, Json

# In an order in which they can be deleted.
COLLECTIONS = "floatingips", "trunks", "routers", "ports", "networks", "subnetpools", "qos/policies", "security-groups"


class Project:
    """It starts with one network, which has the subnets 10.9.0.0/24 and fd00:9::/64."""

    def __init__(self, neutron: Api) -> None:
        self.neutron = neutron
        self.id = uuid.uuid4().hex
        self.network = self.create("networks")["id"]
        self.v4 = self.subnet(self.network, "10.9.0.0/24")["id"]
        self.v6 = self.subnet(self.network, "fd00:9::/64")["id"]

    def create(self, collection: str, **fields: Any) -> Json:
        return self.neutron.create(collection, project_id=self.id, **fields)

    def refuses(self, collection: str, **fields: Any) -> tuple[int, str]:
        return self.neutron.refuses_to_create(collection, project_id=self.id, **fields)

    def subnet(self, network: str, cidr: str, **fields: Any) -> Json:
        version = 6 if ":" in cidr else 4
        return self.create("subnets", network_id=network, cidr=cidr, ip_version=version, enable_dhcp=False, **fields)

    def port(self, **fields: Any) -> Json:
        return self.create("ports", **{"network_id": self.network, **fields})

    def close(self) -> None:
        own = f"project_id={self.id}"
        for collection in COLLECTIONS:
            if collection == "routers":
                for port in self.neutron.rows("ports", f"{own}&device_owner=network:router_interface"):
                    path = f"routers/{port['device_id']}/remove_router_interface"
                    self.neutron.call(path, "PUT", {"port_id": port["id"]})
            self.neutron.delete_all(collection, own)
