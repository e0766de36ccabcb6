//! Manages the links and addresses of one network namespace, over netlink.

use std::io;
use std::net::IpAddr;

use futures::TryStreamExt;
use ipnet::IpNet;
use nix::errno::Errno;
use rtnetlink::packet_route::address::{AddressAttribute, AddressHeaderFlags};
use rtnetlink::packet_route::link::{InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkMessage};
use rtnetlink::{Handle, LinkUnspec};

use super::netns::Throwaway;
use super::{Doing, Error};
use crate::api::Mac;

/// This metric marks the addresses that we add to somebody else's link. It has no other effect, because those addresses
/// have no subnet.
const OUR_ADDRESS_MARK: AddressAttribute = AddressAttribute::RoutePriority(107);

pub struct Links(pub(super) Handle);

#[derive(Clone, Default)]
pub struct Link {
    pub index: u32,
    pub is_up: bool,
    pub is_veth: bool,
    pub mtu: Option<u32>,
    /// The index of a veth's other end, in that end's namespace.
    pub peer: Option<u32>,
    pub name: String,
    pub mac: Option<Mac>,
    /// The link is a VLAN, a macvlan or an ipvlan, and so may have the same MAC address as its parent.
    pub is_stacked: bool,
    pub is_ipvlan: bool,
    /// The link is part of a bridge or a bond.
    pub is_enslaved: bool,
}

impl From<LinkMessage> for Link {
    fn from(message: LinkMessage) -> Self {
        let mut link = Self {
            index: message.header.index,
            is_up: message.header.flags.contains(LinkFlags::Up),
            ..Self::default()
        };
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::LinkInfo(info) => {
                    let is = |kind| info.contains(&LinkInfo::Kind(kind));
                    link.is_veth = is(InfoKind::Veth);
                    link.is_ipvlan = is(InfoKind::IpVlan);
                    link.is_stacked = is(InfoKind::Vlan) || is(InfoKind::MacVlan) || link.is_ipvlan;
                }
                LinkAttribute::Mtu(mtu) => link.mtu = Some(mtu),
                LinkAttribute::Link(index) => link.peer = Some(index),
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::Address(octets) => link.mac = octets.try_into().ok().map(Mac),
                LinkAttribute::Controller(_) => link.is_enslaved = true,
                _ => {}
            }
        }
        link
    }
}

pub(super) fn to_io_error(error: rtnetlink::Error) -> io::Error {
    match error {
        rtnetlink::Error::NetlinkError(message) => message.to_io(),
        other => io::Error::other(other),
    }
}

/// Returns `None` instead of an error if the kernel answered with `harmless`.
pub(super) fn ignore_errno<T>(harmless: Errno, outcome: Result<T, rtnetlink::Error>) -> io::Result<Option<T>> {
    match outcome.map_err(to_io_error) {
        Err(error) if error.raw_os_error() == Some(harmless as i32) => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl Links {
    /// Opens a netlink socket in the namespace that the thread is currently in.
    pub fn open(_: &Throwaway) -> Result<Self, Error> {
        let (connection, handle, _) = rtnetlink::new_connection().doing("open a netlink socket")?;
        tokio::spawn(connection);
        Ok(Self(handle))
    }

    pub async fn find(&self, name: &str) -> Result<Option<Link>, Error> {
        let found = self.0.link().get().match_name(name).execute().try_next().await;
        Ok(ignore_errno(Errno::ENODEV, found).doing(format!("look for link {name}"))?.flatten().map(Link::from))
    }

    pub async fn all(&self) -> Result<Vec<Link>, Error> {
        self.0
            .link()
            .get()
            .execute()
            .map_ok(Link::from)
            .try_collect()
            .await
            .map_err(to_io_error)
            .doing("list the links")
    }

    pub async fn require(&self, name: &str) -> Result<Link, Error> {
        self.find(name).await?.ok_or_else(|| Error(format!("Link {name} is gone")))
    }

    /// Returns false if a link with one of the names already exists.
    pub async fn add(&self, link: LinkMessage) -> io::Result<bool> {
        Ok(ignore_errno(Errno::EEXIST, self.0.link().add(link).execute().await)?.is_some())
    }

    /// Returns false if the link's new name is already taken.
    pub async fn change(&self, link: LinkMessage) -> io::Result<bool> {
        Ok(ignore_errno(Errno::EEXIST, self.0.link().set(link).execute().await)?.is_some())
    }

    pub async fn delete(&self, link: &Link) -> io::Result<()> {
        ignore_errno(Errno::ENODEV, self.0.link().del(link.index).execute().await).map(drop)
    }

    pub async fn bring_up(&self, link: &Link) -> io::Result<()> {
        self.change(LinkUnspec::new_with_index(link.index).up().build()).await.map(drop)
    }

    pub async fn add_address(&self, link: &Link, address: IpNet) -> io::Result<()> {
        self.add_address_with(link, address, None).await
    }

    /// Adds the `wanted` addresses to a link that is not ours, and removes all other addresses that we have added in
    /// this way.
    pub async fn set_marked_addresses(&self, wanted: Option<(&Link, &[IpAddr])>) -> io::Result<()> {
        let all: Vec<_> = self.0.address().get().execute().try_collect().await.map_err(to_io_error)?;
        for found in all.into_iter().filter(|found| found.attributes.contains(&OUR_ADDRESS_MARK)) {
            let is_found = |address: &IpAddr| found.attributes.contains(&AddressAttribute::Address(*address));
            if !wanted
                .is_some_and(|(link, addresses)| link.index == found.header.index && addresses.iter().any(is_found))
            {
                ignore_errno(Errno::EADDRNOTAVAIL, self.0.address().del(found).execute().await)?;
            }
        }
        let Some((link, addresses)) = wanted else { return Ok(()) };
        for address in addresses {
            self.add_address_with(link, (*address).into(), Some(OUR_ADDRESS_MARK)).await?;
        }
        Ok(())
    }

    async fn add_address_with(&self, link: &Link, address: IpNet, mark: Option<AddressAttribute>) -> io::Result<()> {
        let mut request = self.0.address().add(link.index, address.addr(), address.prefix_len()).replace();
        request.message_mut().attributes.extend(mark);
        if address.addr().is_ipv6() {
            // Neutron ensures that the address is unique, and duplicate address detection would keep it unusable for a
            // second.
            request.message_mut().header.flags |= AddressHeaderFlags::Nodad;
        }
        request.execute().await.map_err(to_io_error)
    }

    pub async fn addresses(&self, link: &Link) -> io::Result<Vec<IpNet>> {
        let request = self.0.address().get().set_link_index_filter(link.index);
        let messages: Vec<_> = request.execute().try_collect().await.map_err(to_io_error)?;
        let addresses = messages.iter().filter_map(|message| {
            message.attributes.iter().find_map(|attribute| match attribute {
                AddressAttribute::Address(address) => IpNet::new(*address, message.header.prefix_len).ok(),
                _ => None,
            })
        });
        Ok(addresses.collect())
    }
}

pub fn exists(link: &str) -> bool {
    nix::net::if_::if_nametoindex(link) != Err(Errno::ENODEV)
}

/// Turns IPv6 off or on for a link in the current thread's namespace. It writes only if the value differs, because
/// `/proc/sys` may be read-only.
pub(super) fn set_ipv6_disabled(link: &str, disabled: bool) -> io::Result<()> {
    let path = format!("/proc/sys/net/ipv6/conf/{link}/disable_ipv6");
    let wanted = if disabled { "1" } else { "0" };
    if std::fs::read_to_string(&path)?.trim() == wanted { Ok(()) } else { std::fs::write(path, wanted) }
}

/// Returns each address with the name of its link.
fn addresses_of_links() -> impl Iterator<Item = (IpAddr, String)> {
    nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|entry| {
        let address = entry.address?;
        let v4 = address.as_sockaddr_in().map(|it| it.ip().into());
        let v6 = address.as_sockaddr_in6().map(|it| it.ip().into());
        Some((v4.or(v6)?, entry.interface_name))
    })
}

pub fn own_addresses() -> Vec<IpAddr> {
    addresses_of_links().map(|(address, _)| address).collect()
}

/// Returns the name of the link that has this address.
pub fn link_with(wanted: IpAddr) -> Option<String> {
    addresses_of_links().find(|(address, _)| *address == wanted).map(|(_, link)| link)
}

/// Returns false if the link is down or does not exist.
pub fn is_up(link: &str) -> bool {
    let flags = std::fs::read_to_string(format!("/sys/class/net/{link}/flags")).unwrap_or_default();
    i32::from_str_radix(flags.trim().trim_start_matches("0x"), 16).is_ok_and(|flags| flags & nix::libc::IFF_UP != 0)
}
