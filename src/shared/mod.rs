//! Code that several features need. As in a feature, `plan` is pure, `controller` runs in the controller, and `node`
//! runs in the daemon.

pub mod context;
pub mod floating_ip;
pub mod load_balancer;
pub mod node;
pub mod plan;
pub mod ports;
pub mod restore_counter;
pub mod topology;
