//! What a conclave consists of: its members, who may call whom, and each one's sandbox.
//!
//! A [`Manifest`] is part of the measurement, so it holds nothing that differs from host to host.

mod role;
mod time;

use notation::Format;
pub use role::{Role, RoleError};
use secret::Digest;
use serde::{Deserialize, Serialize};
pub use time::{TimeTrust, TimeTrustError};

/// Members in the order in which they depend on each other: each calls only earlier ones.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Manifest {
    members: Vec<Entry>,
    time: Option<TimeTrust>,
    #[serde(skip_serializing_if = "Option::is_none")]
    files: Option<Digest>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Unchecked {
    members: Vec<Entry>,
    time: Option<TimeTrust>,
    files: Option<Digest>,
}

/// One member.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    pub role: Role,
    /// The members to which init connects this one.
    pub calls: Vec<Role>,
    pub sandbox: Sandbox,
}

/// Only the last profile lets a member run a program, look into another process, or write outside the folders
/// that it was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sandbox {
    /// May resolve names and dial out.
    Networked,
    /// Has only the sockets that init hands it.
    Isolated,
    /// Keeps its rights, to confine the programs that it starts.
    Supervisor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ManifestError {
    #[error("the manifest has no member")]
    Empty,
    #[error("the manifest names the {0} twice")]
    Twice(Role),
    #[error("the {caller} calls the {callee}, which must come before it in the manifest")]
    Order { caller: Role, callee: Role },
}

const FORMAT: Format = Format::new("manifest", 1);

impl Manifest {
    pub fn new(mut members: Vec<Entry>) -> Result<Self, ManifestError> {
        let mut earlier = Vec::new();
        for Entry { role, calls, .. } in &mut members {
            calls.sort_by_key(|callee| callee.as_str());
            calls.dedup();
            if earlier.contains(role) {
                return Err(ManifestError::Twice(*role));
            }
            if let Some(&callee) = calls.iter().find(|callee| !earlier.contains(callee)) {
                return Err(ManifestError::Order { caller: *role, callee });
            }
            earlier.push(*role);
        }
        if members.is_empty() { Err(ManifestError::Empty) } else { Ok(Self::of(members)) }
    }

    fn of(members: Vec<Entry>) -> Self {
        Self { members, time: None, files: None }
    }

    /// A keyserver, and an edge that calls it.
    pub fn edge() -> Self {
        Self::of(vec![
            Entry { role: Role::Keyserver, calls: vec![], sandbox: Sandbox::Networked },
            Entry { role: Role::Edge, calls: vec![Role::Keyserver], sandbox: Sandbox::Networked },
        ])
    }

    /// A keyserver alone, for the other programs on its machine.
    pub fn keyserver() -> Self {
        Self::of(vec![Entry { role: Role::Keyserver, calls: vec![], sandbox: Sandbox::Networked }])
    }

    /// The two kernel servers, and a shield that runs the programs among the files with this hash.
    pub fn programs(files: Digest) -> Self {
        let server = |role| Entry { role, calls: vec![], sandbox: Sandbox::Networked };
        let calls = vec![Role::Fsserver, Role::Keyserver];
        let shield = Entry { role: Role::Shield, calls, sandbox: Sandbox::Supervisor };
        let members = vec![server(Role::Keyserver), server(Role::Fsserver), shield];
        Self { files: Some(files), ..Self::of(members) }
    }

    /// Of a conclave of unmodified programs.
    pub fn files(&self) -> Option<Digest> {
        self.files
    }

    /// A provisioner alone.
    pub fn provisioner() -> Self {
        Self::of(vec![Entry {
            role: Role::Provisioner,
            calls: vec![],
            sandbox: Sandbox::Networked,
        }])
    }

    /// An fsserver, which may have to reach a provisioner, and the one member that may call it.
    pub fn volume() -> Self {
        Self::of(vec![
            Entry { role: Role::Fsserver, calls: vec![], sandbox: Sandbox::Networked },
            Entry { role: Role::Fsclient, calls: vec![Role::Fsserver], sandbox: Sandbox::Isolated },
        ])
    }

    /// A memserver alone. Its callers are programs outside the conclave.
    pub fn memserver() -> Self {
        Self::of(vec![Entry { role: Role::Memserver, calls: vec![], sandbox: Sandbox::Isolated }])
    }

    /// Callees come before their callers.
    pub fn members(&self) -> &[Entry] {
        &self.members
    }

    /// Names the time servers whose word its members take.
    pub fn with_time(self, time: TimeTrust) -> Self {
        Self { time: Some(time), ..self }
    }

    pub fn time(&self) -> Option<&TimeTrust> {
        self.time.as_ref()
    }

    pub fn member(&self, role: Role) -> Option<&Entry> {
        self.members.iter().find(|entry| entry.role == role)
    }

    pub fn allows(&self, caller: Role, callee: Role) -> bool {
        self.member(caller).is_some_and(|entry| entry.calls.contains(&callee))
    }

    /// What is measured. Equal manifests give equal bytes, and no others do.
    pub fn canonical_bytes(&self) -> Vec<u8> {
        FORMAT.encode(self)
    }
}

impl TryFrom<Unchecked> for Manifest {
    type Error = ManifestError;

    fn try_from(Unchecked { members, time, files }: Unchecked) -> Result<Self, ManifestError> {
        Ok(Self { time, files, ..Self::new(members)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changed(change: impl FnOnce(&mut Vec<Entry>)) -> Result<Manifest, ManifestError> {
        let mut members = Manifest::edge().members;
        change(&mut members);
        Manifest::new(members)
    }

    #[test]
    fn only_the_edge_may_call_the_keyserver() {
        let manifest = Manifest::edge();
        assert!(manifest.allows(Role::Edge, Role::Keyserver));
        assert!(!manifest.allows(Role::Keyserver, Role::Edge));
        assert!(!manifest.allows(Role::Provisioner, Role::Keyserver));
    }

    #[test]
    fn the_graph_and_the_sandbox_are_measured() {
        let bytes = Manifest::edge().canonical_bytes();
        assert_ne!(changed(|all| all[1].calls.clear()).unwrap().canonical_bytes(), bytes);
        let isolated = changed(|all| all[0].sandbox = Sandbox::Isolated).unwrap();
        assert_ne!(isolated.canonical_bytes(), bytes);
        let repeated = changed(|all| all[1].calls.push(Role::Keyserver)).unwrap();
        assert_eq!(repeated.canonical_bytes(), bytes);
    }

    #[test]
    fn the_built_in_manifests_pass_their_own_checks() {
        for manifest in [Manifest::edge(), Manifest::provisioner(), Manifest::volume()] {
            assert_eq!(FORMAT.decode(&manifest.canonical_bytes()), Ok(manifest));
        }
    }

    #[test]
    fn a_graph_that_init_cannot_run_is_refused() {
        assert_eq!(changed(Vec::clear), Err(ManifestError::Empty));
        let twice = changed(|all| all[1].role = Role::Keyserver);
        assert_eq!(twice, Err(ManifestError::Twice(Role::Keyserver)));
        let order = ManifestError::Order { caller: Role::Edge, callee: Role::Keyserver };
        assert_eq!(changed(|all| all.reverse()), Err(order));
    }
}
