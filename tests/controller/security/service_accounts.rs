//! Each Node gets a ServiceAccount, whose tokens that account and the node's kubelet may request while the Node exists.

use crate::harness::*;

const KEY: &str = "kuryr-nodes/node3";
const OWNED_BY_THE_NODE: [&str; 3] = ["serviceaccounts", "roles", "rolebindings"];

struct AccountOfANodeThatJoins;

impl Scenario for AccountOfANodeThatJoins {
    fn arrange() -> World {
        World::start(&[PODS_ONLY])
    }

    fn act(world: &World) {
        world.add_node("node3");
    }

    fn expect(world: &World) {
        let binding = world.until("the RoleBinding", || world.kube.get("rolebindings", KEY));
        assert_eq!(
            binding["roleRef"],
            json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "node3"})
        );
        assert_eq!(
            binding["subjects"],
            json!([
                {"kind": "ServiceAccount", "namespace": "kuryr-nodes", "name": "node3"},
                {"kind": "User", "apiGroup": "rbac.authorization.k8s.io", "name": "system:node:node3"},
            ])
        );
        let own = |resource, verb| json!({"apiGroups": [""], "resources": [resource], "resourceNames": ["node3"], "verbs": [verb]});
        let rules = json!([own("serviceaccounts/token", "create"), own("serviceaccounts", "impersonate")]);
        assert_eq!(world.kube.get("roles", KEY).unwrap()["rules"], rules);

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
fn an_account_that_was_made_by_hand_gets_its_owner_and_its_right_only_once_its_node_exists() {
    let world = World::new(&[PODS_ONLY]);
    let accounts = world.namespace("kuryr-nodes");
    accounts.object("ServiceAccount", "node3").create();
    world.controller().start();

    world.until("the RoleBinding of the node that exists", || accounts.has("rolebindings", "node1"));
    world.settle();
    assert!(!accounts.has("roles", "node3") && !accounts.has("rolebindings", "node3"));

    let uid = accounts.get("serviceaccounts", "node3").uid().to_owned();
    world.add_node("node3");
    world.until("its RoleBinding", || accounts.has("rolebindings", "node3"));
    let account = accounts.get("serviceaccounts", "node3");
    assert_eq!(account.uid(), uid);
    assert_eq!(account["metadata"]["ownerReferences"][0]["uid"], world.kube.get("nodes", "node3").unwrap().uid());
}
