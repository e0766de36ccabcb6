//! Splits a pool's calls to Neutron into jobs that run side by side, so that a waiting pod never waits for a refill.

use std::collections::HashSet;

use super::changes::PoolChanges;

/// How many ports of one pool are created for waiting pods at a time.
const CALLS_FOR_WAITING_PODS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Job {
    /// Finds out which of the pool's ports have this cluster's mark. No other job runs before that.
    CheckMarks,
    /// Compares the used ports with Neutron, so that a waiting pod of another namespace can have one.
    CheckUsed,
    /// Finds out which of the plugged ports have become ACTIVE.
    Activate,
    /// Adds the ports that Neutron has for the pool, but that the pool does not list.
    Adopt,
    /// Creates one port for a waiting pod. The number tells concurrent calls apart.
    CreateOne(usize),
    Refill {
        is_urgent: bool,
    },
    DeleteRetired,
}

impl Job {
    fn creates_ports(self) -> bool {
        matches!(self, Self::CreateOne(_) | Self::Refill { .. })
    }
}

/// What the controller knows about the ports that Neutron has for a pool, and which of the pool's jobs are running.
#[derive(Default)]
pub struct Jobs {
    pub running: HashSet<Job>,
    /// Whether the pool is known to list every port that Neutron has for it.
    pub lists_all_ports: bool,
    /// Whether Neutron is known to have ports for this pool that the pool does not list.
    pub has_orphans: bool,
    /// Whether this controller has just created the pool, so that no call for it can have been lost.
    pub is_new: bool,
    /// How many ports to ask for next, after Neutron ran out of room or a new port could not be bound.
    pub reduced_batch: Option<usize>,
}

impl Jobs {
    /// Returns the number of ports that are being created for waiting pods.
    pub fn on_their_way(&self) -> usize {
        self.running.iter().filter(|job| matches!(job, Job::CreateOne(_))).count()
    }

    /// Notes that Neutron may have ports which the pool does not list.
    pub fn doubt_list(&mut self) {
        (self.lists_all_ports, self.is_new) = (false, false);
    }

    /// Returns the jobs that should start now, of those that add ports to the pool.
    pub fn for_growth(&self, plan: &PoolChanges) -> Vec<Job> {
        let is_creating = self.running.iter().any(|job| job.creates_ports());
        let is_list_complete = self.lists_all_ports && !self.running.contains(&Job::Adopt);
        // Unlisted ports are adopted before new ones are created. A full pool skips the search, so a restart costs no
        // calls. The search waits for all create calls, whose ports would look unlisted.
        let needs_list = self.has_orphans || plan.refill > 0 || (plan.for_waiting_pods > 0 && !self.is_new);
        let mut jobs = Vec::from_iter((!self.lists_all_ports && needs_list && !is_creating).then_some(Job::Adopt));
        if is_list_complete || self.is_new {
            let calls = (0..self.reduced_batch.unwrap_or(usize::MAX).min(CALLS_FOR_WAITING_PODS)).map(Job::CreateOne);
            jobs.extend(calls.filter(|job| !self.running.contains(job)).take(plan.for_waiting_pods));
        }
        if is_list_complete && plan.refill > 0 && !is_creating {
            jobs.push(Job::Refill { is_urgent: plan.is_urgent });
        }
        jobs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REFILL: Job = Job::Refill { is_urgent: false };

    fn waiting(pods: usize) -> PoolChanges {
        PoolChanges { for_waiting_pods: pods, ..PoolChanges::default() }
    }

    fn short() -> PoolChanges {
        PoolChanges { refill: 10, ..PoolChanges::default() }
    }

    fn running(jobs: &[Job]) -> Jobs {
        Jobs { running: jobs.iter().copied().collect(), lists_all_ports: true, ..Jobs::default() }
    }

    #[test]
    fn each_waiting_pod_gets_a_call_of_its_own_even_during_a_refill() {
        assert_eq!(running(&[REFILL]).for_growth(&waiting(2)), [0, 1].map(Job::CreateOne));
        assert_eq!(running(&[Job::CreateOne(1)]).for_growth(&waiting(50)), [0, 2, 3].map(Job::CreateOne));
        assert_eq!(Jobs { reduced_batch: Some(1), ..running(&[]) }.for_growth(&waiting(50)), [Job::CreateOne(0)]);
        assert_eq!(
            (running(&[]).for_growth(&short()), running(&[REFILL]).for_growth(&short())),
            (vec![REFILL], vec![])
        );
    }

    #[test]
    fn only_a_new_pool_creates_a_port_before_it_has_looked_for_unlisted_ones() {
        let mut jobs = Jobs { is_new: true, ..Jobs::default() };
        assert_eq!(
            (jobs.for_growth(&waiting(1)), jobs.for_growth(&short())),
            (vec![Job::CreateOne(0)], vec![Job::Adopt])
        );
        jobs.doubt_list();
        assert_eq!((jobs.for_growth(&waiting(1)), jobs.for_growth(&waiting(0))), (vec![Job::Adopt], vec![]));
        jobs.running.insert(Job::CreateOne(1));
        assert_eq!(jobs.for_growth(&waiting(1)), []);
        assert_eq!(running(&[Job::Adopt]).for_growth(&waiting(1)), []);
    }
}
