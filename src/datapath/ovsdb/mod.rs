//! The client for the node's Open vSwitch database. It plugs and unplugs ports, and keeps a copy of the rows that we
//! read.

mod connection;
mod framing;
mod switch;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{sleep, timeout};

use self::connection::Transaction;
pub(crate) use self::framing::Framing;
pub use self::switch::{Interface, Switch};
use super::Error;
use crate::api::plug::SwitchPort;
use crate::api::{Id, Mac};
use crate::config::{Located, OvsdbAddress};
use crate::runtime::Health;

/// The timeout of a transaction, including the wait for an ovsdb-server that is restarting.
const TIMEOUT: Duration = Duration::from_secs(15);
/// The server is local, so trying often costs nothing.
const RECONNECT_INTERVAL: Duration = Duration::from_millis(250);

/// What [`Ovsdb::unplug`] did with a link's row.
#[derive(PartialEq, Eq)]
pub enum UnplugOutcome {
    Absent,
    Foreign,
    Removed,
}

/// The device that Open vSwitch opens for a port.
pub enum Device {
    Link,
    /// A vhost-user socket that Open vSwitch creates in its own directory.
    ServedSocket {
        mtu: u32,
    },
    /// A vhost-user socket that the pod creates.
    SocketAt {
        path: PathBuf,
        mtu: u32,
    },
}

impl Device {
    fn columns(&self) -> Value {
        match self {
            Self::Link => json!({}),
            Self::ServedSocket { mtu } => json!({"type": "dpdkvhostuser", "mtu_request": mtu}),
            Self::SocketAt { path, mtu } => {
                let options = json!(["map", [["vhost-server-path", path.to_string_lossy()]]]);
                json!({"type": "dpdkvhostuserclient", "mtu_request": mtu, "options": options})
            }
        }
    }
}

#[derive(Clone)]
pub struct Ovsdb {
    /// This is `None` while there is no connection.
    switch: watch::Receiver<Option<Switch>>,
    transactions: mpsc::Sender<Transaction>,
}

impl Ovsdb {
    /// Connects in the background, and reconnects whenever the connection is lost. A failure affects health only while
    /// `is_needed` is true.
    pub fn start(addresses: Located<Vec<OvsdbAddress>>, health: Health, is_needed: watch::Receiver<bool>) -> Self {
        const SUBJECT: &str = "Open vSwitch's database";
        let (publisher, switch) = watch::channel(None);
        let (transactions, mut queued) = mpsc::channel(256);
        tokio::spawn(async move {
            while !publisher.is_closed() {
                let cause = match connection::connect(&addresses.value).await {
                    Ok(socket) => {
                        let recovered = async {
                            let _ = publisher.subscribe().wait_for(Option::is_some).await;
                            health.working(SUBJECT);
                            std::future::pending().await
                        };
                        let Err(error) = tokio::select! {
                            ended = connection::serve(socket, &publisher, &mut queued) => ended,
                            never = recovered => never,
                        };
                        publisher.send_replace(None);
                        error.to_string()
                    }
                    Err(failures) => failures,
                };
                let cause = format!("ovsdb-server cannot be used: {cause}");
                let remedy =
                    "Start Open vSwitch, or correct the address. In a VM, give the node a nested pod_vif_driver";
                match *is_needed.borrow() {
                    true => health.failing(SUBJECT, addresses.place.problem(cause, remedy)),
                    false => health.forget(SUBJECT),
                }
                sleep(RECONNECT_INTERVAL).await;
            }
        });
        Self { switch, transactions }
    }

    /// Reads our copy of the database, if we have one.
    pub fn read<T>(&self, read: impl FnOnce(&Switch) -> T) -> Option<T> {
        self.switch.borrow().as_ref().map(read)
    }

    pub fn changes(&self) -> impl futures::Stream<Item = ()> + Send + use<> {
        crate::runtime::changes(self.switch.clone())
    }

    /// Waits without a timeout until `find` returns something.
    pub async fn until<T>(&self, mut find: impl FnMut(&Switch) -> Option<T>) -> T {
        let mut switch = self.switch.clone();
        loop {
            if let Some(found) = switch.borrow_and_update().as_ref().and_then(&mut find) {
                return found;
            }
            if switch.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    /// Adds the port to its bridge, and returns the UUID of the new Interface row.
    ///
    /// The row is always new, because an edited row could still have `ovn-installed` from before. `label` is an extra
    /// entry for `external_ids`, which is there only for people to read.
    pub async fn plug(
        &self,
        switch_port: &SwitchPort,
        device: Device,
        port: &Id,
        mac: Mac,
        label: (&str, &str),
    ) -> Result<String, Error> {
        let SwitchPort { bridge, name } = switch_port;
        self.await_removals().await?;
        let ids = json!([
            ["iface-id", port],
            ["iface-status", "active"],
            ["attached-mac", mac],
            ["vm-uuid", switch::OUR_VM_UUID],
            label,
        ]);
        let mut interface = device.columns();
        interface["name"] = json!(name);
        interface["external_ids"] = json!(["map", ids]);
        let results = self
            .transact(vec![
                json!({"op": "insert", "table": "Interface", "uuid-name": "interface", "row": interface}),
                json!({"op": "insert", "table": "Port", "uuid-name": "port",
                    "row": {"name": name, "interfaces": ["named-uuid", "interface"]}}),
                json!({"op": "mutate", "table": "Bridge", "where": [["name", "==", bridge]],
                    "mutations": [["ports", "insert", ["named-uuid", "port"]]]}),
            ])
            .await?;
        // If the bridge does not exist, the transaction still succeeds, and the new rows are garbage-collected.
        match results[0]["uuid"][1].as_str() {
            Some(row) if results[2]["count"] == 1 => Ok(row.into()),
            _ => Err(Error(format!("Open vSwitch has no bridge {bridge}. Check [neutron_defaults] ovs_bridge"))),
        }
    }

    /// Removes the link from whichever bridge has it. A row that is not ours, such as a VM's, is left alone.
    pub async fn unplug(&self, tap: &str) -> Result<UnplugOutcome, Error> {
        let port_row = match self.find(tap).await? {
            None => return Ok(UnplugOutcome::Absent),
            Some((interface, _)) if !interface.is_ours => return Ok(UnplugOutcome::Foreign),
            Some((_, port_row)) => port_row,
        };
        let removal = json!({"op": "mutate", "table": "Bridge", "where": [["ports", "includes", port_row]],
            "mutations": [["ports", "delete", port_row]]});
        let raise_next_cfg =
            json!({"op": "mutate", "table": "Open_vSwitch", "where": [], "mutations": [["next_cfg", "+=", 1]]});
        self.transact(vec![removal, raise_next_cfg]).await.map(|_| UnplugOutcome::Removed)
    }

    /// Waits until ovs-vswitchd has applied all earlier removals. If it saw a name removed and added in one step, it
    /// would keep the old device open, which no longer works.
    ///
    /// Our copy already shows every removal that has completed, because the server sends monitor updates before a
    /// reply.
    async fn await_removals(&self) -> Result<(), Error> {
        let applied = async {
            let target = self.until(|switch| Some(switch.next_cfg)).await;
            self.until(|switch| (switch.cur_cfg >= target.min(switch.next_cfg)).then_some(())).await;
        };
        let stuck =
            |_| Error("Open vSwitch does not apply changes. Check ovs-vswitchd and ovsdb-server on this node".into());
        timeout(TIMEOUT, applied).await.map_err(stuck)
    }

    /// Waits for OVN to bind the link, and fails if it does not in time. It succeeds if the node does not run OVN or
    /// the database is unreachable, because then there is nothing to check.
    pub async fn await_binding(&self, link: &str, port: &Id) -> Result<(), Error> {
        let is_bound = |switch: &Switch| {
            !switch.runs_ovn() || switch.interface_named(link).is_some_and(|(_, row)| row.ovn_installed)
        };
        let _ = timeout(TIMEOUT, self.until(|switch| is_bound(switch).then_some(()))).await;
        if self.read(is_bound) == Some(false) {
            let remedy = "If it was deleted, the controller replaces it; otherwise check ovn-controller";
            return Err(Error(format!("OVN has not bound port {port} here. {remedy}")));
        }
        Ok(())
    }

    /// Fails unless the port's link is on its bridge and in working order.
    pub async fn verify(&self, port: &Id, switch_port: &SwitchPort) -> Result<(), Error> {
        let SwitchPort { bridge, name: tap } = switch_port;
        let broken = |what: &str| Err(Error(format!("In Open vSwitch, {tap} {what}")));
        let Some((interface, port_row)) = self.find(tap).await? else { return broken("is missing") };
        let select_bridge =
            json!({"op": "select", "table": "Bridge", "where": [["ports", "includes", port_row]], "columns": ["name"]});
        if self.transact(vec![select_bridge]).await?[0]["rows"][0]["name"] != *bridge {
            broken(&format!("is not on {bridge}"))
        } else if interface.port.as_deref() != Some(port.as_str()) {
            broken(&format!("does not have the iface-id {port}"))
        } else if !interface.attached {
            broken(&format!("is not attached: {}", interface.error.as_deref().unwrap_or("no reason given")))
        } else {
            Ok(())
        }
    }

    /// Returns the type of each tunnel, and its local address on this node.
    pub async fn tunnels(&self) -> Result<BTreeSet<(String, IpAddr)>, Error> {
        let select =
            |table: &str, columns: Value| json!({"op": "select", "table": table, "where": [], "columns": columns});
        let results = self
            .transact(vec![
                select("Open_vSwitch", json!(["external_ids"])),
                select("Interface", json!(["type", "options"])),
            ])
            .await?;
        let ovn = switch::map(&results[0]["rows"][0]["external_ids"]);
        let first = |key: &str| ovn.get(key)?.split(',').next().map(String::from);
        let of_link =
            |row: &Value| Some((row["type"].as_str()?.into(), switch::map(&row["options"]).remove("local_ip")?));
        let links = results[1]["rows"].as_array().into_iter().flatten().filter_map(of_link);
        let all = links.chain(first("ovn-encap-type").zip(first("ovn-encap-ip")));
        Ok(all.filter_map(|(kind, address)| Some((kind, address.parse().ok()?))).collect())
    }

    /// Returns the Interface with that name, and the UUID of its Port. It asks the server, because our copy may be
    /// behind.
    async fn find(&self, name: &str) -> Result<Option<(Interface, Value)>, Error> {
        let by_name = json!([["name", "==", name]]);
        let select =
            |table: &str, columns: Value| json!({"op": "select", "table": table, "where": by_name, "columns": columns});
        let columns = Switch::monitored_columns()["Interface"]["columns"].take();
        let results = self.transact(vec![select("Interface", columns), select("Port", json!(["_uuid"]))]).await?;
        let rows = results[0]["rows"].get(0).zip(results[1]["rows"].get(0));
        Ok(rows.map(|(interface, port)| (switch::interface(interface), port["_uuid"].clone())))
    }

    async fn transact(&self, operations: Vec<Value>) -> Result<Value, Error> {
        let (reply, results) = oneshot::channel();
        let exchange = async {
            self.transactions.send(Transaction { operations, reply }).await.ok()?;
            results.await.ok()
        };
        let results = timeout(TIMEOUT, exchange).await.ok().flatten();
        let results =
            results.ok_or_else(|| Error("ovsdb-server does not answer. Check Open vSwitch on this node".into()))?;
        match results.as_array().into_iter().flatten().find(|result| !result["error"].is_null()) {
            Some(failed) => Err(Error(format!("Open vSwitch refused: {}, {}", failed["error"], failed["details"]))),
            None => Ok(results),
        }
    }
}
