//! What a cloud's policy can forbid Kuryr's user, what is lost then, and who can allow it.
//!
//! The remedies describe OpenStack's default policies. A cloud can have any policy, so only its answers show which
//! rights the user has.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right {
    BindPorts,
    CreateTrunks,
    AllowAddressPairs,
    ChooseAddresses,
    CreateQosPolicies,
    UseOctavia,
}

impl Right {
    pub fn action(self) -> &'static str {
        match self {
            Self::BindPorts => "bind a port to a host",
            Self::CreateTrunks => "create trunks",
            Self::AllowAddressPairs => "set allowed address pairs",
            Self::ChooseAddresses => "choose a port's address",
            Self::CreateQosPolicies => "create QoS policies",
            Self::UseOctavia => "use Octavia",
        }
    }

    /// Returns the message for a user who lacks this right.
    pub fn lacking(self) -> String {
        let (loss, remedy) = match self {
            Self::BindPorts => (
                "pods start only on nodes that are VMs, with a nested driver",
                "The cloud's administrator can give it the role service, or admin before Neutron 2024.1",
            ),
            Self::CreateTrunks => (
                "pods do not start on a VM that has none",
                "The cloud's administrator can allow create_trunk in Neutron's policy, or create each VM's trunk",
            ),
            Self::AllowAddressPairs => (
                "nodes on this network serve no NodePorts, and run no pods with nested-macvlan",
                "The network's owner has that right. The cloud's administrator can give the role service from Neutron \
                 26.0.4, or else admin",
            ),
            Self::ChooseAddresses => (
                "pods on this network cannot ask for an IP or MAC address",
                "The network's owner has that right. The cloud's administrator can give the role service, or admin \
                 before Neutron 2024.1",
            ),
            Self::CreateQosPolicies => (
                "pods start without their bandwidth limits",
                "The cloud's administrator can give it the role admin. From Neutron 2024.2, manager is enough for a user \
                 without the role service",
            ),
            Self::UseOctavia => (
                "Services get no floating IP, and VMs cannot call cluster IPs",
                "The cloud's administrator can give it the role load-balancer_member",
            ),
        };
        format!("Kuryr's user may not {}, so {loss}. {remedy}.", self.action())
    }

    /// Returns the right that a 403 from Neutron is about. Its message lists every rule that the request had to pass,
    /// so of those we take the one that the fewest users pass.
    pub fn refused_in(message: &str) -> Option<Self> {
        let rules = [
            ("_port:binding:", Self::BindPorts),
            ("_port:allowed_address_pairs", Self::AllowAddressPairs),
            ("_port:fixed_ips:ip_address", Self::ChooseAddresses),
            ("_port:mac_address", Self::ChooseAddresses),
            ("rule:create_trunk", Self::CreateTrunks),
            ("rule:create_policy", Self::CreateQosPolicies),
        ];
        rules.into_iter().find_map(|(rule, right)| message.contains(rule).then_some(right))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_blamed_on_the_rule_that_the_fewest_users_pass() {
        let chosen = "(rule:create_port and (rule:create_port:fixed_ips and (rule:create_port:fixed_ips:subnet_id and \
                      rule:create_port:fixed_ips:ip_address))) is disallowed by policy";
        for (message, right) in [
            (chosen, Some(Right::ChooseAddresses)),
            (&format!("rule:create_port:binding:host_id and {chosen}"), Some(Right::BindPorts)),
            ("(rule:update_port and rule:update_port:allowed_address_pairs)", Some(Right::AllowAddressPairs)),
            ("(rule:create_port and rule:create_port:fixed_ips:subnet_id) is disallowed by policy", None),
        ] {
            assert_eq!(Right::refused_in(message), right, "{message}");
        }
    }
}
