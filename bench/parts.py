"""What bench/all runs. To add a part, add an entry to PARTS, and its markers to the page."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from figures import edge, fleet, keys, programs, storage, trust
from figures.blocks import Blocks
from loads import LOADS
from records import Record, from_lines


@dataclass(frozen=True)
class Part:
    name: str
    # The script and the parameters that the page states.
    command: str
    # Further parameters that make it small. They override those above.
    quick: str
    # About how long it takes on two idle cores.
    seconds: int
    # Keys of TOOLS, which must be installed, and whose versions are kept.
    tools: Sequence[str]
    draw: Callable[[list[Record]], Blocks]
    # The flags that say where things are, with {binaries} and {nginx}.
    places: str = "--binary {binaries}/phoenix"
    read: Callable[[str], list[Record]] = from_lines
    is_default: bool = True


# The command that prints each one's version.
TOOLS: Mapping[str, str] = {
    "nginx": "{nginx} -v",
    "Debian's nginx": "/usr/sbin/nginx -v",
    "ModSecurity": "dpkg-query --show --showformat=${{Version}} libmodsecurity3",
    "HAProxy": "haproxy -v",
    "OpenSSL": "openssl version",
    "ab": "ab -V",
    "wrk": "wrk -v",
    "h2load": "h2load --version",
    "Apache": "apache2 -v",
    "Redis": "redis-server -v",
    "Memcached": "memcached -V",
    "stunnel": "stunnel4 -version",
    "SQLite": "sqlite3 -version",
    # Its own flag gives the version of the SQLite inside it.
    "SQLCipher": "dpkg-query --show --showformat=${{Version}} sqlcipher",
    "gocryptfs": "gocryptfs -version",
    "fio": "fio -v",
    "cc": "cc -dumpfullversion",
    "cargo": "cargo --version",
}


def from_run(output: str) -> list[Record]:
    return [
        {"kind": "turns", "load": load, "contender": name, **result}
        for load, row in json.loads(output)["loads"].items()
        for name, result in row["contenders"].items()
    ]


def from_markdown(output: str) -> list[Record]:
    """Each table's rows have its first heading as their kind. Other lines are notes."""
    records: list[Record] = []
    head: list[str] = []
    for line in output.splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if not cells:
            head = []
            records += [{"kind": "note", "text": line}] * bool(line)
        elif not head:
            head = cells
        elif cells[0] != "---":
            records.append({"kind": head[0], **dict(zip(head, cells, strict=True))})
    return records


def from_clock(output: str) -> list[Record]:
    pattern = r"(\S+) +threads: (\d+) +([\d.]+) ns \(([\d.]+) to ([\d.]+)\)"
    return [
        {
            "kind": "call",
            "call": call,
            "threads": int(threads),
            "ns": float(ns),
            "least": float(least),
            "most": float(most),
        }
        for call, threads, ns, least, most in re.findall(pattern, output)
    ]


def loads(with_rules: bool) -> str:
    return " ".join(f"--load {it.name}" for it in LOADS if bool(it.rules) == with_rules)


RUN = "--json --binary {binaries}/phoenix"
# The most telling come first, in case the time runs out.
PARTS = [
    Part(
        "edge",
        "bench/run --rounds 7 --seconds 1 --latency-seconds 1",
        "--rounds 1",
        315,
        ["nginx", "HAProxy", "OpenSSL", "ab", "wrk", "h2load"],
        edge.edge,
        f"{RUN} --nginx {{nginx}} {loads(with_rules=False)}",
        from_run,
    ),
    Part(
        "firewall",
        "bench/run --load waf-crs --load waf-10k --rounds 5 --seconds 2 --latency-seconds 0",
        "--rounds 1 --seconds 1",
        75,
        ["Debian's nginx", "ModSecurity", "wrk"],
        edge.firewall,
        f"{RUN} --nginx /usr/sbin/nginx --contender nginx --contender phoenix",
        from_run,
    ),
    Part(
        "size", "scripts/trusted-size", "", 15, ["cargo"], trust.size, "", from_markdown
    ),
    Part("clock", "{binaries}/examples/cost", "", 5, [], trust.clock, "", from_clock),
    Part("bodies", "bench/bodies --rounds 3", "--rounds 1", 20, [], edge.bodies),
    Part(
        "fleet",
        "bench/fleet --edges 50 --rounds 5",
        "--edges 2 --rounds 1",
        35,
        ["Debian's nginx"],
        fleet.changes,
    ),
    Part(
        "keys",
        "bench/keys --rounds 7 --signatures 400",
        "--rounds 2 --signatures 20",
        25,
        ["OpenSSL"],
        keys.signatures,
        "--binary {binaries}/phoenix --caller {binaries}/examples/signing",
    ),
    Part(
        "provider",
        "bench/provider --rounds 3 --seconds 1",
        "--rounds 1",
        40,
        ["Debian's nginx", "OpenSSL", "ab", "cc"],
        keys.provider,
    ),
    Part(
        "keyless",
        "bench/keyless --rounds 3 --seconds 2",
        "--rounds 1 --seconds 2",
        90,
        ["Debian's nginx", "h2load"],
        keys.far_away,
    ),
    Part(
        "segments",
        "bench/segments --rounds 3 --seconds 0.1",
        "--rounds 1 --seconds 0.01",
        30,
        [],
        storage.segments,
        "--binary {binaries}/phoenix --example {binaries}/examples/segments",
    ),
    Part(
        "conclaves",
        "bench/conclaves --rounds 3 --web-rounds 7",
        "--rounds 1 --web-rounds 1",
        155,
        [
            "Debian's nginx",
            "Apache",
            "Redis",
            "Memcached",
            "stunnel",
            "SQLite",
            "SQLCipher",
            "ab",
            "wrk",
            "cc",
        ],
        programs.conclaves,
    ),
    Part(
        "volumes",
        "bench/volumes --rounds 9 --mib 256 --count 2000",
        "--rounds 1 --mib 8 --count 40",
        190,
        ["gocryptfs", "fio"],
        storage.volumes,
    ),
    Part(
        "disk",
        "bench/disk --mib 512",
        "--mib 8",
        55,
        [],
        storage.devices,
        "--binary {binaries}/examples/speed",
        from_markdown,
    ),
    Part(
        "sites",
        "bench/sites --sites 10000 --starts 3 --rounds 25 --hits 8",
        "--sites 40 --starts 2 --rounds 2 --hits 2",
        150,
        ["Debian's nginx"],
        fleet.sites,
    ),
    Part(
        "tenancy",
        "bench/tenancy --many 0 --rounds 3 --handshakes 720 --hits 12000",
        "--owners 2 --rounds 1 --handshakes 240 --hits 1200",
        95,
        ["Debian's nginx", "ab"],
        fleet.tenancy,
    ),
    Part(
        "owners",
        "bench/tenancy --owners 0 --many 1000 --rounds 3",
        "--many 4 --rounds 1",
        300,
        ["Debian's nginx"],
        fleet.owners,
        is_default=False,
    ),
    Part(
        "capacity",
        "bench/capacity --objects 1000000 --rounds 3",
        "--objects 500 --rounds 1",
        900,
        ["Debian's nginx", "h2load"],
        edge.capacity,
        "{binaries}/phoenix",
        is_default=False,
    ),
]
