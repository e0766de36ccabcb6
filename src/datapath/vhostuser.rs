//! Exposes a vhost-user port to its pod as a socket and a file that describes it, in a directory that the pod mounts.

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde_json::json;
use tracing::warn;

use super::{Doing, Error};
use crate::api::attachment::Attachment;
use crate::api::plug::{Devices, SocketMode};
use crate::config::Sockets;
use crate::runtime::replace_file;

fn description_of(attachment: &Attachment, directories: &Sockets) -> PathBuf {
    directories.for_pods.join(format!("{}-{}", attachment.key.container_id, attachment.interface()))
}

fn access_action(path: &Path) -> String {
    format!("use {}, which kuryr-daemon.service must list in ReadWritePaths=", path.display())
}

/// Writes the port's description in the Python Kuryr's format. In `Client` mode, Open vSwitch must already have created
/// the socket.
pub fn publish(attachment: &Attachment, mode: SocketMode, directories: &Sockets) -> Result<(), Error> {
    let socket = Devices::of(&attachment.wiring.port).socket;
    let description = json!({"vhostname": socket, "vhostmac": attachment.wiring.mac, "mode": mode});
    let written = fs::create_dir_all(&directories.for_pods)
        .and_then(|()| replace_file(&description_of(attachment, directories), description.to_string().as_bytes()));
    written.doing(access_action(&directories.for_pods))?;
    if mode == SocketMode::Client { expose_socket(&socket, directories) } else { Ok(()) }
}

/// Moves the socket that Open vSwitch serves to where pods can see it. Open vSwitch creates a new socket whenever it
/// restarts.
pub fn expose_socket(socket: &str, directories: &Sockets) -> Result<(), Error> {
    let served = directories.of_switch.join(socket);
    let seen = directories.for_pods.join(socket);
    if !served.exists() && !seen.exists() {
        let remedy = "Set [vhostuser] ovs_vhu_path to where it makes its sockets";
        return Err(Error(format!("Open vSwitch has made no socket {}. {remedy}", served.display())));
    }
    if !served.exists() || fs::canonicalize(&seen).ok() == fs::canonicalize(&served).ok() {
        return Ok(());
    }
    match fs::rename(&served, &seen) {
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {
            warn!(
                "A socket cannot move to another mount, so {} only points to it, and the pod must mount {} too. Put \
                 [vhostuser] mount_point inside ovs_vhu_path.",
                seen.display(),
                directories.of_switch.display()
            );
            remove(&seen)
                .and_then(|()| std::os::unix::fs::symlink(&served, &seen).doing(access_action(&directories.for_pods)))
        }
        moved => moved.doing(access_action(&directories.of_switch)),
    }
}

pub fn verify(attachment: &Attachment, directories: &Sockets) -> Result<(), Error> {
    let path = description_of(attachment, directories);
    fs::symlink_metadata(&path).map(drop).doing(format!("find {}", path.display()))
}

pub fn unpublish(attachment: &Attachment, directories: &Sockets) -> Result<(), Error> {
    remove(&description_of(attachment, directories))
}

pub fn remove_socket(socket: &str, directories: &Sockets) -> Result<(), Error> {
    remove(&directories.for_pods.join(socket))
}

fn remove(path: &Path) -> Result<(), Error> {
    if fs::symlink_metadata(path).is_ok() { fs::remove_file(path).doing(access_action(path)) } else { Ok(()) }
}
