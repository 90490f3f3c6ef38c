//! The owner's half of the file: reads the secrets, keys and policies that it names.

use std::convert::Infallible;
use std::net::IpAddr;
use std::ops::Range;
use std::path::{Path, PathBuf};

use notation::{ConfigError, ConfigFile, Domain, List, Size, Spanned, decode_text};
use secret::{Certificate, Key, Secret, TlsKey};
use site::Chain;
use site::config::{read_each, with_issuers};
use tee::Policy;

use super::{ConnectTable, Description, ExposeTable, MemberTable, User, is_variable, listed};
use crate::{
    Destination, Exposure, Guard, Keys, Login, Name, OwnedKey, Plan, Program, Protection,
    SecretFile, Startup, Volume, Wrapping,
};

/// Reads the files that one key of a member names. Its errors have that key's line.
struct Reader<'a> {
    file: &'a ConfigFile,
    span: Range<usize>,
    keys: &'a mut Vec<OwnedKey>,
}

const DEFAULT_SIZE: Size = Size::mib(256);
const MOST_DESTINATIONS: usize = 250;

impl Description {
    /// `owner` is the owner's key for all their conclaves. What `is_shipped` runs on another host,
    /// whose files and folders are not trusted.
    pub fn startup(&self, owner: &Key, is_shipped: bool) -> Result<Startup, ConfigError> {
        let mut keys = Vec::new();
        let program = |member| self.program(member, is_shipped, &mut keys);
        let programs = self.members.iter().map(program).collect::<Result<_, _>>()?;
        let volumes = self.volumes.iter().map(|volume| Volume {
            name: volume.name.get_ref().clone(),
            path: volume.path.get_ref().clone(),
            size: volume.size.unwrap_or(DEFAULT_SIZE),
            protection: volume.protection,
            deposit: None,
        });
        let (name, derived) = (self.name.clone(), Keys::derive(owner, &self.name));
        let plan = Plan { name, programs, volumes: volumes.collect(), keys: derived };
        let startup = Startup { plan, keys };
        if startup.encode().expose().len() > Startup::LIMIT.as_usize() {
            let cause = format!("with its secrets it is over the limit of {}", Startup::LIMIT);
            return Err(ConfigError::in_file(self.file.path(), cause));
        }
        Ok(startup)
    }

    fn program(
        &self,
        member: &MemberTable,
        is_shipped: bool,
        keys: &mut Vec<OwnedKey>,
    ) -> Result<Program, ConfigError> {
        let env = member.env.iter().map(|(name, value)| (name.get_ref().clone(), value.clone()));
        let has_own_root = member.root.is_some() || member.image.is_some();
        let mut program = Program {
            name: member.name.get_ref().clone(),
            command: member.command.get_ref().clone(),
            env: env.collect(),
            user: member.user.as_ref().map(|user| match user {
                User::Name(name) => name.clone(),
                User::Number(number) => number.to_string(),
            }),
            workdir: member.workdir.as_ref().map(|path| path.get_ref().clone()),
            restart: member.restart,
            sees_machine: !(is_shipped || has_own_root || member.only_measured),
            secrets: Vec::new(),
            expose: Vec::new(),
            connect: Vec::new(),
            volumes: listed(&member.volumes).to_vec(),
        };
        if is_shipped {
            self.check_nesting(&program.volumes)?;
        }
        let file = &self.file;
        if let Some(secrets) = &member.secrets {
            let reader = Reader { file, span: secrets.span(), keys };
            secrets.get_ref().iter().try_for_each(|it| reader.secret(&it.0, &mut program))?;
        }
        if let Some(paths) = &member.keys {
            let mut reader = Reader { file, span: paths.span(), keys };
            paths.get_ref().iter().try_for_each(|path| reader.held_key(path, &program.name))?;
        }
        if let Some(tables) = &member.expose {
            let mut reader = Reader { file, span: tables.span(), keys };
            let exposures = tables.get_ref().iter().map(|table| reader.exposure(table));
            program.expose = exposures.collect::<Result<_, _>>()?;
        }
        if let Some(tables) = &member.connect {
            let mut reader = Reader { file, span: tables.span(), keys };
            for table in tables.get_ref().iter() {
                let new = reader.destination(&table.0)?;
                let is_same = |old: &Destination| (&old.host, old.port) == (&new.host, new.port);
                if program.connect.iter().any(is_same) || program.connect.len() == MOST_DESTINATIONS
                {
                    let cause = format!("name each address once, and {MOST_DESTINATIONS} at most");
                    return Err(reader.error(cause));
                }
                program.connect.push(new);
            }
        }
        Ok(program)
    }

    /// The host could move the inner volume's mount point away, and put a folder of its own there.
    fn check_nesting(&self, names: &[Name]) -> Result<(), ConfigError> {
        let volumes = || names.iter().filter_map(|name| self.volume(name));
        for outer in volumes().filter(|it| it.protection == Protection::Plain) {
            let inside = volumes().filter(|it| it.path.get_ref().starts_with(outer.path.get_ref()));
            if let Some(inner) = { inside }.find(|it| it.protection != Protection::Plain) {
                let cause = format!(
                    "the host could replace this volume, as it lies inside the plain volume {}; \
                     put the two side by side",
                    outer.name.get_ref()
                );
                return Err(self.file.error(inner.path.span(), cause));
            }
        }
        Ok(())
    }
}

impl Reader<'_> {
    fn secret(&self, table: &super::SecretTable, program: &mut Program) -> Result<(), ConfigError> {
        let whole = |bytes: &[u8]| Ok::<_, Infallible>(vec![Secret::new(bytes.to_vec())]);
        let content = self.read(std::slice::from_ref(&table.file), whole)?.remove(0);
        let Some(variable) = &table.env else {
            let name = table.name.clone().map_or_else(|| self.name_of(&table.file), Ok)?;
            if program.secrets.iter().any(|other| other.name == name) {
                return Err(self.error(format!("two secrets are named {name}; give one a `name`")));
            }
            program.secrets.push(SecretFile { name, content });
            return Ok(());
        };
        let text = decode_text(content.expose());
        if !is_variable(variable) || text.contains('\0') || table.name.is_some() {
            let cause =
                "a secret with `env` has no `name`, no NUL, and no `=` in the variable's name";
            return Err(self.error(cause));
        }
        program.env.insert(variable.clone(), text.trim_end_matches('\n').to_owned());
        Ok(())
    }

    fn held_key(&mut self, path: &PathBuf, member: &Name) -> Result<(), ConfigError> {
        let holder = Some((member.clone(), self.name_of(path)?));
        let mut keys = self.read(std::slice::from_ref(path), TlsKey::read_all)?;
        match keys.pop() {
            Some(key) if keys.is_empty() && self.keys.iter().all(|it| it.holder != holder) => {
                self.keys.push(OwnedKey { holder, key });
                Ok(())
            }
            _ => Err(self.error("each file in `keys` holds one key, and has a name of its own")),
        }
    }

    fn exposure(&mut self, table: &ExposeTable) -> Result<Exposure, ConfigError> {
        let ExposeTable { port, cert, key, client_ca, attested, .. } = table;
        let guard = match (cert, attested) {
            (Some(cert), None) => Guard::Tls {
                chain: self.chain(cert, key.as_ref())?,
                client_ca: self.certificates(client_ca.as_ref())?,
            },
            (Some(_), Some(_)) => {
                return Err(self.error("a port has `cert` or `attested`, not both"));
            }
            _ if key.is_some() || client_ca.is_some() => {
                return Err(self.error("`key` and `client_ca` need a `cert`"));
            }
            (None, Some(policy)) => Guard::Attested(self.policy(policy)?),
            (None, None) => Guard::Passed,
        };
        Ok(Exposure { port: *port, guard })
    }

    fn destination(&mut self, table: &ConnectTable) -> Result<Destination, ConfigError> {
        let ConnectTable { address, tls, name, ca, cert, key, attested } = table;
        let parts = address.trim().rsplit_once(':').and_then(|(host, port)| {
            Some((host_of(host)?, port.parse().ok().filter(|&port: &u16| port != 0)?))
        });
        let (host, port) =
            parts.ok_or_else(|| self.error(format!("{address:?} is not a HOST:PORT")))?;
        let adds_tls = *tls || name.is_some() || ca.is_some() || cert.is_some();
        let wrapping = match attested {
            _ if key.is_some() && cert.is_none() => return Err(self.error("`key` needs a `cert`")),
            Some(_) if adds_tls => return Err(self.error("an attested link needs no TLS added")),
            Some(policy) => Wrapping::Attested(self.policy(policy)?),
            None if adds_tls => Wrapping::Tls(Login {
                name: host_of(name.as_ref().unwrap_or(&host))
                    .ok_or_else(|| self.error("`name` is the name in the server's certificate"))?,
                ca: self.certificates(ca.as_ref())?,
                chain: cert.as_ref().map(|cert| self.chain(cert, key.as_ref())).transpose()?,
            }),
            None => Wrapping::Passed,
        };
        Ok(Destination { host, port, wrapping })
    }

    /// The key goes to the keyserver.
    fn chain(
        &mut self,
        cert: &[PathBuf],
        key: Option<&List<PathBuf>>,
    ) -> Result<Chain, ConfigError> {
        let certificates = self.read(cert, Certificate::read_all)?;
        let keys = self.read(key.map_or(cert, |key| key), TlsKey::read_all)?;
        let [key] = <[TlsKey; 1]>::try_from(keys).map_err(|_| self.error("name one key"))?;
        let leaves = certificates.iter().filter(|certificate| key.belongs_to(certificate));
        let leaf = leaves.max_by_key(|leaf| leaf.not_after());
        let leaf = leaf.ok_or_else(|| self.error("the key does not match the certificate"))?;
        let chain =
            Chain::try_from(with_issuers(leaf, &certificates)).map_err(|e| self.error(e))?;
        self.keys.push(OwnedKey { holder: None, key });
        Ok(chain)
    }

    fn certificates(&self, paths: Option<&List<PathBuf>>) -> Result<Vec<Certificate>, ConfigError> {
        paths.map_or(Ok(Vec::new()), |paths| self.read(paths, Certificate::read_all))
    }

    fn policy(&self, path: &Path) -> Result<Policy, ConfigError> {
        let policy: Policy = ConfigFile::read(&self.file.resolve(path))?.parse()?;
        if policy.conclave.is_empty() {
            return Err(self.error(format!("{} has no [[conclave]] entry", path.display())));
        }
        Ok(policy)
    }

    fn read<T, E: std::fmt::Display>(
        &self,
        paths: &[PathBuf],
        parse: impl Fn(&[u8]) -> Result<Vec<T>, E>,
    ) -> Result<Vec<T>, ConfigError> {
        read_each(self.file, &Spanned::new(self.span.clone(), List(paths.to_vec())), parse)
    }

    fn name_of(&self, path: &Path) -> Result<Name, ConfigError> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.parse().map_err(|error| self.error(format!("{}: {error}", path.display())))
    }

    fn error(&self, cause: impl std::fmt::Display) -> ConfigError {
        self.file.error(self.span.clone(), cause)
    }
}

/// An address or a name, in the one spelling that can go into `/etc/hosts`.
fn host_of(text: &str) -> Option<String> {
    match text.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>() {
        Ok(address) => Some(address.to_canonical().to_string()),
        Err(_) if text.contains('*') => None,
        Err(_) => text.parse::<Domain>().ok().map(|name| name.as_str().to_owned()),
    }
}
