//! Queries netfilter over netlink for tables, chains and the ruleset's generation, and deletes tracked UDP connections.

use std::io;
use std::net::SocketAddr;

use netlink_packet_netfilter::conntrack::{ConntrackAttribute, ConntrackMessage, IPTuple, ProtoTuple, Protocol, Tuple};
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, GenAttribute, GenMessage, NfTablesMessage, TableAttribute, TableMessage,
};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily};
use rtnetlink::packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, NetlinkMessage, NetlinkPayload, Nla,
};
use rtnetlink::sys::Socket;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use super::netns::on_throwaway_thread;
use super::{Doing, Error, iptables};
use crate::api::udp_flows::Connection;

const FAMILIES: [NetfilterProtoFamily; 2] = [NetfilterProtoFamily::IPv4, NetfilterProtoFamily::IPv6];
/// The attribute `CTA_ZONE`. Connections in the default zone, which are the node's own, do not have it.
const ZONE: u16 = 18;

/// Passes each reply to `read` as it arrives instead of collecting them, because a hypervisor may track a million
/// connections.
fn send_request(
    family: NetfilterProtoFamily,
    request: impl Into<NetfilterMessageInner>,
    flags: u16,
    mut read: impl FnMut(NetfilterMessageInner),
) -> io::Result<()> {
    let mut request = NetlinkMessage::from(NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), request));
    request.header.flags = NLM_F_REQUEST | flags;
    request.finalize();
    let socket = Socket::new(NETLINK_NETFILTER)?;
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    socket.send(&bytes, 0)?;
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        let mut rest = &datagram[..];
        while !rest.is_empty() {
            let length = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?.length() as usize;
            match NetlinkMessage::<NetfilterMessage>::deserialize(rest).map_err(io::Error::other)?.payload {
                NetlinkPayload::InnerMessage(reply) => read(reply.inner),
                NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
                _ => return Ok(()),
            }
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

/// Returns false instead of an error if the kernel did not find the object.
fn is_found(outcome: io::Result<()>) -> io::Result<bool> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

/// Returns the ruleset's generation, which rises by one with each transaction on any of the node's nftables.
pub async fn generation() -> Result<u32, Error> {
    on_throwaway_thread(async |_| {
        let request = NfTablesMessage::GetGen(GenMessage { attributes: Vec::new() });
        let mut found = None;
        let outcome = send_request(NetfilterProtoFamily::Unspec, request, NLM_F_ACK, |reply| {
            if let NetfilterMessageInner::NfTables(NfTablesMessage::NewGen(GenMessage { attributes })) = reply {
                found = attributes.iter().find_map(|it| if let GenAttribute::Id(id) = it { Some(*id) } else { None });
            }
        });
        outcome.and(found.ok_or(io::ErrorKind::InvalidData.into())).doing("ask the kernel about nftables")
    })
    .await
}

/// Returns whether the current thread's network namespace has the `inet` table. This is far cheaper than starting nft.
pub fn has_table(name: &str) -> Result<bool, Error> {
    let request = NfTablesMessage::GetTable(TableMessage { attributes: vec![TableAttribute::Name(name.into())] });
    is_found(send_request(NetfilterProtoFamily::Inet, request, NLM_F_ACK, drop))
        .doing(format!("look for the table {name}"))
}

/// Returns whether the IPv4 or IPv6 table has the chain, in nftables or in legacy iptables. It does not list the
/// nftables rules, because kube-proxy may have a hundred thousand of them.
pub async fn has_chain(table: &'static str, chain: &'static str) -> Result<bool, Error> {
    on_throwaway_thread(async move |_| {
        let action = || format!("look for the chain {chain} of the table {table}");
        for family in FAMILIES {
            let attributes = vec![ChainAttribute::Table(table.into()), ChainAttribute::Name(chain.into())];
            let request = NfTablesMessage::GetChain(ChainMessage { attributes });
            if is_found(send_request(family, request, NLM_F_ACK, drop)).doing(action())? {
                return Ok(true);
            }
        }
        iptables::has_chain(table, chain).doing(action())
    })
    .await
}

/// Returns the source and the destination of a tuple, or `None` if it is not UDP.
fn udp_ends(tuple: &[Tuple]) -> Option<(SocketAddr, SocketAddr)> {
    let addresses = tuple.iter().find_map(|it| if let Tuple::Ip(addresses) = it { Some(addresses) } else { None })?;
    let ports = tuple.iter().find_map(|it| if let Tuple::Proto(ports) = it { Some(ports) } else { None })?;
    match (&addresses[..], &ports[..]) {
        (
            [IPTuple::SourceAddress(from), IPTuple::DestinationAddress(to)],
            [ProtoTuple::Protocol(Protocol::Udp), ProtoTuple::SourcePort(from_port), ProtoTuple::DestinationPort(port)],
        ) => Some(((*from, *from_port).into(), (*to, *port).into())),
        _ => None,
    }
}

/// Returns the connection and its original tuple, if it is UDP and the node's own. Open vSwitch tracks its ports'
/// connections in the same table, but in other zones.
fn own_udp_connection(attributes: Vec<ConntrackAttribute>) -> Option<(Vec<Tuple>, Connection)> {
    let mut original = Vec::new();
    let mut reply = Vec::new();
    for attribute in attributes {
        match attribute {
            ConntrackAttribute::CtaTupleOrig(tuple) => original = tuple,
            ConntrackAttribute::CtaTupleReply(tuple) => reply = tuple,
            other if other.kind() == ZONE => return None,
            _ => {}
        }
    }
    let connection = Connection { sent_to: udp_ends(&original)?.1, answered_by: udp_ends(&reply)?.0 };
    Some((original, connection))
}

/// Deletes the node's tracked UDP connections that are stale. It continues after a failure, and returns the first
/// error.
pub async fn delete_stale_udp(is_stale: impl Fn(Connection) -> bool + Send + 'static) -> Result<(), Error> {
    on_throwaway_thread(async move |_| {
        let mut outcome = Ok(());
        for family in FAMILIES {
            let listed = send_request(family, ConntrackMessage::Get(Vec::new()), NLM_F_DUMP, |reply| {
                if let NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) = reply
                    && let Some((tuple, _)) = own_udp_connection(attributes).filter(|(_, it)| is_stale(*it))
                {
                    let request = ConntrackMessage::Delete(vec![ConntrackAttribute::CtaTupleOrig(tuple)]);
                    let deleted = is_found(send_request(family, request, NLM_F_ACK, drop));
                    if outcome.is_ok() {
                        outcome = deleted.map(drop);
                    }
                }
            });
            outcome = outcome.and(listed);
        }
        outcome.doing("delete the node's tracked UDP connections")
    })
    .await
}

#[cfg(test)]
mod tests {
    use rtnetlink::packet_core::DefaultNla;

    use super::*;

    fn tuple(protocol: Protocol, from: &str, to: &str) -> Vec<Tuple> {
        let [from, to] = [from, to].map(|end| end.parse::<SocketAddr>().unwrap());
        let from_port = ProtoTuple::SourcePort(from.port());
        let port = ProtoTuple::DestinationPort(to.port());
        vec![
            Tuple::Ip(vec![IPTuple::SourceAddress(from.ip()), IPTuple::DestinationAddress(to.ip())]),
            Tuple::Proto(vec![ProtoTuple::Protocol(protocol), from_port, port]),
        ]
    }

    #[test]
    fn only_udp_in_the_nodes_own_zone_is_considered() {
        let read = |protocol, more: Option<ConntrackAttribute>| {
            let original = ConntrackAttribute::CtaTupleOrig(tuple(protocol, "192.0.2.1:999", "192.0.2.11:30053"));
            let reply = ConntrackAttribute::CtaTupleReply(tuple(protocol, "10.96.0.10:53", "10.244.0.12:999"));
            let (_, it) = own_udp_connection([original, reply].into_iter().chain(more).collect())?;
            Some(format!("{} {}", it.sent_to, it.answered_by))
        };
        assert_eq!(read(Protocol::Udp, None).unwrap(), "192.0.2.11:30053 10.96.0.10:53");
        assert_eq!(read(Protocol::Tcp, None), None);
        assert_eq!(read(Protocol::Udp, Some(ConntrackAttribute::Other(DefaultNla::new(ZONE, vec![0, 7])))), None);
    }
}
