//! The `client_cert` and `client_key` keys: what edges show to the site's origins.

use std::fmt;
use std::path::PathBuf;

use notation::{ConfigError, List, Spanned};
use serde::de::value::SeqAccessDeserializer;
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::certificates::Paths;
use super::{Draft, Reader};

#[derive(Debug)]
pub(super) enum ClientCert {
    /// Whether the owner's command is to issue one.
    Issued(bool),
    Files(List<PathBuf>),
}

impl Reader<'_> {
    pub(super) fn add_client_cert(
        &self,
        draft: &mut Draft,
        cert: Option<Spanned<ClientCert>>,
        key: Option<&Paths>,
    ) -> Result<(), ConfigError> {
        match (cert.map(|cert| (cert.span(), cert.into_inner())), key) {
            (Some((at, ClientCert::Files(paths))), key) => {
                // Read as a site with no domains, since a client's certificate need name none.
                let mut own = Draft::new(Vec::new(), Vec::new());
                self.add_chains(&mut own, &Spanned::new(at.clone(), paths), key, "client_key")?;
                if own.keys.len() > 1 {
                    return Err(self.file.error(at, "a site has only one client certificate"));
                }
                draft.client_key = own.keys.pop();
                draft.content.client_chain = own.content.chains.pop();
            }
            (_, Some(key)) => {
                return Err(self
                    .file
                    .error(key.span(), "`client_key` needs a file in `client_cert`"));
            }
            (Some((_, ClientCert::Issued(wanted))), None) => draft.issue_client_cert = wanted,
            (None, None) => {}
        }
        Ok(())
    }
}

impl<'de> Deserialize<'de> for ClientCert {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct FlagOrFiles;

        impl<'de> Visitor<'de> for FlagOrFiles {
            type Value = ClientCert;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("true, or the certificate's file")
            }

            fn visit_bool<E: Error>(self, wanted: bool) -> Result<ClientCert, E> {
                Ok(ClientCert::Issued(wanted))
            }

            fn visit_str<E: Error>(self, path: &str) -> Result<ClientCert, E> {
                Ok(ClientCert::Files(List(vec![path.into()])))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, paths: A) -> Result<ClientCert, A::Error> {
                List::deserialize(SeqAccessDeserializer::new(paths)).map(ClientCert::Files)
            }
        }

        from.deserialize_any(FlagOrFiles)
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::read;

    #[test]
    fn a_client_certificate_is_issued_or_comes_from_files_and_need_name_no_domain() {
        let folder = tempfile::tempdir().unwrap();
        let made = rcgen::generate_simple_self_signed(Vec::new()).unwrap();
        std::fs::write(folder.path().join("c.pem"), made.cert.pem()).unwrap();
        std::fs::write(folder.path().join("k.pem"), made.signing_key.serialize_pem()).unwrap();
        let load =
            |keys: &str| read(folder.path(), &format!("[[site]]\ndomains = 'a.test'\n{keys}"));

        assert!(load("client_cert = true").unwrap()[0].issue_client_cert);
        let draft = load("client_cert = 'c.pem'\nclient_key = 'k.pem'").unwrap().remove(0);
        assert!(draft.client_key.unwrap().0.belongs_to(draft.content.client_chain.unwrap().leaf()));
        assert!(draft.keys.is_empty() && !draft.issue_client_cert);
        assert!(load("client_cert = 'c.pem'").unwrap_err().ends_with("with `client_key`"));
        assert!(
            load("client_key = 'k.pem'").unwrap_err().contains("needs a file in `client_cert`")
        );
    }
}
