"""What the benchmarks print: one JSON object a line, with every round. bench/all keeps them."""

import json
from collections.abc import Iterable
from typing import Any

Record = dict[str, Any]


def emit(kind: str, **fields: object) -> None:
    print(json.dumps({"kind": kind, **fields}), flush=True)


def from_lines(output: str) -> list[Record]:
    return [json.loads(line) for line in output.splitlines()]


def of(records: Iterable[Record], kind: str, **fields: object) -> list[Record]:
    """The records of this kind whose fields have these values."""
    wanted = {"kind": kind, **fields}
    return [it for it in records if all(it.get(k) == v for k, v in wanted.items())]


def the(records: Iterable[Record], kind: str, **fields: object) -> Record:
    found = of(records, kind, **fields)
    if len(found) != 1:
        raise ValueError(f"{len(found)} records of {kind} have {fields}, not one")
    return found[0]
