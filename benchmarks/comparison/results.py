"""All that a run measured, as it is saved, and the figures that follow from it."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import click
import msgspec
import numpy as np

from benchmarks.comparison.works import GRAMMAR, OURS, RIVALS, WORKS, Timing

Round = dict[str, Timing]  # by side, in the order that they ran


class Memory(msgspec.Struct):
    context: int
    commands: dict[str, str]
    peak_bytes: dict[str, int]


class Series(msgspec.Struct):
    """One model in one format."""

    model: str
    format: str
    library: str = ""
    decode_bytes: int = 0  # that we read for a token: the weights, and the KV cache at its mean length
    commands: dict[str, str] = {}
    rounds: dict[str, list[Round]] = {}  # by work
    memory: Memory | None = None


class TensorSeries(msgspec.Struct):
    """One tensor model, on one input in one format. Both fields are by side, of which OURS is one."""

    model: str
    format: str
    milliseconds: dict[str, list[float]]  # one for each round
    errors: dict[str, float]


class Results(msgspec.Struct):
    setting: dict[str, str]
    series: list[Series] = []
    tensors: list[TensorSeries] = []

    @classmethod
    def read(cls, path: Path) -> "Results":
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls)
        except msgspec.DecodeError as error:
            raise click.ClickException(f"{path} is not the --output of an earlier run: {error}") from error

    def series_of(self, model: str, quant: str) -> Series:
        """An earlier run's, or else a new one."""
        for series in self.series:
            if (series.model, series.format) == (model, quant):
                return series
        self.series.append(Series(model, quant))
        return self.series[-1]

    def idle_share(self) -> float:
        """Of one core, that idle servers took while another was timed."""
        rounds = [each for series in self.series for work in series.rounds.values() for each in work]
        timings = [timing for each in rounds for timing in each.values()]
        return sum(t.idle_seconds for t in timings) / sum(t.seconds for t in timings) if timings else 0.0

    def save(self, path: Path) -> None:
        staged = path.with_name(path.name + ".part")
        staged.write_bytes(msgspec.json.format(msgspec.json.encode(self), indent=1))
        staged.replace(path)


class Spread(NamedTuple):
    median: float
    lowest: float
    highest: float

    @classmethod
    def of(cls, values: list[float]) -> "Spread":
        return cls(statistics.median(values), min(values), max(values))

    def __format__(self, spec: str) -> str:
        return f"{self.median:{spec}} ({self.lowest:{spec}} to {self.highest:{spec}})"


def speed(rounds: list[Round], server: str) -> float:
    return statistics.median(each[server].tokens_per_second for each in rounds if server in each)


def ratio(rounds: list[Round], server: str, other: str) -> Spread:
    """Of the speeds, round by round."""
    both = [each for each in rounds if server in each and other in each]
    return Spread.of([each[server].tokens_per_second / each[other].tokens_per_second for each in both])


def outrun(rounds: list[Round], lead: float = 1.0) -> set[str]:
    """The settings of a peer that its other setting beats by at least that ratio."""
    slower = set()
    for first, second in RIVALS:
        if rounds and second in rounds[0]:
            gain = ratio(rounds, second, first).median
            slower |= {first} if gain > lead else {second} if gain <= 1 / lead else set()
    return slower


def p99(rounds: list[Round], server: str, field: str = "latencies") -> float:
    """Seconds: the median of the rounds' own, since the servers do not all run in every round."""
    return statistics.median(
        float(np.percentile(getattr(each[server], field), 99)) for each in rounds if server in each
    )


def bandwidth_share(series: Series) -> Spread:
    ours = [each[OURS] for each in series.rounds["decode"]]
    return Spread.of([series.decode_bytes * timing.tokens_per_second / timing.bandwidth for timing in ours])


class Pairing(NamedTuple):
    """A side of ours beside another, at one work."""

    work: str
    series: Series
    side: str
    other: str
    rounds: list[Round]

    @property
    def ratio(self) -> Spread:
        return ratio(self.rounds, self.side, self.other)


def pairings(results: Results) -> Iterator[Pairing]:
    for name, work in WORKS.items():
        for series in results.series:
            if rounds := series.rounds.get(name):
                for side, other in work.pairs:
                    if other in rounds[0] and other not in outrun(rounds):
                        title = work.title + (", with forced tokens" if side == GRAMMAR else "")
                        yield Pairing(title, series, side, other, rounds)
