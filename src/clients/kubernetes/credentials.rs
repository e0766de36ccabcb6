//! Replaces a running service's Kubernetes credentials at a reload, and exports their expiry as a metric.

use std::convert::Infallible;

use super::connection::ConnectionInfo;
use super::{Cluster, Error};
use crate::api::ObjectKey;
use crate::api::kuryr_node::Node;
use crate::config::{Kubernetes, Problem};
use crate::runtime::{Scrapes, metrics};

impl Cluster {
    pub async fn connection_info(&self) -> ConnectionInfo {
        self.connection.info().await
    }

    /// Returns a client for these settings after checking that it works, or `None` if the credentials are configured as
    /// before.
    pub async fn connect_if_changed(&self, settings: &Kubernetes) -> Result<Option<Self>, Error> {
        let candidate = Self::over(self.connection.transport.clone(), settings).await?;
        let ours = &self.connection;
        let theirs = &candidate.connection;
        if ours.has_same_files(theirs).await {
            return Ok(None);
        } else if ours.address != theirs.address {
            let cause = format!("it has changed from {} to {}", ours.address, theirs.address);
            return Err(Problem::new("The API server's address", cause, "That takes a restart").into());
        }
        candidate.check_credentials().await?;
        Ok(Some(candidate))
    }

    /// Checks the credentials by getting a Node, which both services may do. A 404 also proves that they are accepted.
    pub async fn check_credentials(&self) -> Result<(), Error> {
        self.get::<Node>(&ObjectKey::cluster_wide("kuryr-probe")).await.map(drop)
    }

    pub async fn take_credentials_of(&self, other: &Self) {
        self.connection.take_credentials_of(&other.connection).await;
    }

    pub async fn run_expiry_gauge(&self, scrapes: &Scrapes) -> Infallible {
        let update_gauges = async || {
            let origin = self.connection_info().await;
            let times =
                [(&metrics::CREDENTIALS_EXPIRY, origin.expiry), (&metrics::TOKEN_RENEWAL, origin.next_renewal())];
            for (metric, time) in times {
                match time {
                    Some(time) => drop(metric.of([]).set(time.as_second())),
                    None => metric.clear(),
                }
            }
        };
        scrapes.run_on_each(update_gauges).await
    }
}
