"""The stand-in Neutron's security groups and their rules."""

import uuid
from collections import defaultdict

from scale.common import Json
from scale.table import Refusal, Table

ANY = dict.fromkeys(("protocol", "port_range_min", "port_range_max", "remote_ip_prefix", "remote_group_id"))
TEMPLATE = [{"direction": "egress", "ethertype": family} for family in ("IPv4", "IPv6")]


def meaning(rule: Json) -> tuple[object, ...]:
    return tuple(rule.get(field) for field in ("direction", "ethertype", *ANY))


class Groups:
    def __init__(self) -> None:
        self.table = Table("SecurityGroup")
        self.rules = Table("SecurityGroupRule", "remote_group_id", "security_group_id")
        # The ids of the ports in each.
        self.members: defaultdict[str, set[str]] = defaultdict(set)

    def join(self, port: Json) -> None:
        for group in port["security_groups"]:
            self.members[group].add(port["id"])

    def leave(self, port: Json) -> None:
        for group in port["security_groups"]:
            self.members[group].remove(port["id"])

    def add(self, group: Json) -> Json:
        group = self.table.add({"description": "", "tags": [], **group, "security_group_rules": []})
        self.add_rules([rule | {"security_group_id": group["id"]} for rule in TEMPLATE])
        return group

    def remove(self, key: str) -> None:
        """Rules that name it go with it."""
        if self.members[key]:
            raise Refusal(409, "SecurityGroupInUse", f"Security Group {key} in use.")
        naming = self.rules.page({"remote_group_id": [key]}, "", None)
        for rule in {rule["id"] for rule in naming + self.table.get(key)["security_group_rules"]}:
            self.remove_rule(rule)
        self.table.remove(key)

    def add_rules(self, requests: list[Json]) -> list[Json]:
        """All or nothing."""
        present = self.table.get(requests[0]["security_group_id"])["security_group_rules"]
        for remote in filter(None, (request.get("remote_group_id") for request in requests)):
            self.table.get(remote)
        if set(map(meaning, present)) & set(map(meaning, requests)):
            raise Refusal(409, "SecurityGroupRuleExists", "Security group rule already exists.")
        made = [self.rules.add({"id": str(uuid.uuid4()), **ANY, **request}) for request in requests]
        present += made
        return made

    def remove_rule(self, key: str) -> None:
        rule = self.rules.remove(key)
        self.table.get(rule["security_group_id"])["security_group_rules"].remove(rule)
