//! The owner's part in a volume that is anchored at their provisioner: they deposit its key there,
//! for the conclave that this command is about to start.

use std::path::Path;
use std::time::Duration;

use clock::Clock;
use disk::{FolderAnchor, HostFile, Io, Label, Protection, VolumeId};
use manifest::Manifest;
use owner::Session;
use platform::Choice;
use protocol::deposit::Intent;
use tee::{Policy, Rule};
use tokio::task::JoinSet;

use crate::failure::Failure;
use crate::members::fsserver::orders::Purpose;
use crate::members::fsserver::{Provisioner, await_release};
use crate::state::State;
use crate::time::Timing;

pub(super) struct Anchoring {
    pub(super) provisioner: Provisioner,
    pub(super) timing: Timing,
    /// Ends when this is dropped.
    _renewal: JoinSet<()>,
}

struct Depositor {
    state: State,
    clock: Clock,
    volume: VolumeId,
    conclave: Rule,
}

/// An upgrade locks a provisioner's deposits. Commits wait longer than this for the owner.
const RENEW_EVERY: Duration = Duration::from_secs(5);

impl Anchoring {
    /// Gives nothing for a lone volume.
    pub(super) async fn start(
        folder: &Path,
        purpose: Purpose,
        state: &State,
        platform: &Choice,
    ) -> Result<Option<Self>, Failure> {
        let Some((volume, intent)) = anchored(folder, purpose, state)? else { return Ok(None) };
        let timing = Timing::of_owner(&state.home())?;
        let evidence = conclave::evidence(&timing.measure(Manifest::volume()), platform).await?;
        let conclave = Rule::pinning(&evidence.verify(timing.clock.now())?);
        let depositor =
            Depositor { state: state.clone(), clock: timing.clock.clone(), volume, conclave };
        let (provisioner, mut renewal) = (depositor.deposit(intent).await?, JoinSet::new());
        renewal.spawn(async move {
            loop {
                tokio::time::sleep(RENEW_EVERY).await;
                // The fsserver reports a provisioner that it cannot use.
                let _ = depositor.deposit(Intent::Renew).await;
            }
        });
        Ok(Some(Self { provisioner, timing, _renewal: renewal }))
    }
}

impl Depositor {
    /// It reads the owner's policy each time, since an upgrade of the provisioner changes that.
    async fn deposit(&self, intent: Intent) -> Result<Provisioner, Failure> {
        let (contact, volume) = (self.state.contact()?, self.volume);
        let session = Session::open(&self.state.home(), &contact, &self.clock).await?;
        let policy = Policy { conclave: vec![self.conclave.clone()], ..contact.policy };
        let deposit = session.deposit_volume(&volume.to_string(), &policy, intent).await?;
        Ok(Provisioner { addresses: contact.addresses, deposit, volume, pushed: None })
    }
}

fn anchored(
    folder: &Path,
    purpose: Purpose,
    state: &State,
) -> Result<Option<(VolumeId, Intent)>, Failure> {
    // The provisioner of `up` lives in this same folder, and would be put back with it.
    if state.home().contact()?.is_none() || state.path().join("provisioner").is_dir() {
        return Ok(None);
    }
    let intent = match purpose {
        Purpose::Create { .. } => return Ok(Some((VolumeId(secret::random()), Intent::Store))),
        Purpose::Draft { .. } => return Ok(None),
        Purpose::Accept => Intent::Accept,
        _ => Intent::Renew,
    };
    // The id is the host's word, but it only picks a key, and no other key opens the volume.
    let label = await_release(|| Label::read(&HostFile::open_read_only(folder, Io::Sync)?))?;
    let is_lone =
        label.protection == Protection::Verity || FolderAnchor::exists(state.path(), label.id);
    Ok((!is_lone).then_some((label.id, intent)))
}
