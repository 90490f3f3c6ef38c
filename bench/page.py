"""Rewrites what stands between `<!-- bench NAME -->` and `<!-- end -->` in the page."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from figures.blocks import Blocks, Table
from plots import Plot
from processes import BenchError
from saved import Saved


class Page:
    def __init__(self, file: Path) -> None:
        self.file = file
        # Each part's results, and the headings that they stand under.
        self.drawn: dict[str, tuple[Saved, list[str]]] = {}

    def put(self, name: str, text: str) -> None:
        pattern = rf"^(<!-- bench {re.escape(name)} -->\n)(?:(?!<!-- bench ).*\n)*?(<!-- end -->)$"
        page, count = re.subn(
            pattern,
            lambda found: f"{found[1]}{text}\n{found[2]}",
            self.file.read_text(),
            flags=re.MULTILINE,
        )
        if count != 1:
            raise BenchError(f"{self.file.name} has {count} places for {name}, not one")
        self.file.write_text(page)

    def draw(self, part: str, saved: Saved, blocks: Blocks) -> None:
        warning = ["**From a quick run, not for publication.**"] * saved.is_quick
        for name, items in blocks.items():
            self.put(name, "\n\n".join([*map(self.text, items), *warning]))
        self.drawn[part] = saved, [self.heading(name) for name in blocks]

    def text(self, item: Plot | Table | str) -> str:
        if isinstance(item, Plot):
            return self.plot(item)
        return item if isinstance(item, str) else table(item)

    def heading(self, name: str) -> str:
        before = self.file.read_text().partition(f"<!-- bench {name} -->")[0]
        return str(re.findall(r"^#+ (.*)", before, re.MULTILINE)[-1])

    def plot(self, plot: Plot) -> str:
        file = self.file.parent / "plots" / f"{plot.name}.svg"
        file.parent.mkdir(exist_ok=True)
        file.write_text(plot.svg)
        return f"![{plot.title}](plots/{file.name})"

    def credit(self, parts: Sequence[str]) -> None:
        """Says how and where each part ran, and against what."""
        runs, versions = defaultdict(list), defaultdict(set)
        for part, (it, headings) in self.drawn.items():
            run = f"On {it.date}, at commit `{it.commit}` ({it.profile}), on {it.machine}:"
            sections = "; ".join(dict.fromkeys(headings))
            runs[run].append([f"`{part}`", sections, f"`{it.command}`"])
            for tool, version in it.versions.items():
                versions[tool].add(version)
        texts = []
        for run, rows in runs.items():
            texts += [run, table([["part", "sections", "command"], *rows])]
        if versions:
            tools = (
                f"{tool} {' and '.join(sorted(it))}" for tool, it in versions.items()
            )
            texts.append(f"Versions: {', '.join(tools)}.")
        if absent := [part for part in parts if part not in self.drawn]:
            names = ", ".join(f"`{part}`" for part in absent)
            texts.append(
                f"No data is saved for {names}. Each such table says where it is from."
            )
        self.put("runs", "\n\n".join(texts))


def table(rows: Table) -> str:
    """Without padding, so that a new figure changes only its own line."""
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])
