"""What a part draws, and the sums that several of them need."""

from collections.abc import Iterable, Sequence
from statistics import median
from typing import Any

from plots import Plot
from records import Record

Table = list[list[str]]
# For each of the part's markers in the page: its plots, tables and paragraphs.
Blocks = dict[str, list[Plot | Table | str]]
PAPER = "paper, on SGX"
KEYS = {"p256": "P-256", "rsa": "RSA-2048"}


def mid(rounds: Iterable[float], digits: int = 0) -> str:
    return f"{median(rounds):,.{digits}f}"


def over(above: Sequence[float], below: Sequence[float]) -> tuple[float, list[float]]:
    """The ratio of the medians, and that of each round."""
    each = [a / b for a, b in zip(above, below, strict=True)]
    return median(above) / median(below), each


def distinct(records: Iterable[Record], *fields: str) -> list[Any]:
    """The values of one field, or the tuples of several, in the order of the run."""
    found = dict.fromkeys(tuple(it[field] for field in fields) for it in records)
    if not found:
        raise ValueError(f"no record has {fields}")
    return [it if len(fields) > 1 else it[0] for it in found]


def spelled(size: int) -> str:
    for unit, name in [(2**20, "MiB"), (2**10, "KiB")]:
        if size >= unit:
            return f"{size // unit} {name}"
    return f"{size} bytes"
