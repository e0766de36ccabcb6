//! Writes the status of a KuryrPort, which tells the node's daemon what to plug.

use std::collections::BTreeMap;

use serde_json::json;

use super::PortBinder;
use super::error::PortError;
use crate::api::kuryr_port::{KuryrPort, KuryrPortStatus};

impl PortBinder<'_> {
    pub async fn write_status(&self, record: &KuryrPort, wanted: &KuryrPort) -> Result<KuryrPort, PortError> {
        let status = &wanted.status;
        let names = record.status.vifs.iter().chain(status.vifs.iter()).map(|(name, _)| name);
        let vifs = BTreeMap::from_iter(names.map(|name| (name, status.vifs.get(name))));
        let mut changes = json!({"vifs": vifs, "pool": status.pool, "securityGroups": status.security_groups});
        if status.choices != record.status.choices {
            changes["choices"] = json!(status.choices);
        }
        let written = self.clients.kubernetes.update(record, json!({"status": changes})).await?;
        self.caches.kuryr_ports.catch_up_with(&written).await;
        Ok(written)
    }

    pub async fn forget_vifs(&self, record: &KuryrPort) -> Result<(), PortError> {
        let status = KuryrPortStatus { choices: record.status.choices.clone(), ..KuryrPortStatus::default() };
        self.write_status(record, &KuryrPort { status, ..record.clone() }).await.map(drop)
    }
}
