//! Answers on each Service's `healthCheckNodePort`, as kube-proxy does. A load balancer learns from it which nodes have
//! an endpoint of a Service with `externalTrafficPolicy: Local`.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::time::Duration;

use crate::api::Object;
use axum::Router;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use futures::future::select_all;
use futures::{FutureExt, StreamExt, stream};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::time::{Instant, sleep, sleep_until};

use super::ServiceAgent;
use crate::api::ObjectKey;
use crate::runtime::changes;
use crate::runtime::web::{Connections, bind};
use crate::shared::node::kube_proxy::KubeProxy;

const REBIND_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub struct HealthCheck {
    port: u16,
    local_endpoints: usize,
}

fn routes(ObjectKey { namespace, name }: &ObjectKey, local_endpoints: usize) -> Router {
    let status = if local_endpoints > 0 { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    let headers = [
        (CONTENT_TYPE.as_str(), "application/json".to_owned()),
        ("x-load-balancing-endpoint-weight", local_endpoints.to_string()),
    ];
    let service = json!({"namespace": namespace, "name": name});
    let body = json!({"service": service, "localEndpoints": local_endpoints, "serviceProxyHealthy": true});
    Router::new().fallback((status, headers, body.to_string()))
}

impl ServiceAgent {
    pub(super) fn set_health_check(&self, key: &ObjectKey, planned: Option<(u16, usize)>) {
        let new = planned.map(|(port, local_endpoints)| HealthCheck { port, local_endpoints });
        self.health_checks.send_if_modified(|checks| {
            let old = checks.remove(key);
            checks.extend(new.map(|new| (key.clone(), new)));
            old != new
        });
    }

    pub(super) async fn run_health_checks(&self) -> Infallible {
        let mut changes =
            stream::select(changes(self.health_checks.subscribe()), changes(self.context.kube_proxy.subscribe()))
                .boxed();
        let mut listeners = BTreeMap::<u16, TcpListener>::new();
        let mut connections = Connections::default();
        let mut next_attempts = BTreeMap::<u16, Instant>::new();
        loop {
            // kube-proxy gets the first chance at a port. But it does not try again if we had the port when it started,
            // so we keep the ports that we have, and take those that it leaves unanswered.
            let is_alone = self.context.kube_proxy.borrow().is_some_and(|it| it != KubeProxy::Running);
            let checks = self.health_checks.borrow().clone();
            let checks = BTreeMap::from_iter(checks.into_iter().map(|(key, it)| (it.port, (key, it.local_endpoints))));
            listeners.retain(|port, _| checks.contains_key(port));
            for (port, (key, _)) in &checks {
                if listeners.contains_key(port) {
                    continue;
                }
                let now = Instant::now();
                let next_attempt = next_attempts.entry(*port).or_insert(now + REBIND_INTERVAL);
                if is_alone || *next_attempt <= now {
                    *next_attempt = now + REBIND_INTERVAL;
                    match bind(*port).await {
                        Ok(listener) => drop(listeners.insert(*port, listener)),
                        Err(error) if is_alone => self.warn_of_port(key, *port, &error),
                        Err(_) => {}
                    }
                }
            }
            next_attempts.retain(|port, _| checks.contains_key(port) && !listeners.contains_key(port));
            let next_attempt = next_attempts.values().min().copied();
            let accept = async {
                loop {
                    let accepts =
                        listeners.iter().map(|(port, it)| it.accept().map(move |outcome| (port, outcome)).boxed());
                    let ((port, accepted), ..) = select_all(accepts).await;
                    match (accepted, checks.get(port)) {
                        (Ok((stream, _)), Some((key, count))) => connections.answer(stream, &routes(key, *count)).await,
                        _ => sleep(Duration::from_millis(100)).await,
                    }
                }
            };
            tokio::select! {
                _ = changes.next() => {}
                () = sleep_until(next_attempt.unwrap_or_else(Instant::now)), if next_attempt.is_some() => {}
                () = accept, if !listeners.is_empty() => {}
            }
        }
    }

    fn warn_of_port(&self, key: &ObjectKey, port: u16, error: &io::Error) {
        let Some(service) = self.caches.services.get(key) else { return };
        let node = &self.context.settings.node_name.value;
        let message =
            format!("Node {node} cannot listen on healthCheckNodePort {port}: {error}. Stop what uses that port.");
        self.context.events.warn(service.reference(), "HealthCheckPortInUse", message, None);
    }
}
