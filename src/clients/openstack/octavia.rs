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
use crate::api::octavia::{EarlierTree, L7Policy, LoadBalancer, Pool, ProviderName, Request, Tree};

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

    /// The N of the newest API version 2.N, unless the cloud keeps that to itself.
    pub async fn minor_version(&self) -> Option<u32> {
        let listed = self.0.account().versions(&OCTAVIA).await.ok()?;
        let minor = |version: &Value| version["id"].as_str()?.strip_prefix("v2.")?.parse().ok();
        listed["versions"].as_array()?.iter().filter_map(minor).max()
    }

    /// The project's limits, and those of a project that was given none.
    pub async fn limits(&self, project: &Id) -> Result<[Value; 2], Error> {
        let read = async |whose| {
            Ok::<_, Error>(
                self.0.call(&OCTAVIA, Call::get(&[ROOT, "quotas", whose], &[])).await?.json::<Value>()?["quota"]
                    .clone(),
            )
        };
        Ok(tokio::try_join!(read(project.as_str()), read("defaults"))?.into())
    }

    pub async fn set_limits(&self, project: &Id, limits: Value) -> Result<(), Error> {
        let path = &[ROOT, "quotas", project.as_str()];
        let body = Some(json!({"quota": limits}));
        self.0.call(&OCTAVIA, Call::write(Method::PUT, path, body)).await.map(drop)
    }

    pub async fn providers(&self) -> Result<Vec<String>, Error> {
        Ok(self.list::<ProviderName>(&[]).await?.into_iter().map(|it| it.name).collect())
    }

    pub async fn balancer(&self, id: &Id) -> Result<Option<LoadBalancer>, Error> {
        #[derive(Deserialize)]
        struct One {
            loadbalancer: LoadBalancer,
        }
        match self.0.call(&OCTAVIA, Call::get(&[ROOT, "loadbalancers", id.as_str()], &[])).await {
            // A proxy's 404 says nothing about the balancer.
            Err(error) if error.is_not_found() && error.to_string().contains(id.as_str()) => Ok(None),
            reply => Ok(Some(reply?.json::<One>()?.loadbalancer)),
        }
    }

    /// What `earlier` still has right is not read again, so a look does not cost more with each port of a Service.
    pub async fn tree(&self, balancer: LoadBalancer, earlier: Option<&EarlierTree>) -> Result<Tree, Error> {
        let (listeners, pools) = match earlier.and_then(|earlier| earlier.children(&balancer)) {
            Some(children) => children,
            None => {
                let filter = [("load_balancer_id", balancer.id.as_str())];
                tokio::try_join!(self.list(&filter), self.list(&filter))?
            }
        };
        let fill = async |pool: Pool| {
            let members = match earlier.and_then(|earlier| earlier.members(&pool.id)) {
                Some(members) => members.to_vec(),
                None => self.0.list(&OCTAVIA, &[ROOT, "pools", pool.id.as_str()], &[]).await?,
            };
            Ok::<_, Error>(Pool { members, ..pool })
        };
        let mut tree = Tree { balancer, listeners, pools };
        // Were a filter ignored, we would take other balancers' children for surplus.
        tree.listeners.retain(|listener| tree.balancer.listeners.iter().any(|own| own.id == listener.id));
        tree.pools.retain(|pool| tree.balancer.pools.iter().any(|own| own.id == pool.id));
        // An IngressClass may have hundreds, and the calls of others are not to queue behind them all.
        tree.pools = stream::iter(tree.pools).map(fill).buffered(POOLS_AT_ONCE).try_collect().await?;
        Ok(tree)
    }

    /// Those of the tree's listeners. Their rules take a call each, and so are read only where `needs_rules`.
    pub async fn policies(&self, tree: &Tree, needs_rules: impl Fn(&L7Policy) -> bool) -> Result<Vec<L7Policy>, Error> {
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

    /// Returns the id of what it has created.
    pub async fn send(&self, Request { method, path, body }: Request<'_>) -> Result<Option<Id>, Error> {
        let is_whole_balancer = method == Method::DELETE && path.first() == Some(&"loadbalancers");
        let (creates, query): (_, &[_]) =
            (method == Method::POST, if is_whole_balancer { &[("cascade", "true")] } else { &[] });
        let reply = self
            .0
            .call(&OCTAVIA, Call { method, path: &[&[ROOT], &path[..]].concat(), query, body, revision: None })
            .await?;
        let id = |whole: Value| whole.as_object()?.values().find_map(|made| made["id"].as_str()?.parse().ok());
        creates
            .then(|| id(reply.json()?).ok_or_else(|| reply.unusable("it names nothing that it has made")))
            .transpose()
    }
}
