//! HTTP/1.1 byte by byte. It shares no parser with the edge, and sends whatever it is given.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use fixtures::PATIENCE;

/// A request as an origin saw it, or a response as a visitor did.
#[derive(Clone, Debug, Default)]
pub struct Message {
    /// The request line or the status line.
    pub line: String,
    /// In order, with names in lower case.
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
    pub trailers: Vec<(String, String)>,
}

pub trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

pub struct Wire(BufReader<Box<dyn Stream>>);

impl Message {
    pub fn method(&self) -> &str {
        self.line.split(' ').next().unwrap()
    }

    pub fn target(&self) -> &str {
        self.line.split(' ').nth(1).unwrap()
    }

    pub fn status(&self) -> u16 {
        self.target().parse().unwrap()
    }

    pub fn all(&self, name: &str) -> Vec<&str> {
        let named = self.headers.iter().filter(|(found, _)| found == name);
        named.map(|(_, value)| value.as_str()).collect()
    }

    /// Panics if the header comes twice.
    #[track_caller]
    pub fn header(&self, name: &str) -> Option<&str> {
        let values = self.all(name);
        assert!(values.len() < 2, "{name} is repeated: {values:?}");
        values.first().copied()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    /// Expects status 200, and returns the body.
    #[track_caller]
    pub fn ok(&self) -> String {
        assert_eq!(self.status(), 200, "{:?} {}", self.headers, self.text());
        self.text()
    }

    /// Whether `Cache-Status` says that the origin was not asked.
    #[track_caller]
    pub fn is_hit(&self) -> bool {
        let status = self.all("cache-status").pop().expect("every response has Cache-Status");
        status.split(';').any(|parameter| parameter.trim() == "hit")
    }
}

/// A socket on which no call waits for ever.
pub fn patient(socket: TcpStream) -> io::Result<TcpStream> {
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.set_write_timeout(Some(PATIENCE))?;
    socket.set_nodelay(true)?;
    Ok(socket)
}

impl Wire {
    pub fn new(stream: impl Stream + 'static) -> Self {
        Self(BufReader::with_capacity(1 << 16, Box::new(stream)))
    }

    /// With no TLS.
    pub fn connect(address: SocketAddr) -> Self {
        Self::new(TcpStream::connect(address).and_then(patient).unwrap())
    }

    /// A peer that has hung up shows at the next read.
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        let stream = self.0.get_mut();
        let _ = stream.write_all(bytes.as_ref()).and_then(|()| stream.flush());
        self
    }

    /// One chunk of a chunked body. An empty one ends it.
    pub fn send_chunk(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        let bytes = bytes.as_ref();
        self.send([format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat())
    }

    /// A whole response, which has a length or is chunked.
    #[track_caller]
    pub fn response(&mut self) -> Message {
        let mut message = self.try_head().expect("a response");
        self.try_body(&mut message).expect("a whole body");
        message
    }

    pub fn try_head(&mut self) -> io::Result<Message> {
        Ok(Message { line: self.line()?, headers: self.fields()?, ..Message::default() })
    }

    pub fn try_body(&mut self, message: &mut Message) -> io::Result<()> {
        if message.all("transfer-encoding").is_empty() {
            let length = message.all("content-length").first().map_or(Ok(0), |text| text.parse());
            message.body = self.try_bytes(length.map_err(io::Error::other)?)?;
            return Ok(());
        }
        while let Some(chunk) = self.try_chunk()? {
            message.body.extend(chunk);
        }
        message.trailers = self.fields()?;
        Ok(())
    }

    /// The next chunk, or `None` for the last, after which the trailers are still to be read.
    pub fn try_chunk(&mut self) -> io::Result<Option<Vec<u8>>> {
        let length = usize::from_str_radix(&self.line()?, 16).map_err(io::Error::other)?;
        if length == 0 {
            return Ok(None);
        }
        let chunk = self.try_bytes(length)?;
        self.line().map(|_| Some(chunk))
    }

    pub fn try_bytes(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes).map(|()| bytes)
    }

    /// All that comes until the peer closes.
    #[track_caller]
    pub fn rest(&mut self) -> String {
        let mut bytes = Vec::new();
        let waited =
            self.0.read_to_end(&mut bytes).is_err_and(|e| e.kind() == io::ErrorKind::WouldBlock);
        assert!(!waited, "the peer kept the connection open");
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn fields(&mut self) -> io::Result<Vec<(String, String)>> {
        let mut fields = Vec::new();
        loop {
            let line = self.line()?;
            if line.is_empty() {
                return Ok(fields);
            }
            let (name, value) = line.split_once(':').unwrap_or((&line, ""));
            fields.push((name.to_ascii_lowercase(), value.trim().to_owned()));
        }
    }

    fn line(&mut self) -> io::Result<String> {
        let mut bytes = Vec::new();
        self.0.read_until(b'\n', &mut bytes)?;
        let line = bytes.strip_suffix(b"\r\n").ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(String::from_utf8_lossy(line).into_owned())
    }
}
