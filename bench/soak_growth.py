"""Follows the memory, descriptors and threads of a soak's processes, and judges their growth."""

import contextlib
import os
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from processes import Tree

# A measure may end this many times what it was, and this much more: traffic makes each one wobble.
LEEWAY = {"MiB": (1.1, 2), "descriptors": (1.0, 8), "threads": (1.0, 2)}


@dataclass(frozen=True)
class Sample:
    seconds: float
    process: str
    pid: int
    values: Mapping[str, float]


def members(tree: Tree) -> Iterator[tuple[str, int]]:
    """The role and id of each of a server's processes."""
    for pid in tree.pids():
        with contextlib.suppress(OSError):
            words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
            if pid == tree.root.pid:
                yield "command", pid
            elif words[1:2] == ["internal"]:
                yield words[-2], pid


def sample(seconds: float, servers: Mapping[str, Tree]) -> Iterator[Sample]:
    for server, tree in servers.items():
        for role, pid in members(tree):
            # It may be killed at this moment.
            with contextlib.suppress(FileNotFoundError, ProcessLookupError, KeyError):
                lines = Path(f"/proc/{pid}/status").read_text().splitlines()
                status = dict(line.split(":", 1) for line in lines)
                kib = sum(
                    int(status[name].split()[0])
                    for name in ("RssAnon", "RssShmem", "VmSwap")
                )
                values = {
                    "MiB": kib / 1024,
                    "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
                    "threads": int(status["Threads"]),
                }
                yield Sample(seconds, f"{server}: {role}", pid, values)


def judge(samples: list[Sample], seconds: float) -> tuple[list[list[str]], list[str]]:
    """A table of each quarter's levels, and what grew from the second quarter to the last."""
    rows, faults = (
        [["process", "lives", *(f"{name}, by quarter" for name in LEEWAY)]],
        [],
    )
    for process in dict.fromkeys(it.process for it in samples):
        own = [it for it in samples if it.process == process]
        quarters = [
            [it for it in own if 4 * it.seconds // seconds == n] for n in range(4)
        ]
        if not all(quarters):
            faults.append(f"{process} was not seen in each quarter")
            continue
        rows.append([process, str(len({it.pid for it in own}))])
        # One that was started again has not had the time to grow, nor to fill its cache.
        has_lasted = quarters[1][0].pid == quarters[3][-1].pid
        for name, (factor, more) in LEEWAY.items():
            # Connections come and go in bursts, but a leak raises the floor.
            level: Callable[[list[float]], float] = (
                statistics.median if name == "MiB" else min
            )
            levels = [level([it.values[name] for it in part]) for part in quarters]
            rows[-1].append(" ".join(f"{it:.{int(name == 'MiB')}f}" for it in levels))
            if has_lasted and levels[3] > factor * levels[1] + more:
                faults.append(
                    f"{process} grew from {levels[1]:.1f} to {levels[3]:.1f} {name}"
                )
    return rows, faults
