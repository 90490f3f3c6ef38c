//! The conclave that serves one volume, as the command sees it.

use std::fmt::Display;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use channel::{Call, CallError, Client, LocalStream};
use conclave::{Conclave, Handed, Setup};
use disk::Protection;
use fsserver::Remote;
use manifest::{Manifest, Role};
use platform::Choice;

use super::Place;
use super::anchor::Anchoring;
use crate::failure::Failure;
use crate::host::GRACE;
use crate::members::fsclient::CALLS;
use crate::members::fsserver::VOLUMES;
use crate::members::fsserver::orders::{
    Close, FUSE, LIMIT, ORDERS, Open, Opened, Purpose, ServeFuse,
};
use crate::output::{log, shell_path};
use crate::state::State;

pub(super) struct Server {
    pub(super) opened: Opened,
    conclave: Conclave,
    orders: Orders,
    calls: Option<LocalStream>,
    /// The fsserver's, without its descriptors.
    setup: Setup,
    anchoring: Option<Anchoring>,
}

struct Orders {
    client: Client,
    /// As the user gave it.
    path: PathBuf,
}

/// An order takes as long as the volume is large, or mounted. The link ends if the fsserver does.
const NO_DEADLINE: Duration = Duration::from_secs(20 * 365 * 24 * 3600);

impl Server {
    pub(super) async fn start(
        place: &Place,
        purpose: Purpose,
        state: &State,
    ) -> Result<Self, Failure> {
        let folder: PathBuf = std::path::absolute(&place.path)?.components().collect();
        if !matches!(purpose, Purpose::Create { .. } | Purpose::Draft { .. }) && !folder.is_dir() {
            let path = shell_path(&place.path);
            return Err(Failure::new(format!(
                "{path} is not a volume; `phoenix volume create` makes one"
            )));
        }
        let folders = vec![state.folder(VOLUMES)?, folder.clone()];
        let wanted = platform::Settings::default();
        let collateral = state.path().join("collateral");
        let platform = Choice::new(
            wanted.for_one_machine(),
            &wanted,
            state.home().sim_root()?,
            Some(&collateral),
        );
        let anchoring = Anchoring::start(&folder, purpose, state, &platform).await;
        let anchoring = anchoring.map_err(|cause| about(&place.path, cause))?;
        let (mut manifest, mut setup) = (Manifest::volume(), Setup { folders, ..Setup::default() });
        if let Some(Anchoring { timing, .. }) = &anchoring {
            (manifest, setup) = (timing.measure(manifest), timing.add_to(setup));
        }
        let ((orders, their_orders), (calls, their_calls)) =
            (UnixStream::pair()?, UnixStream::pair()?);
        let setups = [
            (Role::Fsserver, handing(ORDERS, their_orders.into(), setup.clone())),
            (Role::Fsclient, handing(CALLS, their_calls.into(), Setup::default())),
        ];
        let conclave = Conclave::start(&manifest, &platform, setups).await?;
        conclave.ready().await?;
        let orders = Orders {
            client: Client::new(LocalStream::new(orders)?, LIMIT),
            path: place.path.clone(),
        };
        let (state, io, root) = (state.path().into(), place.io, place.root);
        let provisioner = anchoring.as_ref().map(|anchoring| anchoring.provisioner.clone());
        let open = Open { folder: folder.into(), state, purpose, io, root, provisioner };
        match orders.give(&open).await {
            Ok(opened) => Ok(Self {
                opened,
                conclave,
                orders,
                calls: Some(LocalStream::new(calls)?),
                setup,
                anchoring,
            }),
            Err(failure) => {
                _ = conclave.stop(GRACE).await;
                Err(failure)
            }
        }
    }

    pub(super) async fn order<C: Call>(&self, order: &C) -> Result<C::Reply, Failure> {
        self.orders.give(order).await
    }

    /// Runs blocking work on the volume's files, by RPC. There is one link, so call it once.
    pub(super) async fn with_files<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Remote) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let mut files = Remote::new(self.calls.take().ok_or(Failure::new("the link is used up"))?);
        tokio::task::spawn_blocking(move || work(&mut files)).await?
    }

    pub(super) async fn serve_fuse(&self, device: OwnedFd) -> Result<(), Failure> {
        self.conclave.reload(Role::Fsserver, handing(FUSE, device, self.setup.clone())).await?;
        self.order(&ServeFuse).await
    }

    /// Commits and stops, however the work ended. The first failure is the one that is returned.
    pub(super) async fn finish<T>(self, outcome: Result<T, Failure>) -> Result<T, Failure> {
        let closed = self.order(&Close).await;
        let stopped = self.conclave.stop(GRACE).await;
        outcome.and_then(|value| closed.and(stopped.map_err(Failure::from)).map(|()| value))
    }

    pub(super) fn failure(&self, cause: impl Display) -> Failure {
        self.orders.failure(cause)
    }

    /// Says what this volume does not protect from.
    pub(super) fn warn(&self, state: &State) {
        let state = shell_path(state.path());
        match self.opened.protection {
            Protection::Vericrypt if self.anchoring.is_some() => {}
            Protection::Vericrypt => log(format!(
                "this volume has no provisioner, so it is only as fresh as its state folder, {state}, \
                 which also holds its key"
            )),
            Protection::Crypt => {
                log("a crypt volume hides its files, but detects no changes to them")
            }
            Protection::Plain => log("a plain volume hides nothing, and detects no changes"),
            Protection::Verity => log("a read-only volume is authenticated, but not encrypted"),
        }
    }
}

impl Orders {
    async fn give<C: Call>(&self, order: &C) -> Result<C::Reply, Failure> {
        self.client.call(order, NO_DEADLINE).await.map_err(|error| match error {
            CallError::Lost | CallError::Unreachable(_) => {
                self.failure("the fsserver ended; all that was synced is safe")
            }
            error => self.failure(error),
        })
    }

    fn failure(&self, cause: impl Display) -> Failure {
        about(&self.path, cause)
    }
}

fn about(volume: &Path, cause: impl Display) -> Failure {
    Failure::new(format!("{}: {cause}", shell_path(volume)))
}

fn handing(name: &str, descriptor: OwnedFd, setup: Setup) -> Setup {
    Setup { descriptors: vec![(name.into(), Handed::new(descriptor))], ..setup }
}
