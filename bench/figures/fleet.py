"""Many edges, many sites and many owners."""

from statistics import median

from plots import BLUE, GREEN, GREY, ORANGE, Axis, Panel, lines
from records import Record, of, the
from report import at_least, at_most, span

from figures.blocks import Blocks, distinct, mid, over

EDGES = {"nginx": GREY, "shared": BLUE, "keyserver": GREEN, "conclave": ORANGE}


def changes(records: list[Record]) -> Blocks:
    (edges,) = distinct(records, "edges")
    rows = [[f"ms to reach {edges} edges", "median", "slowest", "goal"]]
    for it in records:
        slowest = max(it["ms"])
        rows.append(
            [
                f"`{it['command']}`",
                mid(it["ms"]),
                f"{slowest:,.0f}",
                at_most(1000, slowest),
            ]
        )
    return {"fleet": [rows]}


def sites(records: list[Record]) -> Blocks:
    push, starts = the(records, "push"), of(records, "start")
    rows = [[f"{push['sites']:,} sites", "median", "in single rounds", "goal"]]
    for title, rounds, digits, unit, goal in [
        (
            "from the edge's start to its ready line",
            [it["ready_s"] for it in starts],
            1,
            " s",
            20,
        ),
        ("memory a site, then", [it["idle_kib"] for it in starts], 0, " KiB", 100),
        (
            "memory a site, once each has served a page",
            [it["used_kib"] for it in starts],
            0,
            " KiB",
            100,
        ),
        (
            "one more site, from `site push` to its first page",
            the(records, "one more")["seconds"],
            2,
            " s",
            1,
        ),
        (
            f"pushing a site, {push['batch']:,} at a time",
            push["ms_a_site"],
            1,
            " ms",
            None,
        ),
    ]:
        single = f"{min(rounds):.{digits}f} to {max(rounds):.{digits}f}"
        verdict = at_most(goal, median(rounds), unit) if goal else ""
        rows.append([title, mid(rounds, digits) + unit, single, verdict])
    alone = the(records, "hits", case="alone")
    for case, title in [
        ("one of many", "at one site"),
        ("spread", f"over {alone['connections']} sites"),
    ]:
        share, each = over(alone["cpu_us"], the(records, "hits", case=case)["cpu_us"])
        rows.append(
            [
                f"hits {title}, as a share of the one-site speed",
                f"{share:.2f}",
                span(each),
                at_least(0.9, share),
            ]
        )
    return {
        "sites": [
            rows,
            f"A hit costs the edge with one site {mid(alone['cpu_us'])} µs of CPU.",
        ]
    }


def tenancy(records: list[Record]) -> Blocks:
    counts, loads = distinct(records, "owners"), distinct(of(records, "cost"), "load")
    ends = counts[0], counts[-1]

    def cost(load: str, edge: str, owners: int) -> float:
        return float(
            median(the(records, "cost", load=load, edge=edge, owners=owners)["cpu_us"])
        )

    def memory(edge: str, owners: int) -> Record:
        return the(records, "memory", edge=edge, owners=owners)

    rows = [
        [
            f"{ends[0]} / {ends[1]} owners",
            *(f"{load}, CPU µs" for load in loads),
            "processes",
            "private MiB",
            "MiB a further owner",
        ]
    ]
    for edge in EDGES:
        first, last = (memory(edge, it) for it in ends)
        growth = (last["mib"] - first["mib"]) / (ends[1] - ends[0])
        rows.append(
            [
                edge if edge == "nginx" else f"`{edge}`",
                *(
                    " / ".join(f"{cost(load, edge, it):,.0f}" for it in ends)
                    for load in loads
                ),
                f"{first['processes']} / {last['processes']}",
                f"{first['mib']:.0f} / {last['mib']:.0f}",
                "" if edge == "nginx" else f"{growth:.1f}",
            ]
        )
    x = Axis("owners", ticks={it: str(it) for it in counts})
    panels = [
        Panel(
            load,
            x,
            Axis("CPU µs a request"),
            {edge: [(it, cost(load, edge, it)) for it in counts] for edge in EDGES},
        )
        for load in loads
    ]
    sizes = {edge: [(it, memory(edge, it)["mib"]) for it in counts] for edge in EDGES}
    panels.append(Panel("private memory", x, Axis("MiB"), sizes))
    return {
        "tenancy": [
            lines(
                "tenancy",
                "The cost of each kind of tenancy; lower is better",
                EDGES,
                panels,
            ),
            rows,
        ]
    }


def owners(records: list[Record]) -> Blocks:
    rows = [
        [
            "owners",
            "ready",
            "CPU µs a handshake + 1 KiB",
            "CPU µs a hit",
            "MiB of private memory",
        ]
    ]
    for count in distinct(records, "owners"):
        it = the(records, "owners", owners=count)
        rows.append(
            [
                f"{count:,}",
                f"{it['ready_s']:.1f} s",
                mid(it["handshake_us"]),
                mid(it["hit_us"]),
                f"{it['mib']:.0f}",
            ]
        )
    return {"owners": [rows]}
