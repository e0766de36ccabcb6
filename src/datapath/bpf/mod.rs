//! Loads the socket hooks of `hooks.c`, attaches them to the node's cgroup tree, and writes their maps.
//!
//! The links are pinned, so the hooks go on working when the daemon stops. A daemon never takes over the Service table
//! of an earlier one. It loads a new generation of the hooks, fills that one's maps, and then switches over in one
//! write. It does the same when the table has outgrown its maps.

mod clients;
mod layout;

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use aya::maps::{Array, HashMap, Map, MapData, MapError};
use aya::programs::links::FdLink;
use aya::programs::{CgroupAttachMode, CgroupSockAddr};
use aya::{Ebpf, EbpfLoader, Pod, VerifierLogLevel};
use nix::sys::statfs::{BPF_FS_MAGIC, CGROUP2_SUPER_MAGIC, statfs};
use nix::time::{ClockId, clock_gettime};

pub use self::clients::{Clients, Cookie};
use super::{Doing, Error};
use crate::api::frontend::{Frontend, FrontendKey};
use crate::api::service::Protocol;
use crate::runtime::root_cause;

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/hooks.o"));
/// There are four hooks for each IP family.
const PROGRAMS: usize = 8;
const CLIENTS: &str = "clients";
const PINNED_MAPS: [&str; 5] = ["heartbeat", CLIENTS, "affinities", "peers", "flows"];
/// The kernel allocates a map's hash buckets in advance, so a map starts small.
const MIN_MAP_SIZE: usize = 1024;
/// How long the hooks trust their table after the last heartbeat. A restart or an upgrade takes less than this.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(30);

/// The node's cgroup and BPF file systems.
#[derive(Clone)]
pub struct Mounts(PathBuf);

impl Mounts {
    /// A daemon in a container has mounts of its own, and finds the node's through the node's `/proc`.
    pub fn new(host_proc: Option<&Path>) -> Self {
        Self(host_proc.map_or("/".into(), |proc| proc.join("1/root")).join("sys/fs"))
    }

    fn pins(&self) -> PathBuf {
        self.0.join("bpf/kuryr")
    }

    fn cgroup_root(&self) -> Result<PathBuf, Error> {
        let is_cgroup2 = |path: &PathBuf| statfs(path).is_ok_and(|it| it.filesystem_type() == CGROUP2_SUPER_MAGIC);
        let found = ["cgroup", "cgroup/unified"].map(|name| self.0.join(name)).into_iter().find(is_cgroup2);
        found.ok_or_else(|| Error("The node has no cgroup2 file system. Boot it with cgroup v2".into()))
    }

    fn check(&self) -> Result<(), Error> {
        if !statfs(&self.0.join("bpf")).is_ok_and(|it| it.filesystem_type() == BPF_FS_MAGIC) {
            return Err(Error("The node has no BPF file system. Run `mount -t bpf bpf /sys/fs/bpf`".into()));
        }
        self.cgroup_root().map(drop)
    }

    /// Deletes the pins that `keeps` does not name. The kernel detaches a hook when its pin goes.
    fn unpin(&self, keeps: impl Fn(&str) -> bool) -> Result<(), Error> {
        for pin in fs::read_dir(self.pins()).into_iter().flatten().flatten() {
            if !keeps(&pin.file_name().to_string_lossy()) {
                fs::remove_file(pin.path()).doing(format!("delete {}", pin.path().display()))?;
            }
        }
        Ok(())
    }

    /// Detaches the hooks of every daemon, and frees their maps.
    pub fn detach(&self) -> Result<(), Error> {
        self.unpin(|_| false)
    }
}

pub struct Hooks {
    generation: u64,
    heartbeat: Array<MapData, [u64; 2]>,
    frontends: HashMap<MapData, layout::Address, layout::FrontendValue>,
    backends: HashMap<MapData, layout::Position, layout::Address>,
    members: HashMap<MapData, layout::Translation, u8>,
    nodes: HashMap<MapData, layout::Ip, u8>,
    affinities: HashMap<MapData, layout::AffinityKey, layout::AffinityValue>,
}

/// Hooks that have their table, but that no socket calls yet.
pub struct Unattached {
    hooks: Hooks,
    programs: Ebpf,
}

/// Returns the time in nanoseconds on the clock that the hooks read.
fn now() -> u64 {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(0, |time| Duration::from(time).as_nanos() as u64)
}

fn remove<K: Pod, V: Pod>(map: &mut HashMap<MapData, K, V>, key: &K) -> Result<(), Error> {
    match map.remove(key) {
        Err(MapError::SyscallError(error)) if error.io_error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome.doing("delete from a map of the socket hooks"),
    }
}

fn insert<K: Pod, V: Pod>(map: &mut HashMap<MapData, K, V>, key: K, value: V) -> Result<(), Error> {
    map.insert(key, value, 0).map_err(|error| root_cause(&error)).doing("write to a map of the socket hooks")
}

/// Returns the backends that a client may stay with, and which the hooks must therefore be able to look up.
fn members<'a>(key: &FrontendKey, frontend: Option<&'a Frontend>) -> &'a [SocketAddr] {
    frontend.filter(|it| key.protocol == Protocol::Udp || it.affinity_seconds.is_some()).map_or(&[], |it| &it.backends)
}

/// Loads the programs into the kernel. Without `pins`, they share no map with the hooks that are attached.
fn load_programs(generation: u64, sizes: &[(&str, usize)], pins: Option<&Path>) -> Result<Ebpf, Error> {
    let load = |can_set_error: u8| {
        let mut loader = EbpfLoader::new();
        loader.btf(None).verifier_log_level(VerifierLogLevel::DISABLE);
        loader.override_global("generation", &generation, true).override_global("can_set_error", &can_set_error, true);
        for (map, entries) in sizes {
            loader.map_max_entries(map, (entries + entries / 4).max(MIN_MAP_SIZE).next_power_of_two() as u32);
        }
        for (map, pins) in PINNED_MAPS.iter().filter_map(|map| Some((map, pins?))) {
            loader.map_pin_path(map, pins.join(map));
        }
        let mut programs = loader.load(OBJECT).map_err(|error| root_cause(&error))?;
        for (_, program) in programs.programs_mut() {
            <&mut CgroupSockAddr>::try_from(program).and_then(CgroupSockAddr::load).map_err(|it| root_cause(&it))?;
        }
        Ok::<_, String>(programs)
    };
    // A kernel before 5.18 refuses the helper that sets the error of a refused call.
    load(1).or_else(|_| load(0)).map_err(|cause| {
        Error(format!(
            "The kernel refuses the socket hooks: {cause}. They need Linux 5.14 with CONFIG_CGROUP_BPF, and a daemon that \
             may use the system call bpf"
        ))
    })
}

/// Checks that the node could run the hooks, without attaching them.
pub fn check_kernel(mounts: &Mounts) -> Result<(), Error> {
    mounts.check()?;
    Cookie::current()?;
    load_programs(0, &[], None).map(drop)
}

impl Unattached {
    pub fn load<'a>(
        mounts: &Mounts,
        table: impl Iterator<Item = (&'a FrontendKey, &'a Frontend)> + Clone,
        nodes: &BTreeSet<IpAddr>,
    ) -> Result<Self, Error> {
        fn take<T: TryFrom<Map, Error = MapError>>(programs: &mut Ebpf, name: &str) -> Result<T, Error> {
            let map = programs.take_map(name).ok_or("it is missing").doing(format!("open the map {name}"))?;
            T::try_from(map).doing(format!("open the map {name}"))
        }
        mounts.check()?;
        fs::create_dir_all(mounts.pins()).doing(format!("create {}", mounts.pins().display()))?;
        let sizes = [
            ("frontends", table.clone().count()),
            ("backends", table.clone().map(|(_, frontend)| frontend.backends.len()).sum()),
            ("members", table.clone().map(|(key, frontend)| members(key, Some(frontend)).len()).sum()),
            ("nodes", nodes.len()),
        ];
        let generation = now();
        let mut programs = load_programs(generation, &sizes, Some(&mounts.pins()))?;
        let mut hooks = Hooks {
            generation,
            heartbeat: take(&mut programs, "heartbeat")?,
            frontends: take(&mut programs, "frontends")?,
            backends: take(&mut programs, "backends")?,
            members: take(&mut programs, "members")?,
            nodes: take(&mut programs, "nodes")?,
            affinities: take(&mut programs, "affinities")?,
        };
        hooks.set_nodes(&BTreeSet::new(), nodes)?;
        table.into_iter().try_for_each(|(key, frontend)| hooks.change(key, None, Some(frontend)))?;
        Ok(Self { hooks, programs })
    }

    /// Makes these hooks serve the node in place of any earlier ones.
    pub fn attach(self, mounts: &Mounts) -> Result<Hooks, Error> {
        let Self { mut hooks, mut programs } = self;
        let root = mounts.cgroup_root()?;
        let cgroup = File::open(&root).doing(format!("open {}", root.display()))?;
        let suffix = format!("-{}", hooks.generation);
        let mut links = Vec::new();
        for (name, program) in programs.programs_mut() {
            let attach = |program: &mut CgroupSockAddr| {
                // The kernel takes no flag for a link, which always leaves room for other programs.
                let id = program.attach(&cgroup, CgroupAttachMode::Single)?;
                program.take_link(id)
            };
            let link = <&mut CgroupSockAddr>::try_from(program).and_then(attach).map_err(|error| root_cause(&error));
            let link = link.doing(format!("attach the hook {name} to {}", root.display()))?;
            links.push((name, FdLink::try_from(link).doing("keep a hook attached")?));
        }
        for (name, link) in links {
            link.pin(mounts.pins().join(format!("{name}{suffix}")))
                .map_err(|it| root_cause(&it))
                .doing("pin a hook")?;
        }
        hooks.beat()?;
        mounts.unpin(|name| name.ends_with(&suffix) || PINNED_MAPS.contains(&name))?;
        Ok(hooks)
    }
}

impl Hooks {
    /// Tells the hooks that their table is still being kept up to date.
    pub fn beat(&mut self) -> Result<(), Error> {
        let expiry = now() + HEARTBEAT_TIMEOUT.as_nanos() as u64;
        self.heartbeat.set(0, [self.generation, expiry], 0).doing("write the heartbeat of the socket hooks")
    }

    /// Fails if somebody has deleted a pin, which detaches its hook.
    pub fn check(&self, mounts: &Mounts) -> Result<(), Error> {
        match fs::read_dir(mounts.pins()).map_or(0, Iterator::count) == PINNED_MAPS.len() + PROGRAMS {
            true => Ok(()),
            false => Err(Error(format!("Something has changed {}", mounts.pins().display()))),
        }
    }

    /// Changes a frontend from `old` to `new`. A hook may read it at any moment, so new backends are written before the
    /// count that includes them, and old ones are deleted after. It fails if a map is full.
    pub fn change(&mut self, key: &FrontendKey, old: Option<&Frontend>, new: Option<&Frontend>) -> Result<(), Error> {
        let frontend = layout::key(key);
        let [old_members, new_members] = [old, new].map(|it| HashSet::<_>::from_iter(members(key, it)));
        let [old_backends, new_backends] = [old, new].map(|it| it.map_or(&[][..], |it| &it.backends));
        for backend in new_members.difference(&old_members) {
            insert(&mut self.members, layout::translation(&frontend, **backend), 1)?;
        }
        for (index, backend) in new_backends.iter().enumerate().filter(|(at, it)| old_backends.get(*at) != Some(it)) {
            insert(&mut self.backends, layout::position(&frontend, index), layout::address(*backend))?;
        }
        match new.map(layout::frontend) {
            value if value == old.map(layout::frontend) => {}
            Some(value) => insert(&mut self.frontends, frontend, value)?,
            None => remove(&mut self.frontends, &frontend)?,
        }
        for index in new_backends.len()..old_backends.len() {
            remove(&mut self.backends, &layout::position(&frontend, index))?;
        }
        old_members
            .difference(&new_members)
            .try_for_each(|it| remove(&mut self.members, &layout::translation(&frontend, **it)))
    }

    /// Changes the addresses on which pods can call NodePorts.
    pub fn set_nodes(&mut self, old: &BTreeSet<IpAddr>, new: &BTreeSet<IpAddr>) -> Result<(), Error> {
        old.difference(new).try_for_each(|address| remove(&mut self.nodes, &layout::ip(*address)))?;
        new.difference(old).try_for_each(|address| insert(&mut self.nodes, layout::ip(*address), 1))
    }

    /// Reads a frontend's backends back from the kernel.
    pub fn backends_of(&self, key: &FrontendKey) -> Option<Vec<SocketAddr>> {
        let frontend = layout::key(key);
        let count = layout::read_backend_count(self.frontends.get(&frontend, 0).ok()?);
        let backend = |index| self.backends.get(&layout::position(&frontend, index), 0).ok();
        Some((0..count).filter_map(backend).map(layout::read_address).collect())
    }

    /// Deletes the affinities that have expired, and those of the clients that are `gone`.
    pub fn prune_affinities(&mut self, gone: &HashSet<Cookie>) -> Result<(), Error> {
        let now = now();
        let is_over = |([cookie, ..], [expiry, ..]): &(layout::AffinityKey, layout::AffinityValue)| {
            *expiry < now || gone.contains(&Cookie(*cookie))
        };
        let over = Vec::from_iter(self.affinities.iter().map_while(Result::ok).filter(is_over));
        over.iter().try_for_each(|(key, _)| remove(&mut self.affinities, key))
    }
}
