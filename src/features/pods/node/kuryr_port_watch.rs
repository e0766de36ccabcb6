//! Watches one pod's KuryrPort while its CNI ADD waits.
//!
//! The daemon's cache usually has the KuryrPort first. If the wait goes on, the API server is polled too, because the
//! cache may lag and the pod may have been deleted meanwhile.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::ObjectReference;
use tokio::time::sleep;

use crate::api::kuryr_port::KuryrPort;
use crate::api::pod::Pod;
use crate::clients::kubernetes;
use crate::clients::kubernetes::version_of;
use crate::cni::{Code, Error, PodIdentity};
use crate::features::pods::plan::sandbox::owner;
use crate::shared::node::NodeContext;

/// Most pods have their port within this time, and so cause no polling.
const FIRST_POLL_DELAY: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_secs(2);

type FetchResult = Result<(Option<Pod>, Option<KuryrPort>), kubernetes::Error>;

enum Update {
    CacheChanged,
    Fetched(Box<FetchResult>),
}

pub struct KuryrPortWatch<'a> {
    context: &'a NodeContext,
    pod: PodIdentity,
    /// The pod's UID in the API server. For a static pod it differs from the UID that the runtime passes.
    api_uid: Option<String>,
    /// This is always this pod's KuryrPort, never that of another pod with the same name.
    kuryr_port: Option<Arc<KuryrPort>>,
    pub api_error: Option<kubernetes::Error>,
    updates: BoxStream<'a, Update>,
}

impl<'a> KuryrPortWatch<'a> {
    pub fn new(context: &'a NodeContext, pod: &'a PodIdentity) -> Self {
        // If the runtime passed no UID, no KuryrPort can be trusted until the API server has said which pod has this
        // name.
        let first_pause = if pod.uid.is_some() { FIRST_POLL_DELAY } else { Duration::ZERO };
        let polls = stream::unfold(first_pause, move |pause| async move {
            sleep(pause).await;
            let fetched = tokio::try_join!(context.cluster.get(&pod.key), context.cluster.get(&pod.key));
            Some((Update::Fetched(Box::new(fetched)), POLL_INTERVAL))
        });
        let updates = stream::select(context.ports.changes().map(|()| Update::CacheChanged), polls).boxed();
        Self { context, pod: pod.clone(), api_uid: None, kuryr_port: None, api_error: None, updates }
    }

    /// Waits until `find` returns a value for the pod's KuryrPort. Fails if the pod is gone or its KuryrPort is
    /// unusable.
    pub async fn until<T>(&mut self, find: impl Fn(&Arc<KuryrPort>) -> Option<T>) -> Result<T, Error> {
        loop {
            if let Some(kuryr_port) = &self.kuryr_port {
                let unusable = |reason| Code::Datapath.because(format!("The pod's KuryrPort cannot be used: {reason}"));
                kuryr_port.unusable_reason().map_or(Ok(()), |reason| Err(unusable(reason)))?;
                if let Some(found) = find(kuryr_port) {
                    return Ok(found);
                }
            }
            match self.updates.next().await {
                Some(Update::Fetched(fetched)) => match *fetched {
                    Ok((pod, kuryr_port)) => self.apply_fetched(pod.as_ref(), kuryr_port)?,
                    Err(error) => self.api_error = Some(error),
                },
                _ => self.keep_if_current(self.context.ports.get(&self.pod.key)),
            }
        }
    }

    fn apply_fetched(&mut self, pod: Option<&Pod>, kuryr_port: Option<KuryrPort>) -> Result<(), Error> {
        let pod = owner(pod, self.pod.uid.as_deref())
            .map_err(|why| Code::UnknownContainer.because(format!("Pod {} needs no network: {why}", self.pod.key)))?;
        self.pod.uid.get_or_insert_with(|| pod.static_uid().unwrap_or(pod.uid()).into());
        self.api_uid = Some(pod.uid().into());
        self.api_error = None;
        self.keep_if_current(kuryr_port.map(Arc::new));
        self.keep_if_current(self.context.ports.get(&self.pod.key));
        Ok(())
    }

    /// Keeps the KuryrPort if it is for this pod on this node, and is not older than the one already held.
    fn keep_if_current(&mut self, kuryr_port: Option<Arc<KuryrPort>>) {
        if let Some(kuryr_port) = kuryr_port
            && kuryr_port.spec.pod_node_name == self.context.settings.node_name.value
            && [&self.pod.uid, &self.api_uid].into_iter().flatten().any(|uid| kuryr_port.is_for_uid(uid))
            && self.kuryr_port.as_ref().is_none_or(|held| version_of(&**held) <= version_of(&*kuryr_port))
        {
            self.kuryr_port = Some(kuryr_port);
        }
    }

    pub fn has_kuryr_port(&self) -> bool {
        self.kuryr_port.is_some()
    }

    pub fn reference(&self) -> ObjectReference {
        ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Pod".into()),
            namespace: Some(self.pod.key.namespace.clone()),
            name: Some(self.pod.key.name.clone()),
            uid: self.api_uid.clone().or_else(|| self.pod.uid.clone()),
            ..ObjectReference::default()
        }
    }
}
