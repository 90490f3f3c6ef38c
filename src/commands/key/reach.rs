//! How a `key` command gets to a keyserver.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use notation::ConfigFile;
use owner::KeyserverLink;
use tee::Policy;

use crate::commands::keyserver::{self, OWNER_SOCKET, Running, STORE};
use crate::failure::Failure;
use crate::state::State;

#[derive(Debug, clap::Args)]
pub(super) struct Reach {
    /// The owner.sock of a keyserver that has another state folder than yours
    #[arg(long, global = true, value_name = "SOCKET", requires = "policy")]
    pub(super) keyserver: Option<PathBuf>,
    /// What that keyserver must prove
    #[arg(long, global = true, value_name = "FILE", requires = "keyserver")]
    policy: Option<PathBuf>,
}

/// For a keyserver that is starting, or for other commands that run one briefly.
const PATIENCE: Duration = Duration::from_secs(60);

impl Reach {
    /// False if there can be no keys, so that asking about them makes no store.
    pub(super) fn has_store(&self, state: &State) -> bool {
        self.keyserver.is_some() || state.path().join(STORE).exists()
    }

    /// If no keyserver runs in the state folder, one is started for as long as `work` takes.
    pub(super) async fn with_link(
        &self,
        state: &State,
        work: impl AsyncFnOnce(&KeyserverLink) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let read = |path: &Path| ConfigFile::read(path)?.parse::<Policy>();
        if let (Some(socket), Some(policy)) = (&self.keyserver, &self.policy) {
            let (policy, clock) = (read(policy)?, state.clock()?);
            let socket = keyserver::connect(socket)?;
            return work(&keyserver::dial(socket, state, &policy, &clock).await?).await;
        }
        keyserver::make_folder(state)?;
        let started = Instant::now();
        loop {
            if let Some(_lock) = state.try_lock()? {
                let mut running = Running::briefly(state).await?;
                let done = async { work(&running.link().await?).await }.await;
                return done.and(running.stop().await);
            }
            let dialled = async {
                let socket = keyserver::connect(&state.path().join(OWNER_SOCKET))?;
                let policy = read(&state.path().join("policy.toml"))?;
                keyserver::dial(socket, state, &policy, &state.clock()?).await
            };
            match dialled.await {
                Ok(link) => return work(&link).await,
                Err(failure) if started.elapsed() > PATIENCE => {
                    return Err(state.unusable(format!("another phoenix is using it: {failure}")));
                }
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    }
}
