"""The load generators. Each checks every response, and voids the round on any failure."""

import http.client
import re
import socket
import ssl
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from processes import VoidRound, output_of

# Every contender is offered one group and one cipher. Some systems' OpenSSL prefers P-384, whose
# cost hides all else.
CIPHER = "TLS_AES_128_GCM_SHA256"
OPENSSL_CONF = f"""\
openssl_conf = init
[init]
ssl_conf = ssl
[ssl]
system_default = tls
[tls]
MinProtocol = TLSv1.3
Groups = X25519
Ciphersuites = {CIPHER}
"""
HANDSHAKES_A_SECOND = 200
REQUESTS_A_SECOND = 2000


@dataclass(frozen=True)
class Target:
    """What to ask one contender for."""

    port: int
    paths: Sequence[str]
    headers: Sequence[tuple[str, str]]
    folder: Path

    def url(self, path: str) -> str:
        return f"https://localhost:{self.port}{path}"

    def run(self, command: list[str], seconds: int) -> str:
        conf = self.folder / "openssl.cnf"
        conf.write_text(OPENSSL_CONF)
        headers = [word for pair in self.headers for word in ("-H", ": ".join(pair))]
        return output_of(
            [command[0], *headers, *command[1:]],
            10 * seconds + 30,
            {"OPENSSL_CONF": str(conf)},
        )


def number(pattern: str, output: str) -> int:
    found = re.search(pattern, output)
    if not found:
        raise VoidRound(f"no {pattern!r} in: {output[-500:]}")
    return int(found[1])


def ab(target: Target, seconds: int) -> int:
    """A new connection and a full handshake for each request."""
    # A count, because a time limit would leave 128 handshakes paid for but not counted.
    count = 2000 * seconds
    url = target.url(target.paths[0])
    output = target.run(["ab", "-q", "-c128", f"-n{count}", url], seconds)
    if number(r"Failed requests:\s+(\d+)", output) or "Non-2xx" in output:
        raise VoidRound(f"ab saw failures: {output[-900:]}")
    if "X25519" not in output or CIPHER not in output:
        raise VoidRound(f"ab did not use X25519 and {CIPHER}")
    return number(r"Complete requests:\s+(\d+)", output)


def wrk(target: Target, seconds: int) -> int:
    """HTTP/1.1 on connections that stay open."""
    command = ["wrk", "-t1", "-c64", f"-d{seconds}s", "--timeout", "10s"]
    if len(target.paths) > 1:
        script = target.folder / "paths.lua"
        paths = ",".join(f'"{path}"' for path in target.paths)
        script.write_text(
            f"local paths, turn = {{{paths}}}, 0\n"
            "function request()\n"
            "  turn = turn % #paths + 1\n"
            "  return wrk.format(nil, paths[turn])\n"
            "end\n"
        )
        command += ["-s", str(script)]
    output = target.run([*command, target.url(target.paths[0])], seconds)
    if failure := re.search(r"(Socket errors|Non-2xx).*", output):
        raise VoidRound(f"wrk saw failures: {failure[0]}")
    return number(r"(\d+) requests in", output)


def h2load(target: Target, seconds: int) -> int:
    """HTTP/2 with many streams on each connection."""
    return run_h2load(target, seconds, "h2", ["-m16"])


def run_h2load(target: Target, seconds: int, protocol: str, more: list[str]) -> int:
    urls = target.folder / "urls"
    urls.write_text("".join(f"{target.url(path)}\n" for path in target.paths))
    command = ["h2load", "-c16", f"-D{seconds}", f"--npn-list={protocol}", f"-i{urls}"]
    tls = ["--groups=X25519", f"--tls13-ciphers={CIPHER}"]
    output = target.run([*command, *tls, *more], seconds)
    clean = (
        "0 failed, 0 errored, 0 timeout" in output and " 0 3xx, 0 4xx, 0 5xx" in output
    )
    if not clean or f"Application protocol: {protocol}" not in output:
        raise VoidRound(f"h2load saw failures: {output[-900:]}")
    return number(r"(\d+) succeeded", output)


def paced_requests(target: Target, seconds: int, protocol: str) -> list[float]:
    """Microseconds for each request at a fixed rate, on connections that stay open."""
    log = target.folder / "latencies"
    log.unlink(missing_ok=True)
    pace = [f"--rps={REQUESTS_A_SECOND / 16}", f"--log-file={log}"]
    run_h2load(target, seconds, protocol, pace)
    return [float(line.split()[2]) for line in log.read_text().splitlines()]


def paced_handshakes(target: Target, seconds: int) -> list[float]:
    """Microseconds from when each connection was due to its response's last byte."""
    context = client_context(target.folder)
    start = time.perf_counter()
    latencies = []
    for turn in range(HANDSHAKES_A_SECOND * seconds):
        due = start + turn / HANDSHAKES_A_SECOND
        time.sleep(max(0, due - time.perf_counter()))
        try:
            fetch(target, target.paths[:1], context)
        except (OSError, http.client.HTTPException) as error:
            raise VoidRound(f"a request failed: {error}") from error
        latencies.append((time.perf_counter() - due) * 1e6)
    return latencies


def client_context(folder: Path) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=folder / "ca.pem")
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.set_ecdh_curve("X25519")
    return context


def fetch(target: Target, paths: Sequence[str], context: ssl.SSLContext) -> set[bytes]:
    """The distinct bodies of `paths`, over one new connection."""
    connection = http.client.HTTPConnection("localhost", target.port)
    try:
        connection.sock = socket.create_connection(("127.0.0.1", target.port), 10)
        connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sock = context.wrap_socket(
            connection.sock, server_hostname="localhost"
        )
        bodies = set()
        for path in paths:
            connection.request("GET", path, headers=dict(target.headers))
            response = connection.getresponse()
            if response.status != 200:
                raise http.client.HTTPException(f"status {response.status}")
            bodies.add(response.read())
        return bodies
    finally:
        connection.close()
