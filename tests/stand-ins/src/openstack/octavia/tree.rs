//! How the parts of a load balancer hang together. Each parent lists its children as `[{"id": ...}]`.

use serde_json::{Value, json};

use super::{l7, vip_ports};
use crate::openstack::call::{Reply, Result};
use crate::openstack::cloud::Cloud;
use crate::openstack::fields::{Fields, take};
use crate::openstack::kind::Kind;

/// Pairs of a parent's kind and its children's.
const LINKS: [(Kind, Kind); 5] = [
    (Kind::LoadBalancer, Kind::Listener),
    (Kind::LoadBalancer, Kind::Pool),
    (Kind::Listener, Kind::L7Policy),
    (Kind::L7Policy, Kind::L7Rule),
    (Kind::Pool, Kind::Member),
];

fn parent_kind(kind: Kind) -> Option<Kind> {
    LINKS.iter().find(|(_, child)| *child == kind).map(|(parent, _)| *parent)
}

/// Stores a new part and lists it in its parent.
pub fn attach(cloud: &mut Cloud, kind: Kind, row: Value) -> Result<String> {
    match parent_kind(kind) {
        Some(parent) => {
            cloud
                .store
                .edit(parent, row.text("_parent_id"))?
                .items_mut(kind.collection())
                .push(json!({"id": row["id"]}));
        }
        None => cloud.store.edit(Kind::Pool, row.text("_parent_id"))?["healthmonitor_id"] = row["id"].clone(),
    }
    Ok(cloud.store.put(kind, row))
}

pub fn children<'a>(cloud: &'a Cloud, parent: &'a Value, kind: Kind) -> impl Iterator<Item = &'a Value> {
    parent.items(kind.collection()).iter().map(move |child| &cloud.store.table(kind)[child.id()])
}

/// All that hangs from a resource, with each parent before its children.
pub fn descendants(cloud: &Cloud, kind: Kind, row: &Value) -> Vec<(Kind, String)> {
    let mut all = Vec::from_iter(row.optional("healthmonitor_id").map(|id| (Kind::HealthMonitor, id.to_owned())));
    for (_, kind) in LINKS.into_iter().filter(|(parent, _)| *parent == kind) {
        for child in children(cloud, row, kind) {
            all.push((kind, child.id().to_owned()));
            all.extend(descendants(cloud, kind, child));
        }
    }
    all
}

/// Removes a resource with all that hangs from it. A listener's default pool does not, and so stays.
pub fn remove(cloud: &mut Cloud, kind: Kind, id: &str) -> Result<()> {
    let row = cloud.store.remove(kind, id)?;
    for (kind, id) in descendants(cloud, kind, &row) {
        cloud.store.remove(kind, &id)?;
    }
    let parent = row.text("_parent_id");
    if let Some(parent_kind) = parent_kind(kind) {
        cloud.store.edit(parent_kind, parent)?.items_mut(kind.collection()).retain(|child| child.id() != id);
    }
    match kind {
        Kind::LoadBalancer => vip_ports::delete(cloud, &row),
        Kind::Listener => set_pools_listener(cloud, row.optional("default_pool_id"), None)?,
        Kind::Pool => {
            for listener in cloud.store.ids_with(Kind::Listener, "default_pool_id", id) {
                cloud.store.edit(Kind::Listener, &listener)?["default_pool_id"] = Value::Null;
            }
        }
        Kind::HealthMonitor => drop(take(cloud.store.edit(Kind::Pool, parent)?, "healthmonitor_id")),
        Kind::L7Policy => l7::renumber(cloud, parent)?,
        _ => {}
    }
    Ok(())
}

/// Sets the listener that has this pool as its default.
pub fn set_pools_listener(cloud: &mut Cloud, pool: Option<&str>, listener: Option<&str>) -> Result<()> {
    if let Some(pool) = pool {
        cloud.store.edit(Kind::Pool, pool)?["listeners"] = listener.iter().map(|id| json!({"id": id})).collect();
    }
    Ok(())
}

/// Serves the status tree, which shows each pool under the listener that has it as its default.
pub fn statuses(cloud: &Cloud, load_balancer: &Value) -> Reply {
    let status = |row: &Value| -> Value {
        let shown = ["id", "name", "provisioning_status", "operating_status", "address"];
        shown.into_iter().filter_map(|name| Some((name, row.get(name)?.clone()))).collect()
    };
    let with = |row: &Value, name: &str, children: Value| {
        let mut node = status(row);
        node[name] = children;
        node
    };
    let pool = |pool: &Value| with(pool, "members", children(cloud, pool, Kind::Member).map(status).collect());
    let listener = |listener: &Value| {
        let default = cloud.store.table(Kind::Pool).get(listener.text("default_pool_id"));
        with(listener, "pools", default.into_iter().map(pool).collect())
    };
    let listeners = children(cloud, load_balancer, Kind::Listener).map(listener).collect();
    Reply::under(200, "statuses", json!({"loadbalancer": with(load_balancer, "listeners", listeners)}))
}
