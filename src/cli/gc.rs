//! `kuryrctl gc`: lists the orphans that the collector sees, and deletes them on request.

use std::collections::HashSet;
use std::time::Duration;

use super::admin_context::{AdminArgs, AdminContext, InventorySnapshot, count_by_kind};
use super::output::{cell, print_line, set_json_key, table};
use super::{Failure, Outcome, SUCCESS};
use crate::api::Id;
use crate::api::findings::counted;
use crate::gc::inventory::namespace_gone_errors;
use crate::gc::plan::collection::too_many;
use crate::gc::plan::{Item, ItemStatus};
use crate::shared::restore_counter::plan::OPENSTACK_IS_AHEAD;

/// The pause between two listings that must both show an orphan. It can be short, because the operator's `--delete`
/// replaces the collector's grace period.
const RELIST_DELAY: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Gc {
    #[command(flatten)]
    access: AdminArgs,
    /// Delete the orphans, with no grace period and no cap. After a restore of etcd, this also resumes the collector
    #[arg(long)]
    delete: bool,
    /// Delete them even if there are more than ten, and they are most of the resources of their kind
    #[arg(long, requires = "delete")]
    force: bool,
}

impl Gc {
    pub async fn run(&self) -> Outcome {
        let admin = self.access.open().await?;
        let InventorySnapshot { mut items, objects, .. } = admin.fetch_inventory().await?;
        // The Python Kuryr's resources are never deleted here. If its controller still runs, it keeps its pools only in
        // memory, so its idle ports look like orphans.
        for item in items.iter_mut().filter(|item| item.is_inherited && item.is_orphan()) {
            item.status = ItemStatus::Held("kuryr-controller gives it to a pool, or deletes it");
        }
        namespace_gone_errors(&objects).for_each(print_line);
        let row = |item: &Item| {
            let verdict = format!("{}: {}", if item.is_orphan() { "orphan" } else { "stays" }, item.reason()?);
            Some(
                [item.kind.to_string(), item.id.to_string(), item.purpose.escape_debug().to_string(), verdict]
                    .map(cell),
            )
        };
        table("resources", ["KIND", "ID", "FOR", "VERDICT"], items.iter().filter_map(row));
        let orphans: HashSet<_> = items.iter().filter(|item| item.is_orphan()).map(|item| &item.id).collect();
        let id = &admin.cluster_id;
        let found = counted(orphans.len(), "orphan");
        print_line(format!("Cluster {id} has {}; {found}.", count_by_kind(items.iter())));
        set_json_key("orphans", orphans.len());
        let is_restored = admin.inventory().counters().await?.counters.is_openstack_ahead();
        set_json_key("openstack_is_ahead", is_restored);
        if !self.delete {
            if is_restored {
                print_line(OPENSTACK_IS_AHEAD);
            } else if !orphans.is_empty() {
                print_line("Add --delete to delete the orphans.");
            }
            return SUCCESS;
        }
        if let Some(too_many) = too_many(&items).pop().filter(|_| !self.force) {
            return Err(too_many.into());
        }
        if !orphans.is_empty() {
            delete(&admin, &orphans).await?;
        }
        if is_restored {
            admin.inventory().catch_up_with_openstack().await?;
            print_line("Kubernetes' counter has caught up with OpenStack's, so the collector deletes orphans again.");
        }
        SUCCESS
    }
}

/// Lists everything again, and deletes those of `orphans` that are still orphans.
async fn delete(admin: &AdminContext, orphans: &HashSet<&Id>) -> Result<(), Failure> {
    tokio::time::sleep(RELIST_DELAY).await;
    let mut failures = 0;
    for item in admin.fetch_inventory().await?.items.iter().filter(|it| it.is_orphan() && orphans.contains(&it.id)) {
        match admin.inventory().delete(item).await {
            Ok(()) => print_line(item.deletion_message()),
            Err(error) => {
                failures += 1;
                print_line(format!("Cannot delete {item}. {error}"));
            }
        }
    }
    if failures == 0 { Ok(()) } else { Err(format!("{} could not be deleted", counted(failures, "orphan")).into()) }
}
