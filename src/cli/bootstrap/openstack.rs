//! Runs the steps of `bootstrap` that prepare OpenStack, in order.

use super::{Run, plan};
use crate::cli::Failure;
use crate::clients::openstack::{Account, Session};
use crate::config::options::neutron::{INSECURE, REGION_NAME};
use crate::config::{Cloud, Located};

impl Run<'_> {
    pub(super) async fn prepare_openstack(&mut self, admin: &Cloud) -> Result<(), Failure> {
        let is_asked_for = self.files.conf.is_on(INSECURE) || self.files.login().is_on(INSECURE);
        let insecure = plan::skips_verifying(admin, is_asked_for)?;
        let admin = self.choose_region(Cloud { insecure, ..admin.clone() }).await?;
        let session = Session::new(admin.clone())?;
        let project = self.ensure_identity(&session, &admin).await?;
        self.ensure_network(&session, &project).await?;
        self.try_roles(&session, &admin, &project).await
    }

    /// Settles on one region and writes it into the login where needed, so that the controller uses the region in which
    /// we create the resources.
    async fn choose_region(&mut self, admin: Cloud) -> Result<Cloud, Failure> {
        let grant = Account::new(admin.clone())?.auth_token().await?;
        let offered = grant.regions(admin.interface.value);
        let in_file = self.files.login().get(REGION_NAME).or(self.files.conf.get(REGION_NAME));
        let region = plan::region(admin.region.value.as_deref().or(in_file.as_deref()), &offered)?;
        if let Some(region) =
            region.filter(|_| region != in_file.as_deref() && (in_file.is_some() || offered.len() > 1))
        {
            self.files.login().set(REGION_NAME, region)?;
        }
        Ok(Cloud { region: Located { value: region.map(Into::into), place: admin.region.place.clone() }, ..admin })
    }
}
