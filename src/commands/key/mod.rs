//! `phoenix key`: what the owner of a keyserver does with its keys.

mod reach;
mod report;
mod rules;

use std::path::{Path, PathBuf};

use notation::{Domain, Size, file};
use owner::KeyserverLink;
use protocol::keys::owner::{Allow, Csr, Import, Sealing};
use protocol::keys::{Delete, Generate, KeyType, List, Stub};
use reach::Reach;
use rules::RuleFlags;
use secret::{Digest, Secret, TlsKey};
use site::SiteKey;

use crate::failure::Failure;
use crate::output::print;
use crate::state::{Keeper, State};

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    reach: Reach,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Store a private key, and print the stub that a server takes in its place
    Import {
        /// PEM or DER, with no passphrase
        file: PathBuf,
        #[command(flatten)]
        rules: RuleFlags,
    },
    /// Make a key inside the keyserver, and print its stub
    Generate {
        /// p256, p384, ed25519, rsa2048, rsa3072 or rsa4096
        #[arg(long = "type", value_name = "TYPE", default_value = "p256")]
        kind: KeyType,
        #[command(flatten)]
        rules: RuleFlags,
    },
    /// Show the keys, and who may use each for what
    List {
        /// Print the result as JSON
        #[arg(long)]
        json: bool,
    },
    /// Print a key's stub again
    Stub(Named),
    /// Replace all of a key's rules
    Allow {
        #[command(flatten)]
        key: Named,
        #[command(flatten)]
        rules: RuleFlags,
    },
    /// Print a certificate request for a key
    Csr {
        #[command(flatten)]
        key: Named,
        /// A name or an IP address for the certificate; may be repeated
        #[arg(long, value_name = "NAME", required = true)]
        domain: Vec<Domain>,
    },
    /// Destroy a key
    Delete(Named),
    /// Open the store for a new build, or make it, and print the keyserver's identity
    Unlock {
        /// Which builds can open it alone from now on [default: as before, else measurement]
        #[arg(long, value_parser = ["measurement", "signer"])]
        seal: Option<String>,
    },
}

#[derive(Debug, clap::Args)]
struct Named {
    /// A stub's file, or at least 8 digits of the id that `key list` shows
    key: PathBuf,
}

const FILE_LIMIT: Size = Size::mib(4);

impl Arguments {
    pub(crate) fn keeper(&self) -> Keeper {
        if self.reach.keyserver.is_some() { Keeper::NewOwner } else { Keeper::Keyserver }
    }
}

pub(crate) async fn run(arguments: Arguments, state: &State) -> Result<(), Failure> {
    let Arguments { command, reach } = arguments;
    let (mut keys, mut sealing) = (Vec::new(), None);
    match &command {
        Command::Import { file, .. } => keys = read_keys(file)?,
        Command::Unlock { seal: Some(seal) } if seal == "signer" => sealing = Some(Sealing::Signer),
        Command::Unlock { seal: Some(_) } => sealing = Some(Sealing::Measurement),
        Command::Generate { .. } | Command::Unlock { .. } => {}
        _ if reach.has_store(state) => {}
        Command::List { json } => return report::list(&[], *json),
        _ => {
            let folder = state.path().display();
            return Err(Failure::new(format!(
                "{folder} has no keys; --state names another folder"
            )));
        }
    }
    let work = async |link: &KeyserverLink| {
        let identity = link.unlock(sealing).await?;
        match command {
            Command::Import { rules, .. } => {
                for key in keys {
                    report::stub(
                        &link.call(&Import { key: SiteKey(key), rules: rules.rules()? }).await?,
                    )?;
                }
            }
            Command::Generate { kind, rules } => {
                report::stub(&link.call(&Generate { kind, rules: rules.rules()? }).await?)?;
            }
            Command::List { json } => report::list(&link.call(&List).await?, json)?,
            Command::Stub(key) => report::stub(&key.find(link).await?)?,
            Command::Allow { key, rules } => {
                link.call(&Allow { key: key.find(link).await?.id(), rules: rules.rules()? })
                    .await?;
            }
            Command::Csr { key, domain } => {
                let names = domain.iter().map(ToString::to_string).collect();
                report::pem(&link.call(&Csr { key: key.find(link).await?.id(), names }).await?)?;
            }
            Command::Delete(key) => link.call(&Delete(key.find(link).await?.id())).await?,
            Command::Unlock { .. } => print(identity),
        }
        Ok(())
    };
    reach.with_link(state, work).await
}

fn read(path: &Path) -> Result<Secret, Failure> {
    file::read(path, FILE_LIMIT).map(Secret::new).map_err(|error| unusable(path, error))
}

fn read_keys(path: &Path) -> Result<Vec<TlsKey>, Failure> {
    let file = read(path)?;
    TlsKey::read_all(file.expose()).map_err(|error| match Stub::parse(file.expose()) {
        Ok(_) => unusable(path, "it is a stub, whose key is in a keyserver already"),
        Err(_) => unusable(path, error),
    })
}

fn unusable(path: &Path, cause: impl std::fmt::Display) -> Failure {
    Failure::usage(format!("{}: {cause}", path.display()))
}

impl Named {
    async fn find(&self, link: &KeyserverLink) -> Result<Stub, Failure> {
        let is_id = |it: &&str| it.len() >= 8 && it.bytes().all(|byte| byte.is_ascii_hexdigit());
        let id = match self.key.to_str().filter(is_id).filter(|_| !self.key.exists()) {
            Some(digits) => digits.to_ascii_lowercase(),
            None => {
                let stub = Stub::parse(read(&self.key)?.expose());
                id_of(&stub.map_err(|error| unusable(&self.key, error))?)
            }
        };
        let mut stubs = link.call(&List).await?.into_iter().map(|listed| listed.stub);
        let mut next = || stubs.find(|stub| id_of(stub).starts_with(&id));
        match (next(), next()) {
            (Some(stub), None) => Ok(stub),
            (None, _) => Err(Failure::new(format!("the keyserver holds no key {id}"))),
            _ => Err(Failure::usage(format!("several keys start with {id}; give more digits"))),
        }
    }
}

fn id_of(stub: &Stub) -> String {
    Digest::of(&stub.public_key).to_string()
}
