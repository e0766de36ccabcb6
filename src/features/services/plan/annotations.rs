//! The annotations that Kuryr reads on a Service. `api::service` keeps only those with a known prefix in the cache.

pub const CLIENT_TIMEOUT_ANNOTATION: &str = "openstack.org/kuryr-timeout-client-data";
pub const MEMBER_TIMEOUT_ANNOTATION: &str = "openstack.org/kuryr-timeout-member-data";
pub const SOURCE_RANGES_ANNOTATION: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
pub const INTERNAL_ANNOTATION: &str = "service.beta.kubernetes.io/openstack-internal-load-balancer";
