//! `[ingress]`: the load balancers of IngressClasses.

use super::{Opt, text};

section! {
    "ingress";

    /// The Octavia provider for Ingresses. It must support L7 policies. If this is unset, Amphora is used.
    PROVIDER = text("provider").controller();
    /// The subnet from which the load balancers of Ingresses get their own addresses. It must be on the pods' router.
    /// If this is unset, `service_subnet` is used.
    SUBNET = text("subnet").controller();
    /// The name of the main IngressClass. This class also serves OpenShift Routes, and `l7_router_uuid` applies to it.
    MAIN_CLASS = text("main_class").default("kuryr").controller();
    /// The id of an existing load balancer for the main IngressClass. If this is unset, the controller creates one.
    BALANCER = text("l7_router_uuid").controller();
}
