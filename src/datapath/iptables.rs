//! Looks for a chain in legacy iptables, which netlink does not show. The iptables programs cannot be used, because
//! they need a raw socket, which the daemon may not open.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

/// The socket options `IPT_SO_GET_INFO` and `IPT_SO_GET_ENTRIES`, which have the same numbers for IPv6.
const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
/// Both structures begin with the table's name.
const NAME_LENGTH: usize = 32;
/// The size of `struct ipt_getinfo`, whose last field is the size of the rules.
const INFO_LENGTH: usize = 84;
/// Where the rules begin in `struct ipt_get_entries`: after the table's name and the size of the rules.
const ENTRIES_OFFSET: usize = (NAME_LENGTH + size_of::<u32>()).next_multiple_of(align_of::<u64>());
const ATTEMPTS: usize = 5;

/// Returns whether the table has the chain, for either IPv4 or IPv6.
pub(super) fn has_chain(table: &str, chain: &str) -> io::Result<bool> {
    for (family, level, list) in [
        (AddressFamily::Inet, libc::IPPROTO_IP, "/proc/thread-self/net/ip_tables_names"),
        (AddressFamily::Inet6, libc::IPPROTO_IPV6, "/proc/thread-self/net/ip6_tables_names"),
    ] {
        // Asking for a table that is not in use would make the kernel load it.
        if std::fs::read_to_string(list).is_ok_and(|names| names.lines().any(|name| name == table)) {
            let socket = socket(family, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
            if defines(&rules(&socket, level, table)?, chain) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// A user-defined chain begins with a rule whose target is `ERROR`. The target's name fills 30 bytes, and the chain's
/// name follows it.
fn defines(rules: &[u8], chain: &str) -> bool {
    let name = [chain.as_bytes(), b"\0"].concat();
    rules.windows(30 + name.len()).any(|bytes| bytes.starts_with(b"ERROR\0") && bytes.ends_with(&name))
}

fn rules(socket: &OwnedFd, level: i32, table: &str) -> Result<Vec<u8>, Errno> {
    let named = |length: usize| Vec::from_iter(table.bytes().chain(std::iter::repeat(0)).take(length));
    for _ in 0..ATTEMPTS {
        let info = get_option(socket, level, GET_INFO, named(INFO_LENGTH))?;
        let size = *info.last_chunk().ok_or(Errno::EINVAL)?;
        let mut request = named(ENTRIES_OFFSET + u32::from_ne_bytes(size) as usize);
        request[NAME_LENGTH..][..size.len()].copy_from_slice(&size);
        match get_option(socket, level, GET_ENTRIES, request) {
            // The table has been replaced between the two calls.
            Err(Errno::EAGAIN) => {}
            outcome => return outcome,
        }
    }
    Err(Errno::EAGAIN)
}

#[expect(unsafe_code, reason = "no safe wrapper reads an option whose buffer is also its question")]
fn get_option(socket: &OwnedFd, level: i32, option: i32, mut buffer: Vec<u8>) -> Result<Vec<u8>, Errno> {
    let mut length = libc::socklen_t::try_from(buffer.len()).map_err(|_| Errno::EOVERFLOW)?;
    // SAFETY: the buffer is as long as `length` says, the kernel writes no more than that, and both outlive the call.
    let outcome =
        unsafe { libc::getsockopt(socket.as_raw_fd(), level, option, buffer.as_mut_ptr().cast(), &raw mut length) };
    Errno::result(outcome).map(|_| buffer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_is_found_by_its_whole_name_and_not_in_a_comment() {
        let has = |kind: &str, text: &str| defines(format!("@\0{kind:\0<30}{text:\0<32}").as_bytes(), "KUBE-SERVICES");
        assert!(has("ERROR", "KUBE-SERVICES"));
        assert!(!has("ERROR", "KUBE-SERVICES-OLD") && !has("comment", "KUBE-SERVICES") && !defines(b"", "A"));
    }
}
