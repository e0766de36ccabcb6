//! Tells the hooks which network namespaces they serve. A node may be a hypervisor, and the hooks leave the sockets of
//! its other namespaces alone.

use std::collections::HashSet;
use std::os::unix::net::UnixDatagram;

use aya::maps::{HashMap, Map, MapData};
use nix::sys::socket::getsockopt;
use nix::{getsockopt_impl, libc, sockopt_impl};

use super::{CLIENTS, Mounts, layout, remove};
use crate::api::frontend::Scope;
use crate::api::kuryr_port::HookBypass;
use crate::datapath::netns::{Netns, on_throwaway_thread};
use crate::datapath::{Doing, Error};

sockopt_impl!(NetnsCookie, GetOnly, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE, u64);

/// The number by which the kernel identifies a network namespace. It is not reused until the machine reboots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cookie(pub(super) u64);

impl Cookie {
    /// Returns the cookie of the calling thread's namespace.
    pub fn current() -> Result<Self, Error> {
        let socket = UnixDatagram::unbound().doing("open a socket")?;
        getsockopt(&socket, NetnsCookie).map(Self).doing("identify a network namespace, which needs Linux 5.14")
    }

    pub async fn of(netns: Netns) -> Result<Self, Error> {
        on_throwaway_thread(async move |thread| thread.enter(&netns).and_then(|()| Self::current())).await
    }
}

pub struct Clients(HashMap<MapData, u64, layout::ClientValue>);

impl Clients {
    /// Returns `None` if no daemon has loaded the hooks.
    pub fn open(mounts: &Mounts) -> Option<Self> {
        let map = MapData::from_pin(mounts.pins().join(CLIENTS)).ok()?;
        HashMap::try_from(Map::HashMap(map)).ok().map(Self)
    }

    pub fn add_host(&mut self) -> Result<Cookie, Error> {
        let cookie = Cookie::current()?;
        self.add(cookie, layout::client(Scope::Host, None)).map(|()| cookie)
    }

    pub fn add_pod(&mut self, cookie: Cookie, bypass: Option<HookBypass>) -> Result<(), Error> {
        self.add(cookie, layout::client(Scope::Pods, bypass))
    }

    fn add(&mut self, Cookie(cookie): Cookie, value: layout::ClientValue) -> Result<(), Error> {
        if self.0.get(&cookie, 0).is_ok_and(|present| present == value) {
            return Ok(());
        }
        self.0.insert(cookie, value, 0).doing("add a network namespace to the socket hooks")
    }

    pub fn all(&self) -> HashSet<Cookie> {
        self.0.keys().map_while(Result::ok).map(Cookie).collect()
    }

    pub fn remove(&mut self, cookie: Cookie) -> Result<(), Error> {
        remove(&mut self.0, &cookie.0)
    }
}
