//! Turns off TX checksum offload, as `ethtool -K LINK tx off` does.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

use nix::libc;

const ETHTOOL_STXCSUM: u32 = 0x17;

#[repr(C)]
struct EthtoolValue {
    command: u32,
    value: u32,
}

nix::ioctl_readwrite_bad!(ethtool, libc::SIOCETHTOOL, libc::ifreq);

/// The link must be in the current thread's namespace. The kernel also turns off segmentation offload.
#[expect(unsafe_code, reason = "the ioctl has no safe wrapper")]
pub fn disable_tx_checksum(link: &str) -> io::Result<()> {
    let mut setting = EthtoolValue { command: ETHTOOL_STXCSUM, value: 0 };
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: (&raw mut setting).cast() },
    };
    for (slot, byte) in request.ifr_name.iter_mut().take(libc::IFNAMSIZ - 1).zip(link.bytes()) {
        *slot = byte as libc::c_char;
    }
    let socket = UnixDatagram::unbound()?;
    // SAFETY: the name ends in a zero, and the data points to the structure that this command reads. Both outlive
    // the call.
    unsafe { ethtool(socket.as_raw_fd(), &raw mut request) }?;
    Ok(())
}
