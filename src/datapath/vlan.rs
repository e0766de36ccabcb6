//! Gives a sandbox a trunk's subport, as a VLAN on the VM's interface.

use std::time::Duration;

use rtnetlink::{LinkMessageBuilder, LinkVlan};
use tokio::time::sleep;

use super::Error;
use super::links::Links;
use super::nested::ParentLink;
use super::netns::{Netns, on_throwaway_thread};
use super::sandbox::configure;
use crate::api::attachment::Wiring;
use crate::api::vif::Route;

/// The kernel takes a moment to clean up a deleted namespace, and the VLAN id stays taken until then.
const ATTEMPTS: u32 = 30;
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Returns the routes that were added.
pub async fn attach(
    parent: ParentLink,
    id: u16,
    netns: Netns,
    name: String,
    wiring: Wiring,
) -> Result<Vec<Route>, Error> {
    for _ in 0..ATTEMPTS {
        let parent = parent.clone();
        let netns = netns.clone();
        let name = name.clone();
        let wiring = wiring.clone();
        let attempt = on_throwaway_thread(async move |thread| {
            let vlan = LinkMessageBuilder::<LinkVlan>::new(&name).id(id);
            match parent.create_child_link(&thread, vlan, (&netns, &name), &wiring).await? {
                true => configure(&Links::open(&thread)?, &name, &wiring).await.map(Some),
                false => Ok(None),
            }
        });
        if let Some(routes) = attempt.await? {
            return Ok(routes);
        }
        sleep(RETRY_INTERVAL).await;
    }
    Err(Error(format!(
        "Another link has VLAN {id} of {}. Find it with `ip -d link` and `ip -all \
         netns exec ip -d link`, and delete it",
        parent.name()
    )))
}
