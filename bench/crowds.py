"""Visitors of many sites at once, which ab, wrk and h2load cannot be. Its own speed means nothing."""

import contextlib
import socket
import ssl
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from processes import Tree, VoidRound

BODY_BYTES = 1024


class Crowd:
    def __init__(
        self, port: int, target: str = "/", headers: Sequence[tuple[str, str]] = ()
    ) -> None:
        self.port, self.target = port, target
        self.headers = "".join(f"{name}: {value}\r\n" for name, value in headers)
        # Each owner has a local CA of their own.
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.context.check_hostname = False
        self.context.verify_mode = ssl.CERT_NONE
        self.context.set_ecdh_curve("X25519")

    def visit(self, names: Sequence[str]) -> int:
        """A full handshake and one request for each name, 32 at a time."""

        def once(name: str) -> None:
            with self.connect(name) as connection:
                self.ask(connection)
                self.hear(connection)

        with ThreadPoolExecutor(32) as pool:
            return len(list(pool.map(once, names)))

    @contextlib.contextmanager
    def staying(self, names: Sequence[str]) -> Iterator[Callable[[int], int]]:
        """Gives a function that asks so many times on one connection for each name."""
        with contextlib.ExitStack() as stack:
            connections = [stack.enter_context(self.connect(name)) for name in names]

            def hits(times: int) -> int:
                for _ in range(times):
                    for connection in connections:
                        self.ask(connection)
                    if not all(b"; hit" in self.hear(each) for each in connections):
                        raise VoidRound("a response was not a hit")
                return times * len(connections)

            yield hits

    def connect(self, name: str) -> ssl.SSLSocket:
        plain = socket.create_connection(("127.0.0.1", self.port), 60)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self.context.wrap_socket(plain, server_hostname=name)

    def ask(self, connection: ssl.SSLSocket) -> None:
        start = f"GET {self.target} HTTP/1.1\r\nHost: {connection.server_hostname}\r\n"
        connection.sendall(f"{start}{self.headers}\r\n".encode())

    def hear(self, connection: ssl.SSLSocket) -> bytes:
        """The head of a 200 with a whole body."""
        response = b""
        while more := connection.recv(65536):
            response += more
            head, _, body = response.partition(b"\r\n\r\n")
            if not head.startswith(b"HTTP/1.1 200"):
                raise VoidRound(f"the edge said {head[:12].decode()}")
            if len(body) == BODY_BYTES:
                return head
        raise VoidRound("a response was cut short")


def cost_us(tree: Tree, work: Callable[[], int]) -> float:
    """The server's CPU time for each of the requests that `work` says it made."""
    before = sum(tree.cpu_seconds().values())
    requests = work()
    return (sum(tree.cpu_seconds().values()) - before) / requests * 1e6
