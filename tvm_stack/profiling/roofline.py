"""A profile as a roofline plot in SVG: a panel for each phase."""

import math
import textwrap
from dataclasses import dataclass

from tvm_stack.profiling.report import Ceilings, Kernel, Phase, Profile
from tvm_stack.profiling.svg import COLORS, FAINT, GRID, INK, Drawing

_WIDTH, _LEFT, _RIGHT, _LEGEND = 1000, 70, 590, 620
_HEAD, _PANEL, _PLOT, _LINE = 44, 410, 320, 20
_NAMED = 14  # kernels in a legend
_COLORS = {"int8": COLORS[0], "f32": COLORS[1]}


@dataclass(frozen=True)
class _Axis:
    """A logarithmic axis over whole decades."""

    decades: range
    start: float
    end: float

    @classmethod
    def around(cls, values: list[float], start: float, end: float) -> "_Axis":
        low, high = math.log10(min(values, default=1) / 1.3), math.log10(max(values, default=1) * 1.3)
        return cls(range(math.floor(low), math.ceil(high) + 1), start, end)

    def __call__(self, value: float) -> float:
        share = (math.log10(value) - self.decades[0]) / (len(self.decades) - 1)
        return self.start + share * (self.end - self.start)

    @property
    def ticks(self) -> list[float]:
        return [10.0**decade for decade in self.decades]


def as_roofline(profile: Profile) -> str:
    notes = [line for note in profile.notes for line in textwrap.wrap(note, 150)]
    bottom = _HEAD + _PANEL * len(profile.phases)
    drawing = Drawing(_WIDTH, bottom + 16 * len(notes) + 8)
    title = f"{profile.model}: {profile.target} on {profile.device}"
    drawing.text(16, 26, title, font_size=16, font_weight="bold")
    for index, phase in enumerate(profile.phases):
        _panel(drawing, phase, profile.ceilings, _HEAD + _PANEL * index + 30)
    for index, line in enumerate(notes):
        drawing.text(16, bottom + 16 * index + 8, line, color=FAINT)
    return str(drawing)


def _point(row: Kernel) -> tuple[float, float]:
    return row.operations / row.bytes, row.operations_per_second / 1e9


def _panel(drawing: Drawing, phase: Phase, ceilings: Ceilings, top: float) -> None:
    rows = [row for row in phase.kernels if row.operations]
    bandwidth = (ceilings.bytes_per_second or 0) / 1e9
    peaks = {name: peak / 1e9 for name, peak in ceilings.operations_per_second.items()}
    points = [*map(_point, rows), *((peak / bandwidth, peak) for peak in peaks.values() if bandwidth)]
    x = _Axis.around([point[0] for point in points], _LEFT, _RIGHT)
    roof = [bandwidth * x.ticks[1]] if bandwidth and not peaks else []
    y = _Axis.around([*roof, *(point[1] for point in points)], top + _PLOT, top)
    drawing.text(_LEFT, top - 10, textwrap.shorten(phase.title, 120), font_size=14, font_weight="bold")
    _grid(drawing, x, y)
    if bandwidth:
        _roofs(drawing, x, y, bandwidth, peaks)
    for row in rows:  # the largest first, so that none is hidden
        across, up = _point(row)
        color, tip = _COLORS[row.arithmetic], f"{row.name}: {up:.1f} GOP/s, {row.share:.1%} of the time"
        radius = 3 + 12 * math.sqrt(row.share)
        drawing.add(
            "circle", tip, cx=x(across), cy=y(up), r=radius, fill=color, fill_opacity=0.6, stroke="white"
        )
    _number(drawing, [(x(across), y(up)) for across, up in map(_point, rows[:_NAMED])])
    _legend(drawing, rows, 1 - sum(row.share for row in rows), top)


def _grid(drawing: Drawing, x: _Axis, y: _Axis) -> None:
    for tick in x.ticks:
        drawing.line(x(tick), y.start, x(tick), y.end, GRID)
        drawing.text(x(tick), y.start + 16, f"{tick:g}", "middle", FAINT)
    for tick in y.ticks:
        drawing.line(x.start, y(tick), x.end, y(tick), GRID)
        drawing.text(x.start - 6, y(tick) + 4, f"{tick:g}", "end", FAINT)
    drawing.text((x.start + x.end) / 2, y.start + 34, "Operations per byte", "middle")
    middle = (y.start + y.end) / 2
    drawing.text(22, middle, "GOP/s", "middle", transform=f"rotate(-90 22 {middle})")


def _roofs(drawing: Drawing, x: _Axis, y: _Axis, bandwidth: float, peaks: dict[str, float]) -> None:
    first = max(x.ticks[0], y.ticks[0] / bandwidth)
    last = min(x.ticks[-1], max(peaks.values(), default=y.ticks[-1]) / bandwidth)
    (x1, y1), (x2, y2) = ((x(end), y(end * bandwidth)) for end in (first, last))
    drawing.line(x1, y1, x2, y2, stroke_width=2)
    turn = f"rotate({math.degrees(math.atan2(y2 - y1, x2 - x1)):.1f} {x1:.1f} {y1:.1f})"
    drawing.text(x1 + 14, y1 - 7, f"memory, {bandwidth:.1f} GB/s", transform=turn)
    for name, peak in peaks.items():
        drawing.line(x(peak / bandwidth), y(peak), x.end, y(peak), _COLORS[name], stroke_width=2)
        drawing.text(x.end - 4, y(peak) - 6, f"{name}, {peak:.0f} GOP/s", "end")


def _number(drawing: Drawing, points: list[tuple[float, float]]) -> None:
    """Like kernels fall on one spot, so each number takes the first free place below its point."""
    taken: list[tuple[float, float]] = []
    for number, (x, y) in enumerate(points, 1):
        places = (
            (x + across, y + down) for down in (26, 42, 58) for across in (0, 17, -17, 34, -34, 51, -51)
        )
        free = (
            p for p in places if all(abs(p[0] - a) >= 16 or abs(p[1] - b) >= 15 for a, b in taken + points)
        )
        taken.append(place := next(free, (x, y + 74)))
        drawing.line(x, y, place[0], place[1] - 6, FAINT, stroke_width=0.6)
        drawing.text(place[0], place[1] + 5, str(number), "middle", font_size=11)


def _legend(drawing: Drawing, rows: list[Kernel], unplotted: float, top: float) -> None:
    def entry(line: int, name: str, share: str, reached: str = "", color: str = INK) -> None:
        y = top + 12 + _LINE * line
        drawing.text(_LEGEND + 14, y, name if len(name) <= 40 else name[:39] + "…", color=color)
        drawing.text(_WIDTH - 84, y, share, "end", color)
        drawing.text(_WIDTH - 14, y, reached, "end", color)

    entry(0, "Kernel", "Time", "Of ceiling", FAINT)
    for number, row in enumerate(rows[:_NAMED], 1):
        drawing.add("circle", cx=_LEGEND + 4, cy=top + 8 + _LINE * number, r=4, fill=_COLORS[row.arithmetic])
        entry(
            number,
            f"{number}. {row.name}",
            f"{row.share:.1%}",
            f"{row.of_ceiling:.0%}" if row.of_ceiling else "",
        )
    rest = unplotted + sum(row.share for row in rows[_NAMED:])
    entry(len(rows[:_NAMED]) + 1, "Other kernels, and outside", f"{abs(rest):.1%}", color=FAINT)
