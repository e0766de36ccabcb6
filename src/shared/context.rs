//! What outlasts a controller's time as leader. Each reconciler takes from it the parts that it reads.

use std::sync::Arc;

use tokio::sync::watch;

use super::topology::controller::Topology;
use crate::config::{ControllerSettings, Pools};
use crate::framework::caches::Caches;
use crate::framework::clients::Clients;
use crate::framework::shards::Shards;
use crate::framework::wakeups::Wakeups;

pub struct Context {
    /// The settings as they were at start. A reload changes only `pool_settings` and the clients' credentials.
    pub settings: Arc<ControllerSettings>,
    pub pool_settings: watch::Receiver<Pools>,
    pub clients: Clients,
    pub caches: Caches,
    pub wakeups: Wakeups,
    pub shards: Shards,
    pub topology: Topology,
}
