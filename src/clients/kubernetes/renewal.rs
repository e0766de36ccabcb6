//! The loop in which a running service renews its own ServiceAccount token.

use std::convert::Infallible;
use std::time::Duration;

use secrecy::ExposeSecret;
use tokio::time::sleep;
use tracing::info;

use super::token::{Token, Tokens};
use super::{Cluster, Error, token_store};
use crate::runtime::{Backoff, Health, clock};

/// The clock is polled because one long sleep would not count the time for which a VM is paused.
const CHECK_INTERVAL: Duration = Duration::from_secs(30);

impl Cluster {
    pub async fn run_token_renewal(&self) -> Infallible {
        // A failure is logged but does not affect /ready, because the token in use still works.
        let log = Health::default();
        let mut backoff = Backoff::default();
        loop {
            let due = self.connection_info().await.tokens.filter(|tokens| tokens.is_due(clock::now()));
            let failure = match due {
                Some(tokens) => self.renew(&tokens).await.err().map(|cause| {
                    let end = tokens.in_use().expires_at.strftime("%F %R UTC");
                    format!("The Kubernetes token ends on {end}, and cannot be renewed. {cause}")
                }),
                None => None,
            };
            log.note("Renewing the Kubernetes token", failure.as_ref());
            if failure.is_some() {
                backoff.sleep().await;
            } else {
                backoff = Backoff::default();
                sleep(CHECK_INTERVAL).await;
            }
        }
    }

    /// Requests a new token and writes it to a file. The connection reads it from there, so the token in use is always
    /// one that a restart would find.
    async fn renew(&self, tokens: &Tokens) -> Result<(), String> {
        let Token { account, bound_to, .. } = &tokens.configured;
        let issued = self.issue_token(account, tokens.requested_lifetime(), bound_to.as_ref()).await;
        let issued = issued.map_err(|error| match (error, tokens.configured.node()) {
            (Error::Forbidden(_), Some(node)) => format!(
                "kuryr-controller has not given node {node} the right to ask for one yet. Check that the Node exists \
                 and the controller runs, and apply `kuryrctl manifests`."
            ),
            (error, _) => error.to_string(),
        })?;
        let token =
            Token::parse(issued.expose_secret()).ok_or("The API server issued a token that has no expiry time.")?;
        let path = token_store::path_for(&tokens.configured);
        let end = token.expires_at.strftime("%F %R UTC");
        let file = path.display().to_string();
        // An fsync can take seconds on a busy disk, and this thread also renews the Lease.
        let stored = tokio::task::spawn_blocking(move || token_store::write(&path, &token, clock::now())).await;
        stored.unwrap_or_else(|error| Err(error.into())).map_err(|error| {
            format!("{file} cannot be written: {error}. Let the service write there, as StateDirectory= does.")
        })?;
        info!("Renewed the Kubernetes token of {account}; the new one ends on {end}");
        Ok(())
    }
}
