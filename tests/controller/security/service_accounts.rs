//! A node's ServiceAccount may renew its own token for as long as the Node exists.

use crate::harness::*;

const KEY: &str = "kuryr-nodes/node3";
const OWNED_BY_THE_NODE: [&str; 3] = ["serviceaccounts", "roles", "rolebindings"];

struct AccountOfANodeThatJoins;

impl Scenario for AccountOfANodeThatJoins {
    fn arrange() -> World {
        World::start(&[PODS_ONLY])
    }

    fn act(world: &World) {
        let accounts = world.namespace("kuryr-nodes");
        let mark = world.mark();
        accounts.object("ServiceAccount", "node3").create();
        world.add_node("node3");

        // The API server answers 409 only if somebody has changed the account, and the controller waits for that
        // change to arrive. An injected 409 lacks the change, so the test makes one.
        let patches = || world.requests_since(mark, "kubernetes PATCH */serviceaccounts/node3");
        if world.until("the answer to the first patch", || patches().first()?.status) == 409 {
            accounts.patch("serviceaccounts", "node3", json!({"metadata": {"labels": {"changed": "true"}}}));
        }
    }

    fn expect(world: &World) {
        let binding = world.until("the RoleBinding", || world.kube.get("rolebindings", KEY));
        assert_eq!(
            binding["roleRef"],
            json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "node3"})
        );
        assert_eq!(
            binding["subjects"],
            json!([{"kind": "ServiceAccount", "namespace": "kuryr-nodes", "name": "node3"}])
        );
        let own_token = json!({
            "apiGroups": [""], "resources": ["serviceaccounts/token"], "resourceNames": ["node3"], "verbs": ["create"],
        });
        assert_eq!(world.kube.get("roles", KEY).unwrap()["rules"], json!([own_token]));

        let node = world.kube.get("nodes", "node3").unwrap();
        for resource in OWNED_BY_THE_NODE {
            let object = world.kube.get(resource, KEY).unwrap();
            let owners = object["metadata"]["ownerReferences"].items();
            assert_eq!(Vec::from_iter(owners.iter().map(|owner| &owner["uid"])), [node.uid()], "{resource}");
        }
    }

    fn tear_down(world: &World) {
        // The watches report the deletions in any order. If the Role's came first, the controller would try to replace
        // the Role in some runs only, and the matrix needs the same writes in each run.
        world.kube.hold_events("roles");
        world.kube.hold_events("rolebindings");
        world.node("node3").stop();
        world.kube.delete("nodes", "node3");
        world.sleep(1);
        world.kube.release_events("roles");
        world.kube.release_events("rolebindings");
        world.settle();
        for resource in OWNED_BY_THE_NODE {
            assert_eq!(world.kube.get(resource, KEY), None);
        }
    }
}

fault_matrix!(fault_matrix, AccountOfANodeThatJoins);

#[test]
fn an_account_whose_node_does_not_exist_gets_no_right_to_renew_its_token() {
    let world = World::start(&[PODS_ONLY]);
    let accounts = world.namespace("kuryr-nodes");
    accounts.object("ServiceAccount", "node3").create();
    accounts.object("ServiceAccount", "node1").create();

    world.until("the RoleBinding of the node that exists", || accounts.has("rolebindings", "node1"));
    world.settle();
    assert!(!accounts.has("roles", "node3") && !accounts.has("rolebindings", "node3"));
}
