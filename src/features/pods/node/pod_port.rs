//! Follows the port of one pod while its ADD waits.
//!
//! The watch is the fast way. When it has nothing to say we also ask the API server, both because the watch may lag
//! and because the pod may have been deleted meanwhile.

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

/// Most pods have their port by then.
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
    /// Differs from the runtime's for a static pod.
    api_uid: Option<String>,
    /// Only ever this pod's, never a namesake's.
    record: Option<Arc<KuryrPort>>,
    pub api_error: Option<kubernetes::Error>,
    news: BoxStream<'a, News>,
}

impl<'a> PodPort<'a> {
    pub fn follow(context: &'a NodeContext, pod: &'a PodIdentity) -> Self {
        // Without a UID from the runtime, no record can be trusted before the API server has named the pod.
        let first_pause = if pod.uid.is_some() { ASK_AFTER } else { Duration::ZERO };
        let asked = stream::unfold(first_pause, move |pause| async move {
            sleep(pause).await;
            let answer = tokio::try_join!(context.cluster.get(&pod.key), context.cluster.get(&pod.key));
            Some((News::Asked(Box::new(answer)), ASK_EVERY))
        });
        let news = stream::select(context.ports.changes().map(|()| News::Watched), asked).boxed();
        Self { context, pod: pod.clone(), api_uid: None, record: None, api_error: None, news }
    }

    /// Waits until `find` finds something in the pod's record. Fails once the pod is gone.
    pub async fn until<T>(&mut self, find: impl Fn(&Arc<KuryrPort>) -> Option<T>) -> Result<T, Error> {
        loop {
            if let Some(record) = &self.record {
                let unusable = |reason| Code::Datapath.because(format!("The pod's KuryrPort cannot be used: {reason}"));
                record.flaw().map_or(Ok(()), |flaw| Err(unusable(flaw)))?;
                if let Some(found) = find(record) {
                    return Ok(found);
                }
            }
            match self.news.next().await {
                Some(News::Asked(answer)) => match *answer {
                    Ok((pod, record)) => self.take_answer(pod.as_ref(), record)?,
                    Err(error) => self.api_error = Some(error),
                },
                _ => self.consider(self.context.ports.get(&self.pod.key)),
            }
        }
    }

    fn take_answer(&mut self, pod: Option<&Pod>, record: Option<KuryrPort>) -> Result<(), Error> {
        let pod = owner(pod, self.pod.uid.as_deref())
            .map_err(|why| Code::UnknownContainer.because(format!("Pod {} needs no network: {why}", self.pod.key)))?;
        self.pod.uid.get_or_insert_with(|| pod.static_uid().unwrap_or(pod.uid()).into());
        (self.api_uid, self.api_error) = (Some(pod.uid().into()), None);
        self.consider(record.map(Arc::new));
        self.consider(self.context.ports.get(&self.pod.key));
        Ok(())
    }

    fn consider(&mut self, record: Option<Arc<KuryrPort>>) {
        if let Some(record) = record
            && record.spec.pod_node_name == self.context.settings.node_name.value
            && [&self.pod.uid, &self.api_uid].into_iter().flatten().any(|uid| record.is_for_uid(uid))
            && self.record.as_ref().is_none_or(|held| version_of(&**held) <= version_of(&*record))
        {
            self.record = Some(record);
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
