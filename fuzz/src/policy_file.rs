//! `policy.toml`: a policy that is accepted means the same once it is stored in a site.

use std::path::Path;

use notation::{ConfigFile, Format};
use secret::{Digest, Signer};
use tee::Policy;

const STORED: Format = Format::new("policy", 1);

pub fn run(input: &[u8]) {
    if let Ok(policy) = ConfigFile::new(Path::new("policy.toml"), input).parse::<Policy>() {
        assert_eq!(STORED.decode(&STORED.encode(&policy)), Ok(policy));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (key, identity) = (Signer::generate().public_key(), Digest::of(b"a build"));
    crate::texts(&[
        &format!("[[provisioner]]\nplatform = 'snp'\nidentity = ['{identity}']\nkey = '{key}'"),
        &format!("[[conclave]]\nplatform = 'sim'\nroot = '{key}'\nidentity = '{identity}'"),
        &format!(
            "[[conclave]]\nplatform = 'tdx'\nrelease_key = '{key}'\nmin_version = 3\n\
             tcb = ['UpToDate', 'SWHardeningNeeded']\ndebug = true"
        ),
    ])
}
