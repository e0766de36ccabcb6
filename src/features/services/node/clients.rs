//! Keeps the socket hooks' list of clients the same as the node's list of pods.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::time::Duration;

use futures::StreamExt;
use tokio::time::{sleep, timeout};
use tracing::debug;

use super::ServiceAgent;
use crate::api::attachment::{Attachment, AttachmentKey};
use crate::api::kuryr_port::HookBypass;
use crate::datapath::Error;
use crate::datapath::bpf::{Clients, Cookie};
use crate::datapath::netns::Netns;
use crate::runtime::lock;
use crate::shared::node::NodeContext;

/// A CNI ADD adds its pod at once. The updates here only apply changed KuryrPorts and clean up, so they can be slow.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
const MAX_INTERVAL: Duration = Duration::from_secs(60);

/// Makes the hooks serve a new pod. Its attachment must be stored already, so that hooks which are being loaded at this
/// moment find it there.
pub async fn add_pod(context: &NodeContext, netns: &Netns, bypass: Option<HookBypass>) -> Result<(), Error> {
    let Some(mut clients) = Clients::open(&context.mounts()) else { return Ok(()) };
    clients.add_pod(Cookie::of(netns.clone()).await?, bypass)
}

/// The cookie of each sandbox. Reading one takes a thread.
pub(super) type Cookies = HashMap<AttachmentKey, Cookie>;

impl ServiceAgent {
    pub(super) async fn run_client_updates(&self) -> Infallible {
        let mut changes = self.context.ports.changes().boxed();
        loop {
            let _ = timeout(MAX_INTERVAL, changes.next()).await;
            if lock(&self.table).hooks().is_some()
                && let Err(error) = self.update_clients().await
            {
                debug!("The clients of the socket hooks are not updated yet. {error}");
            }
            sleep(MIN_INTERVAL).await;
        }
    }

    pub(super) async fn update_clients(&self) -> Result<(), Error> {
        if self.stand_in.is_none() {
            self.context.ports.wait_until_synced().await;
        }
        let Some(mut clients) = Clients::open(&self.context.mounts()) else { return Ok(()) };
        // This is read before the attachments, so that a pod which is added meanwhile is not taken for one that is
        // gone.
        let before = clients.all();
        let mut present = HashSet::from([clients.add_host()?]);
        let mut cookies = Cookies::new();
        for attachment in self.context.attachments.all().into_iter().filter(|it| it.further.is_none()) {
            let Some(cookie) = self.cookie_of(&attachment).await else { continue };
            match self.context.kuryr_port_of(&attachment) {
                Some(kuryr_port) => clients.add_pod(cookie, kuryr_port.spec.hook_bypass)?,
                // The ADD has added the pod, whose KuryrPort is not written or not in our cache yet.
                None if before.contains(&cookie) || !attachment.complete => {}
                None => clients.add_pod(cookie, attachment.hook_bypass)?,
            }
            present.insert(cookie);
            cookies.insert(attachment.key, cookie);
        }
        *lock(&self.cookies) = cookies;
        let gone = HashSet::from_iter(before.difference(&present).copied());
        gone.iter().try_for_each(|cookie| clients.remove(*cookie))?;
        lock(&self.table).hooks().map_or(Ok(()), |hooks| hooks.prune_affinities(&gone))
    }

    /// Returns `None` if the sandbox is gone.
    async fn cookie_of(&self, attachment: &Attachment) -> Option<Cookie> {
        if let Some(known) = lock(&self.cookies).get(&attachment.key) {
            return Some(*known);
        }
        Cookie::of(self.context.open_netns(&attachment.netns).ok()?).await.ok()
    }
}
