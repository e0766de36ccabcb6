//! The work that Octavia does after it has answered. Meanwhile the load balancer is PENDING_* and takes no write.

use serde_json::json;
use tokio::time::Instant;

use super::{listeners, timestamp, tree};
use crate::openstack::call::{Refusal, Result};
use crate::openstack::cloud::Cloud;
use crate::openstack::fields::Fields;
use crate::openstack::kind::Kind;

pub struct Job {
    load_balancer: String,
    due: Instant,
    /// What the job has put in a PENDING_* status.
    parts: Vec<(Kind, String)>,
    /// The job leaves its parts of this kind in ERROR.
    pub(super) fails: Option<Kind>,
}

/// Begins a write to any part of a load balancer, which must be ACTIVE.
pub(super) fn lock(cloud: &mut Cloud, id: &str) -> Result<Job> {
    let mut job = Job::new(cloud, id);
    job.lock(cloud, Kind::LoadBalancer, id)?;
    Ok(job)
}

impl Job {
    pub(super) fn new(cloud: &Cloud, load_balancer: &str) -> Self {
        let due = Instant::now() + cloud.octavia.provisioning_time;
        Self { load_balancer: load_balancer.into(), due, parts: Vec::new(), fails: None }
    }

    /// A write to a member or a health monitor also needs the pool to be ACTIVE.
    pub(super) fn lock_pool(&mut self, cloud: &mut Cloud, id: &str) -> Result<()> {
        self.lock(cloud, Kind::Pool, id)
    }

    fn lock(&mut self, cloud: &mut Cloud, kind: Kind, id: &str) -> Result<()> {
        if cloud.store.get(kind, id)?["provisioning_status"] != "ACTIVE" {
            return Err(Refusal::untyped(409, format!("{} {id} is immutable and cannot be updated.", kind.noun())));
        }
        self.mark(cloud, kind, id, "PENDING_UPDATE")
    }

    /// Gives a part a PENDING_* status, which the job will end.
    pub(super) fn mark(&mut self, cloud: &mut Cloud, kind: Kind, id: &str, status: &str) -> Result<()> {
        let now = timestamp(cloud.now());
        let row = cloud.store.edit(kind, id)?;
        row["provisioning_status"] = status.into();
        if status != "PENDING_CREATE" {
            row["updated_at"] = now.into();
        }
        self.parts.push((kind, id.into()));
        Ok(())
    }

    /// Makes the job wait for this many others of the usual length.
    pub(super) fn prolong(&mut self, cloud: &Cloud, others: u32) {
        self.due += cloud.octavia.provisioning_time * others;
    }

    /// Call this only once nothing can refuse the write. `written` is the kind that the call was about.
    pub(super) fn start(mut self, cloud: &mut Cloud, written: Kind) {
        if let Some(left) = cloud.octavia.failures.get_mut(&written).filter(|left| **left > 0) {
            *left -= 1;
            self.fails = Some(written);
        }
        self.queue(cloud);
    }

    pub(super) fn queue(self, cloud: &mut Cloud) {
        cloud.octavia.jobs.push(self);
    }

    fn finish(self, cloud: &mut Cloud) -> Result<()> {
        let time = timestamp(cloud.time_at(self.due.min(Instant::now())));
        for (kind, id) in &self.parts {
            // A part may have gone with its parent, or a test may have given it another status.
            let Ok(row) = cloud.store.get(*kind, id) else { continue };
            let status = match row.text("provisioning_status") {
                status if !status.starts_with("PENDING") => continue,
                _ if self.fails == Some(*kind) => "ERROR",
                "PENDING_DELETE" => {
                    tree::remove(cloud, *kind, id)?;
                    continue;
                }
                _ => "ACTIVE",
            };
            let is_monitored = || {
                cloud
                    .store
                    .get(Kind::Pool, row.text("_parent_id"))
                    .is_ok_and(|pool| !pool["healthmonitor_id"].is_null())
            };
            let operating = match kind {
                _ if !row.is("admin_state_up") || status == "ERROR" => "OFFLINE",
                Kind::Member if !is_monitored() => "NO_MONITOR",
                _ => "ONLINE",
            };
            let fields = json!({"provisioning_status": status, "operating_status": operating, "updated_at": time});
            cloud.store.edit(*kind, id)?.merge(fields);
        }
        listeners::fail_those_without_certificates(cloud, &self.load_balancer)
    }
}

pub fn finish_due(cloud: &mut Cloud) {
    let now = Instant::now();
    finish_those(cloud, |job| job.due <= now);
}

pub fn finish_all(cloud: &mut Cloud) {
    finish_those(cloud, |_| true);
}

pub fn hold(cloud: &mut Cloud, id: &str) -> Result<()> {
    if !cloud.store.get(Kind::LoadBalancer, id)?.text("provisioning_status").starts_with("PENDING") {
        let mut job = Job::new(cloud, id);
        job.mark(cloud, Kind::LoadBalancer, id, "PENDING_UPDATE")?;
        job.queue(cloud);
    }
    cloud.octavia.held.insert(id.into());
    Ok(())
}

pub fn release(cloud: &mut Cloud, id: &str) {
    assert!(cloud.octavia.held.remove(id), "load balancer {id} is not held");
    let now = Instant::now();
    cloud.octavia.jobs.iter_mut().filter(|job| job.load_balancer == id).for_each(|job| job.due = now);
    finish_due(cloud);
}

fn finish_those(cloud: &mut Cloud, is_ready: impl Fn(&Job) -> bool) {
    let super::State { jobs, held, .. } = &mut cloud.octavia;
    let mut ready = Vec::from_iter(jobs.extract_if(.., |job| is_ready(job) && !held.contains(&job.load_balancer)));
    ready.sort_by_key(|job| job.due);
    for job in ready {
        job.finish(cloud).expect("the parts of a load balancer refer only to parts that exist");
    }
}
