"""The soak's origin, and visitors who know every byte that they should get."""

import collections
import contextlib
import functools
import gzip
import hashlib
import http.client
import http.server
import random
import socket
import ssl
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

SIZES = [0, 1, 300, 1024, 5000, 16384, 16385, 70_000, 200_000, 1_100_000]
OBJECTS = 20 * len(SIZES)
SECONDS = 30
# Requests on one connection, at most.
LONGEST_VISIT = 40


class Wrong(Exception):
    """A visitor got what no right edge could have sent."""


@functools.lru_cache(maxsize=2 * OBJECTS)
def content(domain: str, number: int, version: int) -> bytes:
    """No stretch of it repeats, here or in any other. It is hexadecimal, so it compresses."""
    size = SIZES[number % len(SIZES)]
    digits = hashlib.shake_128(f"{domain} {number} {version}".encode())
    return digits.hexdigest(size // 2 + 1).encode()[:size]


@dataclass
class Truth:
    """What the origin, the visitors and the owner share."""

    # By domain and object: what the origin serves, and the oldest that an edge still may.
    versions: collections.Counter[tuple[str, int]] = field(
        default_factory=collections.Counter
    )
    purged_to: collections.Counter[tuple[str, int]] = field(
        default_factory=collections.Counter
    )
    # By port: until when a request that began may fail, because its edge was killed.
    excused: dict[int, float] = field(default_factory=dict)
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    certificates: dict[str, set[bytes]] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    ended: threading.Event = field(default_factory=threading.Event)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def count(self, name: str, amount: int = 1) -> None:
        with self.lock:
            self.counts[name] += amount


@contextlib.contextmanager
def origin(truth: Truth) -> Iterator[int]:
    """Gives its port. /kept/N may be cached, /live/N may not, and a POST is echoed."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            _, kind, number = self.path.split("/")
            key = self.headers["Host"], int(number)
            version = truth.versions[key]
            fields = {"ETag": f'"{version}"', "Cache-Tag": f"object-{number}"}
            # Every third is validated again and again.
            age = 2 if key[1] % 3 == 0 else 3600
            fields["Cache-Control"] = f"max-age={age}" if kind == "kept" else "no-store"
            if fields["ETag"] in self.headers.get("If-None-Match", ""):
                self.reply(304, fields, None)
            else:
                self.reply(200, fields, content(*key, version))

        def do_POST(self) -> None:
            self.reply(200, {}, self.rfile.read(int(self.headers["Content-Length"])))

        def reply(
            self, status: int, fields: dict[str, str], body: bytes | None
        ) -> None:
            self.send_response(status)
            if body is not None:
                fields |= {
                    "Content-Type": "text/plain",
                    "Content-Length": str(len(body)),
                }
            for name, value in fields.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body or b"")

        def handle(self) -> None:
            with contextlib.suppress(ConnectionError):
                super().handle()

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


class Visitor:
    """One of the crowd. It keeps visiting one site on one edge until the soak ends."""

    def __init__(self, truth: Truth, domain: str, port: int, roots: Path) -> None:
        self.truth, self.domain, self.port, self.roots = truth, domain, port, roots
        self.chance = random.Random(f"{domain} {port}")
        self.context = ssl.create_default_context(cafile=roots)
        self.session: ssl.SSLSession | None = None
        self.connection = http.client.HTTPConnection(domain)
        # A killed edge is never dialled again behind the visitor's back.
        self.connection.auto_open = 0

    def run(self) -> None:
        while not self.truth.ended.is_set():
            began = time.monotonic()
            try:
                self.over_http2() if self.chance.random() < 0.15 else self.visit()
            except (
                OSError,
                http.client.HTTPException,
                subprocess.SubprocessError,
            ) as error:
                if began < self.truth.excused.get(self.port, 0):
                    self.truth.count("visits cut by a kill of their edge")
                else:
                    self.truth.faults.append(
                        f"{self.domain}:{self.port} failed: {error!r}"
                    )
            # Nothing may end a visitor in silence.
            except Exception as error:  # noqa: BLE001
                self.truth.faults.append(
                    f"{self.domain}:{self.port} is wrong: {error!r}"
                )

    def visit(self) -> None:
        kinds: list[Callable[[], None]] = [self.whole] * 5
        kinds += [self.compressed, self.part, self.uncached, self.upload, self.blocked]
        session = self.session if self.chance.random() < 0.5 else None
        with (
            socket.create_connection(("127.0.0.1", self.port), SECONDS) as plain,
            self.context.wrap_socket(
                plain, server_hostname=self.domain, session=session
            ) as secure,
            contextlib.closing(self.connection),
        ):
            secure.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.truth.count(
                "resumed handshakes" if secure.session_reused else "full handshakes"
            )
            seen = self.truth.certificates.setdefault(self.domain, set())
            seen.add(secure.getpeercert(binary_form=True) or b"")
            self.connection.sock = secure
            for _ in range(self.chance.randint(1, LONGEST_VISIT)):
                self.chance.choice(kinds)()
                self.truth.count("requests over HTTP/1.1")
                if self.connection.sock is None:
                    return
            self.session = secure.session
            if self.chance.random() < 0.2:
                self.connection.request("GET", f"/live/{len(SIZES) - 1}")
                with self.connection.getresponse() as reply:
                    reply.read(1000)
                self.truth.count("downloads left half way")

    def whole(self) -> None:
        self.get("kept", self.chance.randrange(OBJECTS), {})

    def compressed(self) -> None:
        self.get("kept", self.chance.randrange(OBJECTS), {"Accept-Encoding": "gzip"})

    def uncached(self) -> None:
        self.get("live", self.chance.randrange(OBJECTS), {})

    def part(self) -> None:
        number = self.chance.randrange(OBJECTS)
        if size := SIZES[number % len(SIZES)]:
            first, last = sorted(self.chance.randrange(size) for _ in range(2))
            self.get(
                "kept",
                number,
                {"Range": f"bytes={first}-{last}"},
                slice(first, last + 1),
            )
        else:
            self.whole()

    def upload(self) -> None:
        sent = self.chance.randbytes(self.chance.choice(SIZES[:-1]))
        self.connection.request("POST", "/echo", sent)
        self.compare("an upload", self.reply(200)[1], sent)

    def blocked(self) -> None:
        self.connection.request("GET", "/kept/2?word=forbidden")
        self.reply(403)

    def get(
        self, kind: str, number: int, fields: dict[str, str], part: slice | None = None
    ) -> None:
        oldest = self.truth.purged_to[self.domain, number]
        self.connection.request("GET", f"/{kind}/{number}", headers=fields)
        # RFC 9110, section 14.2: a server may ignore Range.
        reply, body = self.reply(200, 206) if part else self.reply(200)
        if reply.getheader("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
            self.truth.count("compressed replies")
        expected = self.expected(number, oldest, reply.getheader("ETag", ""))
        if part and reply.status == 206:
            expected = expected[part]
            self.truth.count("ranges")
        self.compare(f"/{kind}/{number} with {fields}", body, expected)
        self.truth.count("hits", "; hit" in reply.getheader("Cache-Status", ""))

    def reply(self, *statuses: int) -> tuple[http.client.HTTPResponse, bytes]:
        reply = self.connection.getresponse()
        body = reply.read()
        if reply.status not in statuses:
            raise Wrong(f"status {reply.status}: {body[:200]!r}")
        return reply, body

    def over_http2(self) -> None:
        """Many streams at once on one connection, by curl."""
        numbers = self.chance.sample(range(OBJECTS), 16)
        oldest = {
            number: self.truth.purged_to[self.domain, number] for number in numbers
        }
        with tempfile.TemporaryDirectory() as folder:
            command = [
                "curl",
                "-qsS",
                "--noproxy",
                "*",
                "--http2",
                "--parallel",
                "--compressed",
            ]
            command += [
                "--cacert",
                str(self.roots),
                "--connect-to",
                f"::127.0.0.1:{self.port}",
            ]
            command += ["-w", "%{url} %{http_version} %{http_code} %header{etag}\n"]
            for number in numbers:
                command += [
                    "-o",
                    f"{folder}/{number}",
                    f"https://{self.domain}/kept/{number}",
                ]
            done = subprocess.run(
                command, capture_output=True, timeout=SECONDS, check=False
            )
            if done.returncode:
                raise OSError(f"curl: {done.stderr[:300]!r}")
            for line in done.stdout.decode().splitlines():
                url, version, status, tag = line.split(" ")
                if (version, status) != ("2", "200"):
                    raise Wrong(line)
                number = int(url.rpartition("/")[2])
                body = Path(folder, str(number)).read_bytes()
                self.compare(url, body, self.expected(number, oldest[number], tag))
                self.truth.count("requests over HTTP/2")

    def expected(self, number: int, oldest: int, tag: str) -> bytes:
        version = int(tag.strip('W/"'))
        if version < oldest:
            raise Wrong(
                f"object {number} is at version {version} after the purge for {oldest}"
            )
        return content(self.domain, number, version)

    def compare(self, what: str, body: bytes, expected: bytes) -> None:
        if body != expected:
            raise Wrong(
                f"{what}: {len(body)} bytes differ from the {len(expected)} of the origin"
            )
        self.truth.count("bytes compared", len(body))
