//! Runs each pool's jobs, which are its calls to Neutron. They are separate from the pool's passes, so that a slow call
//! holds up neither those passes nor a waiting pod.

use std::fmt;
use std::time::Duration;

use futures::future::join_all;
use tokio::sync::Semaphore;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::assessment::Assessment;
use super::{PoolKey, PoolManager};
use crate::api::membership::Shard;
use crate::features::pools::plan::jobs::Job;
use crate::framework::queue::{Outcome, Queue};
use crate::runtime::lock;
use crate::shared::ports::controller::error::PortError;

const ACTIVATION_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, PartialEq, Eq, Hash)]
struct PoolJob(PoolKey, Job);

impl fmt::Display for PoolJob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of pool {}", self.1, self.0)
    }
}

/// The jobs of one kind, and the limit on how many of them run at once in the whole cluster.
struct JobQueue {
    name: &'static str,
    queue: Queue<PoolJob>,
    permits: Semaphore,
}

/// Of the eight calls that may be in flight to Neutron, refills leave three to waiting pods, and those leave two to the
/// calls that isolate a pod.
pub struct JobQueues([JobQueue; 4]);

impl Default for JobQueues {
    fn default() -> Self {
        let limits = [("pod_ports", 6), ("urgent_refills", 4), ("refills", 1), ("pool_checks", Semaphore::MAX_PERMITS)];
        Self(limits.map(|(name, limit)| JobQueue { name, queue: Queue::default(), permits: Semaphore::new(limit) }))
    }
}

impl JobQueues {
    fn of(&self, job: Job) -> &JobQueue {
        let [for_pods, urgent_refills, refills, others] = &self.0;
        match job {
            Job::CreateOne(_) => for_pods,
            Job::Refill { is_urgent: true } => urgent_refills,
            Job::Refill { is_urgent: false } => refills,
            _ => others,
        }
    }

    pub fn push(&self, pool: &PoolKey, job: Job) {
        self.of(job).queue.push(PoolJob(pool.clone(), job));
    }
}

/// Marks a job as ended even if its future is dropped, and has the pool decide what comes next.
struct Running<'a, 'm>(&'a PoolManager<'m>, &'a PoolKey, Job);

impl Drop for Running<'_, '_> {
    fn drop(&mut self) {
        let Self(manager, key, job) = *self;
        lock(&manager.states).get_mut(key).map(|state| state.jobs.running.remove(&job));
        manager.queue.push(key.clone());
    }
}

impl PoolManager<'_> {
    pub(super) async fn run_jobs(&self, stopping: &CancellationToken) {
        let run = async |PoolJob(key, job): PoolJob| {
            // Acquiring cannot fail, because nothing closes the semaphores.
            let _permit = self.job_queues.of(job).permits.acquire().await;
            self.shards.reconcile_if_owned(Shard::of_node(&key.node), Box::pin(self.run_job(&key, job))).await
        };
        join_all(self.job_queues.0.iter().map(|jobs| jobs.queue.run(jobs.name, stopping, &run))).await;
    }

    async fn run_job(&self, key: &PoolKey, job: Job) -> Outcome {
        let Some(pool) = self.caches.pools.get(&key.object()) else { return Outcome::Done };
        let assessment = match self.assess(key, &pool).await {
            Ok(assessment) if assessment.jobs.contains(&job) => assessment,
            // The pool has changed while the job was queued.
            _ => {
                self.queue.push(key.clone());
                return Outcome::Done;
            }
        };
        self.with_state(key, |state| state.jobs.running.insert(job));
        let _running = Running(self, key, job);
        let work = Box::pin(self.carry_out(key, job, &assessment));
        let is_awaited =
            assessment.inputs.waiting > 0 && matches!(job, Job::CreateOne(_) | Job::CheckUsed | Job::Adopt);
        match if is_awaited { self.clients.neutron.urgently(work).await } else { work.await } {
            Ok(()) if job == Job::Adopt => {}
            Ok(()) => self.with_state(key, |state| state.note_success()),
            Err(error) => {
                assessment.class.iter().for_each(|class| self.invalidate_class(class, &error));
                self.note_failure(key, &error);
            }
        }
        Outcome::Done
    }

    async fn carry_out(&self, key: &PoolKey, job: Job, assessment: &Assessment<'_>) -> Result<(), PortError> {
        let Assessment { view, plan, .. } = assessment;
        match job {
            Job::CheckMarks => self.check_marks(view.pool).await,
            Job::CheckUsed => self.check_for_waiting_pods(view).await,
            Job::Activate => {
                if !self.mark_active_ports(view).await? {
                    sleep(ACTIVATION_INTERVAL).await;
                }
                Ok(())
            }
            Job::Adopt => self.adopt(key, view).await,
            Job::CreateOne(_) => self.grow(key, view.pool, 1).await,
            Job::Refill { .. } => self.grow(key, view.pool, plan.refill).await,
            Job::DeleteRetired => self.delete_retired(key, view.pool, &plan.delete).await,
        }
    }
}
