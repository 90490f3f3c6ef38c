//! Keys on the host's disk: a file for each, encrypted under the store's key.
//!
//! That key is kept twice. The seal lets the same build start alone. The lock lets the owner open
//! the store for any build, and each key's file has a copy of it, so no one file can cost them all.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use notation::file::{self, Readers};
use notation::{Format, FormatError, Size, log};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use protocol::keys::owner::{Sealing, Standing, Unlock, Wrapped};
use protocol::keys::{Refusal, Rules};
use secret::{Digest, Key, PublicKey, Secret, Signer, TlsKey};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use site::SiteKey;

use super::key_pair::KeyPair;

#[derive(Debug)]
pub struct Store {
    folder: PathBuf,
    seals: Seals,
    state: Mutex<State>,
}

/// The platform's sealing keys, where it has them.
#[derive(Clone, Debug, Default)]
pub struct Seals {
    pub by_measurement: Option<Key>,
    pub by_signer: Option<Key>,
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Format(#[from] FormatError),
}

#[derive(Debug)]
enum State {
    New,
    Locked(Lock),
    Open(Contents),
}

/// The store while one change has it.
pub(super) struct Open<'a> {
    folder: &'a Path,
    contents: MappedMutexGuard<'a, Contents>,
}

/// What the seal covers, so the host can change none of it.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Contents {
    #[serde(with = "secret::exposed")]
    key: Key,
    owner: PublicKey,
    sealing: Sealing,
    lock: Lock,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Lock {
    wrapped: Wrapped,
    /// Tells the store's key from any other.
    check: Digest,
    /// Of both, to tell a damaged copy from a good one.
    sum: Digest,
}

/// Any of the store's files: the header holds sealed [`Contents`], the others a [`Record`].
#[derive(Serialize, Deserialize)]
struct Stored {
    lock: Lock,
    ciphertext: ByteBuf,
}

#[derive(Serialize, Deserialize)]
struct Record {
    key: SiteKey,
    rules: Rules,
}

const FILE: Format = Format::new("key store's file", 1);
const CONTENTS: Format = Format::new("key store's seal", 1);
const RECORD: Format = Format::new("stored key", 1);
const HEADER: &str = "store";
const EXTENSION: &str = "key";
const PURPOSE: &str = "keyserver's store";
const FILE_LIMIT: Size = Size::mib(4);

impl Store {
    /// It is locked unless one of `seals` opens it.
    pub fn open(folder: &Path, seals: Seals) -> Result<Self, StoreError> {
        files(folder, "new")?.iter().try_for_each(fs::remove_file)?;
        let header = match read(&folder.join(HEADER)) {
            Ok(header) => Some(header),
            Err(StoreError::Io(error)) if error.kind() == io::ErrorKind::NotFound => None,
            Err(StoreError::Format(FormatError::Malformed { .. })) => None,
            Err(error) => return Err(error),
        };
        let unseal = |sealing| {
            let (key, sealed) = (seals.of(sealing)?, &header.as_ref()?.ciphertext);
            CONTENTS.decode(tee::unseal(key, PURPOSE, sealed).ok()?.expose()).ok()
        };
        let state = match unseal(Sealing::Measurement).or_else(|| unseal(Sealing::Signer)) {
            Some(contents) => State::Open(contents),
            None => {
                let others = files(folder, EXTENSION)?.into_iter().filter_map(|it| read(&it).ok());
                let mut locks = header.into_iter().chain(others).map(|stored| stored.lock);
                locks.find(Lock::is_whole).map_or(State::New, State::Locked)
            }
        };
        Ok(Self { folder: folder.into(), seals, state: Mutex::new(state) })
    }

    pub(super) fn opened(&self) -> Result<Open<'_>, Refusal> {
        self.open_in(self.state.lock())
    }

    /// The store, if it is open and `owner`'s.
    pub(super) fn opened_for(&self, owner: PublicKey) -> Result<Open<'_>, Refusal> {
        let open = self.opened()?;
        if open.contents.owner == owner { Ok(open) } else { Err(another_owner()) }
    }

    /// Anyone may have the wrapped key, which the host has too.
    pub(super) fn standing(&self, asker: PublicKey) -> Result<Standing, Refusal> {
        match &*self.state.lock() {
            State::New => return Ok(Standing::New),
            State::Locked(lock) => return Ok(Standing::Locked(lock.wrapped.clone())),
            State::Open(_) => {}
        }
        let open = self.opened_for(asker)?;
        Ok(Standing::Open {
            identity: open.identity().public_key(),
            sealing: open.contents.sealing,
        })
    }

    /// Whoever makes a store is its owner, and so is whoever can unwrap its key.
    pub(super) fn unlock(&self, owner: PublicKey, call: Unlock) -> Result<Open<'_>, Refusal> {
        let mut state = self.state.lock();
        let Unlock { key, wrapped, sealing } = call;
        let lock = Lock::new(&key, wrapped);
        match &*state {
            State::Locked(old) | State::Open(Contents { lock: old, .. })
                if old.check != lock.check =>
            {
                return Err(another_owner());
            }
            _ => {}
        }
        let contents = Contents { key, owner, sealing, lock };
        self.seal(&contents)?;
        *state = State::Open(contents);
        self.open_in(state)
    }

    pub(super) fn reseal(&self, owner: PublicKey, sealing: Sealing) -> Result<(), Refusal> {
        let mut open = self.opened_for(owner)?;
        self.seal(&Contents { sealing, ..open.contents.clone() })?;
        open.contents.sealing = sealing;
        Ok(())
    }

    fn seal(&self, contents: &Contents) -> Result<(), Refusal> {
        let sealed = match self.seals.of(contents.sealing) {
            Some(key) => tee::seal(key, PURPOSE, Secret::new(CONTENTS.encode(contents)).expose()),
            None if contents.sealing == Sealing::Measurement => Vec::new(),
            None => return Err(Refusal::Invalid("this platform cannot seal by signer".into())),
        };
        write(&self.folder.join(HEADER), &contents.lock, sealed)
    }

    fn open_in<'a>(&'a self, state: MutexGuard<'a, State>) -> Result<Open<'a>, Refusal> {
        let contents = MutexGuard::try_map(state, |state| match state {
            State::Open(contents) => Some(contents),
            State::New | State::Locked(_) => None,
        });
        let locked = "the keyserver's store is locked; its owner runs `phoenix key unlock`";
        let contents = contents.map_err(|_| Refusal::Unavailable(locked.into()))?;
        Ok(Open { folder: &self.folder, contents })
    }
}

impl Open<'_> {
    pub(super) fn identity(&self) -> Signer {
        let seed = || self.contents.key.derive("phoenix keyserver identity", &[]);
        vault::within(|| Signer::from_seed(&seed()))
    }

    /// A file that cannot be used is named in the log, and left as it is.
    pub(super) fn read_each(&self, take: impl Fn(TlsKey, Rules) -> Result<(), Refusal>) {
        let load = |path: &Path| -> Result<(), Box<dyn std::error::Error>> {
            let Record { key, rules } = self.decrypt(path, &read(path)?)??;
            Ok(take(key.0, rules)?)
        };
        let found = files(self.folder, EXTENSION).inspect_err(|it| log(format!("keyserver: {it}")));
        for path in found.unwrap_or_default() {
            if let Err(cause) = super::discreetly(|| load(&path)) {
                log(format!(
                    "keyserver: {} is left out: {cause}",
                    notation::printable(&path.to_string_lossy())
                ));
            }
        }
    }

    /// After `Ok` the key is on the disk.
    pub(super) fn write(&self, key: &KeyPair, rules: &Rules) -> Result<(), Refusal> {
        let path = self.path(&key.public_key);
        if let Err(StoreError::Format(newer @ FormatError::Version { .. })) = read(&path) {
            return Err(Refusal::Invalid(newer.to_string()));
        }
        let ciphertext = vault::within(|| {
            let record = Record { key: SiteKey(key.der.clone()), rules: rules.clone() };
            self.records().encrypt(name_of(&path), Secret::new(RECORD.encode(&record)).expose())
        });
        write(&path, &self.contents.lock, ciphertext)
    }

    pub(super) fn remove(&self, public_key: &[u8]) -> Result<(), Refusal> {
        match fs::remove_file(self.path(public_key)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(unwritable(error)),
            _ => File::open(self.folder).and_then(|folder| folder.sync_all()).map_err(unwritable),
        }
    }

    /// A record opens only under its own name, so that deleting a key leaves no second copy.
    fn decrypt<T: DeserializeOwned>(
        &self,
        path: &Path,
        stored: &Stored,
    ) -> Result<Result<T, FormatError>, secret::NotAuthentic> {
        Ok(RECORD.decode(self.records().decrypt(name_of(path), &stored.ciphertext)?.expose()))
    }

    fn records(&self) -> Key {
        self.contents.key.derive("phoenix stored keys", &[])
    }

    fn path(&self, public_key: &[u8]) -> PathBuf {
        self.folder.join(format!("{}.{EXTENSION}", Digest::of(public_key)))
    }
}

impl Seals {
    fn of(&self, sealing: Sealing) -> Option<&Key> {
        match sealing {
            Sealing::Measurement => self.by_measurement.as_ref(),
            Sealing::Signer => self.by_signer.as_ref(),
        }
    }
}

impl Lock {
    fn new(key: &Key, wrapped: Wrapped) -> Self {
        let check = Digest::of(key.derive("phoenix key store check", &[]).expose());
        Self { sum: Self::sum(&wrapped, check), wrapped, check }
    }

    fn is_whole(&self) -> bool {
        self.sum == Self::sum(&self.wrapped, self.check)
    }

    fn sum(wrapped: &Wrapped, check: Digest) -> Digest {
        Digest::of_parts("phoenix key store lock", &[&wrapped.0, &check.0])
    }
}

fn files(folder: &Path, extension: &str) -> io::Result<Vec<PathBuf>> {
    let mut paths =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| path.extension() == Some(OsStr::new(extension)));
    Ok(paths)
}

fn name_of(path: &Path) -> &[u8] {
    path.file_name().unwrap_or_default().as_encoded_bytes()
}

fn read(path: &Path) -> Result<Stored, StoreError> {
    Ok(FILE.decode(&file::read(path, FILE_LIMIT)?)?)
}

fn write(path: &Path, lock: &Lock, ciphertext: Vec<u8>) -> Result<(), Refusal> {
    let bytes = FILE.encode(&Stored { lock: lock.clone(), ciphertext: ciphertext.into() });
    if bytes.len() > FILE_LIMIT.as_usize() {
        return Err(Refusal::Invalid(format!("a key and its rules are at most {FILE_LIMIT}")));
    }
    file::replace(path, &bytes, Readers::User).map_err(unwritable)
}

fn unwritable(error: io::Error) -> Refusal {
    Refusal::Unavailable(format!("the keyserver cannot write to its store: {error}"))
}

fn another_owner() -> Refusal {
    Refusal::Invalid("the keyserver's store has another owner".into())
}
