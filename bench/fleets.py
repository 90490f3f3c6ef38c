"""A fleet on loopback under `sim`: one provisioner, its operator, owners and edges."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import clients
import servers
from loads import Load
from processes import (
    LOAD_CORE,
    SERVER_CORE,
    BenchError,
    Tree,
    free_port,
    output_of,
    serving,
)

READY_SECONDS = 120
NGINX = "/usr/sbin/nginx"
# What the origin serves: 1 KiB that may be cached.
LOAD = Load("fleet", "", clients.wrk, 0)


@dataclass(frozen=True)
class Edge:
    tree: Tree
    port: int
    # From the start of the command to its ready line.
    ready_seconds: float


class Fleet:
    """Each party has a state folder of its own name in `folder`."""

    def __init__(self, binary: str, folder: Path, edges: int = 1) -> None:
        """Makes the operator, and a policy that accepts edges 0 to `edges` - 1."""
        self.binary, self.folder = binary, folder
        self.address = f"127.0.0.1:{free_port()}"
        self.token = ""
        bare = self.write(
            "bare", '[edge]\nplatform = "sim"\n[provisioner]\nplatform = "sim"'
        )
        hosts = [("provisioner", "provisioner")]
        hosts += [("edge", f"edge{number}") for number in range(edges)]
        for role, who in hosts:
            self.run(who, role, bare, "--print-policy")
        entries = [(folder / who / "policy.toml").read_text() for _, who in hosts]
        self.policy = self.write("policy", "\n".join(entries))
        self.operator = self.init("operator")

    def write(self, name: str, text: str) -> str:
        path = self.folder / f"{name}.toml"
        path.write_text(text)
        return str(path)

    def command(self, who: str, *words: str) -> list[str]:
        return [self.binary, *words, f"--state={self.folder / who}"]

    def run(self, who: str, *words: str) -> str:
        """Both of the command's outputs."""
        return output_of(self.command(who, *words), READY_SECONDS)

    def word(self, who: str, start: str, *words: str) -> str:
        """The line of a command's output that starts so."""
        lines = self.run(who, *words).splitlines()
        return next(line for line in lines if line.startswith(start))

    def init(self, who: str) -> str:
        where = [f"--provisioner={self.address}", f"--policy={self.policy}"]
        return self.word(who, "ed25519:", "owner", "init", *where)

    def admit(self, who: str, domain: str, *flags: str) -> None:
        """Makes a new owner, who has `domain` and all below it."""
        self.run(
            "operator", "fleet", "admit", self.init(who), f"--domain={domain}", *flags
        )

    def push(self, who: str, sites: str) -> str:
        """Returns once every edge serves these `[[site]]` tables."""
        return self.run(who, "site", "push", self.write(who, sites))

    @contextlib.contextmanager
    def provisioner(self, core: int = LOAD_CORE) -> Iterator[Tree]:
        table = f'listen = "{self.address}"\noperator_key = "{self.operator}"'
        with self.server("provisioner", "provisioner", table, core) as tree:
            self.token = self.word("operator", "phoenix-join-", "fleet", "token")
            yield tree

    @contextlib.contextmanager
    def edge(
        self, number: int = 0, lines: str = "", core: int = SERVER_CORE
    ) -> Iterator[Edge]:
        """It has one worker, and may reach origins on loopback."""
        port, began = free_port(), time.perf_counter()
        table = f"""
            name = "edge{number}"
            listen = "127.0.0.1:{port}"
            workers = 1
            provisioners = "{self.address}"
            join_token = "{self.token}"
            origin_networks = "127.0.0.0/8"
            {lines}
        """
        with self.server("edge", f"edge{number}", table, core) as tree:
            yield Edge(tree, port, time.perf_counter() - began)

    @contextlib.contextmanager
    def server(self, role: str, who: str, table: str, core: int) -> Iterator[Tree]:
        config = self.write(who, f'[{role}]\nplatform = "sim"\n{table}')
        log = self.folder / f"{who}.log"
        with serving(self.command(who, role, config), core, log) as tree:
            deadline = time.monotonic() + READY_SECONDS
            while b"phoenix: ready" not in log.read_bytes():
                if tree.root.poll() is not None or time.monotonic() > deadline:
                    raise BenchError(f"{who} did not start: {tree.last_words()}")
                time.sleep(0.005)
            yield tree


@contextlib.contextmanager
def with_origin(binary: str, edges: int) -> Iterator[tuple[Fleet, int]]:
    """A fleet in a scratch folder with its provisioner running, and the port of an origin."""
    with tempfile.TemporaryDirectory() as scratch:
        fleet = Fleet(binary, Path(scratch), edges)
        origin = servers.Setting(LOAD, fleet.folder / "origin", free_port(), 0)
        origin.folder.mkdir()
        command = servers.origin(NGINX, origin)
        with serving(command, LOAD_CORE, origin.folder / "log"), fleet.provisioner():
            yield fleet, origin.port


def site(domain: str, origin_port: int) -> str:
    """A table to which more keys can be appended. The owner's local CA gives the certificate."""
    return (
        f'[[site]]\ndomains = "{domain}"\norigin = "http://127.0.0.1:{origin_port}"\n'
    )
