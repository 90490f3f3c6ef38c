"""What is measured. To add a load, add a line to LOADS."""

from collections.abc import Callable
from dataclasses import dataclass

import firewall
from clients import Target, ab, h2load, wrk


@dataclass(frozen=True)
class Load:
    name: str
    title: str
    generator: Callable[[Target, int], int]
    # The least ratio that the project aims for, against the best of `judged_against`.
    goal: float
    judged_against: tuple[str, ...] = ("nginx", "haproxy")
    peers: tuple[str, ...] = ("nginx", "haproxy")
    key: str = "p256"
    kib: int = 1
    cacheable: bool = True
    # How many different objects are asked for in turn.
    objects: int = 1
    query: str = ""
    headers: tuple[tuple[str, str], ...] = ()
    # More lines for the contenders' configs.
    phoenix_edge: str = ""
    phoenix_site: str = ""
    nginx_main: str = ""
    nginx_server: str = ""
    # Gives firewall rules, for Phoenix and for ModSecurity in nginx.
    rules: Callable[[], str] | None = None

    def paths(self) -> list[str]:
        kind = "cacheable" if self.cacheable else "uncacheable"
        return [f"/{kind}/{self.kib}/{n}{self.query}" for n in range(self.objects)]


LOADS = [
    Load("handshake-p256", "full handshake + 1 KiB, P-256", ab, 1.3),
    Load("handshake-rsa", "full handshake + 1 KiB, RSA-2048", ab, 1.1, key="rsa"),
    Load("hit-1k", "hit, 1 KiB", wrk, 1.1),
    Load("hit-100k", "hit, 100 KiB", wrk, 1.4, kib=100),
    Load("hit-h2", "hit, 1 KiB, HTTP/2", h2load, 1.3, judged_against=("nginx",)),
    Load("uncacheable", "uncacheable, 1 KiB", wrk, 1.0, cacheable=False),
    Load(
        "hit-disk",
        "hit from disk, 100 KiB",
        wrk,
        0.8,
        judged_against=("nginx",),
        peers=("nginx",),
        kib=100,
        objects=1000,
        # Room for one object in a hundred, so that moving them up is paid for too.
        phoenix_edge='cache = { memory = "1MiB", disk = "1GiB" }',
    ),
    Load(
        "waf-crs",
        "hit, browser's request, Core Rule Set 4",
        wrk,
        15,
        judged_against=("nginx",),
        peers=("nginx", "no-rules"),
        query=firewall.QUERY,
        headers=firewall.BROWSER,
        rules=firewall.core_rule_set,
    ),
    Load(
        "waf-10k",
        "hit, browser's request, 10,000 substring rules",
        wrk,
        0.8,
        judged_against=("no-rules",),
        peers=("nginx", "no-rules"),
        query=firewall.QUERY,
        headers=firewall.BROWSER,
        rules=firewall.substrings,
    ),
]
