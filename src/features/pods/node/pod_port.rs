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
const ASK_AFTER: Duration = Duration::from_secs(1);
const ASK_EVERY: Duration = Duration::from_secs(2);

type Answer = Result<(Option<Pod>, Option<KuryrPort>), kubernetes::Error>;

enum News {
    Watched,
    Asked(Box<Answer>),
}

pub struct PodPort<'a> {
    context: &'a NodeContext,
    pod: PodIdentity,
    /// The pod's UID in the API server. For a static pod it differs from the UID that the runtime passes.
    api_uid: Option<String>,
    /// This is always this pod's KuryrPort, never that of another pod with the same name.
    record: Option<Arc<KuryrPort>>,
    pub api_error: Option<kubernetes::Error>,
    news: BoxStream<'a, News>,
}

impl<'a> PodPort<'a> {
    pub fn follow(context: &'a NodeContext, pod: &'a PodIdentity) -> Self {
        // If the runtime passed no UID, no KuryrPort can be trusted until the API server has said which pod has this
        // name.
        let first_pause = if pod.uid.is_some() { ASK_AFTER } else { Duration::ZERO };
        let polls = stream::unfold(first_pause, move |pause| async move {
            sleep(pause).await;
            let fetched = tokio::try_join!(context.cluster.get(&pod.key), context.cluster.get(&pod.key));
            Some((News::Asked(Box::new(fetched)), ASK_EVERY))
        });
        let updates = stream::select(context.ports.changes().map(|()| News::Watched), polls).boxed();
        Self { context, pod: pod.clone(), api_uid: None, record: None, api_error: None, news: updates }
    }

    /// Waits until `find` returns a value for the pod's KuryrPort. Fails if the pod is gone or its KuryrPort is
    /// unusable.
    pub async fn until<T>(&mut self, find: impl Fn(&Arc<KuryrPort>) -> Option<T>) -> Result<T, Error> {
        loop {
            if let Some(kuryr_port) = &self.record {
                let unusable = |reason| Code::Datapath.because(format!("The pod's KuryrPort cannot be used: {reason}"));
                kuryr_port.flaw().map_or(Ok(()), |reason| Err(unusable(reason)))?;
                if let Some(found) = find(kuryr_port) {
                    return Ok(found);
                }
            }
            match self.news.next().await {
                Some(News::Asked(fetched)) => match *fetched {
                    Ok((pod, kuryr_port)) => self.take_answer(pod.as_ref(), kuryr_port)?,
                    Err(error) => self.api_error = Some(error),
                },
                _ => self.consider(self.context.ports.get(&self.pod.key)),
            }
        }
    }

    fn take_answer(&mut self, pod: Option<&Pod>, kuryr_port: Option<KuryrPort>) -> Result<(), Error> {
        let pod = owner(pod, self.pod.uid.as_deref())
            .map_err(|why| Code::UnknownContainer.because(format!("Pod {} needs no network: {why}", self.pod.key)))?;
        self.pod.uid.get_or_insert_with(|| pod.static_uid().unwrap_or(pod.uid()).into());
        self.api_uid = Some(pod.uid().into());
        self.api_error = None;
        self.consider(kuryr_port.map(Arc::new));
        self.consider(self.context.ports.get(&self.pod.key));
        Ok(())
    }

    /// Keeps the KuryrPort if it is for this pod on this node, and is not older than the one already held.
    fn consider(&mut self, kuryr_port: Option<Arc<KuryrPort>>) {
        if let Some(kuryr_port) = kuryr_port
            && kuryr_port.spec.pod_node_name == self.context.settings.node_name.value
            && [&self.pod.uid, &self.api_uid].into_iter().flatten().any(|uid| kuryr_port.is_for_uid(uid))
            && self.record.as_ref().is_none_or(|held| version_of(&**held) <= version_of(&*kuryr_port))
        {
            self.record = Some(kuryr_port);
        }
    }

    pub fn has_record(&self) -> bool {
        self.record.is_some()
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
