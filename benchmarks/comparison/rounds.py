"""One model in one format: starting its servers, and letting them take turns."""

import shlex
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path

import click

from benchmarks.comparison.artifacts import Bandwidth
from benchmarks.comparison.results import Memory, Round, Series, outrun
from benchmarks.comparison.servers import TVMSTACK, Server, busy_core, serving
from benchmarks.comparison.works import (
    GRAMMAR,
    IK,
    ONE_THREAD,
    OURS,
    PARALLEL_PEER,
    PEER,
    PLAIN_IK,
    SPECULATING,
    WARM_UP,
    WORKS,
    Prompts,
    ShortAnswerError,
    Work,
    time_work,
)
from benchmarks.load_test import Prompt

Commands = dict[str, list[object]]  # by side
LEAST_ROUNDS = 3
_CLEAR_LEAD = 1.1  # of one setting of the peer over the other, which is then no longer run
_IK_FASTEST = ("--run-time-repack", "--merge-qkv", "--cache-ram", 0)


def our_commands(artifact: Path, device: str, threads: int) -> Commands:
    serve = [*TVMSTACK, "serve", artifact, "--device", device, "--threads"]
    return {
        OURS: [*serve, threads, "--draft", "none"],
        ONE_THREAD: [*serve, 1, "--draft", "none"],
        GRAMMAR: [*serve, threads, "--draft", "grammar"],
        SPECULATING: [*serve, threads],
    }


def peer_commands(server: Path, ik_server: Path | None, gguf: Path, threads: int) -> Commands:
    model = ["--model", gguf, "--threads", threads]
    commands: Commands = {
        PEER: [server, *model],
        PARALLEL_PEER: [server, *model, "--parallel", WORKS["clients"].clients],
    }
    if ik_server:
        for side, flash in (IK, "on"), (PLAIN_IK, "off"):
            commands[side] = [ik_server, *model, *_IK_FASTEST, "--flash-attn", flash]
    return commands


def _shown(commands: Commands) -> dict[str, str]:
    """Without this machine's paths. Each also gets --host and --port."""
    lines = {}
    for name, words in commands.items():
        short = ["tvmstack", *words[len(TVMSTACK) :]] if tuple(words[: len(TVMSTACK)]) == TVMSTACK else words
        lines[name] = shlex.join(word.name if isinstance(word, Path) else str(word) for word in short)
    return lines


@dataclass
class Comparison:
    series: Series
    commands: Commands
    prompts: Prompts
    bandwidth: Bandwidth | None  # needed for decode
    save: Callable[[], None]

    def time_works(self, works: Sequence[str], rounds: int, deadline: float) -> None:
        """A long work has fresh servers, as what others leave in llama.cpp's KV cache would slow it."""
        short = [work for work in works if not WORKS[work].long]
        for group in filter(None, [short, *([work] for work in works if work not in short)]):
            commands = {side: self.commands[side] for work in group for side in self._sides(work)}
            self.series.commands |= _shown(commands)
            with ExitStack() as stack:
                servers = {side: stack.enter_context(serving(words)) for side, words in commands.items()}
                for side, server in servers.items():
                    time_work(side, server, WARM_UP, self.prompts.fresh(WARM_UP), [])
                for work in group:
                    self._time_rounds(work, servers, rounds, deadline)

    def _sides(self, work: str) -> list[str]:
        named = dict.fromkeys(side for pair in WORKS[work].pairs for side in pair)
        return [side for side in named if side in self.commands]

    def _time_rounds(self, name: str, servers: dict[str, Server], count: int, deadline: float) -> None:
        """They replace those of an earlier run."""
        work, sides, rounds, prompts = WORKS[name], self._sides(name), list[Round](), list[Prompt]()
        for index in range(count):
            if work.long and index >= LEAST_ROUNDS and time.monotonic() > deadline:
                break
            if not (prompts and work.same_prompt):
                prompts = self.prompts.fresh(work, index)
            order = [side for side in sides if side not in outrun(rounds, _CLEAR_LEAD)][
                :: -1 if index % 2 else 1
            ]
            try:
                rounds.append(timings := self._time_round(work, order, servers, prompts))
            except ShortAnswerError as error:
                click.echo(f"Warning: round {index + 1} is left out. {error}", err=True)
                continue
            self.series.rounds[name] = rounds
            self.save()
            speeds = "; ".join(f"{side} {timing.tokens_per_second:.1f}" for side, timing in timings.items())
            click.echo(f"{self.series.format} {name} {index + 1}: {speeds} tokens/s", err=True)

    def _time_round(
        self, work: Work, order: list[str], servers: dict[str, Server], prompts: list[Prompt]
    ) -> Round:
        timings = {}
        for side in order:
            probe = self.bandwidth if work is WORKS["decode"] and side == OURS else None
            before = probe.measure() if probe else 0.0
            idle = [server for other, server in servers.items() if other != side]
            # The speed on one thread is the mark to keep to, so it is taken with the machine idle.
            with busy_core() if work.busy_core and side != ONE_THREAD else nullcontext():
                timings[side] = time_work(side, servers[side], work, prompts, idle)
            if probe:
                timings[side].bandwidth = max(before, probe.measure())
        for side in timings.keys() & {SPECULATING, GRAMMAR}:
            if timings[side].text != timings[OURS].text:
                raise click.ClickException(
                    f"At {work.title!r}, speculation changed the answer from {timings[OURS].text!r} "
                    f"to {timings[side].text!r}."
                )
        return timings

    def measure_memory(self, context: int) -> None:
        """Fresh servers with the same context, which one request fills, so both hold as many KV tokens.

        The peer's prompt cache, which would keep copies beside its KV cache, is off.
        """
        commands: Commands = {
            OURS: [*self.commands[OURS], "--max-context", context],
            PEER: [*self.commands[PEER], "--ctx-size", context, "--cache-ram", 0],
        }
        work = Work("Peak memory", context - 16, 8)
        prompts, peaks = self.prompts.fresh(work), {}
        for name, words in commands.items():
            with serving(words) as server:
                time_work(name, server, work, prompts, [])
                peaks[name] = server.peak_bytes()
        self.series.memory = Memory(context, _shown(commands), peaks)
        self.save()
