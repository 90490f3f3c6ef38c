//! What a provisioner keeps for a site under a key that only provisioners have.

use std::sync::Arc;

use protocol::provisioner::Grant;
use serde::{Deserialize, Serialize};
use site::{SiteId, VerifiedSite};

use crate::Provisioner;
use crate::registry::{Change, RegistryError};

/// If its key is lost, it starts again from the default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Managed {}

impl Managed {
    /// Adds its part to what keyservers get with the site.
    pub(crate) fn add_to(&self, _site: &VerifiedSite, _grant: &mut Grant) {}

    /// A policy was narrowed, or with `revoke` an edge was compromised.
    pub(crate) fn replace_keys(&mut self, _revoke: bool) {}
}

impl Provisioner {
    /// Commits what `change` does, and returns the number to pass to `await_everywhere`. `change`
    /// sees the newest state of all replicas, and may run more than once.
    #[expect(dead_code)]
    pub(crate) async fn change_managed<T: Send + 'static>(
        self: &Arc<Self>,
        site: SiteId,
        change: impl Fn(&VerifiedSite, &mut Managed) -> T + Send + Sync + 'static,
    ) -> Result<(u64, T), String> {
        self.change(move |registry| {
            let lease = registry.board().get(&site).ok_or(RegistryError::NotYours)?;
            let (mut managed, mut planned) = (lease.secrets.managed.clone(), Change::default());
            let result = change(&lease.site, &mut managed);
            if managed != lease.secrets.managed {
                lease.secrets.put_managed(site, &managed, &mut planned.batch);
            }
            Ok((planned, result))
        })
        .await
    }
}
