"""The ratios as a bar chart."""

import math

from benchmarks.comparison.results import Pairing, Results, pairings
from benchmarks.comparison.works import IK, PARALLEL_PEER, PEER, PLAIN_IK, SPECULATING
from tvm_stack.profiling.svg import COLORS, FAINT, GRID, Drawing

_WIDTH, _LEFT, _RIGHT, _TOP = 940, 300, 750, 84
_BAR, _GAP = 19, 14
_COLORS = {PEER: COLORS[0], PARALLEL_PEER: COLORS[0], IK: COLORS[1], PLAIN_IK: COLORS[1]}


def chart(results: Results) -> str:
    """Of the peers' ratios without speculation."""
    groups: dict[str, list[Pairing]] = {}
    for pair in pairings(results):
        if pair.side != SPECULATING and pair.other in _COLORS:
            groups.setdefault(pair.work, []).append(pair)
    highest = max([1.0, *(pair.ratio.highest for bars in groups.values() for pair in bars)])
    step = 0.5 * math.ceil(highest / 4)
    ticks = [step * i for i in range(math.ceil(highest / step) + 1)]
    bottom = _TOP + sum(_BAR * len(bars) + _GAP for bars in groups.values())

    def x(value: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * value / ticks[-1]

    drawing, setting = Drawing(_WIDTH, bottom + 50), results.setting
    drawing.text(16, 26, "tvmstack's speed over its peers'", font_size=16, font_weight="bold")
    drawing.text(16, 46, f"{setting['Processor']}, threads: {setting['Threads']}", color=FAINT)
    for index, peer in enumerate(peer for peer in (PEER, IK) if peer in setting):
        drawing.add("rect", x=_LEFT + 100 * index, y=61, width=12, height=12, fill=_COLORS[peer])
        drawing.text(_LEFT + 100 * index + 17, 71, peer)
    for tick in ticks:
        drawing.line(x(tick), _TOP, x(tick), bottom, GRID)
        drawing.text(x(tick), bottom + 16, f"{tick:g}", "middle", FAINT)
    y = _TOP + _GAP / 2
    for title, bars in groups.items():
        drawing.text(_LEFT - 10, y + _BAR * len(bars) / 2 + 4, title, "end")
        for pair in bars:
            color, spread, middle = _COLORS[pair.other], pair.ratio, y + _BAR / 2
            drawing.add("rect", x=_LEFT, y=y + 1, width=x(spread.median) - _LEFT, height=_BAR - 2, fill=color)
            drawing.line(x(spread.lowest), middle, x(spread.highest), middle)
            for end in (spread.lowest, spread.highest):
                drawing.line(x(end), middle - 4, x(end), middle + 4)
            drawing.text(x(spread.highest) + 6, middle + 4, f"{spread.median:.2f}")
            name = f"{pair.series.model.removesuffix('-Instruct')}, {pair.series.format}"
            drawing.text(x(spread.highest) + 38, middle + 4, name, color=FAINT)
            y += _BAR
        y += _GAP
    drawing.line(x(1), _TOP, x(1), bottom, stroke_dasharray="4 3")
    note = "Median and range of the rounds' ratios. The dashed line is the peer."
    drawing.text((_LEFT + _RIGHT) / 2, bottom + 38, note, "middle", FAINT)
    return str(drawing)
