"""The state and rules of the stand-in Octavia, with the OVN provider.

tests/e2e/contracts/test_octavia.py holds it to the behaviour of the real one.
"""

import time
import uuid

from scale.common import Json
from scale.table import Refusal, Table

VERSIONS = {"versions": [{"id": "v2.28", "status": "CURRENT"}]}
# For how long a write locks its balancer.
LOCKED_SECONDS = 0.5


class Octavia:
    def __init__(self) -> None:
        self.balancers = Table("Load Balancer", "vip_address")
        self.pools = Table("Pool", "load_balancer_id")
        self.members = Table("Member", "pool_id")
        self.tables = {
            "loadbalancers": self.balancers,
            "listeners": Table("Listener", "load_balancer_id"),
            "pools": self.pools,
            "providers": Table("Provider"),
        }
        self.tables["providers"].add({"id": "ovn", "name": "ovn"})
        # By balancer, in the order in which they run out.
        self._locks: dict[str, float] = {}

    def catch_up(self) -> None:
        """Ends the work whose time has passed."""
        while self._locks and self._locks[key := next(iter(self._locks))] < time.monotonic():
            del self._locks[key]
            balancer = self.balancers.get(key)
            if balancer["provisioning_status"] == "PENDING_DELETE":
                self._remove(balancer)
            balancer |= {"provisioning_status": "ACTIVE", "updated_at": time.strftime("%Y-%m-%dT%H:%M:%S")}

    def _lock(self, key: str, status: str) -> None:
        balancer = self.balancers.get(key)
        if key in self._locks:
            raise Refusal(409, "Conflict", f"Load Balancer {key} is immutable and cannot be updated.")
        balancer["provisioning_status"], self._locks[key] = status, time.monotonic() + LOCKED_SECONDS

    def _add(self, table: Table, fields: Json, **more: object) -> Json:
        state = {"provisioning_status": "ACTIVE", "operating_status": "ONLINE", "admin_state_up": True}
        return table.add({"id": str(uuid.uuid4()), **state, **fields, **more})

    def create(self, fields: Json) -> Json:
        listeners = fields.pop("listeners", [])
        balancer = self._add(self.balancers, fields, vip_port_id=str(uuid.uuid4()), listeners=[], pools=[])
        for listener in listeners:
            members = listener["default_pool"].pop("members", [])
            pool = self._add(self.pools, listener.pop("default_pool"), load_balancer_id=balancer["id"])
            for member in members:
                self._add(self.members, member, pool_id=pool["id"])
            links = {"load_balancer_id": balancer["id"], "default_pool_id": pool["id"]}
            balancer["listeners"].append({"id": self._add(self.tables["listeners"], listener, **links)["id"]})
            balancer["pools"].append({"id": pool["id"]})
        self._lock(balancer["id"], "PENDING_CREATE")
        return balancer

    def members_of(self, pool: str) -> list[Json]:
        return self.members.page({"pool_id": [self.pools.get(pool)["id"]]}, "", None)

    def add_member(self, pool: str, fields: Json) -> Json:
        self._lock(self.pools.get(pool)["load_balancer_id"], "PENDING_UPDATE")
        return self._add(self.members, fields, pool_id=pool)

    def remove_member(self, pool: str, key: str) -> None:
        self.members.get(key)
        self._lock(self.pools.get(pool)["load_balancer_id"], "PENDING_UPDATE")
        self.members.remove(key)

    def delete(self, key: str) -> None:
        self._lock(key, "PENDING_DELETE")

    def _remove(self, balancer: Json) -> None:
        for pool in balancer["pools"]:
            for member in self.members_of(pool["id"]):
                self.members.remove(member["id"])
        for kind in "listeners", "pools":
            for child in balancer[kind]:
                self.tables[kind].remove(child["id"])
        self.balancers.remove(balancer["id"])
