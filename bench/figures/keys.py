"""Keys in a keyserver, near and far."""

from statistics import median

from plots import BLUE, Bar, Group, bars
from records import Record, of, the
from report import at_least, at_most, percentiles, span

from figures.blocks import KEYS, PAPER, Blocks, distinct, mid, over, spelled

BURST_GOAL_MS, BURST_GOAL_ROUND_TRIP_MS = 300, 50


def signatures(records: list[Record]) -> Blocks:
    rows = [
        [
            "wall-clock µs",
            "calls",
            "local",
            "keyserver",
            "ratio",
            "in single rounds",
            "goal, at most",
            PAPER,
        ]
    ]
    for key, calls in distinct(records, "key", "calls"):
        it = the(records, "signature", key=key, calls=calls)
        _, each = over(it["keyserver_us"], it["local_us"])
        # The paper's exitless calls are its counterpart of the ring.
        paper = "1.08" if calls.startswith("ring") else "1.12"
        judged = [at_most(1.05, median(each)), paper] if key == "RSA-2048" else ["", ""]
        rows.append(
            [
                key,
                calls,
                mid(it["local_us"], 1),
                mid(it["keyserver_us"], 1),
                mid(each, 3),
                span(each),
                *judged,
            ]
        )
    return {"keys": [rows]}


def provider(records: list[Record]) -> Blocks:
    rows = [
        [
            "CPU µs for a full handshake + 1 KiB",
            "key file",
            "provider",
            "ratio",
            "in single rounds",
            "goal",
        ]
    ]
    for key, name in KEYS.items():
        it = the(records, "handshake", key=key)
        ratio, each = over(it["file_us"], it["provider_us"])
        rows.append(
            [
                name,
                mid(it["file_us"]),
                mid(it["provider_us"]),
                f"{ratio:.2f}",
                span(each),
                at_least(0.85, ratio),
            ]
        )
    calls = of(records, "call")
    library = [["wall-clock µs a call", *calls[0]["us"]]]
    for it in calls:
        match it["call"].split():
            case [verb, size, "bytes"]:
                name = f"{verb} {spelled(int(size))}"
            case _:
                name = it["call"]
        library.append([name, *(mid(rounds, 1) for rounds in it["us"].values())])
    return {"provider": [rows], "library": [library]}


def far_away(records: list[Record]) -> Blocks:
    rows = [
        [
            "key",
            "round trip to it",
            "a burst, median / slowest ms",
            "goal, slowest",
            "hits alone, p50 / p99 µs",
            "hits during the bursts",
        ]
    ]
    groups = []
    for key, trip in distinct(records, "key", "round_trip_ms"):
        rounds = of(records, "round", key=key, round_trip_ms=trip)
        bursts = [ms for it in rounds for ms in it["burst_ms"]]
        goal = BURST_GOAL_MS if trip == BURST_GOAL_ROUND_TRIP_MS else None
        hits = (
            percentiles([it[when][0] for it in rounds], [it[when][1] for it in rounds])
            for when in ["alone_us", "meanwhile_us"]
        )
        rows.append(
            [
                KEYS[key],
                f"{trip:.0f} ms" if trip else "none: leased",
                f"{mid(bursts)} / {max(bursts):,.0f}",
                at_most(goal, max(bursts)) if goal else "",
                *hits,
            ]
        )
        label = f"{KEYS[key]}, {f'{trip:.0f} ms away' if trip else 'leased'}"
        groups.append(Group(label, [Bar("median burst", median(bursts), bursts)], goal))
    title, axis = (
        "A burst of 128 full handshakes",
        "ms until each has a response; shorter is better",
    )
    return {
        "keyless": [
            bars("keyless", title, axis, {"median burst": BLUE}, groups, 0),
            rows,
        ]
    }
