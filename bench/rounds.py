"""Measures one load: starts the contenders, and lets them take turns."""

import contextlib
import http.client
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import clients
import firewall
import servers
from clients import Target
from loads import Load
from processes import (
    LOAD_CORE,
    SERVER_CORE,
    BenchError,
    Tree,
    VoidRound,
    free_port,
    serving,
)
from servers import Contender, Setting

MAX_VOID_ROUNDS = 2
LATENCY_ROUNDS = 3
START_SECONDS = 60


@dataclass(frozen=True)
class Plan:
    folder: Path
    nginx: str
    rounds: int
    seconds: int
    latency_seconds: int
    # Where to write a profile of each contender, if anywhere.
    profiles: Path | None


@dataclass
class Result:
    """One contender under one load."""

    ready_ms: float
    idle_mib: float
    cpu_us: list[float] = field(default_factory=list)
    requests_a_second: list[float] = field(default_factory=list)
    p50_us: list[float] = field(default_factory=list)
    p99_us: list[float] = field(default_factory=list)

    @property
    def cost(self) -> float:
        return statistics.median(self.cpu_us)


@dataclass
class Entrant:
    name: str
    tree: Tree
    target: Target
    result: Result


def measure(
    load: Load, contenders: Sequence[Contender], plan: Plan
) -> dict[str, Result]:
    origin_port = free_port()

    def setting(port: int) -> Setting:
        return Setting(load, Path(tempfile.mkdtemp(dir=plan.folder)), port, origin_port)

    with contextlib.ExitStack() as running:
        own = setting(origin_port)
        command = servers.origin(plan.nginx, own)
        origin = running.enter_context(serving(command, LOAD_CORE, own.folder / "log"))
        for _ in attempts(origin, "the origin"):
            with contextlib.suppress(OSError):
                servers.origin_requests(origin_port)
                break
        entrants = [start(one, setting(free_port()), running) for one in contenders]
        take_turns(load, entrants, origin_port, plan)
        # ModSecurity cannot keep up with the fixed rate.
        paced = [it for it in entrants if not (load.rules and it.name == "nginx")]
        if plan.latency_seconds:
            for entrant in paced * min(plan.rounds, LATENCY_ROUNDS):
                time_requests(load, entrant, plan.latency_seconds)
        for entrant in entrants:
            if plan.profiles:
                profile(load, entrant, plan.profiles, plan.seconds)
        return {entrant.name: entrant.result for entrant in entrants}


def attempts(tree: Tree, name: str) -> Iterator[None]:
    deadline = time.monotonic() + START_SECONDS
    while tree.root.poll() is None and time.monotonic() < deadline:
        yield
        time.sleep(0.002)
    raise BenchError(f"{name} did not start to serve:\n{tree.last_words()}")


def start(
    contender: Contender, setting: Setting, running: contextlib.ExitStack
) -> Entrant:
    load, shared = setting.load, setting.folder.parent
    target = Target(setting.port, load.paths(), load.headers, shared)
    context = clients.client_context(shared)
    command = contender.configure(contender.program, setting)
    began = time.perf_counter()
    tree = running.enter_context(serving(command, SERVER_CORE, setting.folder / "log"))
    for _ in attempts(tree, contender.name):
        with contextlib.suppress(OSError, http.client.HTTPException):
            clients.fetch(target, target.paths[:1], context)
            break
    result = Result((time.perf_counter() - began) * 1e3, tree.resident_mib())
    # The first pass fills the cache, and the second reads what it holds.
    if clients.fetch(target, [*target.paths] * 2, context) != {servers.body(load)}:
        raise BenchError(f"{contender.name} does not serve the origin's body")
    if load.rules and contender.name != "no-rules":
        try:
            clients.fetch(target, [f"/{firewall.ATTACK}"], context)
        except http.client.HTTPException as refusal:
            if str(refusal) != "status 403":
                raise
        else:
            raise BenchError(f"{contender.name} does not apply the firewall's rules")
    return Entrant(contender.name, tree, target, result)


def take_turns(
    load: Load, entrants: list[Entrant], origin_port: int, plan: Plan
) -> None:
    done = void = 0
    while done < plan.rounds:
        first = done % len(entrants)
        order = entrants[first:] + entrants[:first]
        try:
            turns = [
                turn(load, entrant, origin_port, plan.seconds) for entrant in order
            ]
        except VoidRound as cause:
            void += 1
            print(f"{load.name}: a round is void: {cause}", file=sys.stderr)
            if void > MAX_VOID_ROUNDS:
                raise BenchError(f"{load.name}: {void} rounds were void") from cause
            continue
        done += 1
        for entrant, (cost, rate) in zip(order, turns, strict=True):
            entrant.result.cpu_us.append(cost)
            entrant.result.requests_a_second.append(rate)
        costs = ", ".join(f"{one.name} {one.result.cpu_us[-1]:.1f}" for one in entrants)
        print(f"{load.name}, round {done}: {costs} µs", file=sys.stderr)


def turn(
    load: Load, entrant: Entrant, origin_port: int, seconds: int
) -> tuple[float, float]:
    """CPU microseconds a request, and requests a second."""
    asked = servers.origin_requests(origin_port)
    before, began = entrant.tree.cpu_seconds(), time.perf_counter()
    try:
        requests = load.generator(entrant.target, seconds)
    except VoidRound as cause:
        raise VoidRound(f"{entrant.name}: {cause}") from cause
    elapsed, after = time.perf_counter() - began, entrant.tree.cpu_seconds()
    asked = servers.origin_requests(origin_port) - asked - 1
    # nginx's cache loader ends by itself, a minute after the start. It has nothing to load.
    if not requests or after.keys() - before.keys():
        raise VoidRound(f"{entrant.name} served nothing, or restarted a process")
    if asked > 0 if load.cacheable else asked < requests:
        raise VoidRound(
            f"{entrant.name} sent {asked} of {requests} requests to the origin"
        )
    spent = sum(used - before[pid] for pid, used in after.items())
    return spent / requests * 1e6, requests / elapsed


def time_requests(load: Load, entrant: Entrant, seconds: int) -> None:
    if load.generator is clients.ab:
        latencies = clients.paced_handshakes(entrant.target, seconds)
    else:
        protocol = "h2" if load.generator is clients.h2load else "http/1.1"
        latencies = clients.paced_requests(entrant.target, seconds, protocol)
    percentiles = statistics.quantiles(latencies, n=100, method="inclusive")
    entrant.result.p50_us.append(percentiles[49])
    entrant.result.p99_us.append(percentiles[98])


def profile(load: Load, entrant: Entrant, folder: Path, seconds: int) -> None:
    """A turn of its own, since sampling costs time."""
    folder.mkdir(parents=True, exist_ok=True)
    data = folder / f"{load.name}.{entrant.name}.data"
    pids = ",".join(map(str, entrant.tree.pids()))
    command = ["perf", "record", "-F10000", "-o", str(data), "-p", pids]
    with serving(command, LOAD_CORE, data.with_suffix(".log")):
        load.generator(entrant.target, seconds + 1)
