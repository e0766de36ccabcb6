mod further_networks;
mod lifecycle;
mod nested;
mod openstack_faults;
mod options;
mod support;
mod trunks;
mod without_pools;
