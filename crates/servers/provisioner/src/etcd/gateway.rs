//! The four calls that a replica makes to etcd, through its JSON gateway.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use clock::Clock;
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use rustls::pki_types::{PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use serde_json::{Value, json};
use site::{Address, OriginUrl};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::{EtcdError, EtcdSettings};

pub(super) struct Gateway {
    endpoints: Vec<OriginUrl>,
    tls: TlsConnector,
    /// The endpoint that answered last.
    at: usize,
    link: Option<SendRequest<Full<Bytes>>>,
}

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// For one endpoint. It is longer than an election takes.
const DEADLINE: Duration = Duration::from_secs(3);
const MAX_REPLY: usize = 4 << 20;

impl Gateway {
    pub(super) fn new(settings: &EtcdSettings, clock: &Clock) -> Result<Self, EtcdError> {
        let tls = tls(settings, clock).map_err(|error| EtcdError::Tls(error.to_string()))?;
        Ok(Self { endpoints: settings.endpoints.clone(), tls, at: 0, link: None })
    }

    /// The value, and the revision at which it was written. The read is linearizable.
    pub(super) async fn get(&mut self, key: &str) -> Result<Option<(Vec<u8>, String)>, EtcdError> {
        let reply = self.call("range", &json!({ "key": STANDARD.encode(key) })).await?;
        let Some(found) = reply["kvs"].get(0) else { return Ok(None) };
        let value = STANDARD.decode(found["value"].as_str().unwrap_or_default()).ok();
        let revision = found["mod_revision"].as_str().map(str::to_owned);
        value.zip(revision).map(Some).ok_or(EtcdError::Damaged)
    }

    pub(super) async fn put(&mut self, key: &str, value: &[u8]) -> Result<(), EtcdError> {
        self.call("put", &pair(key, value)).await.map(drop)
    }

    /// Writes only if the key is still at `revision`, or with `None` is still absent. A call that
    /// is repeated after a lost reply says `false` although it wrote, so read before concluding.
    pub(super) async fn swap(
        &mut self,
        key: &str,
        revision: Option<&str>,
        value: &[u8],
    ) -> Result<bool, EtcdError> {
        let unchanged = json!({
            "key": STANDARD.encode(key),
            "target": "MOD",
            "result": "EQUAL",
            "mod_revision": revision.unwrap_or("0"),
        });
        let swap =
            json!({ "compare": [unchanged], "success": [{ "request_put": pair(key, value) }] });
        Ok(self.call("txn", &swap).await?["succeeded"] == true)
    }

    /// Deletes every key that starts with `folder` and a slash.
    pub(super) async fn delete(&mut self, folder: &str) -> Result<(), EtcdError> {
        let [start, end] = ["/", "0"].map(|last| STANDARD.encode(format!("{folder}{last}")));
        self.call("deleterange", &json!({ "key": start, "range_end": end })).await.map(drop)
    }

    /// Tries each endpoint once, and the first again in case its idle connection had ended.
    async fn call(&mut self, method: &str, request: &Value) -> Result<Value, EtcdError> {
        let (body, mut cause) = (Bytes::from(request.to_string()), "none is named".to_owned());
        for _ in 0..self.endpoints.len() + usize::from(self.link.is_some()) {
            let endpoint = self.endpoints[self.at].clone();
            match tokio::time::timeout(DEADLINE, self.post(&endpoint, method, body.clone())).await {
                Ok(Ok(reply)) => return Ok(reply),
                Ok(Err(error)) => cause = format!("{endpoint}: {error}"),
                Err(_) => cause = format!("{endpoint}: no reply within {DEADLINE:?}"),
            }
            self.at = (self.at + 1) % self.endpoints.len();
        }
        Err(EtcdError::Unreachable(notation::printable(&cause)))
    }

    async fn post(&mut self, to: &OriginUrl, method: &str, body: Bytes) -> Result<Value, Failure> {
        let mut link = match self.link.take() {
            Some(link) => link,
            None => self.connect(to).await?,
        };
        let host = authority(to);
        let request =
            http::Request::post(format!("{}/v3/kv/{method}", to.path)).header("host", host);
        link.ready().await?;
        let (head, body) = link.send_request(request.body(Full::new(body))?).await?.into_parts();
        let body = Limited::new(body, MAX_REPLY).collect().await?.to_bytes();
        let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
        if !head.status.is_success() || !reply["header"].is_object() {
            let said =
                reply["message"].as_str().unwrap_or("that is not an answer of etcd 3.4 or later");
            return Err(format!("{}: {said:.200}", head.status).into());
        }
        self.link = Some(link);
        Ok(reply)
    }

    async fn connect(&self, to: &OriginUrl) -> Result<SendRequest<Full<Bytes>>, Failure> {
        let name = authority(to);
        let addresses = match name.parse() {
            Ok(address) => vec![address],
            Err(_) => {
                tokio::task::spawn_blocking(move || notation::resolver::resolve(&name)).await??
            }
        };
        let tcp = TcpStream::connect(&addresses[..]).await?;
        tcp.set_nodelay(true)?;
        if !to.tls {
            return start(tcp).await;
        }
        start(self.tls.connect(ServerName::try_from(to.host.to_string())?, tcp).await?).await
    }
}

async fn start(stream: impl channel::Stream) -> Result<SendRequest<Full<Bytes>>, Failure> {
    let (link, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(link)
}

fn authority(of: &OriginUrl) -> String {
    Address { host: of.host.clone(), port: Some(of.port) }.to_string()
}

fn pair(key: &str, value: &[u8]) -> Value {
    json!({ "key": STANDARD.encode(key), "value": STANDARD.encode(value) })
}

fn tls(settings: &EtcdSettings, clock: &Clock) -> Result<TlsConnector, Failure> {
    let mut roots = RootCertStore::empty();
    settings.ca.iter().try_for_each(|certificate| roots.add(certificate.der()))?;
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let config = ClientConfig::builder_with_details(provider, Arc::new(clock.clone()))
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots);
    let config = match &settings.key {
        Some(key) => {
            let chain = settings.chain.iter().map(|certificate| certificate.der().into_owned());
            let key = PrivateKeyDer::try_from(key.0.as_ref().expose())?.clone_key();
            config.with_client_auth_cert(chain.collect(), key)?
        }
        None => config.with_no_client_auth(),
    };
    Ok(Arc::new(config).into())
}
