mod port_ownership;
mod service_accounts;
