//! Holds what a reload can change: the credentials for Kubernetes and OpenStack, and the sizes of the pools.

use std::sync::Arc;

use tokio::sync::watch;

use crate::api::pod_network::NeutronDefaults;
use crate::clients::kubernetes::Cluster;
use crate::clients::openstack;
use crate::clients::openstack::Session;
use crate::config::{ControllerSettings, Pods, Pools, Problem};
use crate::runtime::Transport;
use crate::shared::context::Context;
use crate::shared::topology::controller::finder::find_defaults;

pub struct Reloadable {
    pub session: Arc<Session>,
    pub cluster: Cluster,
    pub pools: watch::Sender<Pools>,
    pods: Pods,
    transport: Transport,
}

impl Reloadable {
    pub async fn new(settings: &ControllerSettings, transport: Transport) -> Result<Self, Problem> {
        Ok(Self {
            session: Session::over(transport.clone(), settings.cloud.clone())?,
            cluster: Cluster::over(transport.clone(), &settings.kubernetes).await?,
            pools: watch::Sender::new(settings.pools.clone()),
            pods: settings.pods.clone(),
            transport,
        })
    }

    /// Applies all of the new settings, or none if one fails. `context` is `None` while the controller still waits for
    /// Kubernetes and OpenStack at start-up.
    pub async fn reload(&self, settings: ControllerSettings, context: Option<&Context>) -> Result<(), String> {
        let defaults = context.map(|context| context.topology.defaults());
        let session = self.try_login(&settings, defaults.as_deref()).await.map_err(|error| error.to_string())?;
        let cluster = self.cluster.connect_if_changed(&settings.kubernetes).await.map_err(|error| error.to_string())?;
        if let Some(other) = cluster {
            self.cluster.take_credentials_of(&other).await;
        }
        session.inspect(|other| self.session.take_credentials_of(other));
        self.pools.send_modify(|pools| *pools = Pools { enabled: pools.enabled, ..settings.pools });
        context.inspect(|context| context.wakeups.classes_changed.notify_one());
        Ok(())
    }

    /// Returns a tested session for the new login, or `None` if the login is unchanged. An unchanged login is not
    /// tested, so that the log level can be changed while OpenStack is down.
    async fn try_login(
        &self,
        settings: &ControllerSettings,
        known: Option<&NeutronDefaults>,
    ) -> Result<Option<Arc<Session>>, openstack::Error> {
        let candidate = Session::over(self.transport.clone(), settings.cloud.clone())?;
        if self.session.has_same_credentials(&candidate) {
            return Ok(None);
        }
        let found = find_defaults(&candidate, &self.pods).await?;
        let identity = |defaults: &NeutronDefaults| (defaults.project.clone(), defaults.security_groups.clone());
        if known.is_some_and(|known| identity(known) != identity(&found)) {
            let cause = "the new login leads to another project or cloud";
            return Err(settings.cloud.credentials.place.problem(cause, "If that is meant, restart").into());
        }
        Ok(Some(candidate))
    }
}
