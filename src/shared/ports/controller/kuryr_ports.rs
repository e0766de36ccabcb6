//! Writes the status of a KuryrPort, which tells the node's daemon what to plug.

use std::collections::BTreeMap;

use serde_json::json;

use super::PortBinder;
use super::error::PortError;
use crate::api::kuryr_port::{KuryrPort, KuryrPortStatus};

impl PortBinder<'_> {
    pub async fn write_status(&self, kuryr_port: &KuryrPort, wanted: &KuryrPort) -> Result<KuryrPort, PortError> {
        let status = &wanted.status;
        let names = kuryr_port.status.vifs.iter().chain(status.vifs.iter()).map(|(name, _)| name);
        let vifs = BTreeMap::from_iter(names.map(|name| (name, status.vifs.get(name))));
        let mut changes = json!({"vifs": vifs, "pool": status.pool, "securityGroups": status.security_groups});
        if status.pod_options != kuryr_port.status.pod_options {
            changes["choices"] = json!(status.pod_options);
        }
        let written = self.clients.kubernetes.update(kuryr_port, json!({"status": changes})).await?;
        self.caches.kuryr_ports.catch_up_with(&written).await;
        Ok(written)
    }

    pub async fn clear_vifs(&self, kuryr_port: &KuryrPort) -> Result<(), PortError> {
        let status =
            KuryrPortStatus { pod_options: kuryr_port.status.pod_options.clone(), ..KuryrPortStatus::default() };
        self.write_status(kuryr_port, &KuryrPort { status, ..kuryr_port.clone() }).await.map(drop)
    }
}
