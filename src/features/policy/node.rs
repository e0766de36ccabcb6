//! The part of policies that runs in the daemon. It writes each KuryrPort's temporary filter into its pod.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep_until};
use tracing::{debug, warn};

use super::plan::nftables::{FILTER_LIFETIME, FILTER_TABLE, filter_table};
use crate::api::attachment::{Attachment, AttachmentKey};
use crate::api::temporary_filter::TemporaryFilter;
use crate::cni;
use crate::datapath::links::Links;
use crate::datapath::netns::on_throwaway_thread;
use crate::datapath::{netfilter, nft};
use crate::shared::node::NodeContext;

const RENEWAL_INTERVAL: Duration = Duration::from_secs(FILTER_LIFETIME.as_secs() / 3);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
const MAX_CONCURRENT_PODS: usize = 4;

/// The last attempt to write or remove a sandbox's filter.
struct Written {
    filter: Option<Box<TemporaryFilter>>,
    repeat_at: Instant,
}

pub async fn run_temporary_filters(context: &NodeContext) -> Infallible {
    let mut changes = context.ports.changes().boxed();
    let mut sandboxes = context.sandbox_added.subscribe();
    context.ports.wait_until_synced().await;
    // An earlier daemon may have left a filter in any pod.
    let unknown = |sandbox: &Attachment| (sandbox.key.clone(), Written { filter: None, repeat_at: Instant::now() });
    let mut written = HashMap::from_iter(context.attachments.all().iter().map(unknown));
    loop {
        if !written.is_empty() || context.ports.all().iter().any(|it| it.spec.temporary_filter.is_some()) {
            written = update_filters(context, written).await;
        }
        let next = written.values().map(|it| it.repeat_at).min();
        tokio::select! {
            _ = changes.next() => {}
            _ = sandboxes.changed() => {}
            () = sleep_until(next.unwrap_or_else(Instant::now)), if next.is_some() => {}
        }
    }
}

/// Takes and returns an entry for each sandbox that may have a filter.
async fn update_filters(
    context: &NodeContext,
    mut before: HashMap<AttachmentKey, Written>,
) -> HashMap<AttachmentKey, Written> {
    let sandboxes = context.attachments.all().into_iter().filter(|it| it.complete && it.further.is_none());
    let updates = sandboxes.map(|attachment| {
        let last = before.remove(&attachment.key);
        async move { Some((attachment.key.clone(), update_filter(context, &attachment, last).await?)) }
    });
    let outcomes: Vec<_> = stream::iter(updates).buffer_unordered(MAX_CONCURRENT_PODS).collect().await;
    outcomes.into_iter().flatten().collect()
}

/// Returns `None` if the sandbox has no filter and needs none.
async fn update_filter(context: &NodeContext, attachment: &Attachment, last: Option<Written>) -> Option<Written> {
    let object = &attachment.pod;
    let filter = context.kuryr_port_of(attachment).and_then(|it| it.spec.temporary_filter.clone());
    if last.as_ref().map_or(filter.is_none(), |last| last.filter == filter && Instant::now() < last.repeat_at) {
        return last;
    }
    let interval = match write(context, attachment, filter.clone()).await {
        Ok(()) if filter.is_none() => return None,
        Ok(()) => RENEWAL_INTERVAL,
        Err(error) if last.is_none() => {
            warn!(%object, "Pod {object} is restricted only when Neutron has changed its security groups. {error}.");
            RETRY_INTERVAL
        }
        Err(error) => {
            debug!(%object, "The temporary filter of pod {object} is not updated yet. {error}");
            RETRY_INTERVAL
        }
    };
    Some(Written { filter, repeat_at: Instant::now() + interval })
}

async fn write(
    context: &NodeContext,
    attachment: &Attachment,
    filter: Option<Box<TemporaryFilter>>,
) -> Result<(), cni::Error> {
    let netns = context.open_netns(&attachment.netns)?;
    let name = attachment.interface().to_owned();
    let work = on_throwaway_thread(async move |thread| {
        thread.enter(&netns)?;
        match filter {
            Some(filter) => {
                let link = Links::open(&thread)?.require(&name).await?;
                nft::replace_table(FILTER_TABLE, &filter_table(&filter, link.index)).await
            }
            None if netfilter::has_table(FILTER_TABLE)? => nft::delete_table(FILTER_TABLE).await,
            None => Ok(()),
        }
    });
    Ok(work.await?)
}
