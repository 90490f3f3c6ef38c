//! The owner's account at a CA, and all that is done there outside an order.

use std::pin::Pin;
use std::time::Duration;

use aws_lc_rs::hmac;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use bytes::Bytes;
use clock::Time;
use http::header::{CONTENT_TYPE, LOCATION};
use http::{Method, Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Full};
use instant_acme::{
    BodyWrapper, BytesResponse, CertificateIdentifier, HttpClient, RevocationReason,
    RevocationRequest,
};
use secret::{Certificate, Key};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use site::acme::{Acme, Keys};
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::AuthorityKeyIdentifier;

use crate::error::Error;
use crate::https::{Https, RetryAfter};

/// Kept with each certificate, which can then be revoked whatever the site says by that time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Account {
    pub(crate) directory: String,
    pub(crate) ca: Vec<Certificate>,
    /// The owner's name for it.
    pub(crate) name: String,
    pub(crate) url: String,
    pub(crate) caa_identities: Vec<String>,
    #[serde(with = "secret::exposed")]
    pub(crate) key: Key,
}

/// A CA whose directory has been read.
#[derive(Clone)]
pub(crate) struct Authority {
    https: Https,
    url: String,
    text: Bytes,
    directory: Directory,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Directory {
    new_nonce: String,
    new_account: String,
    renewal_info: Option<String>,
    #[serde(default)]
    meta: Meta,
}

#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Meta {
    caa_identities: Vec<String>,
}

/// When the CA would like a certificate to be renewed (RFC 9773).
#[derive(Clone, Copy, Debug)]
pub(crate) struct Advice {
    pub(crate) start: Time,
    pub(crate) end: Time,
    pub(crate) ask_again: Option<Duration>,
}

const NONCE_TRIES: usize = 3;
const MAX_URL: usize = 2048;
const MAX_CAA_IDENTITIES: usize = 16;

impl Authority {
    pub(crate) async fn open(https: &Https, url: &str) -> Result<Self, Error> {
        let text = accepted(https.send(Request::get(url), "").await?)?.into_body();
        let directory: Directory = serde_json::from_slice(&text)?;
        // instant-acme panics on this one.
        directory.new_nonce.parse::<Uri>().or(Err("the CA's directory has a malformed URL"))?;
        Ok(Self { https: https.clone(), url: url.to_owned(), text, directory })
    }

    /// Finds the account that has this key, or makes it (RFC 8555, 7.3). instant-acme binds an
    /// external account only to a key of its own making, so this one request is made here.
    pub(crate) async fn register(&self, acme: &Acme, keys: &Keys) -> Result<Account, Error> {
        let mut sent = self.send_registration(acme, keys).await;
        for _ in 1..NONCE_TRIES {
            if sent.as_ref().is_err_and(|error| error.is("badNonce")) {
                sent = self.send_registration(acme, keys).await;
            }
        }
        let response = sent?;
        let url = response.headers().get(LOCATION).and_then(|url| url.to_str().ok());
        let url = url.filter(|url| url.len() <= MAX_URL).ok_or("the CA named no account")?;
        let identities = self.directory.meta.caa_identities.iter().filter(|name| name.len() < 254);
        let account = Account {
            directory: self.url.clone(),
            ca: acme.ca.clone(),
            name: acme.account.clone(),
            url: url.to_owned(),
            caa_identities: identities.take(MAX_CAA_IDENTITIES).cloned().collect(),
            key: keys.account.clone(),
        };
        let known: Value = serde_json::from_slice(response.body()).unwrap_or_default();
        let existed = response.status() == StatusCode::OK;
        if existed && !acme.contact.is_empty() && known["contact"] != json!(acme.contact) {
            let contacts: Vec<&str> = acme.contact.iter().map(String::as_str).collect();
            // A CA that keeps no contacts still issues certificates.
            let _ = self.log_in(&account).await?.update_contacts(&contacts).await;
        }
        Ok(account)
    }

    async fn send_registration(&self, acme: &Acme, keys: &Keys) -> Result<Response<Bytes>, Error> {
        let (url, pkcs8) = (&self.directory.new_account, keys.account.to_p256_pkcs8());
        let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, pkcs8.expose())
            .or(Err("the account's key is not valid; choose another `account`"))?;
        let (x, y) = key.public_key().as_ref()[1..].split_at(32);
        let jwk =
            json!({ "crv": "P-256", "kty": "EC", "x": BASE64.encode(x), "y": BASE64.encode(y) });
        let mut payload = json!({ "termsOfServiceAgreed": true, "contact": acme.contact });
        if let Some(id) = &acme.binding_id {
            let mac_key = hmac::Key::new(hmac::HMAC_SHA256, keys.secrets.binding.expose());
            let header = json!({ "alg": "HS256", "kid": id, "url": url });
            let mac = |input: &[u8]| Ok(hmac::sign(&mac_key, input));
            payload["externalAccountBinding"] = jws(&header, &jwk, mac)?;
        }
        let fresh = self.https.send(Request::head(&self.directory.new_nonce), "").await?;
        let nonce = fresh.headers().get("replay-nonce").and_then(|nonce| nonce.to_str().ok());
        let nonce = nonce.ok_or("the CA gave no nonce")?;
        let header = json!({ "alg": "ES256", "jwk": jwk, "nonce": nonce, "url": url });
        let sign = |input: &[u8]| key.sign(&SystemRandom::new(), input).or(Err("signing failed"));
        let body = jws(&header, &payload, sign)?.to_string();
        let request = Request::post(url).header(CONTENT_TYPE, "application/jose+json");
        accepted(self.https.send(request, body).await?)
    }

    pub(crate) async fn log_in(&self, account: &Account) -> Result<instant_acme::Account, Error> {
        let builder = instant_acme::Account::builder_with_http(Box::new(self.clone()));
        let key = account.key.to_p256_pkcs8();
        Ok(builder.from_parts(account.url.clone(), key.expose().into(), self.url.clone()).await?)
    }

    /// The certificate's name in RFC 9773, if this CA follows that.
    pub(crate) fn renewal_id(&self, leaf: &Certificate) -> Option<CertificateIdentifier<'static>> {
        self.directory.renewal_info.as_ref().and_then(|_| renewal_id(leaf))
    }

    pub(crate) async fn advice(&self, leaf: &Certificate) -> Option<Advice> {
        let base = self.directory.renewal_info.as_ref()?.trim_end_matches('/');
        let request = Request::get(format!("{base}/{}", renewal_id(leaf)?));
        let response = accepted(self.https.send(request, "").await.ok()?).ok()?;
        let body: Value = serde_json::from_slice(response.body()).ok()?;
        let time = |name: &str| body["suggestedWindow"][name].as_str()?.parse::<Time>().ok();
        let (start, end) = (time("start")?, time("end")?);
        let ask_again = response.extensions().get().map(|&RetryAfter(wait)| wait);
        (start < end).then_some(Advice { start, end, ask_again })
    }

    pub(crate) async fn revoke(&self, account: &Account, leaf: &Certificate) -> Result<(), Error> {
        let (certificate, reason) = (&leaf.der(), Some(RevocationReason::KeyCompromise));
        let account = self.log_in(account).await?;
        let revoked = account.revoke(&RevocationRequest { certificate, reason }).await;
        match revoked.map_err(Error::from) {
            Err(error) if !error.is("alreadyRevoked") => Err(error),
            _ => Ok(()),
        }
    }
}

impl HttpClient for Authority {
    fn request(
        &self,
        request: Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, instant_acme::Error>> + Send>> {
        let (https, directory) = (self.https.clone(), self.text.clone());
        Box::pin(async move {
            // Its only GET is for the directory, which must be the one that was checked.
            if request.method() == Method::GET {
                return Ok(Response::new(Full::new(directory)).into());
            }
            let (head, body) = request.into_parts();
            let Ok(body) = body.collect().await;
            let response = https.exchange(Request::from_parts(head, body.to_bytes())).await;
            let response = response.map_err(|error| instant_acme::Error::Other(error.into()))?;
            Ok(response.map(Full::new).into())
        })
    }
}

/// RFC 7515, 7.2.2.
fn jws<S: AsRef<[u8]>>(
    header: &Value,
    payload: &Value,
    sign: impl FnOnce(&[u8]) -> Result<S, &'static str>,
) -> Result<Value, Error> {
    let [protected, payload] = [header, payload].map(|part| BASE64.encode(part.to_string()));
    let signature = BASE64.encode(sign(format!("{protected}.{payload}").as_bytes())?);
    Ok(json!({ "protected": protected, "payload": payload, "signature": signature }))
}

fn accepted(response: Response<Bytes>) -> Result<Response<Bytes>, Error> {
    if response.status().is_success() {
        return Ok(response);
    }
    Err(match serde_json::from_slice::<instant_acme::Problem>(response.body()) {
        Ok(problem) if problem.r#type.is_some() => Error::Refused(problem),
        _ => format!("the CA answers {}", response.status()).into(),
    })
}

/// RFC 9773, 4.1.
fn renewal_id(leaf: &Certificate) -> Option<CertificateIdentifier<'static>> {
    let parsed = x509_cert::Certificate::from_der(&leaf.der()).ok()?;
    let fields = parsed.tbs_certificate();
    let (_, authority) = fields.get_extension::<AuthorityKeyIdentifier>().ok()??;
    // With any leading zero, and without the tag and the one byte of length.
    let serial = fields.serial_number().to_der().ok()?;
    let authority = authority.key_identifier?;
    Some(CertificateIdentifier::new(authority.as_bytes().into(), serial.get(2..)?.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_serial_number_keeps_its_leading_zero_in_the_renewal_id() {
        let mut params = rcgen::CertificateParams::new(["a.test".to_owned()]).unwrap();
        params.serial_number = Some(0x8765_4321.into());
        params.key_identifier_method = rcgen::KeyIdMethod::PreSpecified(vec![0xff; 3]);
        params.use_authority_key_identifier_extension = true;
        let made = params.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap();
        let id = renewal_id(&Certificate::from_der(made.der()).unwrap()).unwrap();
        assert_eq!(id.to_string(), "____.AIdlQyE");
    }
}
