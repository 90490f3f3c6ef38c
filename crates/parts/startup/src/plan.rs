//! The startup configuration (SCONE, section 3.6): all that the owner decides and the host must not.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use notation::{Format, FormatError, Size};
use secret::{Certificate, Key, PublicKey, Secret, TlsKey};
use serde::{Deserialize, Serialize};
use site::Chain;
use tee::Policy;

use crate::Name;

/// The keyserver receives it, keeps the private keys, and passes the plan on to the shield.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Startup {
    pub plan: Plan,
    pub keys: Vec<OwnedKey>,
}

/// A private key, and who may have it sign.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OwnedKey {
    /// The member, and the name of its stub. With none, only the shield uses the key.
    pub holder: Option<(Name, Name)>,
    #[serde(with = "secret::exposed")]
    pub key: TlsKey,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    pub name: Name,
    pub programs: Vec<Program>,
    pub volumes: Vec<Volume>,
    pub keys: Keys,
}

/// These derive from the owner's secret, so they outlast every store.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Keys {
    #[serde(with = "secret::exposed")]
    pub console: Key,
    #[serde(with = "secret::exposed")]
    pub image: Key,
    /// The same for all of an owner's conclaves, which know each other by it.
    #[serde(with = "secret::exposed")]
    pub link: Key,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Program {
    pub name: Name,
    /// The first word is only what the program is told its name is: the measured one always runs.
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub workdir: Option<PathBuf>,
    pub restart: Restart,
    /// Whether the machine's other programs and settings show through, unmeasured.
    pub sees_machine: bool,
    pub secrets: Vec<SecretFile>,
    pub expose: Vec<Exposure>,
    pub connect: Vec<Destination>,
    pub volumes: Vec<Name>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Restart {
    #[default]
    Never,
    OnFailure,
    Always,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SecretFile {
    pub name: Name,
    #[serde(with = "secret::exposed")]
    pub content: Secret,
}

/// A port on which a program may be reached from outside.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Exposure {
    pub port: u16,
    pub guard: Guard,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Guard {
    /// The program speaks TLS itself.
    Passed,
    Tls {
        chain: Chain,
        client_ca: Vec<Certificate>,
    },
    /// Only from the same owner's conclaves that this policy accepts.
    Attested(Policy),
}

/// An address that a program may dial.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Destination {
    pub host: String,
    pub port: u16,
    pub wrapping: Wrapping,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Wrapping {
    Passed,
    Tls(Login),
    Attested(Policy),
}

/// How the shield checks a TLS server, and what it shows in return.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Login {
    pub name: String,
    /// With none, the roots that are built in.
    pub ca: Vec<Certificate>,
    pub chain: Option<Chain>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Volume {
    pub name: Name,
    pub path: PathBuf,
    pub size: Size,
    pub protection: Protection,
    /// The deposit that has its key and its root. With none, the state folder has both.
    pub deposit: Option<Deposited>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Deposited {
    pub id: PublicKey,
    /// Shows that the plan is the owner's. A host can run the same measured programs with a plan of
    /// its own, and the deposit's policy would accept them.
    #[serde(with = "secret::exposed")]
    pass: Key,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Protection {
    #[default]
    #[serde(alias = "encrypted")]
    Vericrypt,
    Crypt,
    /// A folder of the host's.
    Plain,
    /// Measured, and read-only.
    Authenticated,
    /// Measured at the start; changes stay in memory.
    Ephemeral,
}

const FORMAT: Format = Format::new("startup configuration", 1);

impl Startup {
    pub const LIMIT: Size = Size::mib(4);

    pub fn encode(&self) -> Secret {
        Secret::new(FORMAT.encode(self))
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        FORMAT.decode(bytes)
    }
}

impl Keys {
    /// `owner` is the owner's key for all their conclaves.
    pub fn derive(owner: &Key, conclave: &Name) -> Self {
        let own = |label| owner.derive(label, &[conclave.as_bytes()]);
        Self {
            console: own("phoenix console key"),
            image: own("phoenix image key"),
            link: owner.derive("phoenix link key", &[]),
        }
    }
}

impl Deposited {
    /// `key` is what the deposit holds.
    pub fn new(id: PublicKey, key: &Key) -> Self {
        Self { id, pass: key.derive("phoenix volume pass", &[]) }
    }

    pub fn opens(&self, key: &Key) -> bool {
        Self::new(self.id, key).pass == self.pass
    }
}

impl Protection {
    /// Whether the fsserver keeps it.
    pub fn is_encrypted(self) -> bool {
        matches!(self, Self::Vericrypt | Self::Crypt)
    }

    pub fn is_measured(self) -> bool {
        matches!(self, Self::Authenticated | Self::Ephemeral)
    }
}

/// Arguments and environment are secrets.
impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Program").field("name", &self.name).finish_non_exhaustive()
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan").field("name", &self.name).finish_non_exhaustive()
    }
}
