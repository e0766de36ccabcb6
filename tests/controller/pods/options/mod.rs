//! What a pod can ask for in its annotations.

mod bandwidth;
mod borrowed_ports;
mod floating_ips;
mod lasting_addresses;
mod refusals;
