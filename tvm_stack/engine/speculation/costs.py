"""What guesses add to a step's time, as the engine has measured it."""

import itertools
import statistics
from collections import defaultdict, deque
from functools import partial
from typing import NamedTuple

_CPU_FIXED_ROWS, _GPU_FIXED_ROWS = 3, 64  # assumed until a step with guesses has been timed
_TABLE = 16  # each count of guesses below this has a cost of its own, since kernels take rows in tiles
_TELLING_GUESSES = 3  # fewer may fit in the slack of a tile, and say little about many
_SAMPLES = 5
_PLAIN_PERIOD = 64  # steps, of which one has no guesses so that the others can be compared with it
_FORGET_PERIOD = 256  # steps after which each oldest sample goes, so that what did not pay is tried again


class _Curve(NamedTuple):
    few: list[float]  # the cost of each count of guesses below `_TABLE`
    each_of_many: float
    cheapest: float  # the least for one guess, at any count


class StepCosts:
    """A cost is a share of a plain step, which has the same sequences and no guesses.

    Such a share holds as the context grows and the machine's load changes. A step takes as long as its rows
    and some *fixed rows* would, which stand for reading the weights.
    """

    def __init__(self, on_gpu: bool) -> None:
        self._assumed_rows = _GPU_FIXED_ROWS if on_gpu else _CPU_FIXED_ROWS
        # Keyed by what they measure. Medians are taken, since any one step may be stalled.
        self._samples = defaultdict[object, deque[float]](partial(deque, maxlen=_SAMPLES))
        self._curves: dict[int, _Curve] = {}  # by sequences, until a sample changes
        self._plain = deque[float](maxlen=3)  # seconds of the latest plain steps, which had `_sequences`
        self._sequences = self._steps = 0
        self._plain_due = 0  # in steps

    @property
    def needs_plain_step(self) -> bool:
        return self._steps >= self._plain_due

    def of_verifying(self, sequences: int, guesses: int) -> float:
        curve = self._curve(sequences)
        return curve.few[guesses] if guesses < _TABLE else curve.each_of_many * guesses

    def cheapest_guess(self, sequences: int) -> float:
        return self._curve(sequences).cheapest

    def of_making(self, sequences: int) -> float:
        """For each guess of a drafter that runs a model."""
        return statistics.median(self._samples["making", sequences.bit_length()] or [0])

    def of_waiting(self, sequences: int) -> float:
        """For reading a step before the next is submitted."""
        return statistics.median(self._samples["host", sequences.bit_length()] or [0])

    def record_host(self, sequences: int, share: float) -> None:
        self._samples["host", sequences.bit_length()].append(share)

    def prompts_came(self) -> None:
        """Later steps have other sequences than the plain ones so far."""
        self._plain.clear()

    def record(self, sequences: int, guesses: int, seconds: float, made: int, making_seconds: float) -> None:
        """Learn from a step that only decoded. A model took `making_seconds` for `made` of its guesses."""
        self._steps += 1
        if self._steps % _FORGET_PERIOD == 0:
            for samples in filter(None, self._samples.values()):
                samples.popleft()
            self._curves.clear()
        if sequences != self._sequences:
            self._plain.clear()
            self._sequences = sequences
        if not guesses:
            self._plain.append(max(seconds, 1e-9))
            self._plain_due = self._steps + _PLAIN_PERIOD
        elif self._plain:
            plain = statistics.median_low(self._plain)
            cost = max(seconds / plain - 1, 0.002 * guesses)
            if guesses >= _TELLING_GUESSES:
                self._samples["fixed rows"].append(max(guesses / cost - sequences, 0))
            if guesses < _TABLE:
                self._samples[sequences, guesses].append(cost)
            if made:
                self._samples["making", sequences.bit_length()].append(making_seconds / plain / made)
            self._curves.clear()

    def _curve(self, sequences: int) -> _Curve:
        if sequences not in self._curves:
            samples = self._samples
            slope = 1 / (sequences + statistics.median_high([self._assumed_rows, *samples["fixed rows"]]))
            table, each = [0.0], slope
            for count in range(1, _TABLE):
                # A count is dear only once two samples say so.
                table.append(statistics.median_low([each * count, *samples.get((sequences, count), ())]))
                if not samples["fixed rows"]:  # until many have been timed, they may be as cheap as few
                    each = min(slope, table[-1] / count)
            table = list(itertools.accumulate(reversed(table), min))[::-1]  # fewer cost no more
            cheapest = min(table[count] / count for count in range(1, _TABLE))
            self._curves[sequences] = _Curve(table, slope, cheapest)
        return self._curves[sequences]
