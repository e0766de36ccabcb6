//! The calls that we make to Octavia.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::session::{Call, OCTAVIA};
use super::{Error, Session};
use crate::api::Id;
use crate::api::neutron::Collection;
use crate::api::octavia::{
    EarlierTree, HealthMonitor, L7Policy, LoadBalancer, LoadBalancerTree, Pool, ProviderName, Request,
};

const ROOT: &str = "lbaas";
const POOLS_AT_ONCE: usize = 2;

#[derive(Clone)]
pub struct Octavia(Arc<Session>);

impl Octavia {
    pub fn new(session: Arc<Session>) -> Self {
        Self(session)
    }

    pub async fn list<T: Collection>(&self, filters: &[(&str, &str)]) -> Result<Vec<T>, Error> {
        self.0.list(&OCTAVIA, &[ROOT], filters).await
    }

    /// Returns the N of the newest API version 2.N, or `None` if the versions cannot be read.
    pub async fn minor_version(&self) -> Option<u32> {
        let listed = self.0.account().versions(&OCTAVIA).await.ok()?;
        let minor = |version: &Value| version["id"].as_str()?.strip_prefix("v2.")?.parse().ok();
        listed["versions"].as_array()?.iter().filter_map(minor).max()
    }

    /// Returns the project's quota limits, and then the cloud's default limits.
    pub async fn quota_limits(&self, project: &Id) -> Result<[Value; 2], Error> {
        let read = async |target| {
            Ok::<_, Error>(
                self.0.call(&OCTAVIA, Call::get(&[ROOT, "quotas", target], &[])).await?.json::<Value>()?["quota"]
                    .clone(),
            )
        };
        Ok(tokio::try_join!(read(project.as_str()), read("defaults"))?.into())
    }

    pub async fn set_quota_limits(&self, project: &Id, limits: Value) -> Result<(), Error> {
        let path = &[ROOT, "quotas", project.as_str()];
        let body = Some(json!({"quota": limits}));
        self.0.call(&OCTAVIA, Call::write(Method::PUT, path, body)).await.map(drop)
    }

    pub async fn providers(&self) -> Result<Vec<String>, Error> {
        Ok(self.list::<ProviderName>(&[]).await?.into_iter().map(|it| it.name).collect())
    }

    pub async fn load_balancer(&self, id: &Id) -> Result<Option<LoadBalancer>, Error> {
        #[derive(Deserialize)]
        struct One {
            loadbalancer: LoadBalancer,
        }
        match self.0.call(&OCTAVIA, Call::get(&[ROOT, "loadbalancers", id.as_str()], &[])).await {
            // Octavia's 404 names the id. A 404 from a proxy does not show that the load balancer is gone.
            Err(error) if error.is_not_found() && error.to_string().contains(id.as_str()) => Ok(None),
            reply => Ok(Some(reply?.json::<One>()?.loadbalancer)),
        }
    }

    /// Fetches the load balancer's listeners, pools, members and health monitors. Parts of `earlier` that are still
    /// valid are reused, so that the cost of a fetch does not grow with the number of a Service's ports.
    pub async fn fetch_tree(
        &self,
        balancer: LoadBalancer,
        earlier: Option<&EarlierTree>,
    ) -> Result<LoadBalancerTree, Error> {
        let (listeners, pools) = match earlier.and_then(|earlier| earlier.children(&balancer)) {
            Some(children) => children,
            None => {
                let filter = [("load_balancer_id", balancer.id.as_str())];
                tokio::try_join!(self.list(&filter), self.list(&filter))?
            }
        };
        let with_members = async |pool: Pool| {
            let members = match earlier.and_then(|earlier| earlier.members(&pool.id)) {
                Some(members) => members.to_vec(),
                None => self.0.list(&OCTAVIA, &[ROOT, "pools", pool.id.as_str()], &[]).await?,
            };
            let monitor = match &pool.healthmonitor_id {
                Some(id) => {
                    self.list::<HealthMonitor>(&[("id", id)]).await?.into_iter().find(|it| it.id.as_str() == id)
                }
                None => None,
            };
            Ok::<_, Error>(Pool { members, monitor, ..pool })
        };
        let mut tree = LoadBalancerTree { load_balancer: balancer, listeners, pools };
        // If Octavia ignored the filter, we would mistake the listeners and pools of other load balancers for surplus
        // ones of ours.
        tree.listeners.retain(|listener| tree.load_balancer.listeners.iter().any(|own| own.id == listener.id));
        tree.pools.retain(|pool| tree.load_balancer.pools.iter().any(|own| own.id == pool.id));
        // An IngressClass may have hundreds of pools, and other calls should not have to queue behind all of them.
        tree.pools = stream::iter(tree.pools).map(with_members).buffered(POOLS_AT_ONCE).try_collect().await?;
        Ok(tree)
    }

    /// Fetches the L7 policies of the tree's listeners. Reading rules takes one call for each policy, so it is done
    /// only where `needs_rules` returns true.
    pub async fn l7_policies(
        &self,
        tree: &LoadBalancerTree,
        needs_rules: impl Fn(&L7Policy) -> bool,
    ) -> Result<Vec<L7Policy>, Error> {
        let mut all = Vec::new();
        for listener in &tree.listeners {
            let found = self.list::<L7Policy>(&[("listener_id", listener.id.as_str())]).await?;
            all.extend(found.into_iter().filter(|policy| policy.listener_id == listener.id));
        }
        for policy in &mut all {
            policy.rules = match () {
                () if policy.rule_ids.is_empty() => Some(Vec::new()),
                () if needs_rules(policy) => {
                    Some(self.0.list(&OCTAVIA, &[ROOT, "l7policies", policy.id.as_str()], &[]).await?)
                }
                () => None,
            };
        }
        Ok(all)
    }

    /// Sends one write. If that creates a resource, returns its id.
    pub async fn send(&self, Request { method, path, body }: Request<'_>) -> Result<Option<Id>, Error> {
        let deletes_load_balancer = method == Method::DELETE && path.first() == Some(&"loadbalancers");
        let creates = method == Method::POST;
        let query: &[_] = if deletes_load_balancer { &[("cascade", "true")] } else { &[] };
        let reply = self
            .0
            .call(&OCTAVIA, Call { method, path: &[&[ROOT], &path[..]].concat(), query, body, revision: None })
            .await?;
        let id =
            |document: Value| document.as_object()?.values().find_map(|created| created["id"].as_str()?.parse().ok());
        creates
            .then(|| id(reply.json()?).ok_or_else(|| reply.unusable("it names nothing that it has made")))
            .transpose()
    }
}
