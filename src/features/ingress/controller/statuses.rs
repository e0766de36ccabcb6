//! Writes the address of an IngressClass into the statuses of its Ingresses and Routes, and removes it from those that
//! have left the class.

use std::collections::HashSet;
use std::net::IpAddr;

use serde_json::Value;

use super::Pass;
use crate::api::event::WRITE_FAILED;
use crate::api::ingress::IngressClass;
use crate::clients::kubernetes::{Cache, Object};
use crate::features::ingress::plan::desired::DesiredState;
use crate::features::ingress::plan::status::{cleared_ingress_status, route_status, served_ingress_status};

pub struct Served<'a> {
    pub class: &'a IngressClass,
    pub desired: &'a DesiredState,
    /// The UIDs of the objects whose rules are in place. The statuses of the class's other objects stay as they are.
    pub finished: HashSet<&'a str>,
    pub address: IpAddr,
}

impl Pass<'_> {
    /// `served` is `None` if the class no longer serves anything. `former` is the address that the class had before.
    pub(super) async fn publish_statuses(&self, served: Option<Served<'_>>, former: Option<IpAddr>) {
        let mut others = self.caches.served_classes();
        others.retain(|class| class.name() != self.name);
        for ingress in self.caches.ingresses.all() {
            let other = others.iter().find(|class| ingress.is_in_class(class));
            let status = match served.as_ref().filter(|it| ingress.is_in_class(it.class)) {
                // If several classes are the default, all serve the Ingress, but only the first by name writes its
                // status.
                Some(_) if other.is_some_and(|other| other.name() < self.name) => None,
                Some(it) => {
                    served_ingress_status(&ingress, it.address).filter(|_| it.finished.contains(ingress.routing.uid()))
                }
                // Leave an Ingress of another of our classes alone. That class may share our load balancer, and it
                // writes its own address anyway.
                None => former.filter(|_| other.is_none()).and_then(|former| cleared_ingress_status(&ingress, former)),
            };
            self.write(&self.caches.ingresses, &ingress, status).await;
        }
        let served = served.as_ref().filter(|_| self.settings.ingress.is_main(self.name));
        for route in self
            .caches
            .routes
            .all()
            .iter()
            .filter(|route| served.is_none_or(|it| it.finished.contains(route.routing.uid())))
        {
            self.write(
                &self.caches.routes,
                route,
                route_status(route, self.name, served.map(|it| (it.desired, it.address))),
            )
            .await;
        }
    }

    async fn write<K: Object>(&self, cache: &Cache<K>, object: &K, status: Option<Value>) {
        let Some(status) = status else { return };
        match self.clients.kubernetes.update_status(object, status).await {
            Ok(written) => cache.catch_up_with(&written).await,
            // The object has changed, which triggers another pass.
            Err(error) if error.is_outdated() => {}
            Err(error) => {
                let message = format!("Its status is not written. {error}");
                self.clients.events.warn(object.reference(), WRITE_FAILED, message, None);
            }
        }
    }
}
