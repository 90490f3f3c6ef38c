"""Volumes, block devices, segments, and the calls that reach them."""

import re
from statistics import median

from plots import BLUE, GREEN, ORANGE, Axis, Bar, Group, Panel, bars, lines
from records import Record, of, the
from report import at_least, at_most, percentiles, span

from figures.blocks import PAPER, Blocks, Table, distinct, mid, over, spelled

FORMS = {"vericrypt-basic": ORANGE, "vericrypt": BLUE, "crypt": GREEN}
# Each one's name on the page, and how many times slower than ext4 the paper's was.
READERS = {
    "host": ("the host's own, cached", ""),
    "plain": ("`plain`", ""),
    "crypt": ("`crypt`", "20"),
    "vericrypt": ("`vericrypt`", "97"),
    "vericrypt, cached": ("`vericrypt`, through the kernel's cache", ""),
}


def volumes(records: list[Record]) -> Blocks:
    rows = [
        [
            "load",
            "`vericrypt`",
            "gocryptfs",
            "ratio",
            "in single rounds",
            "goal",
            "ratio of server CPU",
        ]
    ]
    groups = []
    for load in distinct(of(records, "load"), "load"):
        ours, theirs = (
            the(records, "load", load=load, store=it)
            for it in ["vericrypt", "gocryptfs"]
        )
        ratio, each = over(ours["rate"], theirs["rate"])
        cpu, _ = over(theirs["cpu_us"], ours["cpu_us"])
        rows.append(
            [
                load,
                mid(ours["rate"]),
                mid(theirs["rate"]),
                f"{ratio:.2f}",
                span(each),
                at_least(1, ratio),
                f"{cpu:.1f}",
            ]
        )
        groups.append(
            Group(re.sub(r"(, MiB)?/s$", "", load), [Bar("vericrypt", ratio, each)], 1)
        )
    plot = bars(
        "volumes",
        "A mounted volume beside gocryptfs",
        "times the speed of gocryptfs; longer is better",
        {"vericrypt": BLUE},
        groups,
    )
    reads = [
        ["file system", "MiB/s", "p50 / p99 µs", "times slower than the host's", PAPER]
    ]
    host = the(records, "reads", store="host")["mib_a_second"]
    for store, (name, paper) in READERS.items():
        it = the(records, "reads", store=store)
        slower = "" if store == "host" else f"{over(host, it['mib_a_second'])[0]:.1f}"
        reads.append(
            [
                name,
                mid(it["mib_a_second"]),
                percentiles(it["p50_us"], it["p99_us"], 1),
                slower,
                paper,
            ]
        )
    return {"volumes": [plot, rows], "reads": [reads]}


def devices(records: list[Record]) -> Blocks:
    cipher = int(the(records, "note")["text"].split()[-2])
    goal = min(1000, cipher // 4)
    columns = list(of(records, "device")[0])[3:]
    rows = [["device", "`--io`", *columns, "goal for reads"]]
    for it in of(records, "device"):
        is_file = it["device"] == "a file"
        names = (
            ["an ordinary file", ""]
            if is_file
            else [f"`{it['device']}`", f"`{it['I/O']}`"]
        )
        verdict = "" if is_file else at_least(goal, int(it["read, MB/s"]))
        rows.append([*names, *(f"{int(it[name]):,}" for name in columns), verdict])
    ways = list(of(records, "bytes")[0])[3:]
    calls = [
        [
            "thousands of calls a second",
            "threads",
            "bare `pwrite`",
            *(f"`{it}`" for it in ways[1:]),
        ]
    ]
    for it in of(records, "bytes"):
        calls.append(
            [
                spelled(int(it["bytes"])),
                it["threads"],
                *(f"{int(it[way]) / 1e3:,.0f}" for way in ways),
            ]
        )
    return {
        "devices": [
            rows,
            f"One core sealed {cipher:,} MB/s with AES-256-GCM, in blocks of 4 KiB.",
        ],
        "pwrite": [calls],
    }


def both(record: Record) -> str:
    return f"{mid(record['wall_us'], 1)} ({mid(record['cpu_us'], 1)})"


def segments(records: list[Record]) -> Blocks:
    unit = "wall-clock µs (CPU µs of both ends)"
    offsets = [[unit, "handles", "16 KiB", "10 MiB", "ratio", "goal, at most"]]
    for form, handles in distinct(of(records, "offset"), "form", "handles"):
        small, large = of(records, "offset", form=form, handles=handles)
        ratio, _ = over(large["wall_us"], small["wall_us"])
        offsets.append(
            [
                f"`{form}`",
                handles,
                both(small),
                both(large),
                f"{ratio:.2f}",
                at_most(2, ratio),
            ]
        )
    routes = [[unit, *(f"`{it}`" for it in distinct(of(records, "route"), "route"))]]
    for use in distinct(of(records, "route"), "use"):
        routes.append([use, *map(both, of(records, "route", use=use))])
    sizes = distinct(of(records, "mapped"), "bytes")
    x = Axis("size of the segment", True, {it: spelled(it) for it in sizes})
    panels = [
        Panel(
            f"{changed} changed",
            x,
            Axis("wall-clock µs", is_log=True),
            {
                form: [
                    (it["bytes"], median(it["wall_us"]))
                    for it in of(records, "mapped", form=form, changed=changed)
                ]
                for form in FORMS
            },
        )
        for changed in distinct(of(records, "mapped"), "changed")
    ]
    plot = lines(
        "segments",
        "A critical section over a mapped segment; lower is better",
        FORMS,
        panels,
    )
    return {
        "calls": [calls(records)],
        "offsets": [offsets],
        "mapped": [plot],
        "routes": [routes],
    }


def calls(records: list[Record]) -> Table:
    rows = [
        [
            "reply",
            "socket: wall-clock µs (CPU µs of both ends)",
            "ring",
            "socket / ring",
            "goal",
        ]
    ]
    for use, size in distinct(of(records, "call"), "use", "bytes"):
        socket, ring = (
            the(records, "call", use=use, bytes=size, route=it)
            for it in ["socket", "ring"]
        )
        ratio, _ = over(socket["wall_us"], ring["wall_us"])
        verdict = at_least(2, ratio) if size <= 1024 and not use else ""
        rows.append(
            [
                f"{spelled(size)}, {use}" if use else spelled(size),
                both(socket),
                both(ring),
                f"{ratio:.2f}",
                verdict,
            ]
        )
    return rows
