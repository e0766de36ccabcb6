"""Each test runs against the lab's API server and the stand-in of tests/controller/, so the two cannot drift apart."""

import base64
import contextlib
import http.client
import json
import os
import socket
import subprocess
import uuid
from datetime import datetime
from ipaddress import ip_address, ip_network
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import pytest
from support.lab import CONTROL, LAB, SHARE, until

STAND_INS = os.environ.get("STAND_INS", Path(__file__).parents[3] / "target/debug/stand-ins")
MERGE = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"
STRATEGIC = "application/strategic-merge-patch+json"
APPLY = "application/apply-patch+yaml"
NAMESPACES = "/api/v1/namespaces"
DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
HOLD = "example.com/hold"
OTHER = "example.com/other"
# No kubelet has this name, so nothing but the test acts on a pod there.
NODE = "no-such-node"

STRING = {"type": "string"}
STRINGS = {"type": "object", "additionalProperties": STRING}
SPEC = {
    "type": "object",
    "properties": {
        "text": STRING,
        "note": {"type": "string", "nullable": True},
        "size": {"type": "integer", "minimum": 1, "maximum": 9},
        "short": {"type": "string", "maxLength": 3},
        "until": {"type": "string", "format": "date-time"},
        "mode": {"type": "string", "enum": ["client", "server"]},
        "free": {"type": "object", "x-kubernetes-preserve-unknown-fields": True},
        "granular": STRINGS,
        "atomic": {**STRINGS, "x-kubernetes-map-type": "atomic"},
        "ports": {
            "type": "array",
            "items": {
                "type": "object",
                "required": ["port"],
                "properties": {"port": {"type": "integer"}, "protocol": {"type": "string", "default": "TCP"}},
            },
        },
    },
}


class Api:
    """A client of either server, with a namespace and an API group of its own."""

    def __init__(self, open_socket):
        self.open_socket = open_socket
        self.namespace = unique("contract")
        self.group = f"{self.namespace}.example.com"
        self.maps = self.path("configmaps")
        self.pods = self.path("pods")
        self.services = self.path("services")
        # A Widget has the status subresource, and a Gadget does not.
        self.widgets = self.path("widgets", self.group)
        self.gadgets = self.path("gadgets", self.group)

    def path(self, plural, group="", namespace=None):
        root = f"/apis/{group}/v1" if group else "/api/v1"
        return f"{root}/namespaces/{namespace or self.namespace}/{plural}"

    def open(self, method, path, body=None, content_type="application/json", accept="application/json", **query):
        connection = http.client.HTTPConnection("localhost")
        connection.sock = self.open_socket()
        connection.sock.settimeout(60)
        headers = {"Content-Type": content_type, "Accept": accept, "Connection": "close"}
        connection.request(method, f"{path}?{urlencode(query)}", None if body is None else json.dumps(body), headers)
        return connection.getresponse()

    def send(self, *request, **options):
        with self.open(*request, **options) as response:
            is_json = "json" in response.headers["Content-Type"]
            return response.status, json.load(response) if is_json else response.read().decode()

    def expect(self, code, *request, **options):
        status, reply = self.send(*request, **options)
        assert status == code, reply
        return reply

    def refusal(self, *request, saying="", **options):
        """The code and the reason of the Status."""
        status, reply = self.send(*request, **options)
        assert (reply["kind"], reply.get("code")) == ("Status", status), reply
        assert saying in reply["message"]
        return status, reply.get("reason", "")

    def get(self, path, **options):
        return self.expect(200, "GET", path, **options)

    def exists(self, path):
        status, reply = self.send("GET", path)
        assert status in (200, 404), reply
        return status == 200

    def names(self, collection, **query):
        return [item["metadata"]["name"] for item in self.get(collection, **query)["items"]]

    def body(self, collection, metadata=None, **fields):
        """An object for this collection, with a new name unless it is given one."""
        made = {"metadata": {"name": unique("x"), **(metadata or {})}, **fields}
        if collection == self.services:
            # A Kuryr that runs in the lab makes no load balancer for a Service with this label.
            made["metadata"]["labels"] = {"service.kubernetes.io/service-proxy-name": "none"}
        if self.group in collection:
            made |= {"apiVersion": f"{self.group}/v1", "kind": collection.rpartition("/")[2][:-1].title()}
        return made

    def create(self, collection, metadata=None, **fields):
        """The path of the new object, and the object."""
        made = self.expect(201, "POST", collection, self.body(collection, metadata, **fields))
        return f"{collection}/{made['metadata']['name']}", made

    def patch(self, path, changes, content_type=MERGE, **query):
        return self.expect(200, "PATCH", path, changes, content_type, **query)

    def delete(self, path, **options):
        return self.expect(200, "DELETE", path, {"apiVersion": "v1", "kind": "DeleteOptions", **options})

    def watch(self, collection, start, **query):
        with self.open("GET", collection, watch="true", resourceVersion=start, **query) as response:
            assert response.status == 200, response.read()
            yield from ((event["type"], event["object"]) for event in map(json.loads, response))

    def changes_since(self, collection, made):
        return self.watch(collection, version(made), fieldSelector=f"metadata.name={made['metadata']['name']}")

    def create_namespace(self, name):
        path, made = self.create(NAMESPACES, {"name": name})
        # The real server admits no pod until this account exists, and its controller manager may make it first.
        status, reply = self.send("POST", f"{path}/serviceaccounts", {"metadata": {"name": "default"}})
        assert status in (201, 409), reply
        return path, made

    def define(self, kind, **more):
        """Returns the definition's path once its kind is served."""
        plural = f"{kind.lower()}s"
        schema = {"type": "object", "properties": {"spec": SPEC, "status": STRINGS}}
        served = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}, **more}
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.{self.group}"},
            "spec": {
                "group": self.group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [served],
            },
        }
        path = f"{DEFINITIONS}/{plural}.{self.group}"
        self.expect(201, "PATCH", path, definition, APPLY, fieldManager="contract")
        # The real server answers 404 and then 429 for a moment.
        until(lambda: self.send("GET", self.path(plural, self.group))[0] == 200, f"{plural} to be served", pause=0.05)
        return path


def unique(prefix):
    return f"{prefix}-{uuid.uuid4().hex[:8]}"


def version(made):
    return made["metadata"]["resourceVersion"]


def owner(made):
    reference = {field: made[field] for field in ("apiVersion", "kind")}
    return reference | {field: made["metadata"][field] for field in ("name", "uid")}


def pod_spec(**more):
    """It is on the host's network, so that a Kuryr that runs in the lab leaves it alone."""
    container = {"name": "main", "image": "none", "ports": [{"containerPort": 80}]}
    return {"hostNetwork": True, "containers": [container], **more}


@contextlib.contextmanager
def real_server():
    """The lab's network cannot be reached from here, but a socket in its shared directory can."""
    name = unique("api") + ".sock"
    script = f"kubectl proxy --unix-socket /lab/share/{name} & cat; kill $!; rm /lab/share/{name}"

    def open_socket():
        opened = socket.socket(socket.AF_UNIX)
        opened.connect(str(SHARE / name))
        return opened

    command = [LAB, "on", "control", "bash", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as proxy:
        assert proxy.stdout.readline().startswith(b"Starting to serve")
        yield open_socket


@contextlib.contextmanager
def stand_in():
    with subprocess.Popen([STAND_INS, "kubernetes"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        url = urlsplit(json.loads(server.stdout.readline())["url"])
        yield lambda: socket.create_connection((url.hostname, url.port))


@pytest.fixture(scope="module", params=[real_server, stand_in], ids=["real", "stand-in"])
def api(request):
    with request.param() as open_socket, contextlib.ExitStack() as undo:
        api = Api(open_socket)
        undo.callback(api.delete, api.create_namespace(api.namespace)[0])
        undo.callback(api.delete, api.define("Widget", subresources={"status": {}}))
        undo.callback(api.delete, api.define("Gadget"))
        undo.callback(release_everything, api)
        yield api


def release_everything(api):
    """What a failed test has left behind would keep the namespace for ever."""
    for collection in api.maps, api.pods, api.widgets, api.gadgets:
        for name in api.names(collection):
            api.send("PATCH", f"{collection}/{name}", {"metadata": {"finalizers": None}}, MERGE)
            api.send("DELETE", f"{collection}/{name}", {"gracePeriodSeconds": 0})


@pytest.fixture(params=["maps", "gadgets"])
def collection(api, request):
    """A built-in kind and a custom one."""
    return getattr(api, request.param)


def test_a_new_cluster_has_its_namespaces_its_service_ranges_and_its_own_service(api):
    assert {"default", "kube-system"} <= set(api.names(NAMESPACES))
    assert api.get("/version")["gitVersion"].startswith("v1.")
    ranges = api.get("/apis/networking.k8s.io/v1/servicecidrs/kubernetes")["spec"]
    assert ranges == {"cidrs": ["10.96.0.0/17", "fd00:96::/112"]}
    spec = api.get(api.path("services/kubernetes", namespace="default"))["spec"]
    assert spec["clusterIPs"] == ["10.96.0.1"]
    assert spec["ports"] == [{"name": "https", "port": 443, "protocol": "TCP", "targetPort": 6443}]
    servers = api.get(api.path("endpointslices/kubernetes", "discovery.k8s.io", "default"))
    assert servers["metadata"]["labels"] == {"kubernetes.io/service-name": "kubernetes"}
    assert servers["endpoints"] == [{"addresses": [CONTROL], "conditions": {"ready": True}}]
    assert servers["ports"] == [{"name": "https", "port": 6443, "protocol": "TCP"}]


def test_creation_fills_in_the_metadata_and_refuses_a_name_that_is_taken(api, collection):
    given = {"name": None, "generateName": "made-", "uid": "mine", "labels": {}, "finalizers": [], "unknown": 1}
    path, made = api.create(collection, given)
    metadata = made["metadata"]
    assert metadata["name"].startswith("made-") and len(metadata["name"]) == len("made-") + 5
    assert metadata["namespace"] == api.namespace
    assert metadata["uid"] == str(uuid.UUID(metadata["uid"]))
    assert datetime.strptime(metadata["creationTimestamp"], "%Y-%m-%dT%H:%M:%SZ")
    assert not {"labels", "finalizers", "unknown"} & set(metadata)
    assert api.get(path) == made
    assert api.refusal("POST", collection, api.body(collection, {"name": metadata["name"]})) == (409, "AlreadyExists")
    api.delete(path)
    assert api.refusal("GET", path) == (404, "NotFound")
    assert api.create(collection, {"name": metadata["name"]})[1]["metadata"]["uid"] != metadata["uid"]


@pytest.mark.parametrize(
    ("metadata", "refusal"),
    [
        ({"name": "Upper_case"}, (422, "Invalid")),
        ({"name": None}, (422, "Invalid")),
        ({"labels": {"long": "x" * 64}}, (422, "Invalid")),
        ({"labels": {"address": "fd00::1"}}, (422, "Invalid")),
        ({"annotations": {"a/b/c": ""}}, (422, "Invalid")),
        ({"annotations": {"large": "x" * 256 * 1024}}, (422, "Invalid")),
        ({"ownerReferences": [{"apiVersion": "v1", "kind": "Pod", "name": "no-uid"}]}, (422, "Invalid")),
        ({"namespace": "default"}, (400, "BadRequest")),
        ({"resourceVersion": "1"}, (500, "")),
    ],
)
def test_bad_metadata_is_refused(api, collection, metadata, refusal):
    assert api.refusal("POST", collection, api.body(collection, metadata)) == refusal


def test_nothing_is_written_in_a_missing_namespace_or_by_a_dry_run(api):
    nowhere = api.path("configmaps", namespace=unique("missing"))
    assert api.refusal("POST", nowhere, api.body(nowhere), saying="namespaces") == (404, "NotFound")
    assert api.names(nowhere) == []
    tried = api.expect(201, "POST", api.maps, api.body(api.maps), dryRun="All")
    assert not api.exists(f"{api.maps}/{tried['metadata']['name']}")
    path, made = api.create(api.maps)
    assert api.patch(path, {"data": {"a": "1"}}, dryRun="All")["data"] == {"a": "1"}
    assert api.get(path) == made


def test_the_pages_of_a_list_show_one_moment(api, collection):
    mine = unique("page")
    paths = [api.create(collection, {"name": f"{mine}-{n}", "labels": {mine: ""}})[0] for n in (3, 1, 2)]
    first = api.get(collection, labelSelector=mine, limit=2)
    api.delete(paths[0])
    api.create(collection, {"name": f"{mine}-4", "labels": {mine: ""}})
    second = api.get(collection, labelSelector=mine, limit=2, **{"continue": first["metadata"]["continue"]})
    pages = [[item["metadata"]["name"][-1] for item in page["items"]] for page in (first, second)]
    assert pages == [["1", "2"], ["3"]]
    assert version(first) == version(second)
    assert not second["metadata"].get("continue")
    assert ("kind" in first["items"][0]) == (collection == api.gadgets)


def test_label_selectors(api):
    mine = unique("set")
    for name, labels in ("a", {"tier": "web"}), ("b", {"tier": "db"}), ("c", {}):
        api.create(api.maps, {"name": f"{mine}-{name}", "labels": {mine: "", **labels}})
    expected = {
        "tier=web": "a",
        "tier==db": "b",
        "tier!=web": "bc",
        "tier": "ab",
        "!tier": "c",
        "tier in (web, db)": "ab",
        "tier notin (db,cache)": "ac",
    }
    for selector, names in expected.items():
        found = api.names("/api/v1/configmaps", labelSelector=f"{selector},{mine}")
        assert found == [f"{mine}-{name}" for name in names], selector


def test_field_selectors(api):
    mine = unique("fields")
    api.create(api.pods, {"name": f"{mine}-a", "labels": {mine: ""}}, spec=pod_spec(nodeName=NODE))
    api.create(api.pods, {"name": f"{mine}-b", "labels": {mine: ""}}, spec=pod_spec(schedulerName="none"))
    expected = {
        "spec.nodeName!=": "a",
        "spec.nodeName=": "b",
        f"metadata.namespace={api.namespace},metadata.name={mine}-b": "b",
        "metadata.namespace=default": "",
    }
    for selector, names in expected.items():
        found = api.names("/api/v1/pods", labelSelector=mine, fieldSelector=selector)
        assert found == [f"{mine}-{name}" for name in names], selector
    assert api.refusal("GET", api.gadgets, fieldSelector="spec.text=a") == (400, "BadRequest")


def test_a_client_can_ask_for_the_metadata_alone(api):
    path, made = api.create(api.gadgets, spec={"text": "a"})
    partial = {"apiVersion": "meta.k8s.io/v1", "kind": "PartialObjectMetadata", "metadata": made["metadata"]}
    accept = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1"
    assert api.get(path, accept=accept.format("")) == partial
    listed = api.get(api.gadgets, accept=accept.format("List"))
    assert listed["kind"] == "PartialObjectMetadataList"
    assert partial in listed["items"]


def test_a_write_from_an_outdated_copy_is_a_conflict(api, collection):
    path, made = api.create(collection)
    made["metadata"]["labels"] = {"a": "1"}
    replaced = api.expect(200, "PUT", path, made)
    assert replaced["metadata"]["labels"] == {"a": "1"}
    assert int(version(replaced)) > int(version(made))
    assert api.refusal("PUT", path, made) == (409, "Conflict")
    assert api.refusal("PATCH", path, {"metadata": {"resourceVersion": version(made)}}, MERGE) == (409, "Conflict")
    changes = {"metadata": {"resourceVersion": version(replaced), "labels": {"a": None, "b": "2"}}}
    assert api.patch(path, changes)["metadata"]["labels"] == {"b": "2"}
    del made["metadata"]["resourceVersion"]
    assert api.send("PUT", path, made)[0] == (422 if collection == api.gadgets else 200)


def test_a_uid_keeps_a_write_off_another_object_of_the_same_name(api, collection):
    path, made = api.create(collection)
    other = str(uuid.uuid4())
    assert api.refusal("PATCH", path, {"metadata": {"uid": other}}, MERGE) == (422, "Invalid")
    assert api.refusal("PUT", path, made | {"metadata": made["metadata"] | {"uid": other}}) == (409, "Conflict")
    for precondition in {"uid": other}, {"resourceVersion": "1"}:
        assert api.refusal("DELETE", path, {"preconditions": precondition}) == (409, "Conflict")
    assert api.delete(path, preconditions={"uid": made["metadata"]["uid"]})["status"] == "Success"
    assert api.refusal("DELETE", path) == (404, "NotFound")
    assert api.refusal("PATCH", path, {}, MERGE) == (404, "NotFound")


def test_a_write_that_changes_nothing_makes_no_version_and_no_event(api, collection):
    path, made = api.create(collection, {"labels": {"a": "1"}})
    assert api.patch(path, {"metadata": {"labels": {"a": "1"}, "annotations": {}, "unknown": 1}}) == made
    assert api.expect(200, "PUT", path, made) == made
    changed = api.patch(path, {"metadata": {"labels": {"a": "2"}}})
    assert next(api.changes_since(collection, made)) == ("MODIFIED", changed)


def test_a_json_patch_is_all_or_nothing_and_takes_a_missing_field_for_null(api):
    path, made = api.create(api.gadgets, spec={"granular": {"a": "1"}})
    add = {"op": "add", "path": "/spec/text", "value": "added"}
    for failing in (
        {"op": "test", "path": "/spec/granular/a", "value": "2"},
        {"op": "test", "path": "/spec/granular/a", "value": None},
        {"op": "test", "path": "/spec/granular/b", "value": "1"},
        {"op": "test", "path": "/spec/atomic/a", "value": None},
        {"op": "add", "path": "/spec/atomic/a", "value": "1"},
        {"op": "remove", "path": "/spec/granular/b"},
    ):
        assert api.refusal("PATCH", path, [add, failing], JSON_PATCH) == (422, "Invalid"), failing
    assert api.get(path) == made
    operations = [
        {"op": "test", "path": "/spec/granular/b", "value": None},
        {"op": "replace", "path": "/spec/granular/b", "value": "2"},
        {"op": "remove", "path": "/spec/granular/a"},
        add,
    ]
    assert api.patch(path, operations, JSON_PATCH)["spec"] == {"granular": {"b": "2"}, "text": "added"}


def test_a_strategic_merge_patch_keeps_the_finalizers_and_owners_of_others(api):
    first, second = (owner(api.create(api.maps)[1]) for _ in range(2))
    path, _ = api.create(api.maps, {"finalizers": [HOLD], "ownerReferences": [first], "labels": {"a": "1"}})
    changes = {"finalizers": [OTHER], "ownerReferences": [second], "labels": {"a": None, "b": "2"}}
    metadata = api.patch(path, {"metadata": changes}, STRATEGIC)["metadata"]
    assert metadata["finalizers"] == [OTHER, HOLD]
    assert metadata["ownerReferences"] == [second, first]
    assert metadata["labels"] == {"b": "2"}
    removal = {"metadata": {"$deleteFromPrimitiveList/finalizers": [HOLD]}}
    assert api.patch(path, removal, STRATEGIC)["metadata"]["finalizers"] == [OTHER]
    custom, _ = api.create(api.gadgets)
    assert api.refusal("PATCH", custom, removal, STRATEGIC) == (415, "UnsupportedMediaType")


def test_apply_creates_an_object_and_removes_what_is_no_longer_applied(api):
    name = unique("applied")

    def apply(code, **fields):
        whole = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, **fields}
        return api.expect(code, "PATCH", f"{api.maps}/{name}", whole, APPLY, fieldManager="kuryr", force="true")

    made = apply(201, data={"a": "1", "b": "2"})
    assert apply(200, data={"a": "1", "b": "2"}) == made
    api.patch(f"{api.maps}/{name}", {"data": {"b": "edited", "c": "3"}})
    assert apply(200, data={"b": "2"})["data"] == {"b": "2", "c": "3"}
    assert apply(200, data={})["data"] == {"c": "3"}


def test_apply_leaves_what_another_kind_of_write_has_set(api):
    spec = {"text": "shared", "granular": {"a": "1"}, "atomic": {"a": "1"}, "ports": [{"port": 1}]}
    path, made = api.create(api.gadgets, {"finalizers": [OTHER]}, spec=spec)

    def request(metadata, **fields):
        return "PATCH", path, api.body(api.gadgets, {"name": made["metadata"]["name"], **metadata}, **fields), APPLY

    ours = {"text": "shared", "size": 1, "granular": {"b": "2"}, "atomic": {"b": "2"}, "ports": [{"port": 2}]}
    first = request({"finalizers": [HOLD]}, spec=ours, status={"ours": "1"})
    assert api.refusal(*first, fieldManager="kuryr") == (409, "Conflict")
    applied = api.expect(200, *first, fieldManager="kuryr", force="true")
    assert applied["spec"] == ours | {"granular": {"a": "1", "b": "2"}, "ports": [{"port": 2, "protocol": "TCP"}]}
    assert applied["metadata"]["finalizers"] == [OTHER, HOLD]
    api.patch(path, {"spec": {"size": 2}}, fieldManager="kuryr")
    applied = api.expect(200, *request({}, spec={"atomic": {}}), fieldManager="kuryr", force="true")
    assert applied["spec"] == {"text": "shared", "size": 2, "granular": {"a": "1"}, "atomic": {}}
    assert applied["metadata"]["finalizers"] == [OTHER]
    assert "status" not in applied


@pytest.mark.parametrize("exists", [False, True])
def test_apply_refuses_a_field_that_the_schema_lacks_and_a_null(api, exists):
    metadata = {"name": unique("applied")}
    if exists:
        api.create(api.gadgets, metadata, spec={"text": "a"})

    def refusal(spec, saying):
        path, whole = f"{api.gadgets}/{metadata['name']}", api.body(api.gadgets, metadata, spec=spec)
        return api.refusal("PATCH", path, whole, APPLY, fieldManager="kuryr", force="true", saying=saying)

    assert refusal({"unknown": 1}, ".spec.unknown: field not declared in schema") == (500, "")
    assert refusal({"text": None}, "spec.text") == (422, "Invalid")
    assert refusal({"free": None}, "spec.free") == (422, "Invalid")


def test_the_status_subresource_keeps_status_and_spec_apart(api):
    path, made = api.create(api.widgets, spec={"size": 1}, status={"state": "dropped"})
    assert "status" not in made
    both = {"metadata": {"labels": {"a": "1"}}, "spec": {"size": 2}, "status": {"state": "new"}}
    written = api.patch(f"{path}/status", both)
    assert (written["spec"], written["status"]) == ({"size": 1}, {"state": "new"})
    assert written["metadata"]["generation"] == 1 and "labels" not in written["metadata"]
    written = api.patch(path, both | {"status": {"state": "dropped"}})
    assert (written["spec"], written["status"]) == ({"size": 2}, {"state": "new"})
    assert written["metadata"]["generation"] == 2
    outdated = {"metadata": {"resourceVersion": version(made)}, "status": {}}
    assert api.refusal("PATCH", f"{path}/status", outdated, MERGE) == (409, "Conflict")


def test_without_the_subresource_a_status_is_an_ordinary_field(api):
    path, made = api.create(api.gadgets, status={"state": "kept"})
    assert made["status"] == {"state": "kept"}
    assert api.patch(path, {"metadata": {"labels": {"a": "1"}}})["metadata"]["generation"] == 1
    assert api.patch(path, {"status": {"state": "new"}})["metadata"]["generation"] == 2
    assert api.refusal("PATCH", f"{path}/status", {"status": {}}, MERGE) == (404, "NotFound")


def test_a_finalizer_holds_a_deleted_object(api, collection):
    path, made = api.create(collection, {"finalizers": [HOLD]})
    marked = api.delete(path)
    assert marked["metadata"]["deletionTimestamp"] and marked["metadata"]["deletionGracePeriodSeconds"] == 0
    assert marked["metadata"].get("generation") == (2 if collection == api.gadgets else None)
    assert api.delete(path) == marked
    again = api.body(collection, {"name": made["metadata"]["name"]})
    assert api.refusal("POST", collection, again, saying="object is being deleted") == (409, "AlreadyExists")
    more = {"metadata": {"finalizers": [HOLD, OTHER]}}
    assert api.refusal("PATCH", path, more, MERGE, saying="no new finalizers") == (422, "Invalid")
    released = api.patch(path, [{"op": "remove", "path": "/metadata/finalizers/0"}], JSON_PATCH)
    assert released["metadata"]["deletionTimestamp"] and not released["metadata"].get("finalizers")
    assert not api.exists(path)
    events = api.changes_since(collection, made)
    assert next(events) == ("MODIFIED", marked)
    kind, last = next(events)
    assert (kind, last["metadata"]["finalizers"]) == ("DELETED", [HOLD])
    assert int(version(last)) > int(version(marked))


def test_a_pod_on_a_node_stays_for_its_grace_period(api):
    path, made = api.create(api.pods, spec=pod_spec(nodeName=NODE))
    marks = [api.delete(path, **options)["metadata"] for options in ({}, {}, {"gracePeriodSeconds": 20})]
    assert [mark["deletionGracePeriodSeconds"] for mark in marks] == [30, 30, 20]
    ends = [datetime.fromisoformat(mark["deletionTimestamp"]) for mark in marks]
    assert (ends[0] - ends[2]).total_seconds() == 10
    assert (ends[0] - datetime.fromisoformat(made["metadata"]["creationTimestamp"])).total_seconds() >= 30
    assert api.delete(path, gracePeriodSeconds=0)["kind"] == "Pod"
    events = api.changes_since(api.pods, made)
    seen = [(kind, pod["metadata"]["deletionGracePeriodSeconds"]) for kind, pod in (next(events) for _ in range(4))]
    assert seen == [("MODIFIED", 30), ("MODIFIED", 20), ("MODIFIED", 0), ("DELETED", 0)]


def test_a_pod_that_does_not_run_is_deleted_at_once(api):
    unscheduled, _ = api.create(api.pods, spec=pod_spec(schedulerName="none"))
    finished, _ = api.create(api.pods, spec=pod_spec(nodeName=NODE))
    api.patch(f"{finished}/status", {"status": {"phase": "Succeeded"}})
    for path in unscheduled, finished:
        api.delete(path)
        assert not api.exists(path)


def test_an_object_that_enters_or_leaves_the_selection_is_added_or_deleted(api, collection):
    mine = unique("watched")
    path, made = api.create(collection, {"labels": {mine: "in"}})
    # With no version to start from, it begins with what exists. The rest arrives while it is open.
    events = api.watch(collection, "", labelSelector=f"{mine}=in")
    assert next(events) == ("ADDED", made)
    left = api.patch(path, {"metadata": {"labels": {mine: "out"}}})
    kind, last = next(events)
    assert (kind, last["metadata"]["labels"], version(last)) == ("DELETED", {mine: "in"}, version(left))
    api.patch(path, {"metadata": {"labels": {mine: "still-out"}}})
    entered = api.patch(path, {"metadata": {"labels": {mine: "in"}}})
    assert next(events) == ("ADDED", entered)
    api.delete(path)
    assert next(events)[0] == "DELETED"


def test_a_watch_ends_on_time_with_a_bookmark(api):
    mine = unique("watched")
    _, made = api.create(api.maps, {"labels": {mine: ""}})

    def bookmarks_past_an_unselected_change():
        events = api.watch(api.maps, "", labelSelector=mine, allowWatchBookmarks="true", timeoutSeconds=3)
        assert next(events) == ("ADDED", made)
        _, unselected = api.create(api.maps)
        return [(kind, it["kind"]) for kind, it in events if int(version(it)) >= int(version(unselected))]

    # The real server sends one two seconds before the end if it can, but does not promise to.
    assert set(until(bookmarks_past_an_unselected_change, "a bookmark")) == {("BOOKMARK", "ConfigMap")}


def test_a_watch_from_a_forgotten_version_is_gone(api):
    ((kind, status),) = api.watch(api.gadgets, "1")
    assert (kind, status["code"], status["reason"]) == ("ERROR", 410, "Expired")


def test_a_custom_kind_is_served_only_while_it_is_defined(api):
    things = api.path("things", api.group)
    assert api.send("GET", things) == (404, "404 page not found\n")
    definition = api.define("Thing")
    try:
        conditions = api.get(definition)["status"]["conditions"]
        assert ("Established", "True") in [(condition["type"], condition["status"]) for condition in conditions]
        _, made = api.create(things)
        events = api.watch(things, "")
        assert next(events) == ("ADDED", made)
    finally:
        api.delete(definition)
    assert [kind for kind, _ in events] == ["DELETED"]
    until(lambda: not api.exists(definition) and not api.exists(things), "the kind to go", pause=0.05)


def test_a_schema_prunes_unknown_fields_and_nulls_and_fills_in_defaults(api):
    kept = {"note": None, "free": {"any": {"thing": None}}, "granular": {}}
    spec = {**kept, "text": None, "unknown": 1, "atomic": {"a": None}, "ports": [{"port": 1, "unknown": 1}]}
    path, made = api.create(api.gadgets, spec=spec, unknown=1)
    assert made["spec"] == {**kept, "atomic": {}, "ports": [{"port": 1, "protocol": "TCP"}]}
    assert "unknown" not in made
    changes = {"spec": {"ports": [{"port": 2, "protocol": None}], "unknown": 1}}
    assert api.patch(path, changes)["spec"] == made["spec"] | {"ports": [{"port": 2, "protocol": "TCP"}]}


@pytest.mark.parametrize(
    ("spec", "error"),
    [
        ({"text": 1}, "spec.text: Invalid value"),
        ({"size": "1"}, "spec.size: Invalid value"),
        ({"size": 1.5}, "spec.size: Invalid value"),
        ({"size": 0}, "spec.size: Invalid value"),
        ({"size": 10}, "spec.size: Invalid value"),
        ({"short": "long"}, "spec.short: "),
        ({"until": "tomorrow"}, "spec.until: Invalid value"),
        ({"mode": "peer"}, "spec.mode: Unsupported value"),
        ({"granular": {"a": 1}}, "spec.granular.a: Invalid value"),
        ({"ports": [{}]}, "spec.ports[0].port: Required value"),
        ({"ports": [None]}, "spec.ports[0]: Invalid value"),
    ],
)
def test_a_schema_refuses_what_does_not_fit(api, spec, error):
    assert api.refusal("POST", api.gadgets, api.body(api.gadgets, spec=spec), saying=error) == (422, "Invalid")
    path, _ = api.create(api.gadgets, spec={"size": 9, "short": "abc", "until": "2030-01-01T00:00:00.5Z"})
    assert api.refusal("PATCH", path, {"spec": spec}, MERGE, saying=error) == (422, "Invalid")


def test_dependents_are_deleted_with_their_last_owner(api):
    (first_path, first), (second_path, second) = api.create(api.maps), api.create(api.maps)
    child, made = api.create(api.maps, {"ownerReferences": [owner(first), owner(second)]})
    grandchild, _ = api.create(api.maps, {"ownerReferences": [owner(made)], "finalizers": [HOLD]})
    api.delete(first_path)
    until(lambda: api.get(child)["metadata"]["ownerReferences"] == [owner(second)], "one owner to go", pause=0.05)
    api.delete(second_path)
    until(lambda: "deletionTimestamp" in api.get(grandchild)["metadata"], "the deletion to spread", pause=0.05)
    assert not api.exists(child)


def test_an_object_whose_owner_has_been_replaced_is_deleted(api):
    path, replaced = api.create(api.maps)
    api.delete(path)
    api.create(api.maps, {"name": replaced["metadata"]["name"]})
    dependent, _ = api.create(api.maps, {"ownerReferences": [owner(replaced)]})
    until(lambda: not api.exists(dependent), "the dependent to go", pause=0.05)


def test_a_deleted_namespace_loses_its_pods_and_then_the_rest_before_it_goes(api):
    name = unique("contract")
    namespace, made = api.create_namespace(name)
    assert (made["metadata"]["labels"], made["status"]) == ({"kubernetes.io/metadata.name": name}, {"phase": "Active"})
    maps = f"{namespace}/configmaps"
    spec = pod_spec(schedulerName="none", terminationGracePeriodSeconds=0)
    pod, _ = api.create(f"{namespace}/pods", {"finalizers": [HOLD]}, spec=spec)
    other, _ = api.create(maps)
    try:
        assert api.delete(namespace)["status"]["phase"] == "Terminating"
        until(lambda: "deletionTimestamp" in api.get(pod)["metadata"], "the pod to be deleted", pause=0.05)
        assert api.exists(other) and api.exists(namespace)
        assert api.refusal("POST", maps, api.body(maps), saying="because it is being terminated") == (403, "Forbidden")
    finally:
        api.patch(pod, {"metadata": {"finalizers": None}})
    until(lambda: not api.exists(namespace), "the namespace to go", pause=0.05)
    assert not api.exists(other)


def test_a_service_gets_a_cluster_ip_and_the_usual_defaults(api):
    path, made = api.create(api.services, spec={"ports": [{"port": 80}]})
    address = made["spec"]["clusterIP"]
    assert ip_address(address) in ip_network("10.96.0.0/17")
    assert made["spec"] == {
        "type": "ClusterIP",
        "clusterIP": address,
        "clusterIPs": [address],
        "ipFamilies": ["IPv4"],
        "ipFamilyPolicy": "SingleStack",
        "internalTrafficPolicy": "Cluster",
        "sessionAffinity": "None",
        "ports": [{"port": 80, "protocol": "TCP", "targetPort": 80}],
    }
    assert made["status"] == {"loadBalancer": {}}
    assert "generation" not in made["metadata"]
    for unusable in address, "192.0.2.1":
        wanted = api.body(api.services, spec={"clusterIP": unusable, "ports": [{"port": 80}]})
        assert api.refusal("POST", api.services, wanted, saying="failed to allocate") == (422, "Invalid")
    assert api.refusal("PATCH", path, {"spec": {"clusterIP": "10.96.0.99"}}, MERGE) == (422, "Invalid")
    spec = api.patch(path, {"spec": {"ipFamilyPolicy": "PreferDualStack", "sessionAffinity": "ClientIP"}})["spec"]
    assert (spec["ipFamilies"], spec["clusterIPs"][0]) == (["IPv4", "IPv6"], address)
    assert ip_address(spec["clusterIPs"][1]) in ip_network("fd00:96::/112")
    assert spec["sessionAffinityConfig"] == {"clientIP": {"timeoutSeconds": 10800}}
    assert api.patch(path, {"spec": {"ipFamilyPolicy": "SingleStack"}})["spec"]["clusterIPs"] == [address]


def test_ipv6_headless_and_external_name_services(api):
    def spec(**given):
        return api.create(api.services, spec={"ports": [{"port": 80}], **given})[1]["spec"]

    assert spec(ipFamilies=["IPv6", "IPv4"], ipFamilyPolicy="RequireDualStack")["clusterIP"].startswith("fd00:96:")
    (address,) = spec(ipFamilies=["IPv6"])["clusterIPs"]
    assert ip_address(address) in ip_network("fd00:96::/112")
    headless = spec(clusterIP="None", selector={"app": "web"})
    assert (headless["clusterIPs"], headless["ipFamilies"]) == (["None"], ["IPv4"])
    assert spec(clusterIP="None")["ipFamilies"] == ["IPv4", "IPv6"]
    assert not {"clusterIP", "ipFamilies"} & set(spec(type="ExternalName", externalName="example.com"))


def test_a_load_balancer_service_has_node_ports_and_a_status_until_its_type_changes(api):
    ports = [{"name": "a", "port": 80}, {"name": "b", "port": 81}]
    path, made = api.create(api.services, spec={"type": "LoadBalancer", "loadBalancerClass": OTHER, "ports": ports})
    assert (made["spec"]["externalTrafficPolicy"], made["spec"]["allocateLoadBalancerNodePorts"]) == ("Cluster", True)
    spec = api.patch(path, {"spec": {"externalTrafficPolicy": "Local", "ports": ports}})["spec"]
    assert spec["ports"] == made["spec"]["ports"]
    numbers = {spec["healthCheckNodePort"], *(port["nodePort"] for port in spec["ports"])}
    assert len(numbers) == 3 and numbers <= set(range(30000, 32768))
    taken = api.body(api.services, spec={"type": "NodePort", "ports": spec["ports"]})
    assert api.refusal("POST", api.services, taken, saying="already allocated") == (422, "Invalid")

    status = {"status": {"loadBalancer": {"ingress": [{"ip": "203.0.113.9"}]}}}
    written = api.patch(f"{path}/status", status)["status"]
    assert written == {"loadBalancer": {"ingress": [{"ip": "203.0.113.9", "ipMode": "VIP"}]}}
    plain = api.patch(path, {"spec": {"type": "ClusterIP"}})
    assert plain["status"] == {"loadBalancer": {}}
    assert not {"externalTrafficPolicy", "healthCheckNodePort", "allocateLoadBalancerNodePorts"} & set(plain["spec"])
    assert not any("nodePort" in port for port in plain["spec"]["ports"])
    assert api.refusal("PATCH", f"{path}/status", status, MERGE) == (422, "Invalid")


def test_the_defaults_of_a_pod(api):
    path, made = api.create(api.pods, spec=pod_spec(nodeName=NODE), status={"phase": "Running"})
    assert made["spec"]["containers"][0]["ports"] == [{"containerPort": 80, "hostPort": 80, "protocol": "TCP"}]
    assert (made["spec"]["restartPolicy"], made["status"]["phase"]) == ("Always", "Pending")
    status = api.patch(f"{path}/status", {"status": {"podIPs": [{"ip": "10.0.0.1"}]}})["status"]
    assert status["podIP"] == "10.0.0.1"
    status = api.patch(f"{path}/status", {"status": {"podIP": "10.0.0.2"}})["status"]
    assert status["podIPs"] == [{"ip": "10.0.0.2"}]


def test_the_defaults_and_the_generation_of_a_network_policy(api):
    policies = api.path("networkpolicies", "networking.k8s.io")
    path, made = api.create(policies, spec={"ingress": [], "egress": [{"to": [], "ports": [{"port": 53}]}]})
    egress = [{"ports": [{"port": 53, "protocol": "TCP"}]}]
    assert made["spec"] == {"podSelector": {}, "policyTypes": ["Ingress", "Egress"], "egress": egress}
    assert api.patch(path, {"metadata": {"labels": {"a": "1"}}})["metadata"]["generation"] == 1
    assert api.patch(path, {"spec": {"ingress": [{}]}})["metadata"]["generation"] == 2


def test_the_defaults_of_other_kinds(api):
    slices = api.path("endpointslices", "discovery.k8s.io")
    path, empty = api.create(slices, addressType="IPv4", endpoints=[])
    assert (empty["endpoints"], empty["ports"]) == (None, None)
    filled = api.patch(path, {"endpoints": [{"addresses": ["10.0.0.1"]}], "ports": [{"port": 80}]})
    assert filled["endpoints"] == [{"addresses": ["10.0.0.1"], "conditions": {}}]
    assert filled["ports"] == [{"name": "", "port": 80, "protocol": "TCP"}]
    _, secret = api.create(api.path("secrets"), stringData={"key": "text"})
    assert (secret["type"], secret["data"]) == ("Opaque", {"key": "dGV4dA=="})
    backend = {"service": {"name": "web", "port": {"number": 80}}}
    _, ingress = api.create(api.path("ingresses", "networking.k8s.io"), spec={"defaultBackend": backend})
    assert ingress["status"] == {"loadBalancer": {}}


def test_an_event_must_be_in_the_namespace_of_its_object(api):
    events = api.path("events")
    about = {"kind": "Pod", "namespace": api.namespace, "name": unique("pod")}
    _, made = api.create(events, involvedObject=about, type="Warning", reason="Tested")
    selector = f"type=Warning,involvedObject.name={about['name']}"
    assert api.names(events, fieldSelector=selector) == [made["metadata"]["name"]]
    misplaced = api.body(events, involvedObject={"kind": "Node", "name": NODE})
    assert api.refusal("POST", events, misplaced) == (422, "Invalid")


def test_a_token_names_its_account_its_end_and_the_object_that_it_is_bound_to(api):
    account, made = api.create(api.path("serviceaccounts"))
    secret = owner(api.create(api.path("secrets"))[1])
    request = {"spec": {"expirationSeconds": 900, "boundObjectRef": secret}}
    payload = api.expect(201, "POST", f"{account}/token", request)["status"]["token"].split(".")[1]
    claims = json.loads(base64.urlsafe_b64decode(payload + "=="))
    assert claims["sub"] == f"system:serviceaccount:{api.namespace}:{made['metadata']['name']}"
    assert claims["exp"] - claims["iat"] == 900
    assert claims["kubernetes.io"]["secret"] == {"name": secret["name"], "uid": secret["uid"]}
    replaced = {"spec": {"boundObjectRef": secret | {"uid": str(uuid.uuid4())}}}
    assert api.refusal("POST", f"{account}/token", replaced) == (409, "Conflict")
    assert api.refusal("POST", f"{account}/token", {"spec": {"expirationSeconds": 599}}) == (422, "Invalid")
    assert api.refusal("POST", f"{account}-missing/token", request) == (404, "NotFound")


def test_an_administrator_may_do_anything_and_a_role_may_have_a_colon_in_its_name(api):
    question = {"spec": {"resourceAttributes": {"verb": "create", "resource": "pods"}}}
    answer = api.expect(201, "POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", question)
    assert answer["status"]["allowed"]
    rules = [{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}]
    path, _ = api.create(api.path("roles", "rbac.authorization.k8s.io"), {"name": "kuryr:reader"}, rules=rules)
    assert api.get(path)["rules"] == rules
