//! The controller's state that is kept when it loses the leadership. Each reconciler borrows only the parts that it
//! uses.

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
