//! What several features need. Like a feature, each subject has a planner and a controller half.

pub mod context;
pub mod floating_ip;
pub mod load_balancer;
pub mod node;
pub mod plan;
pub mod ports;
pub mod restore_counter;
pub mod topology;
