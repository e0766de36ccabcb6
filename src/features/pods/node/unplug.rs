//! Handles CNI DEL, CHECK and GC. They work from the node's own state, and make no call to the API server.

use super::PodAgent;
use crate::api::attachment::{Attachment, AttachmentKey, Sandbox};
use crate::cni::{Call, Code, Error, Request, result};

impl PodAgent<'_> {
    /// Taking the sandbox's lock cancels an ADD that is still waiting for this sandbox.
    pub async fn del(&self, key: &AttachmentKey) -> Result<(), Error> {
        let _guard = self.context.sandbox_locks.lock(key).await;
        self.context.detach(key).await
    }

    pub async fn check(&self, call: &Call, sandbox: &Sandbox, request: &Request) -> Result<(), Error> {
        let key = &sandbox.key;
        let mut attachments = self.context.attachments.of_sandbox(&sandbox.key);
        if attachments.is_empty() {
            attachments = self.inherited_attachments(request).await;
        }
        if attachments.is_empty() || attachments.iter().any(|attachment| !attachment.complete) {
            return Err(Code::UnknownContainer.because(format!("{key} is not attached")));
        }
        for attachment in attachments {
            let wiring = result::expected(call.previous_result.as_ref(), attachment.wiring)?;
            let netns = self.context.open_netns(&sandbox.netns)?;
            let expected = Attachment { wiring, ..attachment };
            self.context.verify(netns, &expected).await.map_err(|error| Code::Broken.because(error))?;
        }
        Ok(())
    }

    /// Detaches the sandboxes of this CNI network that are not in the runtime's `valid` list. Continues after an error,
    /// and returns the first one.
    pub async fn collect_garbage(&self, network: &str, valid: Option<&[AttachmentKey]>) -> Result<(), Error> {
        let mut outcome = Ok(());
        for Attachment { key, cni_network, .. } in self.context.attachments.all() {
            // The runtime's list may be older than an ADD that is in progress.
            let unlisted =
                valid.is_some_and(|valid| !valid.contains(&key)) && !self.context.sandbox_locks.is_locked(&key);
            if unlisted && cni_network == network {
                outcome = outcome.and(self.del(&key).await);
            }
        }
        outcome.and(self.remove_dead_ports().await)
    }
}
