"""Bar and line plots as small SVGs. The same figures give the same bytes."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

WIDTH, MARGIN = 760, 16
# A plot has its own background, so it can be read where the page's theme is not the system's.
STYLE = (
    "text{font:13px sans-serif;fill:#1f2328}.title{font-weight:bold;font-size:15px}"
    ".back{fill:#fff}.grid{stroke:#d8dee4}.ink{stroke:#1f2328}"
    ".goal{stroke:#cf222e;stroke-width:2;stroke-dasharray:5 3}"
    "@media(prefers-color-scheme:dark){text{fill:#e6edf3}.back{fill:#0d1117}"
    ".grid{stroke:#30363d}.ink{stroke:#e6edf3}.goal{stroke:#ff7b72}}"
)
# From Okabe and Ito's palette, which most colour-blind readers can tell apart. Grey is for peers.
BLUE, ORANGE, GREEN, PINK, GREY = "#2a8fd4", "#e69f00", "#009e73", "#cc79a7", "#8c959f"


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    svg: str


@dataclass(frozen=True)
class Bar:
    series: str
    value: float
    # The figures of single rounds, whose range is drawn.
    rounds: Sequence[float] = ()


@dataclass(frozen=True)
class Group:
    label: str
    bars: Sequence[Bar]
    goal: float | None = None


@dataclass(frozen=True)
class Axis:
    label: str
    is_log: bool = False
    # By default they are round numbers.
    ticks: Mapping[float, str] | None = None

    def marks(self, values: Sequence[float]) -> Mapping[float, str]:
        if self.ticks:
            return self.ticks
        low, high = min(values), max(values)
        if self.is_log:
            first = math.floor(math.log10(low))
            powers = range(first, max(math.ceil(math.log10(high)), first + 1) + 1)
            places = [10.0**power for power in powers]
        else:
            unit = 10.0 ** math.floor(math.log10(high / 6))
            step = next(unit * it for it in [1, 2, 5, 10] if high / (unit * it) <= 6)
            places = [step * count for count in range(math.ceil(high / step) + 1)]
        return {place: f"{place:,.10g}" for place in places}

    def scale(
        self, marks: Mapping[float, str], start: float, end: float
    ) -> Callable[[float], float]:
        def bend(value: float) -> float:
            return math.log(value) if self.is_log else value

        low, high = bend(min(marks)), bend(max(marks))
        return lambda it: start + (bend(it) - low) / ((high - low) or 1) * (end - start)


@dataclass(frozen=True)
class Panel:
    title: str
    x: Axis
    y: Axis
    series: Mapping[str, Sequence[tuple[float, float]]]


class Canvas:
    def __init__(self, title: str, colours: Mapping[str, str]) -> None:
        self.title, self.shapes, self.legend_end = title, list[str](), float(MARGIN)
        self.text(MARGIN, 26, title, 'class="title"')
        for series, colour in colours.items():
            self.box(self.legend_end, 40, 14, 12, colour)
            self.explain(series)

    def explain(self, label: str) -> None:
        """Labels the sample that was last drawn in the legend."""
        self.text(self.legend_end + 20, 51, label)
        self.legend_end += 40 + 7.2 * len(label)

    def text(self, x: float, y: float, text: str, more: str = "") -> None:
        place = f'x="{x:.0f}" y="{y:.0f}" {more}'.strip()
        self.shapes.append(f"<text {place}>{escape(text)}</text>")

    def box(self, x: float, y: float, width: float, height: float, colour: str) -> None:
        size = f'width="{width:.1f}" height="{height:.0f}"'
        self.shapes.append(f'<rect x="{x:.0f}" y="{y:.0f}" {size} fill="{colour}"/>')

    def line(self, x: float, y: float, to_x: float, to_y: float, kind: str) -> None:
        self.shapes.append(
            f'<path d="M{x:.1f} {y:.1f}L{to_x:.1f} {to_y:.1f}" class="{kind}"/>'
        )

    def curve(self, points: Sequence[tuple[float, float]], colour: str) -> None:
        path = "L".join(f"{x:.1f} {y:.1f}" for x, y in points)
        self.shapes.append(
            f'<path d="M{path}" fill="none" stroke="{colour}" stroke-width="2"/>'
        )
        for x, y in points:
            self.shapes.append(
                f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{colour}"/>'
            )

    def finish(self, name: str, height: float) -> Plot:
        size = f'width="{WIDTH}" height="{height:.0f}"'
        head = [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {WIDTH} {height:.0f}" role="img">',
            f"<title>{escape(self.title)}</title><style>{STYLE}</style>",
            f'<rect {size} rx="6" class="back"/>',
        ]
        return Plot(name, self.title, "\n".join([*head, *self.shapes, "</svg>\n"]))


MIDDLE, END = 'text-anchor="middle"', 'text-anchor="end"'


def bars(
    name: str,
    title: str,
    axis: str,
    colours: Mapping[str, str],
    groups: Sequence[Group],
    digits: int = 2,
) -> Plot:
    """Horizontal bars from zero. Their values stand in a column on the right."""
    canvas, pitch, gap, top = Canvas(title, colours), 17, 14, 68
    every = [bar for group in groups for bar in group.bars]
    goals = [group.goal for group in groups if group.goal]
    if goals:
        canvas.line(canvas.legend_end + 10, 38, canvas.legend_end + 10, 54, "goal")
        canvas.explain("goal")
    if any(bar.rounds for bar in every):
        canvas.line(canvas.legend_end, 46, canvas.legend_end + 14, 46, "ink")
        canvas.explain("range of rounds")
    left = MARGIN + 20 + 7.2 * max(len(group.label) for group in groups)
    right, bottom = WIDTH - 72, top + pitch * len(every) + gap * len(groups)
    values = [it for bar in every for it in [bar.value, *bar.rounds]]
    marks = Axis(axis).marks(values + goals)
    at = Axis(axis).scale(marks, left, right)
    for place, label in marks.items():
        canvas.line(at(place), top, at(place), bottom, "grid")
        canvas.text(at(place), bottom + 17, label, MIDDLE)
    canvas.text((left + right) / 2, bottom + 38, axis, MIDDLE)
    y = top + gap / 2
    for group in groups:
        start = y
        for bar in group.bars:
            canvas.box(
                left, y + 1, at(bar.value) - left, pitch - 2, colours[bar.series]
            )
            if bar.rounds:
                middle = y + pitch / 2
                canvas.line(
                    at(min(bar.rounds)), middle, at(max(bar.rounds)), middle, "ink"
                )
            canvas.text(WIDTH - MARGIN, y + 13, f"{bar.value:,.{digits}f}", END)
            y += pitch
        canvas.text(left - 10, (start + y) / 2 + 4, group.label, END)
        if group.goal:
            canvas.line(at(group.goal), start - 4, at(group.goal), y + 4, "goal")
        y += gap
    return canvas.finish(name, bottom + 52)


def lines(
    name: str, title: str, colours: Mapping[str, str], panels: Sequence[Panel]
) -> Plot:
    """Panels side by side."""
    canvas, top, bottom = Canvas(title, colours), 96, 316
    width = (WIDTH - MARGIN) / len(panels)
    for start, panel in zip(itertools.count(0, width), panels):
        left, right = start + 92, start + width - 16
        xs, ys = zip(*itertools.chain(*panel.series.values()), strict=True)
        columns, rows = panel.x.marks(xs), panel.y.marks(ys)
        x, y = panel.x.scale(columns, left, right), panel.y.scale(rows, bottom, top)
        for place, label in columns.items():
            canvas.line(x(place), top, x(place), bottom, "grid")
            canvas.text(x(place), bottom + 19, label, MIDDLE)
        for place, label in rows.items():
            canvas.line(left, y(place), right, y(place), "grid")
            canvas.text(left - 8, y(place) + 4, label, END)
        canvas.text((left + right) / 2, top - 12, panel.title, MIDDLE)
        canvas.text((left + right) / 2, bottom + 40, panel.x.label, MIDDLE)
        turned = f'{MIDDLE} transform="rotate(-90)"'
        canvas.text(-(top + bottom) / 2, start + 22, panel.y.label, turned)
        for series, points in panel.series.items():
            canvas.curve([(x(a), y(b)) for a, b in points], colours[series])
    return canvas.finish(name, bottom + 54)
