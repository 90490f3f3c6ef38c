//! The simulated platform: a real measurement, signed by a root that the host holds.

use std::fs::File;
use std::io::{self, Read};
use std::sync::OnceLock;

use aws_lc_rs::digest::{Context, SHA256};
use notation::Format;
use secret::{Digest, Key, PublicKey, Signature, Signer};
use serde::{Deserialize, Serialize};

use crate::{Claims, Evidence, Platform, PlatformError, PlatformKind, Refusal, ReportData, Root};

/// For development and CI. Whoever starts one must say [`Sim::WARNING`].
#[derive(Clone, Debug)]
pub struct Sim {
    root: Key,
    identity: Digest,
    debug: bool,
}

#[derive(Serialize, Deserialize)]
struct Report {
    root: PublicKey,
    identity: Digest,
    report_data: ReportData,
    debug: bool,
}

const REPORT: Format = Format::new("sim report", 1);
const LABEL: &str = "phoenix sim report";

impl Sim {
    pub const WARNING: &str = "platform sim gives no protection from the host: \
        root on this machine can read every key and all traffic";

    pub fn new(root: Key, identity: Digest) -> Self {
        Self { root, identity, debug: false }
    }

    /// Reports debug mode, to try a policy against it.
    pub fn in_debug_mode(self) -> Self {
        Self { debug: true, ..self }
    }

    /// The identity of the running executable with this manifest. The file is read only once.
    pub fn measure(manifest: &[u8]) -> io::Result<Digest> {
        static EXECUTABLE: OnceLock<Digest> = OnceLock::new();
        let executable = match EXECUTABLE.get() {
            Some(digest) => *digest,
            // Unlike the executable's path, this still names the running file after an upgrade.
            None => hash(File::open("/proc/self/exe")?)?,
        };
        Ok(Self::identity_of(EXECUTABLE.get_or_init(|| executable), manifest))
    }

    /// `executable` is the file's SHA-256.
    pub fn identity_of(executable: &Digest, manifest: &[u8]) -> Digest {
        Digest::of_parts("phoenix sim identity 1", &[&executable.0, manifest])
    }

    /// What a policy names as `root`.
    pub fn public_root(root: &Key) -> PublicKey {
        signer(root).public_key()
    }
}

impl Platform for Sim {
    fn kind(&self) -> PlatformKind {
        PlatformKind::Sim
    }

    fn evidence(&self, report_data: &ReportData) -> Result<Evidence, PlatformError> {
        let signer = signer(&self.root);
        let mut report = REPORT.encode(&Report {
            root: signer.public_key(),
            identity: self.identity,
            report_data: *report_data,
            debug: self.debug,
        });
        report.extend(signer.sign(LABEL, &report).0);
        Ok(Evidence::new(self.kind(), report, Vec::new()))
    }

    /// It changes with the build, as on hardware, so that recovery is exercised under `sim` too.
    fn sealing_key(&self, role: &str) -> Result<Option<Key>, PlatformError> {
        let context = [&self.identity.0, role.as_bytes(), &[u8::from(self.debug)]];
        Ok(Some(self.root.derive("phoenix sim sealing", &context)))
    }

    /// The root stands for the signer.
    fn signers_sealing_key(&self, role: &str) -> Result<Option<Key>, PlatformError> {
        let context = [role.as_bytes(), &[u8::from(self.debug)]];
        Ok(Some(self.root.derive("phoenix sim sealing by signer", &context)))
    }
}

pub(crate) fn verify(report: &[u8]) -> Result<Claims, Refusal> {
    let (signed, signature) = report
        .split_last_chunk()
        .ok_or_else(|| Refusal::NotGenuine("the sim report is cut short".into()))?;
    let Report { root, identity, report_data, debug } =
        REPORT.decode(signed).map_err(|error| Refusal::NotGenuine(error.to_string()))?;
    root.verify(LABEL, signed, &Signature(*signature))
        .map_err(|_| Refusal::NotGenuine("the sim root did not sign this report".into()))?;
    let claims = Claims::new(PlatformKind::Sim, identity, report_data);
    Ok(Claims { debug, root: Some(Root::Sim(root)), ..claims })
}

fn signer(root: &Key) -> Signer {
    Signer::from_seed(&root.derive("phoenix sim signing", &[]))
}

fn hash(mut file: File) -> io::Result<Digest> {
    let mut context = Context::new(&SHA256);
    let mut block = vec![0; 128 << 10];
    loop {
        match file.read(&mut block) {
            Ok(0) => return Ok(context.into()),
            Ok(length) => context.update(&block[..length]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_identity_is_a_hash_of_the_executable_and_the_manifest() {
        let mut executable = std::fs::read(std::env::current_exe().unwrap()).unwrap();
        let identity = Sim::measure(b"manifest").unwrap();
        assert_eq!(identity, Sim::identity_of(&Digest::of(&executable), b"manifest"));
        assert_ne!(identity, Sim::measure(b"another").unwrap());
        *executable.last_mut().unwrap() ^= 1;
        assert_ne!(identity, Sim::identity_of(&Digest::of(&executable), b"manifest"));
    }

    #[test]
    fn a_report_changed_or_cut_anywhere_is_not_genuine() {
        let sim = Sim::new(Key::generate(), Digest::of(b"build"));
        let report = sim.evidence(&ReportData([7; 64])).unwrap().report;
        assert_eq!(verify(&report).unwrap().report_data, ReportData([7; 64]));
        for at in 0..report.len() {
            let mut changed = report.clone();
            changed[at] ^= 1 << (at % 8);
            assert!(matches!(verify(&changed), Err(Refusal::NotGenuine(_))), "byte {at}");
            assert!(matches!(verify(&report[..at]), Err(Refusal::NotGenuine(_))), "cut at {at}");
        }
    }

    #[test]
    fn each_role_build_and_mode_has_its_own_sealing_key() {
        let root = Key::generate();
        let sim = |build: &[u8]| Sim::new(root.clone(), Digest::of(build));
        let key = sim(b"one").sealing_key("keyserver");
        assert_eq!(key, sim(b"one").sealing_key("keyserver"));
        assert_ne!(key, sim(b"one").sealing_key("edge"));
        assert_ne!(key, sim(b"two").sealing_key("keyserver"));
        assert_ne!(key, sim(b"one").in_debug_mode().sealing_key("keyserver"));
    }
}
