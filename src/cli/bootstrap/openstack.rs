//! The part of a run that prepares OpenStack.

use super::Run;
use crate::cli::Failure;
use crate::config::Cloud;
use crate::openstack::Session;

impl Run<'_> {
    pub(super) async fn openstack(&mut self, admin: &Cloud) -> Result<(), Failure> {
        let session = Session::new(admin.clone())?;
        let project = self.identity(&session, admin).await?;
        self.network(&session, &project).await
    }
}
