//! Raises the project's quotas. A tenant may not, and is told which ones to ask for.

use std::sync::Arc;

use serde_json::{Map, json};

use super::identity::Project;
use super::journal::{Action, id_or_placeholder};
use super::plan::OCTAVIA_LIMITS;
use super::{Run, plan};
use crate::api::findings::{counted, listed};
use crate::cli::Failure;
use crate::clients::openstack::{Neutron, Octavia, Session};

impl Run<'_> {
    pub(super) async fn ensure_quotas(&mut self, session: &Arc<Session>, project: &Project) -> Result<(), Failure> {
        let neutron = Neutron::new(session.clone());
        let wanted = plan::neutron_limits(self.nodes.len());
        if let Some(id) = project.id.as_ref().filter(|_| project.is_tenants) {
            match neutron.quotas(Some(id)).await.map(|rooms| plan::quota_request(&rooms, &wanted, id)) {
                Ok(None) => self.journal.note(Action::Keep, "quota", "Neutron", ""),
                Ok(Some(request)) => self.journal.note(Action::Skip, "quota", "Neutron", request),
                Err(error) => self.journal.note(Action::Skip, "quota", "Neutron", error),
            }
            return Ok(());
        }
        let octavia = session.has_octavia().await?.then(|| Octavia::new(session.clone()));
        // In a dry run the project may not exist yet. An unknown project has the default quotas, just as a new one
        // will.
        let project = &id_or_placeholder(&project.id).parse()?;
        let summary = |raised: &Map<_, _>| listed(raised.iter().map(|(name, limit)| format!("{name} {limit}")));
        let raised = plan::raised_limits(&neutron.quota_limits(project).await?, &wanted);
        if raised.is_empty() {
            self.journal.note(Action::Keep, "quota", "Neutron", "");
        } else {
            let raise = neutron.set_quota_limits(project, json!(raised));
            self.journal.change((Action::Update, "quota", "Neutron"), summary(&raised), raise).await?;
        }
        let Some(octavia) = octavia else {
            self.journal.note(Action::Skip, "quota", "Octavia", "the cloud has none, so Services need kube-proxy");
            return Ok(());
        };
        match octavia.quota_limits(project).await.map(|limits| plan::raised_limits(&limits, OCTAVIA_LIMITS)) {
            // This does not fail the run, because pods work without Octavia.
            Err(error) => self.journal.note(Action::Skip, "quota", "Octavia", error),
            Ok(raised) if raised.is_empty() => self.journal.note(Action::Keep, "quota", "Octavia", ""),
            Ok(raised) => {
                let raise = octavia.set_quota_limits(project, json!(raised));
                self.journal.change((Action::Update, "quota", "Octavia"), summary(&raised), raise).await?;
            }
        }
        Ok(())
    }

    /// Fails a dry run if the project has no room for what that would create.
    pub(super) async fn check_room(&self, neutron: &Neutron, project: &Project) -> Result<(), Failure> {
        if self.journal.is_real {
            return Ok(());
        }
        // `ensure_quotas` has already said so if the quotas cannot be read.
        let rooms = neutron.quotas(project.id.as_ref()).await.unwrap_or_default();
        for noun in ["network", "subnet", "router", "security group"] {
            let needed = self.journal.count_created(noun);
            if let Some(room) = rooms.get(&noun.replace(' ', "_")).filter(|room| room.free < needed) {
                let cause = format!("Kuryr needs {}, and the quota has room for {}", counted(needed, noun), room.free);
                return Err(format!("{cause}. Delete some, or have the cloud's administrator raise the quota").into());
            }
        }
        Ok(())
    }
}
