//! Moves connected UDP sockets to another backend.
//!
//! The hooks choose a backend when a socket connects, and are not asked again when it sends. Destroying the socket
//! would break the many programs that connect only once. So the daemon borrows the socket from its process, and
//! connects it to the same frontend again.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::{SocketAddr, UdpSocket};

use procfs::net::UdpState;
use procfs::process::{FDTarget, Process, all_processes};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::netns::on_throwaway_thread;
use super::{Doing, Error};
use crate::api::udp_flows::StalePeers;

/// Turns an IPv4 address that an IPv6 socket has back into its usual form.
fn canonical(address: SocketAddr) -> SocketAddr {
    (address.ip().to_canonical(), address.port()).into()
}

/// Returns the actual peer of each stale socket, by the socket's inode.
fn find(stale: &StalePeers) -> Result<HashMap<u64, SocketAddr>, Error> {
    let mut namespaces = HashSet::new();
    let mut found = HashMap::new();
    // Any process may exit meanwhile, so errors about one are ignored.
    for process in all_processes().doing("list the node's processes")?.flatten() {
        if std::fs::read_link(format!("/proc/{}/ns/net", process.pid)).is_ok_and(|name| namespaces.insert(name)) {
            let sockets = [process.udp(), process.udp6()].into_iter().flatten().flatten();
            let connected = sockets.filter(|socket| socket.state == UdpState::Established);
            let peers = connected.map(|socket| (socket.inode, canonical(socket.remote_address)));
            found.extend(peers.filter(|(_, peer)| stale.may_include(*peer)));
        }
    }
    Ok(found)
}

fn reconnect(process: &Process, fd: i32, actual: SocketAddr, stale: &StalePeers) -> io::Result<()> {
    let process = pidfd_open(Pid::from_raw(process.pid).ok_or(io::ErrorKind::InvalidInput)?, PidfdFlags::empty())?;
    let socket = UdpSocket::from(pidfd_getfd(process, fd, PidfdGetfdFlags::empty())?);
    // The process may have closed the socket meanwhile, and opened something else with the same number.
    if rustix::net::sockopt::socket_type(&socket)? != rustix::net::SocketType::DGRAM {
        return Ok(());
    }
    // The hooks answer with the frontend that the socket was connected to.
    let called = socket.peer_addr()?;
    if canonical(called) != actual || stale.frontends.contains(&actual) { socket.connect(called) } else { Ok(()) }
}

/// Fails only if the daemon may not borrow sockets. A socket that has just been closed is no error.
pub async fn reconnect_stale(stale: StalePeers) -> Result<(), Error> {
    on_throwaway_thread(async move |_| {
        let mut sockets = find(&stale)?;
        let mut outcome = Ok(());
        for process in all_processes().doing("list the node's processes")?.flatten() {
            if sockets.is_empty() {
                break;
            }
            for file in process.fd().into_iter().flatten().flatten() {
                if let FDTarget::Socket(inode) = file.target
                    && let Some(actual) = sockets.remove(&inode)
                    && let Err(error) = reconnect(&process, file.fd, actual, &stale)
                    && error.kind() == io::ErrorKind::PermissionDenied
                {
                    outcome = Err(error).doing(format!("borrow a socket of process {}", process.pid));
                }
            }
        }
        outcome
    })
    .await
}
