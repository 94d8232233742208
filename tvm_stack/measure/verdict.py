"""What a candidate's checks and timings come to."""

import contextlib
import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import msgspec

from tvm_stack.errors import TvmStackError, first_line
from tvm_stack.measure.subjects import Bucket

# "killed" is for a lack of memory or a signal from outside, which says nothing of the kernel.
Failure = Literal["wrong", "reordered", "failed", "crashed", "killed", "hung"]
Status = Literal["faster", "no gain", "slower", "same", Failure]
# For each bucket or kind of step, each round's seconds of the incumbent and of the candidate.
Samples = Mapping[str, Sequence[tuple[float, float]]]

_LEAST_GAIN, _LEAST_LOSS = 0.005, 0.01  # in the mean of the buckets, and in one; less counts as none
_MOST_NOISE = 0.03  # a larger loss counts, however noisy the machine
_NO_MEMORY = re.compile(r"out.?of.?(\w+.)?memory|cannot allocate", re.IGNORECASE)  # as drivers say it
_FEWEST_KEPT = 4  # rounds
_MOST_WAITING = 0.1  # threads that waited more of the time for a core did not have the machine
_MOST_SPREAD = 1.3  # a typical round over the best; a wider spread is another program's work
_ERRORS = 2  # standard errors that a change must pass
_ERROR_OF_MEDIAN = 1.86  # a multiple of the median absolute deviation, for one normal sample


class Rejected(Exception):
    def __init__(self, status: Status, detail: str) -> None:
        super().__init__(status, detail)
        self.status, self.detail = status, detail


@contextlib.contextmanager
def errors_mean(status: Status) -> Iterator[None]:
    try:
        yield
    except Rejected:
        raise
    except (Exception, SystemExit) as error:
        kind = "" if isinstance(error, TvmStackError) else f"{type(error).__name__}: "
        short = isinstance(error, MemoryError) or _NO_MEMORY.search(str(error))
        raise Rejected("killed" if short else status, kind + first_line(error)) from error


class Race(NamedTuple):
    """The times of some variants that took turns."""

    seconds: dict[Bucket, list[tuple[float, ...]]]  # each round has a time for each variant
    waiting: float  # the share of that time for which its threads waited for a core

    def samples(self, index: int) -> Samples:
        """Pairs one variant's times with the first's."""
        return {str(at): [(row[0], row[index]) for row in rounds] for at, rounds in self.seconds.items()}

    def typical(self, index: int) -> dict[Bucket, float]:
        return {at: statistics.median(row[index] for row in rounds) for at, rounds in self.seconds.items()}

    @property
    def disturbed(self) -> bool:
        """Whether other work shared the cores, the memory or the card."""
        series = (times for rounds in self.seconds.values() for times in zip(*rounds, strict=True))
        spread = statistics.median(statistics.median(times) / min(times) for times in series)
        return self.waiting > _MOST_WAITING or spread > _MOST_SPREAD


class Timing(msgspec.Struct, frozen=True):
    before: float  # seconds; the median
    ratio: float  # the median, over rounds, of the candidate's time over the incumbent's
    error: float  # the standard error of its logarithm
    rounds: int

    @property
    def slower(self) -> bool:
        return math.log(self.ratio) > min(max(_ERRORS * self.error, _LEAST_LOSS), _MOST_NOISE)


def summarize(samples: Samples) -> dict[str, Timing]:
    timings = {}
    for name, rounds in samples.items():
        pairs = _least_disturbed(rounds)
        logs = [math.log(after / before) for before, after in pairs]
        middle = statistics.median(logs)
        error = _ERROR_OF_MEDIAN * statistics.median(abs(x - middle) for x in logs) / math.sqrt(len(logs))
        timings[name] = Timing(statistics.median(a for a, _ in pairs), math.exp(middle), error, len(rounds))
    return timings


def _least_disturbed(rounds: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Other work only ever adds time. A product weighs both sides alike, whichever is the faster."""
    return sorted(rounds, key=math.prod)[: max(len(rounds) // 2, _FEWEST_KEPT)]


def gain(timings: Mapping[str, Timing]) -> float:
    """The time saved, as a logarithm. Each bucket counts alike."""
    return -statistics.fmean(math.log(timing.ratio) for timing in timings.values())


def weighted_gain(timings: Mapping[str, Timing], weights: Mapping[str, float]) -> float:
    """The share of time that is saved, as a logarithm. It is 0 where noise could explain a gain.

    Only the timings that have a weight count.
    """
    total = sum(weights.values())
    saved = -sum(weight * math.log(timings[name].ratio) for name, weight in weights.items()) / total
    error = math.hypot(*(weight * timings[name].error for name, weight in weights.items())) / total
    return 0.0 if 0 < saved <= max(_ERRORS * error, _LEAST_GAIN) else saved


def promising(timings: Mapping[str, Timing]) -> bool:
    """Whether a few rounds make it worth more."""
    losses = (math.log(timing.ratio) - _ERRORS * timing.error for timing in timings.values())
    return gain(timings) > _LEAST_GAIN and max(losses) < _MOST_NOISE


def judge(timings: Mapping[str, Timing]) -> tuple[Status, str]:
    if slower := [name for name, timing in timings.items() if timing.slower]:
        worst = max(slower, key=lambda name: timings[name].ratio)
        return "slower", f"{timings[worst].ratio - 1:.1%} more time at {worst}"
    error = math.hypot(*(timing.error for timing in timings.values())) / len(timings)
    if gain(timings) > max(_ERRORS * error, _LEAST_GAIN):
        return "faster", f"{1 - math.exp(-gain(timings)):.1%} less time"
    return "no gain", ""
