//! A visitor, over HTTP/1.1 or HTTP/2 and TLS.

use std::error::Error;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use fixtures::PATIENCE;
use http::HeaderMap;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{
    ClientConfig, ClientConnection, KeyLog, RootCertStore, StreamOwned, SupportedProtocolVersion,
};
use tokio::runtime::Runtime;
use tokio_rustls::TlsConnector;

use super::wire::patient;
use super::{Message, Wire};

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Http {
    H1,
    H2,
}

/// Every connection makes a full handshake.
#[derive(Clone)]
pub struct Client {
    address: SocketAddr,
    domain: String,
    roots: RootCertStore,
    pub versions: Vec<&'static SupportedProtocolVersion>,
    pub key_log: Option<Arc<dyn KeyLog>>,
}

pub struct Connection {
    sender: Sender,
    authority: String,
}

enum Sender {
    H1(http1::SendRequest<Full<Bytes>>),
    H2(http2::SendRequest<Full<Bytes>>),
}

#[derive(Clone)]
pub struct Request {
    method: String,
    path: String,
    host: Option<String>,
    headers: Vec<(String, String)>,
    body: Bytes,
}

/// A response whose body is still on its way.
pub struct Download {
    pub head: Message,
    body: Incoming,
}

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

fn wait<T>(future: impl Future<Output = Outcome<T>>) -> Outcome<T> {
    RUNTIME.block_on(async { tokio::time::timeout(PATIENCE, future).await? })
}

impl Http {
    pub const BOTH: [Self; 2] = [Self::H1, Self::H2];

    fn alpn(self) -> &'static [u8] {
        match self {
            Self::H1 => b"http/1.1",
            Self::H2 => b"h2",
        }
    }
}

impl Client {
    pub fn new(address: SocketAddr, domain: &str) -> Self {
        let versions = rustls::ALL_VERSIONS.to_vec();
        Self {
            address,
            domain: domain.into(),
            roots: RootCertStore::empty(),
            versions,
            key_log: None,
        }
    }

    pub fn trusting(mut self, pem: &str) -> Self {
        for root in CertificateDer::pem_slice_iter(pem.as_bytes()) {
            self.roots.add(root.unwrap()).unwrap();
        }
        self
    }

    /// One request on a new HTTP/1.1 connection.
    #[track_caller]
    pub fn get(&self, path: &str) -> Message {
        self.connect(Http::H1).get(path)
    }

    pub fn try_get(&self, path: &str) -> Outcome<Message> {
        self.try_connect(Http::H1)?.try_send(Request::get(path))
    }

    #[track_caller]
    pub fn connect(&self, http: Http) -> Connection {
        self.try_connect(http).unwrap()
    }

    pub fn try_connect(&self, http: Http) -> Outcome<Connection> {
        let sender = wait(async {
            let socket = tokio::net::TcpStream::connect(self.address).await?;
            socket.set_nodelay(true)?;
            let tls = TlsConnector::from(self.config(http)).connect(self.name(), socket).await?;
            assert_eq!(tls.get_ref().1.alpn_protocol(), Some(http.alpn()));
            Ok(match http {
                Http::H1 => {
                    let (sender, driver) = http1::handshake(TokioIo::new(tls)).await?;
                    tokio::spawn(driver);
                    Sender::H1(sender)
                }
                Http::H2 => {
                    let (sender, driver) =
                        http2::handshake(TokioExecutor::new(), TokioIo::new(tls)).await?;
                    tokio::spawn(driver);
                    Sender::H2(sender)
                }
            })
        })?;
        Ok(Connection { sender, authority: format!("{}:{}", self.domain, self.address.port()) })
    }

    /// A TLS connection on which the test writes the bytes itself.
    #[track_caller]
    pub fn wire(&self, http: Http) -> Wire {
        Wire::new(self.try_handshake(http).unwrap())
    }

    pub fn try_handshake(
        &self,
        http: Http,
    ) -> io::Result<StreamOwned<ClientConnection, TcpStream>> {
        let mut socket = patient(TcpStream::connect(self.address)?)?;
        let mut tls = ClientConnection::new(self.config(http), self.name()).unwrap();
        while tls.is_handshaking() {
            tls.complete_io(&mut socket)?;
        }
        Ok(StreamOwned::new(tls, socket))
    }

    /// The certificate that the edge shows, once it has been verified.
    #[track_caller]
    pub fn certificate(&self) -> CertificateDer<'static> {
        self.try_handshake(Http::H1).unwrap().conn.peer_certificates().unwrap()[0].clone()
    }

    /// Waits until it gets a certificate that it trusts and that is not `old`.
    #[track_caller]
    pub fn new_certificate(&self, old: Option<&secret::Certificate>) -> secret::Certificate {
        fixtures::eventually("a new certificate", || {
            let stream = self.try_handshake(Http::H1).ok()?;
            let leaf = secret::Certificate::from_der(&stream.conn.peer_certificates()?[0])?;
            (Some(&leaf) != old).then_some(leaf)
        })
    }

    /// A visitor who keeps their tickets. Each call is a visit, and says whether its session was
    /// resumed, or nothing if it did not get status 200.
    pub fn returning(&self) -> impl Fn() -> Option<bool> + use<> {
        let (client, config) = (self.clone(), self.config(Http::H1));
        move || {
            let socket = patient(TcpStream::connect(client.address).ok()?).ok()?;
            let tls = ClientConnection::new(config.clone(), client.name()).unwrap();
            let (mut stream, mut status) = (StreamOwned::new(tls, socket), [0; 12]);
            write!(stream, "GET / HTTP/1.1\r\nHost: {}\r\n\r\n", client.domain).ok()?;
            stream.read_exact(&mut status).ok().filter(|()| status.ends_with(b"200"))?;
            Some(stream.conn.handshake_kind() == Some(rustls::HandshakeKind::Resumed))
        }
    }

    fn config(&self, http: Http) -> Arc<ClientConfig> {
        let mut config = ClientConfig::builder_with_provider(Arc::new(default_provider()))
            .with_protocol_versions(&self.versions)
            .unwrap()
            .with_root_certificates(self.roots.clone())
            .with_no_client_auth();
        config.alpn_protocols = vec![http.alpn().to_vec()];
        config.key_log = self.key_log.clone().unwrap_or(config.key_log);
        Arc::new(config)
    }

    fn name(&self) -> ServerName<'static> {
        self.domain.clone().try_into().unwrap()
    }
}

impl Connection {
    #[track_caller]
    pub fn get(&mut self, path: &str) -> Message {
        self.send(Request::get(path))
    }

    #[track_caller]
    pub fn send(&mut self, request: Request) -> Message {
        self.try_send(request).unwrap()
    }

    pub fn try_send(&mut self, request: Request) -> Outcome<Message> {
        self.try_start(request)?.try_finish()
    }

    /// Returns when the head of the response has arrived.
    pub fn try_start(&mut self, request: Request) -> Outcome<Download> {
        let host = request.host.as_ref().unwrap_or(&self.authority);
        let mut head = http::Request::builder().method(&*request.method);
        head = match self.sender {
            Sender::H1(_) => head.uri(&request.path).header("host", host),
            Sender::H2(_) => head.uri(format!("https://{host}{}", request.path)),
        };
        for (name, value) in &request.headers {
            head = head.header(name, value.as_bytes());
        }
        let request = head.body(Full::new(request.body))?;
        let response = wait(async {
            Ok(match &mut self.sender {
                Sender::H1(sender) => {
                    sender.ready().await?;
                    sender.send_request(request).await?
                }
                Sender::H2(sender) => sender.send_request(request).await?,
            })
        })?;
        let line = format!("{:?} {}", response.version(), response.status());
        let head = Message { line, headers: fields(response.headers()), ..Message::default() };
        Ok(Download { head, body: response.into_body() })
    }
}

impl Download {
    /// The next piece of the body, or `None` at its end.
    pub fn try_piece(&mut self) -> Outcome<Option<Bytes>> {
        wait(async {
            while let Some(frame) = self.body.frame().await {
                match frame?.into_data() {
                    Ok(data) => return Ok(Some(data)),
                    Err(other) => self.head.trailers = fields(other.trailers_ref().unwrap()),
                }
            }
            Ok(None)
        })
    }

    /// The response, with the pieces that have not been taken.
    pub fn try_finish(mut self) -> Outcome<Message> {
        while let Some(piece) = self.try_piece()? {
            self.head.body.extend_from_slice(&piece);
        }
        Ok(self.head)
    }
}

fn fields(headers: &HeaderMap) -> Vec<(String, String)> {
    let text = |value: &[u8]| String::from_utf8_lossy(value).into_owned();
    headers.iter().map(|(name, value)| (name.to_string(), text(value.as_bytes()))).collect()
}

impl Request {
    pub fn new(method: &str, path: &str) -> Self {
        let (method, path) = (method.to_owned(), path.to_owned());
        Self { method, path, host: None, headers: Vec::new(), body: Bytes::new() }
    }

    pub fn get(path: &str) -> Self {
        Self::new("GET", path)
    }

    pub fn post(path: &str, body: impl AsRef<[u8]>) -> Self {
        Self { body: Bytes::copy_from_slice(body.as_ref()), ..Self::new("POST", path) }
    }

    /// Adds a line, also if there is one of that name.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.to_owned(), value.to_owned()));
        self
    }

    /// `Host` or `:authority`, if not the name that the connection was made for.
    pub fn host(self, host: &str) -> Self {
        Self { host: Some(host.to_owned()), ..self }
    }
}
