//! The keys and values of the hooks' maps, as the bytes of the structs in `hooks.c`.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use crate::api::frontend::{Frontend, FrontendKey, Scope};
use crate::api::kuryr_port::HookBypass;
use crate::api::service::Protocol;

pub type Ip = [u8; 16];
pub type Address = [u8; 20];
pub type Position = [u8; 24];
pub type Translation = [u8; 40];
pub type FrontendValue = [u8; 12];
pub type ClientValue = [u8; 8];
/// The first word is the cookie of the client's network namespace.
pub type AffinityKey = [u64; 4];
/// The first word is the time at which the affinity ends.
pub type AffinityValue = [u64; 4];

/// Joins the fields of a struct, and pads them with zeros.
fn join<const N: usize>(fields: &[&[u8]]) -> [u8; N] {
    let mut bytes = fields.iter().copied().flatten();
    std::array::from_fn(|_| bytes.next().copied().unwrap_or_default())
}

pub fn ip(address: IpAddr) -> Ip {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

pub fn address(address: SocketAddr) -> Address {
    join(&[&ip(address.ip()), &address.port().to_be_bytes()])
}

pub fn read_address([ip @ .., high, low, _, _]: Address) -> SocketAddr {
    (Ipv6Addr::from(ip).to_canonical(), u16::from_be_bytes([high, low])).into()
}

pub fn key(key: &FrontendKey) -> Address {
    let protocol = match key.protocol {
        Protocol::Tcp => 6,
        Protocol::Udp => 17,
        Protocol::Sctp => 132,
    };
    join(&[&ip(key.address.ip()), &key.address.port().to_be_bytes(), &[protocol, key.scope as u8]])
}

pub fn position(frontend: &Address, index: usize) -> Position {
    join(&[frontend, &(index as u32).to_ne_bytes()])
}

pub fn translation(frontend: &Address, backend: SocketAddr) -> Translation {
    join(&[frontend, &address(backend)])
}

pub fn frontend(frontend: &Frontend) -> FrontendValue {
    join(&[
        &(frontend.backends.len() as u32).to_ne_bytes(),
        &frontend.affinity_seconds.unwrap_or_default().to_ne_bytes(),
        &[frontend.is_cluster_ip.into(), frontend.has_fallback.into()],
    ])
}

pub fn read_backend_count([a, b, c, d, ..]: FrontendValue) -> usize {
    u32::from_ne_bytes([a, b, c, d]) as usize
}

pub fn client(scope: Scope, bypass: Option<HookBypass>) -> ClientValue {
    let HookBypass { udp, sidecar_user } = bypass.unwrap_or_default();
    join(&[
        &[scope as u8, bypass.is_some().into(), udp.into(), sidecar_user.is_some().into()],
        &sidecar_user.unwrap_or_default().to_ne_bytes(),
    ])
}
