//! Serving a volume through FUSE.
//!
//! Every change comes through the kernel, so it may cache pages, names and attributes for as long
//! as it likes, and hold writes back. It also checks permissions and keeps the locks.

mod mount;
mod requests;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use fuser::{BackgroundSession, Config, Session, SessionACL};
pub use mount::{Mount, MountOptions};
use requests::Requests;

use crate::Volume;

/// A volume that threads are serving to the kernel.
#[derive(Debug)]
pub struct Mounted(BackgroundSession);

impl Volume {
    /// `device` is a descriptor of `/dev/fuse` that has been mounted with `default_permissions`, as
    /// [`Mount`] does it. This returns once the kernel has been greeted.
    pub fn serve_fuse(&self, device: OwnedFd) -> io::Result<Mounted> {
        let notifier = Arc::default();
        let requests = Requests::new(self.clone(), Arc::clone(&notifier));
        // The mount's options say who may enter.
        let session = Session::from_fd(requests, device, SessionACL::All, Config::default())?;
        notifier.get_or_init(|| session.notifier());
        session.spawn().map(Mounted)
    }
}

impl Mounted {
    /// Blocks until the volume is unmounted.
    pub fn wait(self) -> io::Result<()> {
        self.0.join()
    }
}
