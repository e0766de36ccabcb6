"""A load balancer of a test's own, which waits for Octavia after each write."""

from typing import Any

from contracts.clients import Api, Json
from support.lab import until


class LoadBalancer:
    def __init__(self, octavia: Api, **fields: Any) -> None:
        self.octavia = octavia
        self.id = octavia.create("loadbalancers", **fields)["id"]
        self.path = f"loadbalancers/{self.id}"

    def children(self, collection: str) -> list[Json]:
        return self.octavia.rows(collection, f"load_balancer_id={self.id}")

    def members(self, pool: str) -> dict[str, Json]:
        return {member["address"]: member for member in self.octavia.rows(f"pools/{pool}/members")}

    def settle(self) -> Json:
        """Waits until no part is pending, and returns the load balancer."""

        def is_settled() -> bool:
            parts = [self.octavia.get("loadbalancers", self.id), *self.children("listeners"), *self.children("pools")]
            parts += [it for pool in parts[0]["pools"] for it in self.members_if_any(pool["id"])]
            return not any(part["provisioning_status"].startswith("PENDING") for part in parts)

        until(is_settled, f"{self.path} to settle")
        return self.octavia.get("loadbalancers", self.id)

    def members_if_any(self, pool: str) -> list[Json]:
        """The pool may have gone since it was listed."""
        return self.octavia.send(f"pools/{pool}/members").body.get("members", [])

    def create(self, collection: str, **fields: Any) -> Json:
        made = self.octavia.create(collection, **fields)
        self.settle()
        return self.octavia.get(collection, made["id"])

    def update(self, collection: str, key: str, **fields: Any) -> Json:
        self.octavia.update(collection, key, **fields)
        self.settle()
        return self.octavia.get(collection, key)

    def delete(self, collection: str, key: str) -> None:
        self.octavia.delete(collection, key)
        self.settle()

    def set_members(self, pool: str, members: list[Json]) -> dict[str, Json]:
        answer = self.octavia.send(f"pools/{pool}/members", "PUT", {"members": members})
        assert answer.status == 202, answer.body
        self.settle()
        return self.members(pool)

    def close(self) -> None:
        self.settle()
        self.octavia.call(f"{self.path}?cascade=true", "DELETE")
        until(lambda: self.octavia.send(self.path).status == 404, f"{self.path} to go")
