"""The results as Markdown."""

import statistics
from collections.abc import Callable, Iterator

from benchmarks.comparison.results import (
    Results,
    Series,
    Spread,
    TensorSeries,
    bandwidth_share,
    p99,
    pairings,
    speed,
)
from benchmarks.comparison.works import OURS, PEER, SPECULATING

Rows = Iterator[list[str]]


def markdown(results: Results) -> str:
    def each(rows_of: Callable[[Series], Rows]) -> Rows:
        return ([series.model, series.format, *row] for series in results.series for row in rows_of(series))

    beside = "Model | Format | Against | Ours, tokens/s | Its, tokens/s | Ratio (range) | Rounds"
    tables = {
        f"Work | {beside}": _speeds(results, speculating=False),
        f"Work, with our speculation | {beside}": _speeds(results, speculating=True),
        "Tensor model | Format | Faster peer | Ours, ms | Its, ms | Ratio (range) | Our error | Its error": (
            map(_tensor_row, results.tensors)
        ),
        "Model | Format | Server, with 16 clients | Tokens/s | P99 latency, s | P99 first token, s | "
        "Our P99 latency against it | Rounds": each(_clients),
        "Model | Format | Decode, tokens/s | MB a token | GB/s | Measured bandwidth, GB/s | "
        "Share (range) | Prefill, tokens/s": each(_bandwidth),
        "Model | Format | Context | tvmstack, peak MB | llama.cpp, peak MB | Ratio": each(_memory),
        "Model | Format | Side | Command": each(_commands),
    }
    setting = results.setting | {"Taken by the idle servers": f"{results.idle_share():.2%} of a core"}
    parts = ["\n".join(f"- {name}: {value}" for name, value in setting.items())]
    for head, rows in tables.items():
        if lines := [f"| {' | '.join(row)} |" for row in rows]:
            parts.append("\n".join([f"| {head} |", "|" + "---|" * (head.count("|") + 1), *lines]))
    return "\n\n".join(parts)


def _speeds(results: Results, speculating: bool) -> Rows:
    for pair in pairings(results):
        if (pair.side == SPECULATING) == speculating:
            names = pair.work, pair.series.model, pair.series.format, pair.other
            speeds = (f"{speed(pair.rounds, each):.1f}" for each in (pair.side, pair.other))
            yield [*names, *speeds, f"{pair.ratio:.2f}", str(len(pair.rounds))]


def _tensor_row(series: TensorSeries) -> list[str]:
    medians = {side: statistics.median(times) for side, times in series.milliseconds.items()}
    peer = min(medians.keys() - {OURS}, key=medians.__getitem__)
    both = zip(series.milliseconds[OURS], series.milliseconds[peer], strict=True)
    return [
        series.model,
        series.format,
        peer,
        *(f"{medians[side]:.2f}" for side in (OURS, peer)),
        f"{Spread.of([theirs / ours for ours, theirs in both]):.2f}",
        *(f"{series.errors[side]:.2g}" for side in (OURS, peer)),
    ]


def _clients(series: Series) -> Rows:
    if rounds := series.rounds.get("clients"):
        for server in rounds[0]:
            own = [each for each in rounds if server in each]
            yield [
                server,
                f"{speed(own, server):.1f}",
                f"{p99(own, server):.2f}",
                f"{p99(own, server, 'first_tokens'):.2f}",
                "" if server == OURS else f"{p99(own, OURS) / p99(own, server) - 1:+.0%}",
                str(len(own)),
            ]


def _bandwidth(series: Series) -> Rows:
    if rounds := series.rounds.get("decode"):
        decode, prefill = speed(rounds, OURS), series.rounds.get("prefill")
        yield [
            f"{decode:.1f}",
            f"{series.decode_bytes / 1e6:.0f}",
            f"{series.decode_bytes * decode / 1e9:.1f}",
            f"{statistics.median(each[OURS].bandwidth for each in rounds) / 1e9:.1f}",
            f"{bandwidth_share(series):.0%}",
            f"{speed(prefill, OURS):.1f}" if prefill else "",
        ]


def _memory(series: Series) -> Rows:
    if memory := series.memory:
        ours, theirs = memory.peak_bytes[OURS], memory.peak_bytes[PEER]
        yield [str(memory.context), f"{ours / 1e6:.0f}", f"{theirs / 1e6:.0f}", f"{ours / theirs:.2f}"]


def _commands(series: Series) -> Rows:
    yield from ([side, f"`{command}`"] for side, command in series.commands.items())
    if series.memory:
        yield from (
            [f"{side}, for memory", f"`{command}`"] for side, command in series.memory.commands.items()
        )
