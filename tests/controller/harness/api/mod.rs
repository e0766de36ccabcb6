//! What lies between the controllers and the two stand-ins: latency, the request log and injected faults.

mod faults;
mod gateway;
mod replies;
mod requests;

pub use self::faults::{Fault, Rule};
pub use self::gateway::{Client, Gateway, KUBERNETES_URL, OPENSTACK_URL};
pub use self::requests::{Mark, Request};
