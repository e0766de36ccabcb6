//! Creates ports, in one call where that is safe.
//!
//! If a bulk create cannot get an address for one of its ports, some releases of Neutron before 24 keep the addresses
//! that it has got so far, and no call gets them back. On such a cloud, ports are created one by one unless their
//! subnets have ample room.

use std::collections::HashMap;
use std::sync::Mutex;

use tokio::time::Instant;

use super::PortBinder;
use crate::api::Id;
use crate::api::neutron::{Network, NewPort, Port, PortAddresses, Subnet};
use crate::clients::openstack::Error;
use crate::runtime::lock;
use crate::shared::ports::plan::room::{Room, free_addresses};

/// Nothing in the API shows the fix itself. This extension is newer than the fix, and every ML2 back end has it.
const NEWER_THAN_THE_FIX: &str = "security-groups-rules-belongs-to-default-sg";

/// The room in each subnet. Only a cloud that may lose addresses has any entries.
#[derive(Default)]
pub struct Rooms {
    by_subnet: Mutex<HashMap<Id, Room>>,
    /// Lets refills that start together share one count.
    counting: tokio::sync::Mutex<()>,
}

/// The addresses of a create call that is in flight, by their subnets. The call ends when this is dropped.
struct InFlight<'a>(&'a Rooms, Vec<&'a Id>);

impl<'a> InFlight<'a> {
    fn begin(rooms: &'a Rooms, requests: &'a [NewPort]) -> Self {
        let subnets = requests.iter().flat_map(|request| &request.fixed_ips).map(|ip| &ip.subnet_id);
        let known = Vec::from_iter(subnets.filter(|id| lock(&rooms.by_subnet).contains_key(*id)));
        let call = Self(rooms, known);
        call.for_each_room(Room::note_request);
        call
    }

    fn for_each_room(&self, note: impl Fn(&mut Room)) {
        let mut rooms = lock(&self.0.by_subnet);
        self.1.iter().for_each(|id| rooms.get_mut(*id).into_iter().for_each(&note));
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.for_each_room(Room::note_answer);
    }
}

impl PortBinder<'_> {
    /// Returns the new ports in any order, and the error that kept the others from being created.
    pub async fn create_ports(&self, requests: &[NewPort]) -> (Vec<Port>, Result<(), Error>) {
        let mut ports = Vec::new();
        let creation = async {
            let per_call = if self.is_bulk_safe(requests).await? { requests.len() } else { 1 };
            for batch in requests.chunks(per_call) {
                ports.extend(self.create_in_one_call(batch).await?);
            }
            Ok(())
        };
        let outcome = creation.await;
        (ports, outcome)
    }

    async fn create_in_one_call(&self, requests: &[NewPort]) -> Result<Vec<Port>, Error> {
        let neutron = &self.clients.neutron;
        let call = InFlight::begin(&self.rooms, requests);
        let created = match requests {
            // A bulk create of one port can lose its address in one family, if the other family has none left.
            [only] => neutron.create_port(only).await.map(|port| vec![port]),
            several => neutron.create_ports(several).await,
        };
        if created.as_ref().is_err_and(|error| error.is_kind("IpAddressGenerationFailure")) {
            call.for_each_room(|room| room.note_exhaustion(Instant::now()));
        }
        created
    }

    async fn is_bulk_safe(&self, requests: &[NewPort]) -> Result<bool, Error> {
        let [first, _, ..] = requests else { return Ok(false) };
        if self.clients.neutron.has_extension(NEWER_THAN_THE_FIX).await? {
            return Ok(true);
        }
        // Ports that differ are the few of one pod, and may ask for addresses that are taken.
        if requests.iter().any(|request| request != first) {
            return Ok(false);
        }
        let _guard = self.rooms.counting.lock().await;
        let subnets = Vec::from_iter(first.fixed_ips.iter().map(|ip| &ip.subnet_id));
        let with_room =
            |id: &Id, read: &dyn Fn(&Room) -> bool| read(lock(&self.rooms.by_subnet).entry(id.clone()).or_default());
        lock(&self.rooms.by_subnet).retain(|_, room| !room.is_outdated(Instant::now()));
        if subnets.iter().any(|id| with_room(id, &|room| room.is_worth_counting(requests.len(), Instant::now()))) {
            self.count(first, &subnets).await?;
        }
        Ok(subnets.iter().all(|id| with_room(id, &|room| room.fits(requests.len(), Instant::now()))))
    }

    async fn count(&self, request: &NewPort, subnets: &[&Id]) -> Result<(), Error> {
        let rooms = &self.rooms.by_subnet;
        let before = Vec::from_iter(subnets.iter().map(|&id| lock(rooms).entry(id.clone()).or_default().answered()));
        let free = self.free_addresses(request, subnets).await?;
        for (&id, answered) in subnets.iter().zip(before) {
            lock(rooms).entry(id.clone()).or_default().note_count(free.get(id).copied(), answered, Instant::now());
        }
        Ok(())
    }

    /// Returns the free addresses of each subnet, as far as our user can find them out.
    async fn free_addresses(&self, request: &NewPort, subnets: &[&Id]) -> Result<HashMap<Id, usize>, Error> {
        let neutron = &self.clients.neutron;
        let network = &request.network_id;
        match neutron.ip_availability_of(network).await {
            Err(error) if error.is_lasting_refusal() => {}
            found => return Ok(found?.into_iter().map(|subnet| (subnet.id, subnet.capacity.free)).collect()),
        }
        // A member may not ask for the availability, but sees all ports on the networks of its own project.
        let is_own = |it: &Network| request.project_id.as_ref().is_some_and(|id| id.as_str() == it.identity.project_id);
        if !neutron.list_any("id", &[network]).await?.iter().any(is_own) {
            return Ok(HashMap::new());
        }
        let subnets: Vec<Subnet> = neutron.list_any("id", subnets).await?;
        let ports: Vec<PortAddresses> = neutron.list_any("network_id", &[network]).await?;
        Ok(subnets.iter().map(|subnet| (subnet.identity.id.clone(), free_addresses(subnet, &ports))).collect())
    }
}
