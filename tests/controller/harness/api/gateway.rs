//! Carries each request of a controller to its stand-in, logs it, and applies the fault that a rule has for it.

use std::future::pending;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use axum::body::{Body, to_bytes};
use futures::FutureExt;
use http::{Response, Uri};
use kuryr::runtime::Handler;
use regex::Regex;
use stand_ins::kubernetes::Kubernetes;
use stand_ins::openstack::OpenStack;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::{Fault, Request, Rule, replies};

pub const KUBERNETES_URL: &str = "https://kubernetes.test";
pub const OPENSTACK_URL: &str = "https://openstack.test";

/// Without latency no two requests would overlap, and a controller that retried at once would stop the clock.
const KUBERNETES_LATENCY: Duration = Duration::from_millis(5);
const OPENSTACK_LATENCY: Duration = Duration::from_millis(50);

const ENDPOINTS: [(&str, &str); 4] =
    [("neutron", "/network"), ("octavia", "/load-balancer"), ("keystone", "/identity"), ("barbican", "/key-manager")];

type HttpRequest = http::Request<Body>;
type Answer = io::Result<Response<Body>>;

pub struct Gateway {
    pub kube: Kubernetes,
    pub cloud: OpenStack,
    /// When the world was made.
    pub epoch: Instant,
    /// Wakes the test when something has happened that its condition may wait for.
    pub activity: Notify,
    /// Wakes the nodes, which cannot watch Neutron.
    pub ports_changed: Notify,
    requests: Mutex<Vec<Request>>,
    rules: Mutex<Vec<Rule>>,
    last_write: Mutex<Duration>,
}

/// One run of one controller.
#[derive(Clone)]
pub struct Client {
    pub controller: usize,
    pub killed: CancellationToken,
}

/// One request on its way.
#[derive(Clone)]
struct Call {
    gateway: Arc<Gateway>,
    /// Its place in the log.
    index: usize,
    is_for_kubernetes: bool,
}

impl Gateway {
    pub fn new(kube: Kubernetes, cloud: OpenStack) -> Arc<Self> {
        Arc::new(Self {
            kube,
            cloud,
            epoch: Instant::now(),
            activity: Notify::new(),
            ports_changed: Notify::new(),
            requests: Mutex::default(),
            rules: Mutex::default(),
            last_write: Mutex::default(),
        })
    }

    pub fn handler(self: &Arc<Self>, client: Client) -> Handler {
        let gateway = self.clone();
        Arc::new(move |request| gateway.clone().send(client.clone(), request).boxed())
    }

    pub fn requests(&self) -> MutexGuard<'_, Vec<Request>> {
        self.requests.lock().unwrap()
    }

    pub fn rules(&self) -> MutexGuard<'_, Vec<Rule>> {
        self.rules.lock().unwrap()
    }

    pub fn rules_that_never_fired(&self) -> Vec<String> {
        self.rules().iter().filter(|rule| rule.has_failed_to_fire()).map(Rule::describe).collect()
    }

    /// When a write was last sent, took effect or ended.
    pub fn last_write(&self) -> Duration {
        *self.last_write.lock().unwrap()
    }

    async fn send(self: Arc<Self>, client: Client, request: HttpRequest) -> Answer {
        let (head, body) = request.into_parts();
        let body = to_bytes(body, usize::MAX).await.unwrap();
        if client.killed.is_cancelled() {
            return pending().await;
        }
        let (service, path) = locate(&head.uri)?;
        let mut entry = Request {
            controller: client.controller,
            service,
            method: head.method.to_string(),
            path: path.into(),
            line: format!("{service} {} {path}{}", head.method, decoded_query(&head.uri)),
            body: serde_json::from_slice(&body).unwrap_or_default(),
            sent: self.epoch.elapsed(),
            ended: None,
            status: None,
            fault: None,
        };
        let fault = self.rules().iter().find_map(|rule| rule.fire(&entry));
        entry.fault = fault.as_ref().map(|fault| format!("{fault:?}"));
        let index = self.requests().len();
        self.requests().push(entry);
        let call = Call { gateway: self, index, is_for_kubernetes: service == "kubernetes" };
        call.update(|_| ());

        // A request that has been sent takes effect even if its sender gives up or dies, so it gets a task of its own.
        let request = HttpRequest::from_parts(head, body.into());
        let serving = tokio::spawn(async move {
            let answer = match fault {
                Some(fault) => call.misbehave(fault, request, &client).boxed().await,
                None => Ok(call.pass_on(request).await),
            };
            call.update(|entry| entry.ended = Some(call.gateway.epoch.elapsed()));
            answer
        });
        serving.await.expect("a stand-in has panicked")
    }
}

impl Call {
    async fn pass_on(&self, request: HttpRequest) -> Response<Body> {
        self.travel().await;
        let Gateway { kube, cloud, ports_changed, .. } = &*self.gateway;
        let response = if self.is_for_kubernetes { kube.handle(request).await } else { cloud.handle(request).await };
        self.update(|entry| {
            entry.status = Some(response.status().as_u16());
            if entry.is_write() && (entry.path.starts_with("/v2.0/ports") || entry.path.starts_with("/v2.0/trunks")) {
                ports_changed.notify_one();
            }
        });
        response
    }

    async fn misbehave(&self, fault: Fault, mut request: HttpRequest, client: &Client) -> Answer {
        let entry = self.gateway.requests()[self.index].clone();
        let wait = |seconds| sleep(Duration::from_secs(seconds));
        let broken = || Err(ErrorKind::ConnectionReset.into());
        match fault {
            Fault::Status(status) => self.answer(replies::error(&entry, status)).await,
            Fault::TooManyRequests(seconds) => self.answer(replies::too_many_requests(&entry, seconds)).await,
            Fault::Reply(status, body) => self.answer(replies::reply(status, &body)).await,
            Fault::StallWatch => self.answer(replies::stalled()).await,
            Fault::Refuse => {
                self.travel().await;
                Err(ErrorKind::ConnectionRefused.into())
            }
            Fault::Hang => pending().await,
            Fault::Delay(seconds) => {
                wait(seconds).await;
                Ok(self.pass_on(request).await)
            }
            Fault::DelayReply(seconds) => {
                let response = self.pass_on(request).await;
                wait(seconds).await;
                Ok(response)
            }
            Fault::LoseReply => {
                self.pass_on(request).await;
                broken()
            }
            Fault::SmallPages => {
                let uri = request.uri().to_string();
                *request.uri_mut() = Regex::new("limit=[0-9]+").unwrap().replace(&uri, "limit=1").parse().unwrap();
                Ok(self.pass_on(request).await)
            }
            Fault::CutWatch => Ok(replies::cut(self.pass_on(request).await)),
            Fault::CrashAfter => {
                self.pass_on(request).await;
                client.killed.cancel();
                broken()
            }
        }
    }

    async fn answer(&self, response: Response<Body>) -> Answer {
        self.travel().await;
        self.update(|entry| entry.status = Some(response.status().as_u16()));
        Ok(response)
    }

    async fn travel(&self) {
        sleep(if self.is_for_kubernetes { KUBERNETES_LATENCY } else { OPENSTACK_LATENCY }).await;
    }

    /// Changes the request's entry in the log, and wakes the test.
    fn update(&self, change: impl FnOnce(&mut Request)) {
        let gateway = &self.gateway;
        let entry = &mut gateway.requests()[self.index];
        change(entry);
        if entry.is_write() {
            *gateway.last_write.lock().unwrap() = gateway.epoch.elapsed();
        }
        if !entry.is_routine() {
            gateway.activity.notify_one();
        }
    }
}

/// Returns the service, and the path under its endpoint. Nothing listens at any other address.
fn locate(uri: &Uri) -> io::Result<(&'static str, &str)> {
    let is_at = |url: &str| url.strip_prefix("https://") == uri.host();
    if is_at(KUBERNETES_URL) {
        return Ok(("kubernetes", uri.path()));
    }
    let found = ENDPOINTS.iter().find_map(|(service, endpoint)| Some((*service, uri.path().strip_prefix(endpoint)?)));
    found.filter(|_| is_at(OPENSTACK_URL)).ok_or(ErrorKind::ConnectionRefused.into())
}

fn decoded_query(uri: &Uri) -> String {
    match uri.query() {
        None | Some("") => String::new(),
        Some(query) if !query.contains(['%', '+']) => format!("?{}", query.trim_start_matches('&')),
        Some(_) => {
            let url = reqwest::Url::parse(&uri.to_string()).unwrap();
            format!("?{}", Vec::from_iter(url.query_pairs().map(|(key, value)| format!("{key}={value}"))).join("&"))
        }
    }
}
