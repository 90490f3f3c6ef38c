//! An HTTP/1.1 origin that follows a test's script and remembers what it was asked.

use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use fixtures::{Leaf, eventually};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig, ServerConnection, StreamOwned};
use socket2::{Domain, Socket, Type};

use super::wire::patient;
use super::{Message, Wire};

/// Each connection has a thread, so a script may block. Dropping the origin closes them all.
pub struct Origin {
    pub address: SocketAddr,
    shared: Arc<Shared>,
}

#[derive(Default)]
pub struct Options {
    address: Option<SocketAddr>,
    tls: Option<Arc<ServerConfig>>,
    streaming: bool,
}

/// One request, for the script to answer with [`Self::reply`] or on the wire.
pub struct Exchange<'a> {
    pub request: Message,
    pub wire: &'a mut Wire,
    /// How many requests came before on this connection.
    pub earlier: usize,
    /// Set it to close the connection when the script returns.
    pub close: bool,
}

struct Shared {
    options: Options,
    script: Box<dyn Fn(&mut Exchange) + Send + Sync>,
    requests: Mutex<Vec<Message>>,
    sockets: Mutex<Vec<TcpStream>>,
    stopped: AtomicBool,
}

/// Holds a script back until the test opens it.
#[derive(Clone, Default)]
pub struct Gate(Arc<AtomicBool>);

impl Origin {
    /// Plain HTTP on a free port. The script runs once a request's body has arrived.
    pub fn start(script: impl Fn(&mut Exchange) + Send + Sync + 'static) -> Self {
        Self::options().start(script)
    }

    /// Gives every request this body, which may not be cached.
    pub fn saying(body: &str) -> Self {
        let body = body.to_owned();
        Self::start(move |exchange| exchange.reply(200, &["cache-control: no-store"], &body))
    }

    pub fn options() -> Options {
        Options::default()
    }

    pub fn url(&self) -> String {
        let scheme = if self.shared.options.tls.is_some() { "https" } else { "http" };
        format!("{scheme}://{}", self.address)
    }

    pub fn requests(&self) -> Vec<Message> {
        self.shared.requests.lock().unwrap().clone()
    }

    #[track_caller]
    pub fn last(&self) -> Message {
        self.shared.requests.lock().unwrap().last().expect("a request at the origin").clone()
    }

    pub fn wait_for_requests(&self, count: usize) {
        let enough = || self.shared.requests.lock().unwrap().len() >= count;
        eventually(&format!("{count} requests at the origin"), || enough().then_some(()));
    }

    /// How many it has ever accepted.
    pub fn connections(&self) -> usize {
        self.shared.sockets.lock().unwrap().len()
    }
}

impl Options {
    pub fn address(self, address: &str) -> Self {
        Self { address: Some(address.parse().unwrap()), ..self }
    }

    pub fn tls(self, leaf: &Leaf) -> Self {
        Self { tls: Some(Arc::new(leaf.server_config())), ..self }
    }

    /// Admits only clients with a certificate from the CA in `pem`.
    pub fn mutual_tls(self, leaf: &Leaf, pem: &str) -> Self {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(pem.as_bytes()).unwrap()).unwrap();
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(verifier.build().unwrap())
            .with_single_cert(vec![leaf.cert.clone()], leaf.key.clone_key());
        Self { tls: Some(Arc::new(config.unwrap())), ..self }
    }

    /// The script runs as soon as the head has arrived, and reads the body from the wire itself.
    pub fn streaming(self) -> Self {
        Self { streaming: true, ..self }
    }

    pub fn start(self, script: impl Fn(&mut Exchange) + Send + Sync + 'static) -> Origin {
        let listener =
            TcpListener::bind(self.address.unwrap_or(([127, 0, 0, 1], 0).into())).unwrap();
        let shared = Arc::new(Shared {
            options: self,
            script: Box::new(script),
            requests: Mutex::default(),
            sockets: Mutex::default(),
            stopped: AtomicBool::new(false),
        });
        let origin = Origin { address: listener.local_addr().unwrap(), shared: shared.clone() };
        thread::spawn(move || {
            for socket in listener.incoming().flatten().flat_map(patient) {
                if shared.stopped.load(Ordering::SeqCst) {
                    break;
                }
                shared.sockets.lock().unwrap().push(socket.try_clone().unwrap());
                let shared = shared.clone();
                thread::spawn(move || {
                    shared.serve(socket.try_clone().unwrap());
                    socket.shutdown(Shutdown::Both)
                });
            }
        });
        origin
    }
}

impl Shared {
    fn serve(&self, socket: TcpStream) {
        let mut wire = match self.options.tls.clone() {
            Some(tls) => Wire::new(StreamOwned::new(ServerConnection::new(tls).unwrap(), socket)),
            None => Wire::new(socket),
        };
        for earlier in 0.. {
            let Ok(mut request) = wire.try_head() else { return };
            if !self.options.streaming && wire.try_body(&mut request).is_err() {
                return;
            }
            self.requests.lock().unwrap().push(request.clone());
            let mut exchange = Exchange { request, wire: &mut wire, earlier, close: false };
            (self.script)(&mut exchange);
            if exchange.close {
                return;
            }
        }
    }
}

impl Exchange<'_> {
    /// Headers are whole lines, such as `"etag: \"1\""`. The length is added.
    pub fn reply(&mut self, status: u16, headers: &[&str], body: impl AsRef<[u8]>) {
        let length = format!("content-length: {}", body.as_ref().len());
        if matches!(status, 204 | 304) {
            return self.head(status, headers);
        }
        self.head(status, &[headers, &[&length]].concat());
        if self.request.method() != "HEAD" {
            self.wire.send(body);
        }
    }

    /// A head with exactly these lines.
    pub fn head(&mut self, status: u16, headers: &[&str]) {
        let lines: String = headers.iter().map(|line| format!("{line}\r\n")).collect();
        self.wire.send(format!("HTTP/1.1 {status} Status\r\n{lines}\r\n"));
    }
}

impl Drop for Origin {
    fn drop(&mut self) {
        self.shared.stopped.store(true, Ordering::SeqCst);
        // Wakes the thread that accepts.
        let _ = TcpStream::connect(self.address);
        for socket in self.shared.sockets.lock().unwrap().drain(..) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

impl Gate {
    pub fn open(&self) {
        self.0.store(true, Ordering::SeqCst);
    }

    pub fn wait(&self) {
        eventually("the gate to open", || self.0.load(Ordering::SeqCst).then_some(()));
    }
}

/// An address that refuses connections. No one else can take it while the socket lives.
pub fn closed_port() -> (SocketAddr, Socket) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    (socket.local_addr().unwrap().as_socket().unwrap(), socket)
}
