//! The fsserver, as a member. Keys and roots exist only here, never in the command.

mod anchor;
mod open;
pub(crate) mod orders;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

pub(crate) use anchor::Provisioner;
use channel::{Call, LocalStream, Request, Response};
use conclave::Member;
use fsserver::{FileSystem, Mounted, Owner, Volume};
pub(crate) use open::{VOLUMES, await_release};
use orders::{
    AwaitUnmount, Check, Checked, Close, Export, FUSE, LIMIT, ORDERS, Open, Opened, Purpose,
    Resize, ServeFuse,
};
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

use crate::failure::Failure;
use crate::output::log;

struct Server {
    member: Member,
    open: OnceLock<(Open, Volume)>,
    mounted: Mutex<Option<Mounted>>,
    checked: AtomicU64,
}

/// A mount dies with its server, so a restarted one has no orders, and waits to be stopped.
pub(super) async fn run(member: Member) -> Result<(), Failure> {
    let (open, mounted, checked) = Default::default();
    let server = Arc::new(Server { member: member.clone(), open, mounted, checked });
    if let Some(link) = member.setup().take(ORDERS) {
        let (link, server) = (LocalStream::new(link.into())?, server.clone());
        tokio::spawn(channel::serve(link, LIMIT, move |request| obey(server.clone(), request)));
    }
    member.ready();
    member.stopping().await;
    spawn_blocking(move || server.volume().map_or(Ok(()), |volume| Ok(volume.close()?))).await?
}

async fn obey(server: Arc<Server>, request: Request) -> Response {
    let work = move || match request.method() {
        Open::METHOD => answer(request, |order| server.open(order)),
        ServeFuse::METHOD => answer(request, |ServeFuse| server.serve_fuse()),
        AwaitUnmount::METHOD => answer(request, |AwaitUnmount| {
            let mounted = server.mounted.lock().ok().and_then(|mut mounted| mounted.take());
            Ok(mounted.map_or(Ok(()), Mounted::wait)?)
        }),
        Check::METHOD => answer(request, |Check| {
            let mut progress = |blocks| server.checked.store(blocks, Ordering::Relaxed);
            server.with(|files| Ok(files.check(&mut progress)?))
        }),
        Checked::METHOD => answer(request, |Checked| Ok(server.checked.load(Ordering::Relaxed))),
        Resize::METHOD => answer(request, |Resize(blocks)| {
            server.with(|files| Ok(files.resize(blocks).map(|()| files.usage())?))
        }),
        Export::METHOD => answer(request, |Export| {
            let (order, _) = server.opened()?;
            server.with(|files| files.sync().map(|()| order.export(files.disk()))?)
        }),
        Close::METHOD => answer(request, |Close| Ok(server.volume()?.close()?)),
        _ => request.unknown(),
    };
    spawn_blocking(work).await.unwrap_or_else(|_| Response::failure("the fsserver failed"))
}

fn answer<C: Call>(
    request: Request,
    work: impl FnOnce(C) -> Result<C::Reply, Failure>,
) -> Response {
    request.answer_now(|order| work(order).map_err(|failure| failure.to_string()))
}

impl Server {
    fn open(&self, order: Open) -> Result<Opened, Failure> {
        let (disk, protection) = order.disk(&self.member)?;
        conclave::forbid_new_rings()?;
        let is_read_only = disk.is_read_only();
        let files = match order.purpose {
            Purpose::Create { .. } | Purpose::Draft { .. } => {
                FileSystem::format(disk, Owner::of_this_process())?
            }
            _ => FileSystem::open(disk)?,
        };
        let opened = Opened { protection, is_read_only, usage: files.usage() };
        let volume = Volume::start(files, |error| log(format!("fsserver: {error}")))?;
        self.open
            .set((order, volume.clone()))
            .map_err(|_| Failure::new("a volume is open already"))?;
        tokio::spawn(answer_members(self.member.clone(), volume));
        Ok(opened)
    }

    fn serve_fuse(&self) -> Result<(), Failure> {
        let (mut setups, mut device) = (self.member.setups(), None);
        Handle::current().block_on(setups.wait_for(|setup| {
            device = setup.take(FUSE);
            device.is_some()
        }))?;
        let mounted = device.map(|device| self.volume().map(|volume| volume.serve_fuse(device)));
        *self.mounted.lock().map_err(Failure::new)? = mounted.transpose()?.transpose()?;
        Ok(())
    }

    /// The command reports a failure of `work`, so the log need not.
    fn with<T>(
        &self,
        work: impl FnOnce(&mut FileSystem) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        self.volume()?.with(|files| Ok(work(files)))?
    }

    fn volume(&self) -> Result<&Volume, Failure> {
        Ok(&self.opened()?.1)
    }

    fn opened(&self) -> Result<&(Open, Volume), Failure> {
        self.open.get().ok_or_else(|| Failure::new("no volume is open"))
    }
}

/// Init connects only the members that the manifest names.
async fn answer_members(member: Member, volume: Volume) {
    loop {
        let ((caller, link), volume) = (member.accept().await, volume.clone());
        tokio::spawn(async move {
            if let Err(error) = volume.serve_calls(link).await {
                log(format!("fsserver: the link from the {caller} failed: {error}"));
            }
        });
    }
}
