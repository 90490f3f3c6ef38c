"""One edge beside nginx and HAProxy, its firewall, and its cache."""

import dataclasses
from statistics import median

import report
from loads import LOADS
from plots import BLUE, GREY, ORANGE, Bar, Group, bars
from records import Record, of, the
from rounds import Result

from figures.blocks import PAPER, Blocks, distinct, mid

SERVERS = {"nginx": GREY, "haproxy": ORANGE, "phoenix": BLUE}


def results_of(records: list[Record]) -> report.Results:
    fields = [field.name for field in dataclasses.fields(Result)]
    loads = {load.name: load for load in LOADS}
    return {
        loads[name]: {
            it["contender"]: Result(**{field: it[field] for field in fields})
            for it in of(records, "turns", load=name)
        }
        for name in distinct(records, "load")
    }


def edge(records: list[Record]) -> Blocks:
    results, names, groups = results_of(records), list(SERVERS), []
    for load, row in results.items():
        peer, single = (
            min(row[it].cost for it in load.judged_against),
            report.single_ratios(load, row),
        )
        speeds = [
            Bar(name, peer / it.cost, single if name == "phoenix" else ())
            for name, it in row.items()
        ]
        groups.append(Group(load.title, speeds, load.goal))
    title = "Requests for each second of the server's CPU"
    plot = bars(
        "edge",
        title,
        "times the better peer (HTTP/2: nginx); longer is better",
        SERVERS,
        groups,
    )
    return {
        "edge": [plot, report.costs(results, names)],
        "latency": [report.latencies(results, names), report.starts(results, names)],
    }


def firewall(records: list[Record]) -> Blocks:
    results = results_of(records)
    rows = report.costs(results, ["nginx", "phoenix", "no-rules"])
    rows[0][3] = "no rules"
    rows[0].append(PAPER)
    for load, row in zip(results, rows[1:], strict=True):
        row[0] = row[0].removeprefix("hit, browser's request, ")
        row[4] += f" to {load.judged_against[0].replace('-', ' ')}"
        row.append("0.14" if load.name == "waf-10k" else "")
    return {"firewall": [rows]}


def bodies(records: list[Record]) -> Blocks:
    sizes = distinct(of(records, "body"), "bytes")
    rows = [["ms a body", *(f"{size // 1000} kB" for size in sizes), "times"]]
    for body in distinct(of(records, "body"), "body"):
        small, large = (
            median(the(records, "body", body=body, bytes=it)["ms"]) for it in sizes
        )
        rows.append([body, f"{small:.1f}", f"{large:.1f}", f"{large / small:.1f}"])
    loading = mid(the(records, "loading")["ms"])
    return {
        "bodies": [
            rows,
            f"The command takes {loading} ms with the small request alone.",
        ]
    }


def capacity(records: list[Record]) -> Blocks:
    rows = [
        [
            "load",
            "disk",
            "MiB above idle",
            "MiB in all",
            "origin requests",
            "ms a purge, before / after",
        ]
    ]
    for case, disk, count in distinct(records, "case", "disk", "objects"):
        rounds = of(records, "round", case=case, disk=disk)
        purges = (
            mid(it[f"purge_{when}_ms"] for it in rounds) for when in ["before", "after"]
        )
        rows.append(
            [
                f"{count:,} small objects" if case == "objects" else "one large object",
                "none" if disk == "0B" else f"`{disk}`",
                mid(it["peak_mib"] - it["idle_mib"] for it in rounds),
                mid(it["peak_mib"] for it in rounds),
                mid(it["origin_requests"] for it in rounds),
                " / ".join(purges),
            ]
        )
    return {"capacity": [rows]}
