//! Network namespaces, and the throwaway threads on which we enter them.

use std::fs::{File, Metadata, OpenOptions};
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use nix::sched::{CloneFlags, setns};
use nix::sys::statfs::{NSFS_MAGIC, fstatfs};
use tokio::sync::oneshot;

use super::{Doing, Error};

/// A sandbox's network namespace. It is never the node's own.
#[derive(Clone)]
pub struct Netns(Arc<File>);

impl Netns {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let opening = || format!("open the network namespace {}", path.display());
        // Without the flag, a FIFO at that path would block for ever.
        let file = OpenOptions::new().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path).doing(opening())?;
        if fstatfs(&file).doing(opening())?.filesystem_type() != NSFS_MAGIC {
            return Err(Error(format!("{} is not a network namespace", path.display())));
        }
        let identity = |metadata: Metadata| (metadata.dev(), metadata.ino());
        let ours = std::fs::metadata("/proc/thread-self/ns/net").doing("identify the node's network namespace")?;
        if identity(file.metadata().doing(opening())?) == identity(ours) {
            return Err(Error(format!("{} is the node's own network namespace, not a pod's", path.display())));
        }
        Ok(Self(Arc::new(file)))
    }

    pub(super) fn raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// Holding this proves that the current thread exits when its work is done, and so may safely change its namespace.
pub struct Throwaway(PhantomData<*const ()>);

impl Throwaway {
    /// Moves the thread into the namespace. Sockets that are already open stay in the namespace that they were opened
    /// in.
    pub fn enter(&self, netns: &Netns) -> Result<(), Error> {
        setns(&netns.0, CloneFlags::CLONE_NEWNET).doing("enter the pod's network namespace")
    }
}

/// Runs `work` on a new thread. That also keeps other pods from waiting, because the kernel carries out a netlink
/// request inside the call that sends it, and deleting a link takes tens of milliseconds.
///
/// Dropping the future does not stop the work.
pub async fn on_throwaway_thread<T: Send + 'static>(
    work: impl AsyncFnOnce(Throwaway) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let (done, outcome) = oneshot::channel();
    let run = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().doing("start a thread");
        let _ = done.send(runtime.and_then(|runtime| runtime.block_on(work(Throwaway(PhantomData)))));
    };
    std::thread::Builder::new().name("netlink".into()).spawn(run).doing("start a thread")?;
    outcome.await.doing("finish a netlink call")?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_another_namespace_can_be_opened() {
        let refusal = |path: &str| Netns::open(Path::new(path)).err().unwrap().to_string();
        assert!(refusal("/proc/self/ns/net").contains("the node's own"));
        assert!(refusal("/dev/null").contains("not a network namespace"));
        assert!(refusal("").contains("No such file"));
    }
}
