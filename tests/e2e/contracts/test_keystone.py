"""Logins and tokens, and what a user may do in Neutron who is not an administrator."""

import dataclasses
from datetime import datetime, timedelta

from contracts.clients import DEFAULT_DOMAIN, password_of, unique
from support.lab import until


def test_a_token_names_its_project_its_roles_its_lifetime_and_the_catalog(cloud):
    token = cloud.login.body["token"]
    assert (token["user"]["name"], token["project"]["id"]) == ("kuryr", cloud.ids["PROJECT"])
    assert sorted(role["name"] for role in token["roles"]) == ["admin", "manager", "member", "reader"]
    issued, expires = (datetime.fromisoformat(token[name]) for name in ("issued_at", "expires_at"))
    assert expires - issued == timedelta(hours=1)
    (neutron,) = (entry for entry in token["catalog"] if entry["type"] == "network")
    assert ("public", "RegionOne") in [(endpoint["interface"], endpoint["region"]) for endpoint in neutron["endpoints"]]


def test_a_login_needs_a_known_user_and_a_project_in_which_it_has_a_role(cloud):
    assert cloud.log_in(password_of("absent", "kuryr")).status == 401
    for project in "absent", "admin":
        assert cloud.log_in(password_of("kuryr", "kuryr"), project).status == 401


def test_a_token_or_an_id_serves_to_log_in(cloud):
    by_id = {"password": {"user": {"id": cloud.login.body["token"]["user"]["id"], "password": "kuryr"}}}
    for identity in by_id, {"token": {"id": cloud.keystone.token}}:
        assert cloud.log_in(identity).body["token"]["project"]["id"] == cloud.ids["PROJECT"]


def test_an_application_credential_logs_in_by_id_or_name_until_it_is_deleted(cloud):
    collection = f"users/{cloud.login.body['token']['user']['id']}/application_credentials"
    made = cloud.keystone.create(collection, name=unique(), secret="hunter2")

    def log_in(project=None, **fields):
        return cloud.log_in({"application_credential": {"secret": "hunter2", **fields}}, project)

    try:
        token = log_in(id=made["id"]).body["token"]
        assert (token["project"]["id"], token["application_credential"]["id"]) == (cloud.ids["PROJECT"], made["id"])
        assert log_in(name=made["name"], user={"name": "kuryr", **DEFAULT_DOMAIN}).status == 201
        assert log_in(id=made["id"], secret="wrong").status == 401
        assert log_in("kuryr", id=made["id"]).status == 401
        assert cloud.keystone.get(collection, made["id"])["expires_at"] is None
    finally:
        cloud.keystone.delete(collection, made["id"])
    assert log_in(id=made["id"]).status == 404


def test_a_new_password_revokes_the_tokens_of_the_old_one(cloud, undo):
    user = cloud.add_user(undo, "member")
    keystone = cloud.as_user(user).keystone
    assert [project["name"] for project in keystone.rows("auth/projects")] == ["kuryr"]
    assert keystone.send("projects").status == 403
    assert cloud.keystone.send(f"users/{user['id']}", "PATCH", {"user": {"password": "other"}}).status == 200
    until(lambda: keystone.send("auth/projects").status == 401, "the token to be refused")
    assert cloud.log_in(password_of(user["name"], "kuryr")).status == 401


def test_an_administrator_lists_all_projects(cloud):
    assert {"admin", "kuryr"} <= {project["name"] for project in cloud.keystone.rows("projects")}


def test_every_answer_has_a_request_id(neutron):
    for api in neutron, dataclasses.replace(neutron, token="wrong"):
        assert api.send("routers/absent").headers["x-openstack-request-id"].startswith("req-")


def test_a_member_can_neither_bind_ports_nor_see_other_projects(cloud, neutron, undo):
    member = cloud.as_user(cloud.add_user(undo, "member")).api("network")
    network = cloud.ids["POD_NETWORK"]
    forbidden = (403, "PolicyNotAuthorized")
    assert member.refuses_to_create("ports", network_id=network, **{"binding:host_id": "node1"}) == forbidden
    assert member.refuses_to_create("qos/policies", name="limit") == forbidden
    assert member.refuses_to_create("networks", project_id="other") == (400, "HTTPBadRequest")
    port = member.create("ports", network_id=network, security_groups=[])
    undo.callback(member.delete, "ports", port["id"])
    assert "binding:vif_type" not in port and "binding:host_id" not in port
    assert member.rows("agents") == []
    assert member.rows("network-ip-availabilities") == []
    assert member.send(f"network-ip-availabilities/{network}").status == 404
    assert member.send(f"quotas/{cloud.ids['PROJECT']}/details").status == 200
    scope = neutron.create("address-scopes", ip_version=4, project_id="other")["id"]
    undo.callback(neutron.delete, "address-scopes", scope)
    assert member.listed("address-scopes", f"id={scope}") == []
    assert member.refusal(f"address-scopes/{scope}", "DELETE") == (404, "AddressScopeNotFound")
