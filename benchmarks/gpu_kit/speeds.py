"""The whole model's speed: steps through the runner, the engine under load, and each kernel's part."""

import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.gpu_kit.contents import Sizes
from benchmarks.gpu_kit.outcomes import Figures
from benchmarks.gpu_kit.steps import batch_of, lay_out, load_runner, require_room, steps_of
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.engine.model import LanguageModel
from tvm_stack.engine.results import Completion
from tvm_stack.engine.settings import EngineSettings
from tvm_stack.measure.compare import Array
from tvm_stack.measure.verdict import Rejected
from tvm_stack.measure.worker import doing
from tvm_stack.profiling.language import DECODE_STEPS
from tvm_stack.profiling.measure import profile_language
from tvm_stack.runtime.batch import NOT_FINITE, Batch, Draw
from tvm_stack.runtime.devices import choose_device
from tvm_stack.runtime.gpu_runner import GpuRunner
from tvm_stack.runtime.memory import byte_size
from tvm_stack.runtime.options import LoadOptions

_SHARE_OF_FREE = 0.9  # of the card's memory, for all the sides together
_TOP_P = Draw(inverse_temperature=1.0, top_p=0.9, uniform=0.5)
_REQUESTS = 2  # that each client makes in turn


class Speeds:
    """A side is the model with certain variants. All are loaded at once, and take turns."""

    def __init__(
        self, folder: Path, device: str, sizes: Sizes, sides: Mapping[str, Mapping[str, str]]
    ) -> None:
        self._folder, self._sizes, self._manifest = folder, sizes, read_manifest(folder)
        self._random = np.random.default_rng(0)
        share = int(choose_device(self._manifest, device).free_memory() * _SHARE_OF_FREE / len(sides))
        context = max(sizes.longest, sizes.context + sizes.answer) + DECODE_STEPS + 2  # the profiler's need
        options = LoadOptions(device, max_context=context, max_batch=max(sizes.batches))
        if require_room(folder, options) > share:
            options = msgspec.structs.replace(options, memory=share)
        self._runners = {side: load_runner(folder, options, picks) for side, picks in sides.items()}

    def decode(self, contexts: list[int], top_p: bool = False) -> Figures:
        sequences, draws = (
            [(self._tokens(each), 1) for each in contexts],
            [_TOP_P if top_p else Draw()] * len(contexts),
        )

        def prepare(runner: GpuRunner) -> Callable[[], float]:
            batch = batch_of(runner, lay_out(runner, sequences))
            following = replace(batch, tokens=~np.arange(len(contexts), dtype=np.int32))

            def seconds() -> float:
                # As in the engine, a step takes the tokens of the one before, and is queued while that runs.
                runner.submit(batch, draws)
                _step(runner, following, draws)
                taken = self._mean(lambda: _step(runner, following, draws))
                runner.reset()
                return taken

            return seconds

        figures, library = (
            self._race(prepare, len(contexts)),
            next(iter(self._runners.values())).choice.library,
        )
        streamed = (
            each for each in library.parameters if "embed_tokens" not in each.weight
        )  # a step reads few rows of that
        weights = sum(byte_size(array) for parameter in streamed for array in parameter.arrays)
        keys = sum(contexts) * sum(map(byte_size, library.page_pools)) // self._manifest.model.page_size
        return figures | {"bytes": weights + keys}

    def prefill(self, length: int) -> Figures:
        """In as few steps as hold it."""
        sequences = [(self._tokens(length), length)]
        return self._race(
            lambda runner: self._timer(runner, steps_of(runner, *lay_out(runner, sequences))), length
        )

    def mixed(self, decoding: int, length: int) -> Figures:
        """One step in which a prompt's tokens join those of sequences that decode."""
        length = min(length, *(runner.max_step_tokens - decoding for runner in self._runners.values()))
        sequences = [(self._tokens(self._sizes.context), 1) for _ in range(decoding)]
        sequences.append((self._tokens(length), length))
        return self._race(
            lambda runner: self._timer(runner, [batch_of(runner, lay_out(runner, sequences))]),
            decoding + length,
        )

    def engine(self) -> Figures:
        """Each client sends its next request as soon as its last is answered. There is no HTTP."""
        sizes, found = self._sizes, {}
        prompts = [self._tokens(sizes.context).tolist() for _ in range(sizes.crowd * _REQUESTS)]
        for side, runner in self._runners.items():
            with self._model(runner) as model, ThreadPoolExecutor(sizes.crowd) as clients:

                def ask(prompt: list[int], model: LanguageModel = model) -> Completion:
                    return model.complete(prompt, max_tokens=sizes.answer, temperature=0, ignore_eos=True)

                ask(self._tokens(sizes.context).tolist())
                start = time.perf_counter()
                answers = list(clients.map(ask, prompts))
                seconds = time.perf_counter() - start
            firsts = [each.prefill_seconds for each in answers]
            found[side] = {
                "tokens_per_second": sum(len(each.token_ids) for each in answers) / seconds,
                "median_first_token_seconds": statistics.median(firsts),
                "longest_first_token_seconds": max(firsts),
                "median_token_seconds": statistics.median(x.decode_seconds for x in answers)
                / (sizes.answer - 1),
            }
        return {"requests": len(prompts), "sides": found}

    def profile(self, phase: str, size: int) -> Figures:
        """Of the first side. `size` is a batch to decode, or a prompt's length."""
        with self._model(next(iter(self._runners.values()))) as model:
            batch, length = (size, None) if phase == "decode" else (1, size)
            made = profile_language(
                model, self._folder, [phase], batch, self._sizes.context, length, 1, doing
            )
        return {"notes": made.notes, **msgspec.to_builtins(msgspec.structs.replace(made.phases[0], calls=[]))}

    def _model(self, runner: GpuRunner) -> LanguageModel:
        manifest, settings = self._manifest, EngineSettings(max(self._sizes.batches))
        runner.reset()
        return LanguageModel(runner, manifest.text, self._folder, manifest.name, settings)

    def _tokens(self, count: int) -> Array:
        return self._random.integers(self._manifest.model.vocab_size, size=count)

    def _timer(self, runner: GpuRunner, batches: list[Batch]) -> Callable[[], float]:
        def work() -> None:
            for batch in batches:
                _step(runner, batch, [Draw()] * len(batch.wanted))

        work()
        return lambda: self._mean(work)

    def _mean(self, work: Callable[[], None]) -> float:
        """By the host's clock, since the host's work is a part of each step."""
        start, count = time.perf_counter(), 0
        while not count or time.perf_counter() - start < self._sizes.round_seconds:
            work()
            count += 1
        return (time.perf_counter() - start) / count

    def _race(self, prepare: Callable[[GpuRunner], Callable[[], float]], tokens: int) -> Figures:
        timers = {side: prepare(runner) for side, runner in self._runners.items()}
        rounds: dict[str, list[float]] = {side: [] for side in timers}
        for turn in range(self._sizes.rounds):
            for side in reversed(timers) if turn % 2 else timers:
                doing(side)
                rounds[side].append(timers[side]())
        sides = {
            side: {
                "seconds": (middle := statistics.median(times)),
                "tokens_per_second": tokens / middle,
                "rounds": times,
            }
            for side, times in rounds.items()
        }
        return {"tokens": tokens, "sides": sides}


def _step(runner: GpuRunner, batch: Batch, draws: list[Draw]) -> None:
    """Submits a step, and reads the oldest one."""
    runner.submit(batch, draws)
    if NOT_FINITE in list(runner.results()):
        raise Rejected("wrong", "The logits are not finite.")
