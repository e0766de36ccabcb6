//! The controls that only the stand-in has. All that a real server does too is in `tests/e2e/contracts/`.

use axum::body::{Body, BodyDataStream};
use axum::http::{Request, Response};
use futures::{FutureExt, StreamExt};
use serde_json::{Value, json};

use super::Kubernetes;

const ENDED: &str = "ended";

/// Returns its resource version.
fn create(cluster: &Kubernetes, name: &str) -> String {
    let created = cluster.create(json!({"kind": "ConfigMap", "metadata": {"name": name}}));
    created["metadata"]["resourceVersion"].as_str().unwrap().into()
}

async fn get(cluster: &Kubernetes, query: &str) -> Response<Body> {
    let request = Request::get(format!("/api/v1/configmaps?{query}")).body(Body::empty()).unwrap();
    let cluster = cluster.clone();
    // Spawning it proves that the future is Send.
    tokio::spawn(async move { cluster.handle(request).await }).await.unwrap()
}

async fn watch(cluster: &Kubernetes, version: &str) -> BodyDataStream {
    get(cluster, &format!("watch=true&resourceVersion={version}")).await.into_body().into_data_stream()
}

/// What the watch has to say without waiting.
fn events(watch: &mut BodyDataStream) -> Vec<String> {
    let mut seen = Vec::new();
    while let Some(next) = watch.next().now_or_never() {
        let Some(lines) = next else {
            seen.push(ENDED.into());
            break;
        };
        for event in serde_json::Deserializer::from_slice(&lines.unwrap()).into_iter::<Value>().map(Result::unwrap) {
            let subject = event["object"]["metadata"].get("name").unwrap_or(&event["object"]["code"]);
            seen.push(format!("{} {subject}", event["type"]).replace('"', ""));
        }
    }
    seen
}

#[tokio::test]
async fn compaction_spares_an_open_watch_and_expires_a_resumed_one() {
    let cluster = Kubernetes::new();
    let mut open = watch(&cluster, &create(&cluster, "a")).await;
    let latest = create(&cluster, "b");
    cluster.compact();
    assert_eq!(events(&mut open), ["ADDED b"]);
    assert_eq!(events(&mut watch(&cluster, &latest).await), ["ERROR 410", ENDED]);
    assert_eq!(get(&cluster, &format!("continue={latest}:default/a")).await.status(), 410);
}

#[tokio::test]
async fn held_events_come_in_order_once_they_are_released() {
    let cluster = Kubernetes::new();
    let mut open = watch(&cluster, &create(&cluster, "a")).await;
    create(&cluster, "before");
    cluster.hold_events("configmaps");
    create(&cluster, "held");
    cluster.delete("ConfigMap", "default/a");
    assert_eq!(events(&mut open), ["ADDED before"]);
    assert!(cluster.get("configmaps", "held").is_some());
    cluster.release_events("configmaps");
    assert_eq!(events(&mut open), ["ADDED held", "DELETED a"]);
}

#[tokio::test]
async fn an_ended_watch_sends_what_came_before_its_end_and_can_be_resumed() {
    let cluster = Kubernetes::new();
    let mut open = watch(&cluster, &create(&cluster, "a")).await;
    let last_seen = create(&cluster, "before");
    cluster.end_watches();
    create(&cluster, "after");
    assert_eq!(events(&mut open), ["ADDED before", ENDED]);
    assert_eq!(events(&mut watch(&cluster, &last_seen).await), ["ADDED after"]);
}

#[tokio::test]
async fn a_restore_turns_versions_back_unless_the_revision_is_bumped() {
    let cluster = Kubernetes::new();
    create(&cluster, "kept");
    let backup = cluster.snapshot();
    let last_seen = create(&cluster, "lost");
    let mut open = watch(&cluster, &last_seen).await;
    cluster.restore(&backup);
    assert_eq!(events(&mut open), [ENDED]);
    assert!(cluster.get("configmaps", "kept").is_some() && cluster.get("configmaps", "lost").is_none());
    let mut resumed = watch(&cluster, &last_seen).await;
    assert_eq!(create(&cluster, "missed"), last_seen);
    let last_seen = create(&cluster, "seen");
    assert_eq!(events(&mut resumed), ["ADDED seen"]);

    cluster.restore_with_bumped_revision(&backup);
    assert_eq!(cluster.list("configmaps").len(), 1);
    assert_eq!(events(&mut watch(&cluster, &last_seen).await), ["ERROR 410", ENDED]);
}

#[tokio::test]
async fn a_change_is_noticed_from_the_call_on_and_a_write_without_effect_is_none() {
    let cluster = Kubernetes::new();
    create(&cluster, "a");
    let unchanged = cluster.changed();
    cluster.patch("configmaps", "a", json!({"data": {}}));
    assert!(unchanged.now_or_never().is_none());

    let any = cluster.changed();
    let of_pods = cluster.changed_in(&["pods"]);
    let of_either = cluster.changed_in(&["pods", "configmaps"]);
    create(&cluster, "b");
    assert_eq!([any.now_or_never(), of_pods.now_or_never(), of_either.now_or_never()], [Some(()), None, Some(())]);
}

#[tokio::test]
async fn a_test_can_play_the_scheduler_and_kubelet() {
    let cluster = Kubernetes::new();
    cluster.create(json!({"kind": "Pod", "metadata": {"namespace": "kube-system", "name": "web"}}));
    let key = "kube-system/web";
    cluster.patch("pods", key, json!({"spec": {"nodeName": "node1"}}));
    assert_eq!(cluster.patch_status("pods", key, json!({"phase": "Running"}))["status"]["phase"], "Running");
    cluster.delete("pods", key);
    assert_eq!(cluster.get("pods", key).unwrap()["metadata"]["deletionGracePeriodSeconds"], 30);
    cluster.force_delete("pods", key);
    assert_eq!(cluster.get("pods", key), None);
}
