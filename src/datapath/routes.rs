//! Manages the routes and routing rules of one network namespace.

use std::io;
use std::net::IpAddr;

use futures::TryStreamExt;
use ipnet::IpNet;
use nix::errno::Errno;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteProtocol, RouteScope};
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute};
use rtnetlink::{IpVersion, RouteMessageBuilder};

use super::links::{Link, Links, ignore_errno, to_io_error};
use crate::api::vif::Route;

pub const MAIN_TABLE: u32 = 254;
/// This protocol number marks the routes that we manage, and so may remove.
const OUR_PROTOCOL: RouteProtocol = RouteProtocol::Other(107);
/// Our rules come just before the rule for the main table.
const RULE_PRIORITY: u32 = 32_107;

/// In a pod, each further interface has its own routing table, numbered this plus the interface's index.
const SOURCE_TABLES: u32 = 1000;

struct KernelRoute {
    route: Route,
    table: u32,
    link: Option<u32>,
    message: RouteMessage,
}

fn parse_route(message: RouteMessage) -> Option<KernelRoute> {
    let address = |address: &RouteAddress| match address {
        RouteAddress::Inet(address) => Some(IpAddr::from(*address)),
        RouteAddress::Inet6(address) => Some(IpAddr::from(*address)),
        _ => None,
    };
    let is_v6 = message.header.address_family == AddressFamily::Inet6;
    let mut destination = if is_v6 { IpAddr::from([0; 16]) } else { IpAddr::from([0; 4]) };
    let mut gateway = None;
    let mut table = message.header.table.into();
    let mut link = None;
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Destination(named) => destination = address(named)?,
            RouteAttribute::Gateway(named) => gateway = address(named),
            RouteAttribute::Table(id) => table = *id,
            RouteAttribute::Oif(index) => link = Some(*index),
            _ => {}
        }
    }
    let destination = IpNet::new(destination, message.header.destination_prefix_length).ok()?;
    Some(KernelRoute { route: Route { destination, gateway }, table, link, message })
}

fn route_builder(link: &Link, route: &Route, gateway_is_off_subnet: bool) -> io::Result<RouteMessageBuilder> {
    let builder = RouteMessageBuilder::<IpAddr>::new().output_interface(link.index);
    let builder = builder.destination_prefix(route.destination.addr(), route.destination.prefix_len());
    let builder = match route.gateway {
        Some(gateway) if gateway_is_off_subnet => builder.and_then(|route| route.onlink().gateway(gateway)),
        Some(gateway) => builder.and_then(|route| route.gateway(gateway)),
        None => builder.map(|route| route.scope(RouteScope::Link)),
    };
    builder.map_err(io::Error::other)
}

fn with_source(route: RouteMessageBuilder, source: Option<IpAddr>) -> io::Result<RouteMessageBuilder> {
    match source {
        Some(source) => route.pref_source(source).map_err(io::Error::other),
        None => Ok(route),
    }
}

impl Links {
    async fn routes(&self) -> io::Result<Vec<KernelRoute>> {
        let request = self.0.route().get(RouteMessageBuilder::<IpAddr>::new().build());
        let messages: Vec<_> = request.execute().try_collect().await.map_err(to_io_error)?;
        Ok(messages.into_iter().filter_map(parse_route).collect())
    }

    /// Returns the routes of the main table, except for those through `link`.
    pub async fn routes_besides(&self, link: Option<&Link>) -> io::Result<Vec<Route>> {
        let is_included =
            |it: &KernelRoute| it.table == MAIN_TABLE && link.is_none_or(|link| it.link != Some(link.index));
        Ok(self.routes().await?.into_iter().filter(is_included).map(|found| found.route).collect())
    }

    /// Returns the routes of the main table that are not ours.
    pub async fn foreign_routes(&self) -> io::Result<Vec<Route>> {
        let is_foreign = |it: &KernelRoute| it.table == MAIN_TABLE && it.message.header.protocol != OUR_PROTOCOL;
        Ok(self.routes().await?.into_iter().filter(is_foreign).map(|found| found.route).collect())
    }

    /// Returns false if a route to that destination already exists.
    pub async fn add_route(&self, link: &Link, route: &Route, gateway_is_off_subnet: bool) -> io::Result<bool> {
        let added = self.0.route().add(route_builder(link, route, gateway_is_off_subnet)?.build()).execute().await;
        Ok(ignore_errno(Errno::EEXIST, added)?.is_some())
    }

    /// Adds and removes our own routes on the link until they match `wanted`. Somebody else's route to the same
    /// destination is left alone. It continues after a failure, and returns the first error. New routes get `source` as
    /// their preferred source address.
    pub async fn set_own_routes(
        &self,
        link: &Link,
        table: u32,
        wanted: &[Route],
        source: Option<IpAddr>,
    ) -> io::Result<()> {
        let mut present = self.routes().await?;
        present.retain(|it| (it.table, it.link, it.message.header.protocol) == (table, Some(link.index), OUR_PROTOCOL));
        let mut outcome = Ok(());
        for surplus in present.iter().filter(|found| !wanted.contains(&found.route)) {
            let deleted = self.0.route().del(surplus.message.clone()).execute().await;
            outcome = outcome.and(ignore_errno(Errno::ESRCH, deleted).map(drop));
        }
        for missing in wanted.iter().filter(|route| present.iter().all(|found| found.route != **route)) {
            let message = with_source(route_builder(link, missing, false)?, source)?
                .table_id(table)
                .protocol(OUR_PROTOCOL)
                .build();
            outcome = outcome.and(ignore_errno(Errno::EEXIST, self.0.route().add(message).execute().await).map(drop));
        }
        outcome
    }

    /// Adds or replaces a host route to `address` through this link, with `source` as the preferred source address.
    pub async fn route_host(&self, link: &Link, address: IpAddr, source: Option<IpAddr>) -> io::Result<()> {
        let route =
            with_source(route_builder(link, &Route { destination: address.into(), gateway: None }, false)?, source)?;
        self.0.route().add(route.build()).replace().execute().await.map_err(to_io_error)
    }

    pub async fn unroute_host(&self, link: &Link, address: IpAddr) -> io::Result<()> {
        let route = route_builder(link, &Route { destination: address.into(), gateway: None }, false)?;
        ignore_errno(Errno::ESRCH, self.0.route().del(route.build()).execute().await).map(drop)
    }

    /// Routes packets from `sources` by these routes on the link. All other packets use the main table.
    pub async fn route_sources(&self, link: &Link, sources: &[IpAddr], routes: &[Route]) -> io::Result<()> {
        let table = SOURCE_TABLES.saturating_add(link.index);
        for route in routes {
            let message = route_builder(link, route, route.gateway.is_some())?.table_id(table).build();
            ignore_errno(Errno::EEXIST, self.0.route().add(message).execute().await)?;
        }
        for source in sources {
            let mut request = self.0.rule().add().action(RuleAction::ToTable).table_id(table).priority(RULE_PRIORITY);
            let rule = request.message_mut();
            (rule.header.family, rule.header.src_len) =
                if source.is_ipv4() { (AddressFamily::Inet, 32) } else { (AddressFamily::Inet6, 128) };
            rule.attributes.push(RuleAttribute::Source(*source));
            ignore_errno(Errno::EEXIST, request.execute().await)?;
        }
        Ok(())
    }

    /// Adds a rule that routes packets by `table` if their firewall mark has the bit `mark`.
    pub async fn route_marked(&self, is_v4: bool, mark: u32, table: u32) -> io::Result<()> {
        let mut request =
            self.0.rule().add().action(RuleAction::ToTable).table_id(table).priority(RULE_PRIORITY).fw_mark(mark);
        request.message_mut().header.family = if is_v4 { AddressFamily::Inet } else { AddressFamily::Inet6 };
        request.message_mut().attributes.push(RuleAttribute::FwMask(mark));
        ignore_errno(Errno::EEXIST, request.execute().await).map(drop)
    }

    pub async fn unroute_marked(&self, mark: u32, table: u32) -> io::Result<()> {
        for family in [IpVersion::V4, IpVersion::V6] {
            // A node without IPv6 has no such rules to list.
            let rules: Vec<_> = self.0.rule().get(family).execute().try_collect().await.unwrap_or_default();
            let ours = [RuleAttribute::FwMark(mark), RuleAttribute::Table(table)];
            for rule in rules.into_iter().filter(|rule| ours.iter().all(|it| rule.attributes.contains(it))) {
                ignore_errno(Errno::ENOENT, self.0.rule().del(rule).execute().await)?;
            }
        }
        Ok(())
    }
}
