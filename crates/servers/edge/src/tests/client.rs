//! Visitors: one that writes HTTP/1 byte for byte, and one that speaks HTTP/2.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use bytes::Bytes;
use fixtures::PATIENCE;
use h2::client::SendRequest;
use http::{HeaderMap, HeaderName, Request};
use rustls::{ClientConfig, ClientConnection, StreamOwned};

use super::{CA, Rig};

pub(super) struct Client {
    pub(super) stream: BufReader<StreamOwned<ClientConnection, TcpStream>>,
    name: String,
}

#[derive(Debug)]
pub(super) struct Reply {
    pub(super) status: u16,
    pub(super) headers: HeaderMap,
    pub(super) body: Vec<u8>,
}

impl Client {
    pub(super) fn connect(
        address: SocketAddr,
        name: &str,
        config: Arc<ClientConfig>,
    ) -> io::Result<Self> {
        Self::over(TcpStream::connect(address)?, name, config)
    }

    pub(super) fn over(
        mut socket: TcpStream,
        name: &str,
        config: Arc<ClientConfig>,
    ) -> io::Result<Self> {
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_nodelay(true)?;
        let mut session =
            ClientConnection::new(config, name.to_owned().try_into().unwrap()).unwrap();
        while session.is_handshaking() {
            session.complete_io(&mut socket)?;
        }
        Ok(Self { stream: BufReader::new(StreamOwned::new(session, socket)), name: name.into() })
    }

    pub(super) fn session(&self) -> &ClientConnection {
        &self.stream.get_ref().conn
    }

    pub(super) fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.stream.get_mut().write_all(bytes.as_ref()).unwrap();
        self
    }

    /// `line` is the method and target. Each of `fields` ends in CRLF.
    pub(super) fn ask(&mut self, line: &str, fields: &str) -> &mut Self {
        self.send(format!("{line} HTTP/1.1\r\nHost: {}\r\n{fields}\r\n", self.name))
    }

    pub(super) fn get(&mut self, path: &str) -> Reply {
        self.ask(&format!("GET {path}"), "").reply()
    }

    pub(super) fn line(&mut self) -> String {
        let mut line = String::new();
        assert!(self.stream.read_line(&mut line).unwrap() > 0, "the connection was closed");
        line.trim_end().to_owned()
    }

    pub(super) fn fields(&mut self) -> HeaderMap {
        let field = |line: String| {
            let (name, value) = line.split_once(": ")?;
            Some((name.parse::<HeaderName>().unwrap(), value.parse().unwrap()))
        };
        std::iter::from_fn(|| field(self.line())).collect()
    }

    pub(super) fn head(&mut self) -> Reply {
        let status = self.line().split(' ').nth(1).unwrap().parse().unwrap();
        Reply { status, headers: self.fields(), body: Vec::new() }
    }

    pub(super) fn take(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.stream.read_exact(&mut bytes).unwrap();
        bytes
    }

    /// Empty at the last, which the trailers follow.
    pub(super) fn chunk(&mut self) -> Vec<u8> {
        let length = usize::from_str_radix(&self.line(), 16).unwrap();
        let chunk = self.take(length);
        assert!(length == 0 || self.line().is_empty());
        chunk
    }

    pub(super) fn reply(&mut self) -> Reply {
        let mut reply = self.head();
        if let Ok(length) = reply.field("content-length").parse() {
            reply.body = self.take(length);
        } else if reply.field("transfer-encoding") == "chunked" {
            reply.body =
                std::iter::from_fn(|| Some(self.chunk()).filter(|chunk| !chunk.is_empty()))
                    .flatten()
                    .collect();
            reply.headers.extend(self.fields());
        }
        reply
    }

    /// Waits for the edge to close, and returns how much came first.
    pub(super) fn await_close(&mut self) -> usize {
        let mut rest = Vec::new();
        let ended = self.stream.read_to_end(&mut rest);
        assert!(
            !ended.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock),
            "it stayed open"
        );
        rest.len()
    }
}

impl Reply {
    /// Empty if there is none.
    pub(super) fn field(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub(super) fn text(&self) -> &str {
        std::str::from_utf8(&self.body).unwrap()
    }

    pub(super) fn is_hit(&self) -> bool {
        self.field("cache-status").contains("; hit")
    }
}

pub(super) async fn http2(rig: &Rig, name: &str) -> SendRequest<Bytes> {
    let mut config = CA.client_config();
    config.alpn_protocols = vec![b"h2".to_vec()];
    let socket = tokio::net::TcpStream::connect(rig.address).await.unwrap();
    socket.set_nodelay(true).unwrap();
    let connector = tokio_rustls::TlsConnector::from(Arc::new(config));
    let stream = connector.connect(name.to_owned().try_into().unwrap(), socket).await.unwrap();
    let (sender, connection) = h2::client::handshake(stream).await.unwrap();
    tokio::spawn(connection);
    sender
}

pub(super) async fn exchange(
    sender: &SendRequest<Bytes>,
    request: Request<Bytes>,
) -> Result<Reply, h2::Error> {
    let (head, upload) = request.into_parts();
    let mut sender = sender.clone().ready().await?;
    let (response, mut stream) =
        sender.send_request(Request::from_parts(head, ()), upload.is_empty())?;
    if !upload.is_empty() {
        stream.send_data(upload, true)?;
    }
    let (head, mut download) = response.await?.into_parts();
    let mut reply = Reply { status: head.status.as_u16(), headers: head.headers, body: Vec::new() };
    while let Some(data) = download.data().await.transpose()? {
        download.flow_control().release_capacity(data.len())?;
        reply.body.extend_from_slice(&data);
    }
    reply.headers.extend(download.trailers().await?.unwrap_or_default());
    Ok(reply)
}

pub(super) async fn fetch(sender: &SendRequest<Bytes>, url: &str) -> Reply {
    exchange(sender, Request::get(url).body(Bytes::new()).unwrap()).await.unwrap()
}

/// All that comes back for `request` on a connection with no TLS.
pub(super) fn plain(address: SocketAddr, request: impl AsRef<[u8]>) -> String {
    let (mut socket, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.write_all(request.as_ref()).unwrap();
    socket.read_to_string(&mut reply).unwrap();
    reply
}
