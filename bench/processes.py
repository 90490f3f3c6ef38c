"""Starts pinned processes, and reads what a server and all its descendants have used."""

import contextlib
import http.client
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

# The first two cores that we may use: 0 and 1, unless a container says otherwise.
CORES = sorted(os.sched_getaffinity(0))[:2]
SERVER_CORE, LOAD_CORE = CORES[0], CORES[-1]


class BenchError(Exception):
    """The benchmark cannot go on."""


class VoidRound(Exception):
    """A request failed, or did not take the path that the load is meant to measure."""


class Tree:
    """A running server: one process and all that it started."""

    def __init__(self, root: subprocess.Popen[bytes], log: Path) -> None:
        self.root = root
        self.log = log

    def pids(self) -> list[int]:
        children: dict[int, list[int]] = {}
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                parent = int(stat.read_bytes().rpartition(b")")[2].split()[1])
                children.setdefault(parent, []).append(int(stat.parent.name))
        found = [self.root.pid]
        for pid in found:
            found += children.get(pid, [])
        return found

    def cpu_seconds(self) -> dict[int, float]:
        """User and system time of each process, with its ended threads, to the nanosecond."""
        try:
            # What clock_getcpuclockid(3) returns. /proc/PID/stat counts only whole ticks.
            return {pid: time.clock_gettime(~pid << 3 | 2) for pid in self.pids()}
        except OSError as error:
            raise VoidRound("one of the server's processes ended") from error

    def resident_mib(self) -> float:
        """The sum over all processes, so a page that they share counts once for each."""
        pages = sum(
            int(Path(f"/proc/{pid}/statm").read_text().split()[1])
            for pid in self.pids()
        )
        return pages * os.sysconf("SC_PAGE_SIZE") / 2**20

    def mib(self, field: str) -> float:
        """A line of /proc/PID/status, summed over all processes."""
        files = [Path(f"/proc/{pid}/status").read_text() for pid in self.pids()]
        return sum(int(text.split(f"{field}:")[1].split()[0]) for text in files) / 1024

    def last_words(self) -> str:
        return self.log.read_text(errors="replace")[-2000:]


@contextlib.contextmanager
def serving(command: Sequence[str], core: int, log: Path) -> Iterator[Tree]:
    with log.open("wb") as output:
        root = subprocess.Popen(
            ["taskset", "--cpu-list", str(core), *command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield Tree(root, log)
    finally:
        root.terminate()
        try:
            root.wait(10)
        except subprocess.TimeoutExpired:
            os.killpg(root.pid, signal.SIGKILL)
            root.wait()


def output_of(
    command: Sequence[str | Path],
    seconds: float = 60,
    environment: Mapping[str, str] | None = None,
) -> str:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **(environment or {})},
            timeout=seconds,
            text=True,
            errors="replace",
            check=False,
        )
    except subprocess.TimeoutExpired as error:
        raise VoidRound(f"{command[0]} took more than {seconds:.0f} s") from error
    if done.returncode:
        raise VoidRound(f"{command[0]} failed: {done.stdout[-500:].strip()}")
    return done.stdout


def run_to_the_end(name: str, main: Callable[[], None]) -> None:
    """Runs a benchmark on the load's core. However it ends, unwinding stops its servers."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.sched_setaffinity(0, {LOAD_CORE})
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        main()
    except (BenchError, VoidRound, OSError, http.client.HTTPException) as error:
        sys.exit(f"{name}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
