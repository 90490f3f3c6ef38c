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


def single_ratios(load: Load, results: Mapping[str, Result]) -> list[float]:
    peers = zip(*(results[peer].cpu_us for peer in load.judged_against), strict=True)
    ours = results["phoenix"].cpu_us
    return [min(theirs) / own for theirs, own in zip(peers, ours, strict=True)]


def span(figures: Sequence[float]) -> str:
    return f"{min(figures):.2f} to {max(figures):.2f}"


def at_least(goal: float, figure: float, unit: str = "") -> str:
    return f"{goal:,}{unit}" + (" (missed)" if figure < goal else "")


def at_most(goal: float, figure: float, unit: str = "") -> str:
    return f"{goal:,}{unit}" + (" (missed)" if figure > goal else "")


def percentiles(p50: Sequence[float], p99: Sequence[float], digits: int = 0) -> str:
    """The medians of the rounds' percentiles."""
    return " / ".join(f"{statistics.median(it):,.{digits}f}" for it in (p50, p99))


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


def costs(results: Results, names: Sequence[str]) -> list[list[str]]:
    rows = [["CPU µs a request", *names, "ratio", "in single rounds", "goal"]]
    for load, row in results.items():
        cells = [f"{row[name].cost:,.1f}" if name in row else "" for name in names]
        verdict = ["", "", str(load.goal)]
        if times := ratio(load, row):
            single = span(single_ratios(load, row))
            verdict = [f"{times:.2f}", single, at_least(load.goal, times)]
        rows.append([load.title, *cells, *verdict])
    return rows


def latencies(results: Results, names: Sequence[str]) -> list[list[str]]:
    rows = [["p50 / p99 µs", *names]]
    for load, row in results.items():
        each = (row.get(name) for name in names)
        cells = [
            percentiles(c.p50_us, c.p99_us) if c and c.p50_us else "" for c in each
        ]
        if any(cells):
            rows.append([load.title, *cells])
    return rows


def starts(results: Results, names: Sequence[str]) -> list[list[str]]:
    rows = [["median of the starts", "ms to the first response", "MiB resident then"]]
    for name in names:
        if own := [row[name] for row in results.values() if name in row]:
            ready = statistics.median(result.ready_ms for result in own)
            memory = statistics.median(result.idle_mib for result in own)
            rows.append([name, f"{ready:.0f}", f"{memory:.0f}"])
    return rows


def as_tables(results: Results, names: Sequence[str]) -> str:
    tables = (make(results, names) for make in (costs, latencies, starts))
    return "\n\n".join(table(rows) for rows in tables if len(rows) > 1)


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(
        "| " + " | ".join(map(str.ljust, row, widths)) + " |"
        for row in [rows[0], rule, *rows[1:]]
    )
