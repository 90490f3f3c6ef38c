//! What one side of a channel can prove about itself.

use std::fmt;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use manifest::Role;
use secret::{Digest, Signer};
use tee::{Evidence, Platform, ReportData};

#[derive(Clone, Debug)]
pub enum Credential {
    /// Evidence, and perhaps a lasting key by which a policy can pin this very peer.
    Attested {
        attester: Arc<dyn Attester>,
        key: Option<Signer>,
    },
    Owner(Signer),
}

/// A source of evidence. The caller has no say in the role that the evidence names.
pub trait Attester: fmt::Debug + Send + Sync {
    fn attest(&self, binding: Digest) -> BoxFuture<'_, Result<Evidence, String>>;
}

/// Asks the platform itself, as init does for each member.
#[derive(Clone, Debug)]
pub struct PlatformAttester {
    platform: Arc<dyn Platform>,
    role: Role,
}

impl Credential {
    pub fn attested(attester: impl Attester + 'static, key: Option<Signer>) -> Self {
        Self::Attested { attester: Arc::new(attester), key }
    }
}

impl PlatformAttester {
    pub fn new(platform: Arc<dyn Platform>, role: Role) -> Self {
        Self { platform, role }
    }
}

impl Attester for PlatformAttester {
    fn attest(&self, binding: Digest) -> BoxFuture<'_, Result<Evidence, String>> {
        let platform = self.platform.clone();
        let report_data = ReportData::new(self.role.as_str(), &binding);
        Box::pin(async move {
            let evidence = tokio::task::spawn_blocking(move || platform.evidence(&report_data));
            let evidence = evidence.await.map_err(|_| "the platform's driver stopped")?;
            evidence.map_err(|error| error.to_string())
        })
    }
}
