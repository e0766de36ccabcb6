mod active_active;
mod failover;
mod lease;
mod restart;
mod watches;
