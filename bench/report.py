"""Results as Markdown tables, and as JSON."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence

from loads import Load
from rounds import Result

Results = Mapping[Load, Mapping[str, Result]]


def ratio(load: Load, results: Mapping[str, Result]) -> float | None:
    """The best peer's cost over ours. It takes all the peers that the goal names."""
    if not {"phoenix", *load.judged_against} <= results.keys():
        return None
    return (
        min(results[peer].cost for peer in load.judged_against)
        / results["phoenix"].cost
    )


def spread(load: Load, results: Mapping[str, Result]) -> str:
    """The lowest and highest ratio of a single round."""
    if ratio(load, results) is None:
        return ""
    peers = zip(*(results[peer].cpu_us for peer in load.judged_against), strict=True)
    ours = results["phoenix"].cpu_us
    ratios = [min(theirs) / own for theirs, own in zip(peers, ours, strict=True)]
    return f"{min(ratios):.2f} to {max(ratios):.2f}"


def as_json(results: Results) -> dict[str, object]:
    return {
        load.name: {
            "ratio": ratio(load, row),
            "goal": load.goal,
            "contenders": {
                name: {"median_cpu_us": result.cost, **dataclasses.asdict(result)}
                for name, result in row.items()
            },
        }
        for load, row in results.items()
    }


def as_tables(results: Results, names: Sequence[str]) -> str:
    costs = [["CPU µs a request", *names, "ratio", "in single rounds", "goal"]]
    latencies = [["p50 / p99 µs", *names]]
    for load, row in results.items():
        cells = [row.get(name) for name in names]
        times = ratio(load, row)
        verdict = "" if times is None else f"{times:.2f}"
        goal = f"{load.goal}" + (" (missed)" if times and times < load.goal else "")
        costs.append(
            [
                load.title,
                *(f"{c.cost:.1f}" if c else "" for c in cells),
                verdict,
                spread(load, row),
                goal,
            ]
        )
        times_taken = [
            f"{c.p50_us:.0f} / {c.p99_us:.0f}" if c and c.p50_us else "" for c in cells
        ]
        if any(times_taken):
            latencies.append([load.title, *times_taken])
    starts = [["median of the starts", "ms to the first response", "MiB resident then"]]
    for name in names:
        if own := [row[name] for row in results.values() if name in row]:
            ready = statistics.median(result.ready_ms for result in own)
            memory = statistics.median(result.idle_mib for result in own)
            starts.append([name, f"{ready:.0f}", f"{memory:.0f}"])
    return "\n\n".join(
        table(rows) for rows in (costs, latencies, starts) if len(rows) > 1
    )


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(
        "| " + " | ".join(map(str.ljust, row, widths)) + " |"
        for row in [rows[0], rule, *rows[1:]]
    )
