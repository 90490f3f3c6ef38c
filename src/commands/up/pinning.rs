//! The policy of `up`, which trusts exactly what its own two conclaves' evidence says.

use clock::Clock;
use manifest::Manifest;
use platform::Choice;
use tee::{Policy, Rule};

use crate::failure::Failure;
use crate::output::log;
use crate::state::State;

/// Also leaves that evidence in the state folder, for `phoenix evidence verify`.
pub(super) async fn policy(
    [for_provisioner, for_edge]: &[Manifest; 2],
    platform: &Choice,
    state: &State,
    clock: &Clock,
) -> Result<Policy, Failure> {
    let folder = state.folder("evidence")?;
    let claims = async |name: &str, manifest| {
        let evidence = conclave::evidence(manifest, platform).await?;
        std::fs::write(folder.join(name), evidence.to_file()).map_err(|e| state.unusable(e))?;
        Ok::<_, Failure>(evidence.verify(clock.now())?)
    };
    let provisioner = claims("provisioner", for_provisioner).await?;
    let conclave = claims("conclave", for_edge).await?;
    conclave.warnings().into_iter().for_each(log);
    Ok(Policy {
        provisioner: vec![Rule::pinning(&provisioner)],
        conclave: vec![Rule::pinning(&conclave)],
    })
}
