"""Unmodified programs in a conclave, beside the same programs outside one."""

from collections.abc import Sequence
from statistics import median

from plots import BLUE, GREY, ORANGE, Axis, Bar, Group, Panel, bars, lines
from records import Record, of, the
from report import at_least, span

from figures.blocks import PAPER, Blocks, distinct, mid, over

OURS, SCONE = "Phoenix, without a TEE's cost", "SCONE, with SGX's cost"
# The name, the goal, and SCONE's share.
WEB = {"nginx": ("nginx", 0.8, 0.8), "apache": ("Apache", 0.8, 0.8)}
STORES = {"redis": ("Redis", 1.0, 0.6), "memcached": ("Memcached", 1.2, 1.2)}
SIDES = {"stunnel": ORANGE, "conclave": BLUE}


def conclaves(records: list[Record]) -> Blocks:
    rows = [
        [
            "load",
            "outside",
            "inside",
            "share",
            "in single rounds",
            "goal",
            "SCONE, on SGX",
        ]
    ]
    groups = []

    def add(
        name: str,
        unit: str,
        outside: Sequence[float],
        inside: Sequence[float],
        goal: float | None,
        paper: float | None,
    ) -> None:
        share, each = (
            over(inside, outside) if unit == "requests/s" else over(outside, inside)
        )
        verdict = at_least(goal, share) if goal else ""
        rows.append(
            [
                f"{name}, {unit}",
                mid(outside),
                mid(inside),
                f"{share:.2f}",
                span(each),
                verdict,
                str(paper or ""),
            ]
        )
        # Of YCSB's mixes, the plot has the first.
        if paper and not name.endswith((" B", " C", " D")):
            groups.append(
                Group(name, [Bar(OURS, share, each), Bar(SCONE, paper)], goal)
            )

    for server, (name, goal, paper) in WEB.items():
        costs = the(records, "web", server=server)["cpu_us"]
        add(name, "CPU µs a request", costs["outside"], costs["inside"], goal, paper)
    ms = {
        side: [it / 1e3 for it in us]
        for side, us in the(records, "sqlite")["us"].items()
    }
    add("SQLite, ephemeral", "ms", ms["tmpfs"], ms["ephemeral"], 0.8, 0.8)
    add("SQLite, vericrypt", "ms", ms["sqlcipher"], ms["vericrypt"], None, None)
    for server, mix in distinct(of(records, "ycsb"), "server", "mix"):
        name, goal, paper = STORES[server]
        outside, inside = (
            [
                max(curve)[0]
                for curve in the(records, "ycsb", server=server, mix=mix, side=side)[
                    "curves"
                ]
            ]
            for side in SIDES
        )
        add(f"{name}, YCSB {mix}", "requests/s", outside, inside, goal, paper)
    title, axis = (
        "Unmodified programs in a conclave",
        "share of the speed outside; longer is better",
    )
    plot = bars("conclaves", title, axis, {OURS: BLUE, SCONE: GREY}, groups)
    curves = lines(
        "ycsb",
        "YCSB A on 1, 4, 16 and 64 connections; lower and to the right is better",
        SIDES,
        [curves_of(records, it) for it in STORES],
    )
    return {"conclaves": [plot, rows, curves], "figure3": [figure3(records)]}


def curves_of(records: list[Record], server: str) -> Panel:
    series = {}
    for side in SIDES:
        rounds = the(records, "ycsb", server=server, mix="A", side=side)["curves"]
        series[side] = [
            (median(it[0] for it in points) / 1e3, median(it[2] for it in points) / 1e3)
            for points in zip(*rounds, strict=True)
        ]
    return Panel(
        STORES[server][0],
        Axis("thousands of requests a second"),
        Axis("p99, ms", is_log=True),
        series,
    )


def figure3(records: list[Record]) -> list[list[str]]:
    rows = [
        [
            "page",
            "native, CPU µs",
            "keyless",
            "`crypt`",
            "`vericrypt`",
            "goal for `vericrypt`",
            PAPER,
        ]
    ]
    for kib in distinct(of(records, "figure3"), "kib"):
        costs = the(records, "figure3", kib=kib)["cpu_us"]
        shares = [
            over(costs["native"], costs[it])[0]
            for it in ["keyless", "crypt", "vericrypt"]
        ]
        rows.append(
            [
                f"{kib} KiB",
                mid(costs["native"]),
                *(f"{it:.2f}" for it in shares),
                at_least(0.7, shares[-1]),
                "about 0.3 to 0.5",
            ]
        )
    return rows
