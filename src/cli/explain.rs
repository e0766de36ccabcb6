//! `kuryrctl explain`: fetches the chain of resources that carries a Kubernetes object's traffic. Each feature's
//! `plan/explain.rs` then checks the links of that chain.

use std::sync::Arc;

use futures::future::join_all;

use super::access::{Kubeconfig, controller_settings, warnings};
use super::output::{findings, with_spinner};
use super::probe::Prober;
use super::{Failure, Outcome, check_outcome};
use kube::Resource;

use crate::api::findings::{Finding, HealthResponse};
use crate::api::ingress::{Ingress, IngressClass, with_dedicated};
use crate::api::kuryr_cluster::KuryrCluster;
use crate::api::kuryr_ingress::KuryrIngress;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::kuryr_network_policy::FullKuryrNetworkPolicy;
use crate::api::kuryr_node::{KuryrNode, Node};
use crate::api::kuryr_port::{KuryrPort, NODE_LABEL, node_label};
use crate::api::kuryr_port_pool::KuryrPortPool;
use crate::api::namespace::Namespace;
use crate::api::network_policy::NetworkPolicy;
use crate::api::octavia::LoadBalancerTree;
use crate::api::pod::Pod;
use crate::api::service::{EndpointSlice, Service};
use crate::api::{Id, ObjectKey, is_object_name};
use crate::clients::kubernetes::{Cluster, Object};
use crate::clients::openstack::{Error, Neutron, Octavia, Session};
use crate::config::Sources;
use crate::features::ingress::plan::explain as ingress;
use crate::features::pods::plan::explain as pod;
use crate::features::policy::plan::explain as policy;
use crate::features::pools::plan::port_state::unrecorded_claim;
use crate::features::services::plan::explain as service;
use crate::features::services::plan::external_ips::api_servers;
use crate::shared::plan::explain::FetchResult;

const MAX_NODES_ASKED: usize = 200;

#[derive(clap::Args)]
#[command(after_help = "OpenStack's links need the controller's kuryr.conf. Exit code: 3 if a link is broken.")]
pub struct Explain {
    kind: Kind,
    /// NAME or NAMESPACE/NAME
    #[arg(value_parser = valid_name)]
    name: String,
    #[arg(long, short, default_value = "default", value_parser = valid_name)]
    namespace: String,
    #[command(flatten)]
    sources: Sources,
    #[command(flatten)]
    kubeconfig: Kubeconfig,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    #[value(aliases = ["pods", "po"])]
    Pod,
    #[value(aliases = ["services", "svc"])]
    Service,
    #[value(aliases = ["networkpolicy", "netpol"])]
    Policy,
    #[value(aliases = ["ingresses", "ing"])]
    Ingress,
}

/// Validates a name, because it goes into a URL and a field selector.
fn valid_name(text: &str) -> Result<String, String> {
    text.splitn(2, '/').all(is_object_name).then(|| text.into()).ok_or_else(|| "Kubernetes has no such names".into())
}

impl Explain {
    pub async fn run(&self) -> Outcome {
        let cluster = &self.kubeconfig.connect(&self.sources).await?;
        let key = ObjectKey::parse(&self.name);
        let key = &key.unwrap_or_else(|| ObjectKey { namespace: self.namespace.clone(), name: self.name.clone() });
        let gather = async {
            match self.kind {
                Kind::Pod => self.pod(cluster, &existing(key, cluster.get(key).await?)?).await,
                Kind::Service => self.service(cluster, &existing(key, cluster.get(key).await?)?).await,
                Kind::Ingress => self.ingress(cluster, &existing(key, cluster.get(key).await?)?).await,
                Kind::Policy => self.policy(cluster, &existing(key, cluster.get_by_list(key).await?)?).await,
            }
        };
        let chain = with_spinner("Following the links", gather).await?;
        findings("links", &chain);
        check_outcome(!chain.iter().any(Finding::has_failed))
    }

    async fn in_openstack<T>(&self, fetch: impl AsyncFnOnce(Arc<Session>) -> Result<T, Error>) -> FetchResult<T> {
        let settings = controller_settings(&self.sources).map_err(|why| why.detail)?;
        fetch(Session::new(settings.cloud).map_err(|it| it.to_string())?).await.map_err(|error| error.to_string())
    }

    async fn pod(&self, cluster: &Cluster, pod: &Pod) -> Result<Vec<Finding>, Failure> {
        let key = pod.key();
        let node_key = ObjectKey::cluster_wide(&pod.spec.node_name);
        let (kuryr_port, kuryr_node) =
            tokio::try_join!(cluster.get_by_list::<KuryrPort>(&key), cluster.get_by_list::<KuryrNode>(&node_key))?;
        let own = Vec::from_iter(kuryr_port.iter().flat_map(KuryrPort::readable_vifs).map(|(_, vif)| &vif.port));
        let ids =
            Vec::from_iter(own.iter().copied().chain(kuryr_node.as_ref().and_then(|it| Some(&it.parent()?.port))));
        let with_floating_ip =
            own.first().filter(|_| kuryr_port.as_ref().is_some_and(|it| it.pod_options().floating_ip.is_some()));
        let fetch = async |session| {
            let neutron = Neutron::new(session);
            tokio::try_join!(neutron.list_any("id", &ids), neutron.list_any("port_id", with_floating_ip.as_slice()))
        };
        let fetched = self.in_openstack(fetch).await;
        let floating_ips = fetched.clone().unwrap_or_default().1;
        let ports = fetched.map(|(ports, _)| ports);
        let node = if own.is_empty() { None } else { cluster.get::<Node>(&node_key).await? };
        let mut interfaces = Vec::new();
        for id in own {
            interfaces.push(match &node {
                Some(node) => {
                    Prober::new()?
                        .probe_daemon(node.addresses.first(), kuryr_node.as_ref(), &format!("interface/{id}"))
                        .await
                }
                None => HealthResponse::Unknown("the node is gone".into()),
            });
        }

        let warnings = warnings(cluster, &key.namespace).await;
        let warning = warnings.on(&pod.object_meta());
        // A tenant may explain a pod without having the right to read its namespace.
        let namespace = cluster.get::<Namespace>(&ObjectKey::cluster_wide(&key.namespace)).await;
        let namespace = namespace.ok().flatten().unwrap_or_default();
        // Nor need a tenant have the right to read the pools.
        let pools: Vec<KuryrPortPool> = match kuryr_port.as_ref().is_some_and(|it| it.has_port_for(pod)) {
            true => Vec::new(),
            false => cluster.list_labelled(NODE_LABEL, &node_label(&pod.spec.node_name)).await.unwrap_or_default(),
        };
        let claim = pools.iter().find_map(|pool| unrecorded_claim(pool, pod, kuryr_port.as_ref()));
        let unrecorded_port = claim.map(|claim| claim.port.clone());
        let node = kuryr_node;
        Ok(pod::PodResources {
            pod,
            namespace,
            warning,
            node,
            kuryr_port,
            unrecorded_port,
            ports,
            floating_ips,
            interfaces,
        }
        .findings())
    }

    async fn service(&self, cluster: &Cluster, service: &Service) -> Result<Vec<Finding>, Failure> {
        let key = service.key();
        let mut slices: Vec<EndpointSlice> = cluster.list_where(&key.namespace, "").await?;
        slices.retain(|slice| slice.service_key().as_ref() == Some(&key));
        let load_balancer: Option<KuryrLoadBalancer> = cluster.get_by_list(&key).await?;
        let id = load_balancer.as_ref().and_then(KuryrLoadBalancer::load_balancer_id);
        let tree = self.in_openstack(async |session| tree_of(&Octavia::new(session), id).await).await;
        let mut nodes: Vec<KuryrNode> = cluster.list_if_defined().await?;
        nodes.sort_by(|a, b| a.name().cmp(b.name()));
        let prober = Prober::new()?;
        let path = format!("service/{}", service.uid());
        let ask = async |node: &KuryrNode| {
            let address = node.spec.host.as_ref().and_then(|host| host.addresses.first());
            (node.name().to_owned(), prober.probe_daemon(address, Some(node), &path).await)
        };
        let tables =
            join_all(nodes.iter().filter(|node| node.serves_cluster_ips()).take(MAX_NODES_ASKED).map(ask)).await;
        // A user who may explain a Service need not have the rights for these two lists.
        let kuryr_cluster = cluster.get_by_list::<KuryrCluster>(&KuryrCluster::key()).await.ok().flatten();
        let api_slices: Vec<EndpointSlice> = cluster.list_where("default", "").await.unwrap_or_default();
        let warnings = warnings(cluster, &key.namespace).await;
        Ok(service::ServiceResources {
            service,
            warning: warnings.on(&service.metadata),
            slices,
            kuryr_lb: load_balancer,
            nodes,
            cluster: kuryr_cluster.unwrap_or_default().spec,
            api_servers: api_servers(api_slices.iter()),
            tables: tables.into_iter().collect(),
            tree,
        }
        .findings())
    }

    async fn ingress(&self, cluster: &Cluster, ingress: &Ingress) -> Result<Vec<Finding>, Failure> {
        let namespace = ingress.routing.namespace();
        let classes = with_dedicated(&cluster.list::<IngressClass>().await?, [ingress]);
        let class = classes.iter().filter(|class| ingress.is_in_class(class)).max_by_key(|class| class.is_ours);
        let kuryr_ingresses: Vec<KuryrIngress> = cluster.list_if_defined().await?;
        let kuryr_ingress =
            kuryr_ingresses.into_iter().find(|it| class.is_some_and(|class| it.key().name == class.name()));
        let (services, slices, load_balancers) = tokio::try_join!(
            cluster.list_where::<Service>(namespace, ""),
            cluster.list_where::<EndpointSlice>(namespace, ""),
            cluster.list_where(namespace, ""),
        )?;
        let services = services.into_iter().map(Arc::new).collect();
        let slices = slices.into_iter().map(Arc::new).collect();
        let id = kuryr_ingress.as_ref().and_then(|it| it.status.balancer.as_ref());
        let mut policies = Vec::new();
        let fetch = async |session| {
            let octavia = Octavia::new(session);
            let Some(tree) = tree_of(&octavia, id).await? else { return Ok(None) };
            policies = octavia.l7_policies(&tree, |_| false).await?;
            Ok(Some(tree))
        };
        let tree = self.in_openstack(fetch).await;
        let warnings = warnings(cluster, namespace).await;
        let warning = warnings.on(&ingress.metadata);
        Ok(ingress::IngressResources {
            ingress,
            warning,
            class,
            kuryr_ingress,
            services,
            slices,
            kuryr_lbs: load_balancers,
            tree,
            policies,
        }
        .findings())
    }

    async fn policy(&self, cluster: &Cluster, policy: &NetworkPolicy) -> Result<Vec<Finding>, Failure> {
        let key = policy.key();
        let kuryr_policy: Option<FullKuryrNetworkPolicy> = cluster.get_by_list(&key).await?;
        let (mut pods, mut selected): (Vec<Pod>, Vec<KuryrPort>) =
            tokio::try_join!(cluster.list_where(&key.namespace, ""), cluster.list_where(&key.namespace, ""))?;
        pods.retain(|pod| policy.selector.matches(&pod.labels) && !pod.is_terminating());
        selected.retain(|kuryr_port| pods.iter().any(|pod| kuryr_port.is_for(pod)));
        let groups = Vec::from_iter(kuryr_policy.iter().flat_map(|it| &it.status.groups).map(|group| &group.id));
        let ports = Vec::from_iter(selected.iter().flat_map(KuryrPort::ports));
        let fetch = async |session| {
            let neutron = Neutron::new(session);
            tokio::try_join!(neutron.list_any("id", &groups), neutron.list_any("id", &ports))
        };
        let neutron = self.in_openstack(fetch).await;
        let warnings = warnings(cluster, &key.namespace).await;
        Ok(policy::PolicyResources {
            policy,
            warning: warnings.on(&policy.metadata),
            kuryr_network_policy: kuryr_policy,
            selected,
            neutron,
        }
        .findings())
    }
}

async fn tree_of(octavia: &Octavia, id: Option<&Id>) -> Result<Option<LoadBalancerTree>, Error> {
    let Some(id) = id else { return Ok(None) };
    let Some(balancer) = octavia.load_balancer(id).await? else { return Ok(None) };
    octavia.fetch_tree(balancer, None).await.map(Some)
}

fn existing<K: Object>(key: &ObjectKey, found: Option<K>) -> Result<K, String> {
    found.ok_or_else(|| format!("There is no {} {key}. Write NAMESPACE/NAME for another namespace", K::Kind::kind(&())))
}
