//! The code that nested VLAN and nested macvlan share. It finds the VM's interface, and creates a link on top of it in
//! a sandbox.

use rtnetlink::LinkMessageBuilder;

use super::links::{Link, Links};
use super::netns::{Netns, Throwaway, on_throwaway_thread};
use super::{Doing, Error};
use crate::api::Mac;
use crate::api::attachment::Wiring;
use crate::config::Located;

/// The VM's interface.
#[derive(Clone)]
pub struct ParentLink(pub Link);

impl ParentLink {
    /// Finds the interface that `option` names, or else the one with `mac`. That is the MAC address of the VM's port,
    /// and is `None` until the controller has found the port.
    pub async fn find(option: Located<Option<String>>, mac: Option<Mac>) -> Result<Self, Error> {
        on_throwaway_thread(async move |thread| {
            let host = Links::open(&thread)?;
            let config_error = |cause: String, remedy: &str| {
                Error(option.place.problem(cause, remedy).to_string().trim_end_matches('.').into())
            };
            let found = match (&option.value, mac) {
                (Some(name), _) => host.find(name).await?.ok_or_else(|| {
                    config_error(format!("the node has no interface {name}"), "Correct it, or unset it")
                }),
                (None, Some(mac)) => {
                    let is_parent = |link: &Link| link.mac == Some(mac) && !link.is_stacked && !link.is_enslaved;
                    let cause =
                        format!("it is not set, and no interface has {mac}, the MAC address of the node's port");
                    host.all()
                        .await?
                        .into_iter()
                        .find(is_parent)
                        .ok_or_else(|| config_error(cause, "Name the VM's interface"))
                }
                (None, None) => Err(Error(
                    "kuryr-controller has not found the node's port. See `kubectl describe kuryrnode`".into(),
                )),
            };
            found.map(Self)
        })
        .await
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn index(&self) -> u32 {
        self.0.index
    }

    pub fn check_mtu(&self, needed: u32) -> Result<(), Error> {
        match self.0.mtu.filter(|mtu| *mtu < needed) {
            Some(mtu) => Err(Error(format!(
                "The pod's network has the MTU {needed}, and the node's {} only {mtu}. Raise that, or set \
                 [neutron_defaults] network_device_mtu",
                self.name()
            ))),
            None => Ok(()),
        }
    }

    /// Creates the link directly in the sandbox, so that no failure can leave it on the node. The thread stays in the
    /// sandbox's namespace. Returns false if the link conflicts with an existing one, as when its VLAN id is taken.
    pub(super) async fn create_child_link<T>(
        &self,
        thread: &Throwaway,
        link: LinkMessageBuilder<T>,
        (netns, name): (&Netns, &str),
        wiring: &Wiring,
    ) -> Result<bool, Error> {
        self.check_mtu(wiring.mtu)?;
        let host = Links::open(thread)?;
        thread.enter(netns)?;
        if Links::open(thread)?.find(name).await?.is_some() {
            return Err(Error(format!("The pod has an interface named {name} already")));
        }
        // Older kernels check the new name against the node's links, which include an eth0. So the link is created
        // under a temporary name.
        let interim = wiring.port.tap_name();
        let link = link.name(&interim).link(self.0.index).address(wiring.mac.0.into()).mtu(wiring.mtu);
        let creating = format!(
            "create the pod's {name} on {}, which takes the kernel module 8021q, macvlan or ipvlan",
            self.name()
        );
        if !host.add(link.setns_by_fd(netns.raw_fd()).build()).await.doing(creating)? {
            return Ok(false);
        }
        let pod = Links::open(thread)?;
        let renamed = rtnetlink::LinkUnspec::new_with_index(pod.require(&interim).await?.index).name(name);
        pod.change(renamed.build()).await.doing(format!("name the pod's {name}"))
    }
}

/// Returns the sandbox's VLANs, macvlans and ipvlans.
pub async fn links_in(netns: Netns) -> Result<Vec<Link>, Error> {
    on_throwaway_thread(async move |thread| {
        thread.enter(&netns)?;
        Ok(Links::open(&thread)?.all().await?.into_iter().filter(|link| link.is_stacked).collect())
    })
    .await
}

/// Deletes the sandbox's link for this port, whatever the pod has renamed it to. `name` is the one that it was given.
pub async fn delete(netns: Netns, name: String, wiring: Wiring) -> Result<(), Error> {
    on_throwaway_thread(async move |thread| {
        thread.enter(&netns)?;
        let pod = Links::open(&thread)?;
        for link in pod.all().await?.iter().filter(|link| link.is_stacked) {
            // All ipvlans have the same MAC address. One that is down may not have got its addresses yet.
            let is_ours = if link.is_ipvlan {
                let addresses = pod.addresses(link).await.doing("list the pod's addresses")?;
                wiring.addresses.iter().any(|it| addresses.contains(&it.address))
                    || (!link.is_up && (link.name == name || link.name == wiring.port.tap_name()))
            } else {
                link.mac == Some(wiring.mac)
            };
            if is_ours {
                pod.delete(link).await.doing(format!("delete the pod's {}", link.name))?;
            }
        }
        Ok(())
    })
    .await
}
