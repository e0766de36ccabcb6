//! Deletes ports of ours that no record leads to.
//!
//! A create call that timed out can still succeed, after its retry has. And a record can be removed by force.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tracing::{debug, info};

use super::{PoolKey, Ports, Trouble};
use crate::model::ObjectKey;
use crate::model::kuryr_port::KuryrPort;
use crate::model::mark::{Mark, Owner};
use crate::model::neutron::{POD_DEVICE_OWNER, PortOwnership};
use crate::model::pool::KuryrPortPool;
use crate::plan::ownership::Accounts;
use crate::plan::pod::needs_port;
use crate::runtime::lock;

const TICK: Duration = Duration::from_secs(10);
/// A call of the controller before us may still have been under way at our first look.
const SECOND_FULL_LOOK: Duration = Duration::from_secs(60);
const FULL_LOOK: Duration = Duration::from_secs(600);
const DELETIONS_PER_LOOK: usize = 100;

#[derive(Default)]
pub struct Strays {
    /// The pods and pools for which a port may turn up, and since when. The next full look takes over from there.
    expected: Mutex<HashMap<Owner, Instant>>,
}

impl Strays {
    pub fn expect(&self, owner: Owner) {
        lock(&self.expected).insert(owner, Instant::now());
    }
}

impl Ports<'_> {
    pub(super) async fn collect_strays(&self) -> Infallible {
        let (mut full_look_due, mut interval) = (Instant::now(), SECOND_FULL_LOOK);
        loop {
            let full = Instant::now() >= full_look_due;
            match self.look_for_strays(full).await {
                Ok(()) if full => full_look_due = Instant::now() + std::mem::replace(&mut interval, FULL_LOOK),
                Ok(()) => {}
                Err(trouble) => debug!("The search for stray ports will be repeated. {trouble}"),
            }
            sleep(TICK).await;
        }
    }

    async fn look_for_strays(&self, full: bool) -> Result<(), Trouble> {
        let context = self.context;
        lock(&self.strays.expected).retain(|_, since| since.elapsed() < FULL_LOOK);
        let mut ports: Vec<PortOwnership> = if full {
            context.neutron.list(&[("device_owner", POD_DEVICE_OWNER)]).await?
        } else {
            let owners: Vec<_> = lock(&self.strays.expected).keys().map(|owner| owner.id().to_owned()).collect();
            context.neutron.list_any("device_id", &owners).await?
        };
        self.compare_groups(&ports);
        if !ports.is_empty() {
            let (records, pools) = (context.records.all(), context.pools.all());
            self.keep_strays(&mut ports, records.iter().map(|it| &**it), pools.iter().map(|it| &**it));
        }
        // A pool takes its own in. It alone knows whether one of its calls is still under way.
        ports.retain(|port| {
            let Some(Mark { owner: Owner::Pool(name), .. }) = port.mark() else { return true };
            let Some(pool) = context.pools.get(&ObjectKey::cluster_wide(&name)) else { return true };
            self.pools.doubt(PoolKey::of(&pool));
            false
        });
        // The caches may lag. A record or pool is written before its ports are made, so lists after Neutron's have it.
        if !ports.is_empty() {
            let (records, pools) = tokio::try_join!(context.cluster.list(), context.cluster.list::<KuryrPortPool>())?;
            self.keep_strays(&mut ports, records.iter(), pools.iter());
            ports
                .retain(|port| port.mark().is_some_and(|mark| pools.iter().all(|pool| pool.name() != mark.owner.id())));
        }
        let mut deleted = 0;
        for port in &ports {
            // An active port is plugged into something: a sandbox that is still ending, or a pod of a cloned cluster.
            if port.status == "ACTIVE" || deleted == DELETIONS_PER_LOOK {
                if full && let Some(mark) = port.mark() {
                    self.strays.expect(mark.owner);
                }
                continue;
            }
            context.neutron.delete_port(&port.id).await?;
            info!(port = %port.id, "Deleted port {}, which no pod uses ({})", port.id, port.description);
            deleted += 1;
        }
        Ok(())
    }

    fn keep_strays<'a>(
        &self,
        ports: &mut Vec<PortOwnership>,
        records: impl Iterator<Item = &'a KuryrPort>,
        pools: impl Iterator<Item = &'a KuryrPortPool>,
    ) {
        let pods = self.context.pods.all();
        let accounts = Accounts::new(records, pools, pods.iter().filter(|pod| needs_port(pod)).map(|pod| pod.uid()));
        ports.retain(|port| accounts.is_stray(port, &self.context.cluster_id));
    }
}
