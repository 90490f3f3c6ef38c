"""A part's results on disk, with where they came from."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from processes import BenchError
from records import Record

FORMAT = 1


@dataclass(frozen=True)
class Saved:
    command: str
    # From `--quick`: too small to mean anything, and not for publication.
    is_quick: bool
    date: str
    seconds: int
    machine: str
    commit: str
    profile: str
    versions: dict[str, str]
    records: list[Record]

    def write(self, file: Path) -> None:
        """A line for each record, with five significant digits."""
        about = {"format": FORMAT, **dataclasses.asdict(self)}
        records = json.loads(
            json.dumps(about.pop("records")),
            parse_float=lambda text: float(f"{float(text):.5g}"),
        )
        lines = [f"{json.dumps(key)}: {json.dumps(it)}," for key, it in about.items()]
        lines += ['"records": [', ",\n".join(map(json.dumps, records)), "]"]
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("\n".join(["{", *lines, "}\n"]))

    @staticmethod
    def read(file: Path) -> "Saved":
        fields = json.loads(file.read_text())
        if fields.pop("format", None) != FORMAT:
            raise BenchError(f"{file} does not have format {FORMAT}")
        return Saved(**fields)
