"""The size of the trusted code, and the cost of trusted time."""

from records import Record, of
from report import at_most

from figures.blocks import PAPER, Blocks

# Each call's name on the page, its goal, and the paper's figure.
CALLS = {
    "SystemTime::now": ("the host's clock, `SystemTime::now`", None, "757 to 3,467"),
    "Clock::now": ("[signed time](time.md), `Clock::now`", 100, "1,175,622"),
    "Clock::spend": (
        "the same with the count of work, `Clock::spend`, once a request",
        100,
        "",
    ),
}


def size(records: list[Record]) -> Blocks:
    members = of(records, "member")
    columns = list(members[0])[1:]
    return {"size": [[columns, *([it[name] for name in columns] for it in members)]]}


def clock(records: list[Record]) -> Blocks:
    rows = [["ns a call", "one thread", "a thread on each core", "goal", PAPER]]
    for call, (name, goal, paper) in CALLS.items():
        one, every = (it["ns"] for it in of(records, "call", call=call))
        verdict = at_most(goal, max(one, every)) if goal else ""
        rows.append([name, f"{one:.0f}", f"{every:.0f}", verdict, paper])
    return {"clock": [rows]}
