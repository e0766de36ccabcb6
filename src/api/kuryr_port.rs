//! KuryrPort, in which the controller lists the ports of a pod. The daemon on the pod's node reads it to plug them.

use std::sync::LazyLock;

use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::interfaces::{Interface, Interfaces};
use super::kuryr_port_pool::{Claim, KuryrPortPool};
use super::mark::Owner;
use super::pod::Pod;
use super::pod_network::PodNetwork;
use super::pod_options::PodOptionsStatus;
use super::temporary_filter::TemporaryFilter;
use super::vif::Vif;
use super::{
    CompactMeta, Id, ObjectKey, SharedList, SharedStr, api_resource, compact_object, if_readable, is_link_name,
    owned_by,
};

pub const FINALIZER: &str = "kuryr.openstack.org/kuryrport-finalizer";
/// Lets each daemon watch only the KuryrPorts of its own node.
pub const NODE_LABEL: &str = "kuryr.openstack.org/nodeName";
/// The key of the pod's primary interface in `status.vifs`, whatever name the container runtime gives the interface.
pub const PRIMARY: &str = "eth0";

/// Everything that the CRD's schema allows can be parsed, so that one malformed object never fails a whole list.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KuryrPort {
    pub metadata: CompactMeta,
    #[serde(default)]
    pub spec: KuryrPortSpec,
    #[serde(default)]
    pub status: KuryrPortStatus,
}
compact_object!(KuryrPort, KuryrPortKind);

pub struct KuryrPortKind {
    metadata: ObjectMeta,
}
api_resource!(KuryrPortKind, "openstack.org", "KuryrPort", "kuryrports", NamespaceResourceScope);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KuryrPortSpec {
    pub pod_uid: Box<str>,
    pub pod_node_name: SharedStr,
    pub pod_static: bool,
    /// The UID that a static pod has on its node. It stays the same when the mirror pod is recreated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_static_uid: Option<SharedStr>,
    #[serde(deserialize_with = "if_readable", skip_serializing_if = "Option::is_none")]
    pub hook_bypass: Option<HookBypass>,
    #[serde(deserialize_with = "if_readable", skip_serializing_if = "Option::is_none")]
    pub temporary_filter: Option<Box<TemporaryFilter>>,
}

/// Tells the node not to translate a pod's TCP calls to cluster IPs, so that the packets keep their destination.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct HookBypass {
    /// Whether the same goes for UDP.
    pub udp: bool,
    /// The user id of the sidecar to which the pod's calls are redirected. Its own calls are translated.
    pub sidecar_user: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KuryrPortStatus {
    pub vifs: Interfaces,
    /// It is set if the primary interface's port comes from a pool.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<PoolReference>,
    /// The sorted security groups of the pod's ports. They are absent while they are being changed, and if the Python
    /// Kuryr wrote the object.
    #[serde(rename = "securityGroups", deserialize_with = "if_readable", skip_serializing_if = "Option::is_none")]
    pub security_groups: Option<SharedList<Id>>,
    /// The pod options that are in effect. Most pods have none.
    #[serde(deserialize_with = "if_readable", skip_serializing_if = "Option::is_none")]
    #[serde(rename = "choices")]
    pub pod_options: Option<Box<PodOptionsStatus>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PoolReference {
    pub name: SharedStr,
    pub generation: u64,
    /// Whether the port has been given the pod's name, as `port_debug` asks.
    pub named: bool,
}

/// Returns the value of [`NODE_LABEL`] for a node. A label value may have 63 characters and a node name 253, so the
/// name is truncated. Nodes with the same label see each other's KuryrPorts, which is harmless.
pub fn node_label(node_name: &str) -> String {
    let truncated: String = node_name.chars().take(63).collect();
    truncated.trim_end_matches(['-', '.']).to_owned()
}

impl KuryrPort {
    /// Returns a KuryrPort for `pod` that lists no port yet.
    pub fn for_pod(pod: &Pod) -> Self {
        let key = pod.key();
        Self {
            metadata: ObjectMeta {
                namespace: Some(key.namespace),
                name: Some(key.name),
                labels: Some([(NODE_LABEL.into(), node_label(&pod.spec.node_name))].into()),
                finalizers: Some(vec![FINALIZER.into()]),
                owner_references: owned_by(pod),
                ..ObjectMeta::default()
            }
            .into(),
            spec: KuryrPortSpec {
                pod_uid: pod.uid().into(),
                pod_node_name: pod.spec.node_name.clone(),
                pod_static: pod.static_uid().is_some(),
                pod_static_uid: pod.static_uid().map(Into::into),
                hook_bypass: pod.spec.hook_bypass,
                temporary_filter: None,
            },
            status: KuryrPortStatus::default(),
        }
    }

    pub fn key(&self) -> ObjectKey {
        self.metadata.key()
    }

    /// Whether `uid` is the UID of this object's pod, either in the API server or in kubelet.
    pub fn is_for_uid(&self, uid: &str) -> bool {
        *self.spec.pod_uid == *uid || self.spec.pod_static_uid.as_deref() == Some(uid)
    }

    /// Whether this is the KuryrPort of that very pod, and names at least one port.
    pub fn has_port_for(&self, pod: &Pod) -> bool {
        self.is_for(pod) && self.ports().next().is_some()
    }

    /// Whether this object belongs to `pod`. It does not belong to a new pod with the same name.
    pub fn is_for(&self, pod: &Pod) -> bool {
        self.is_for_uid(pod.uid()) || pod.static_uid().is_some_and(|uid| self.is_for_uid(uid))
    }

    pub fn pod_options(&self) -> &PodOptionsStatus {
        static NONE: LazyLock<PodOptionsStatus> = LazyLock::new(PodOptionsStatus::default);
        self.status.pod_options.as_deref().unwrap_or(&NONE)
    }

    pub fn set_pod_options(&mut self, options: PodOptionsStatus) {
        self.status.pod_options = (options != PodOptionsStatus::default()).then(|| options.into());
    }

    /// Whether the pod has ended and its node has been asked to unplug the lasting or borrowed port.
    pub fn is_recalled(&self) -> bool {
        self.pod_options().recalled.is_some()
    }

    /// Returns the owner in the mark of the primary interface's port and floating IP. It does not apply to a pooled
    /// port.
    pub fn primary_owner(&self) -> Owner {
        match self.pod_options().lasting {
            true => Owner::Ordinal(self.key().to_string()),
            false => Owner::Pod(self.spec.pod_uid.to_string()),
        }
    }

    /// Returns the VIF of the primary interface. `Err` says why the stored entry cannot be used.
    pub fn primary_vif(&self) -> Result<Option<&Vif>, &str> {
        self.status.vifs.first.as_ref().map(Interface::vif).transpose()
    }

    /// Returns the name of the pool that the primary interface's port comes from, and the pod's claim on that port.
    pub fn claim(&self) -> Option<(&str, Claim)> {
        let pool = self.status.pool.as_ref()?;
        let port = self.status.vifs.first.as_ref()?.port()?;
        Some((&pool.name, Claim { port, generation: pool.generation }))
    }

    /// Whether this object names exactly this claim for the pod with this UID.
    pub fn records(&self, pod_uid: &str, claim: &Claim) -> bool {
        *self.spec.pod_uid == *pod_uid && self.claim().is_some_and(|(_, own)| own == *claim)
    }

    /// Returns this object with the claimed port of `pool` as its primary interface. Returns `None` if the pool does
    /// not list the port.
    pub fn with_pooled_port(mut self, pool: &KuryrPortPool, class: &PodNetwork, claim: &Claim) -> Option<Self> {
        let listed = pool.spec.ports.get(&claim.port)?;
        self.set_primary_vif(Some(class.vif(&claim.port, &listed.binding, true)));
        self.set_pod_options(class.pod_options());
        self.status.pool = Some(PoolReference { name: pool.name().into(), generation: claim.generation, named: false });
        // A port that is retiring under a running pod may no longer have the security groups of its class.
        self.status.security_groups = (!listed.retire).then(|| class.security_groups.clone());
        Some(self)
    }

    pub fn set_primary_vif(&mut self, vif: Option<Vif>) {
        if self.status.vifs.first.as_ref().and_then(Interface::port).as_ref() != vif.as_ref().map(|vif| &vif.port) {
            self.status.security_groups = None;
        }
        self.status.pool = None;
        self.status.vifs.first = vif.map(|vif| Interface::Readable { default: true, vif, definition: None });
    }

    pub fn set_further_vif(&mut self, name: &str, vif: Vif, definition: &ObjectKey) {
        let definition = Some(definition.to_string().into());
        self.status.vifs.further.insert(name.into(), Interface::Readable { default: false, vif, definition });
    }

    pub fn set_active(&mut self, port: &Id) {
        let Interfaces { first, further } = &mut self.status.vifs;
        for interface in first.iter_mut().chain(further.values_mut()) {
            if let Interface::Readable { vif, .. } = interface {
                vif.active |= vif.port == *port;
            }
        }
    }

    pub fn definition_of(&self, name: &str) -> Option<&str> {
        match self.status.vifs.get(name)? {
            Interface::Readable { definition, .. } => definition.as_deref(),
            Interface::Unreadable { .. } => None,
        }
    }

    /// Returns why one of the pod's interfaces cannot be plugged, if that is so.
    pub fn unusable_reason(&self) -> Option<&str> {
        let misnamed = |name: &str| (!is_link_name(name)).then_some("an interface has a name that no link can have");
        self.status.vifs.iter().find_map(|(name, interface)| interface.vif().err().or_else(|| misnamed(name)))
    }

    /// Iterates in the order in which the VIFs are plugged, which starts with the primary interface.
    pub fn readable_vifs(&self) -> impl Iterator<Item = (&str, &Vif)> {
        self.status.vifs.iter().filter_map(|(name, interface)| Some((name, interface.vif().ok()?)))
    }

    pub fn further_vifs(&self) -> impl Iterator<Item = (&str, &Vif)> {
        self.status.vifs.further.iter().filter_map(|(name, interface)| Some((name.as_str(), interface.vif().ok()?)))
    }

    /// Returns the id of every port that the object lists, even in entries that cannot be parsed otherwise.
    pub fn ports(&self) -> impl Iterator<Item = Id> {
        self.status.vifs.iter().filter_map(|(_, interface)| interface.port())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::api::os_vif;
    use crate::testing;
    use crate::testing::{PYTHON_KURYRPORT, from};

    fn stored() -> Value {
        serde_json::from_str(PYTHON_KURYRPORT).unwrap()
    }

    #[test]
    fn a_python_kuryr_port_is_read_and_written_back_the_same() {
        let kuryr_port = testing::python_kuryr_port();
        let vif = kuryr_port.primary_vif().unwrap().unwrap();
        assert_eq!(vif.port.as_str(), "367ec972-1547-4db2-b00c-d36420310963");
        assert_eq!(vif.network.mtu, Some(1442));
        assert_eq!(vif.network.subnets[0].gateway, "10.244.0.1".parse().ok());
        assert_eq!(json!(kuryr_port)["status"], stored()["status"]);
        assert_eq!(json!(kuryr_port)["spec"], stored()["spec"]);
    }

    #[test]
    fn kuryr_ports_on_one_network_share_its_description() {
        let [one, other] = [(); 2].map(|()| testing::python_kuryr_port().primary_vif().unwrap().unwrap().clone());
        assert_eq!(one.network.subnets.as_ptr(), other.network.subnets.as_ptr());
    }

    #[test]
    fn further_interfaces_are_stored_beside_the_first_and_follow_it() {
        let mut kuryr_port = testing::python_kuryr_port();
        kuryr_port.set_further_vif("data", Vif { port: testing::id("second"), ..testing::vif() }, &kuryr_port.key());
        let stored = json!(kuryr_port);
        assert_eq!(
            BTreeSet::from_iter(stored["status"]["vifs"].as_object().unwrap().keys().map(String::as_str)),
            ["data", "eth0"].into()
        );
        let read: KuryrPort = from(stored);
        assert_eq!(Vec::from_iter(read.ports()), [testing::vif().port, testing::id("second")]);
        assert_eq!(read, kuryr_port);
    }

    #[test]
    fn a_new_kuryr_port_is_what_python_would_make() {
        let python = testing::python_kuryr_port();
        let mut pod = testing::pod(&python.spec.pod_uid);
        crate::testing::rename(&mut pod.metadata, "p");
        let ours = KuryrPort::for_pod(&pod);
        assert_eq!(ours.spec, python.spec);
        for field in ["labels", "finalizers", "ownerReferences"] {
            assert_eq!(json!(ours.metadata)[field], stored()["metadata"][field]);
        }
    }

    #[test]
    fn a_vif_of_another_kind_still_names_its_port() {
        let mut stored = stored();
        stored["status"]["vifs"]["eth0"]["vif"]["versioned_object.name"] = json!("VIFDPDKNested");
        let kuryr_port: KuryrPort = from(stored.clone());
        assert!(kuryr_port.primary_vif().unwrap_err().contains("VIFDPDKNested"));
        assert_eq!(kuryr_port.ports().collect::<Vec<_>>(), [testing::vif().port]);
        assert_eq!(json!(kuryr_port)["status"], stored["status"]);
    }

    #[test]
    fn a_kuryr_port_with_no_spec_or_status_is_read() {
        let kuryr_port: KuryrPort = from(json!({"metadata": {"name": "bare"}}));
        assert_eq!(kuryr_port.primary_vif(), Ok(None));
    }

    #[test]
    fn a_long_node_name_makes_a_valid_label() {
        assert_eq!(node_label("node1.example.org"), "node1.example.org");
        assert_eq!(node_label(&format!("{}.example.org", "n".repeat(62))), "n".repeat(62));
    }

    proptest! {
        #![proptest_config(testing::seeded())]

        #[test]
        fn a_damaged_entry_is_read_and_survives_a_rewrite(
            entry in testing::damaged(stored()["status"]["vifs"]["eth0"].clone())
        ) {
            let read: Interface = from(entry);
            prop_assert_eq!(from::<Interface>(json!(read)), read);
        }
    }

    #[test]
    fn every_plug_is_stored_as_its_os_vif_kind_and_read_back() {
        use crate::api::plug::{Plug, SocketMode};
        for (plug, kind, field, value) in [
            (Plug::Hybrid("br-int".into()), "VIFBridge", "bridge_name", json!("qbr367ec972-15")),
            (
                Plug::VhostUser { bridge: "br-int".into(), mode: SocketMode::Server },
                "VIFVHostUser",
                "vif_name",
                json!("vhu367ec972-15"),
            ),
            (Plug::Vlan(4094), "VIFVlanNested", "vlan_id", json!(4094)),
            (Plug::Macvlan {}, "VIFMacvlanNested", "plugin", json!("noop")),
        ] {
            let vif = Vif { plug, ..crate::testing::vif() };
            let stored = vif.to_os_vif();
            assert_eq!(
                (&stored["versioned_object.name"], &stored["versioned_object.data"][field]),
                (&json!(kind), &value)
            );
            assert_eq!(os_vif::decode(&stored), Ok(vif));
        }
        assert!(os_vif::decode(&Vif { plug: Plug::Vlan(4095), ..crate::testing::vif() }.to_os_vif()).is_err());
    }
}
