//! Gives each Node a ServiceAccount that ends with it, and lets that account and the node's kubelet request its tokens.
//!
//! An account whose Node does not exist gets no such right, so a machine that has left the cluster cannot keep renewing.

use std::convert::Infallible;
use std::time::Duration;

use futures::{StreamExt, stream};
use kube::runtime::watcher;
use tokio::time::sleep;
use tracing::info;

use crate::api::kuryr_node::Node;
use crate::clients::kubernetes::accounts::{Owner, Role, RoleBinding, ServiceAccount};
use crate::clients::kubernetes::{Cache, Error, accounts};
use crate::runtime::{Backoff, Health};
use crate::shared::context::Context;

/// The shortest time between two passes. It is needed because the Nodes of a large cluster change all the time.
const MIN_PASS_INTERVAL: Duration = Duration::from_secs(1);

struct AccountReconciler<'a> {
    context: &'a Context,
    accounts: Cache<ServiceAccount>,
    roles: Cache<Role>,
    bindings: Cache<RoleBinding>,
}

pub async fn run_background_tasks(context: &Context) -> Infallible {
    let reconciler = AccountReconciler {
        context,
        accounts: Cache::new("The watch of the nodes' ServiceAccounts"),
        roles: Cache::new("The watch of the nodes' Roles"),
        bindings: Cache::new("The watch of the nodes' RoleBindings"),
    };
    // Failures go to a `Health` of their own, so they are logged but stay out of `/ready`. A node that waits for
    // its account says so itself.
    let log = Health::default();
    let all = watcher::Config::default;
    tokio::select! {
        never = reconciler.accounts.run_watch(&context.clients.kubernetes, all(), &log, |_| ()) => never,
        never = reconciler.roles.run_watch(&context.clients.kubernetes, all(), &log, |_| ()) => never,
        never = reconciler.bindings.run_watch(&context.clients.kubernetes, all(), &log, |_| ()) => never,
        never = reconciler.run(&log) => never,
    }
}

impl AccountReconciler<'_> {
    async fn run(&self, log: &Health) -> Infallible {
        let Self { context, accounts, roles, bindings } = self;
        tokio::join!(accounts.wait_until_synced(), roles.wait_until_synced(), bindings.wait_until_synced());
        let mut changes = stream::select_all([
            context.caches.nodes.changes().boxed(),
            accounts.changes().boxed(),
            roles.changes().boxed(),
            bindings.changes().boxed(),
        ]);
        let mut backoff = Backoff::default();
        loop {
            let (failure, is_done) = self.reconcile_all().await;
            log.note("Setting up the nodes' ServiceAccounts", failure.as_ref());
            if !is_done {
                backoff.sleep().await;
            } else {
                backoff = Backoff::default();
                sleep(MIN_PASS_INTERVAL).await;
                changes.next().await;
            }
        }
    }

    /// Reconciles every node's account, even after one has failed, and returns the first error and whether all are
    /// done. Acting on an outdated cache is no error to report.
    async fn reconcile_all(&self) -> (Option<String>, bool) {
        let mut failure = None;
        let mut is_done = true;
        for node in self.context.caches.nodes.all() {
            let Err(error) = self.reconcile_account(&node).await else { continue };
            is_done = false;
            if !error.is_outdated() {
                failure.get_or_insert(format!("The ServiceAccount of node {} cannot be set up. {error}", node.key()));
            }
        }
        (failure, is_done)
    }

    async fn reconcile_account(&self, node: &Node) -> Result<(), Error> {
        let cluster = &self.context.clients.kubernetes;
        let key = accounts::key_of(&node.key().name);
        let account = self.accounts.get(&key);
        let owner = account.as_ref().map(|account| account.owner(Some(node)));
        let has_its_right = self.roles.get(&key).is_some() && self.bindings.get(&key).is_some();
        if owner == Some(Owner::EarlierNode) || (owner == Some(Owner::ThisNode) && has_its_right) {
            return Ok(());
        }
        // The cache may still show a Node that has been deleted. Kubernetes would at once delete whatever that owned,
        // even the account of a new Node with the same name.
        if cluster.get::<Node>(&node.key()).await?.is_none_or(|present| present.metadata.uid != node.metadata.uid) {
            return Ok(());
        }
        match account {
            None => drop(cluster.create_any(&accounts::service_account(&key.name, Some(node)), false).await?),
            Some(account) if owner == Some(Owner::None) => {
                self.accounts.catch_up_with(&cluster.set_owner(&account, node).await?).await;
                info!("The ServiceAccount {key} now ends with its Node");
            }
            Some(_) => {}
        }
        if self.roles.get(&key).is_none() {
            cluster.create_any(&accounts::role(node), false).await?;
        }
        if self.bindings.get(&key).is_none() {
            cluster.create_any(&accounts::role_binding(node), false).await?;
        }
        Ok(())
    }
}
