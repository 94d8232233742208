"""Profiling decode and prefill. Each round runs the real engine, and then replays the steps that it made."""

import threading
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any, cast

import numpy as np

from tvm_stack.engine.chat.output_parser import AnswerParser
from tvm_stack.engine.input_processor import Task
from tvm_stack.engine.media.item import Media, digest_of
from tvm_stack.engine.model import LanguageModel
from tvm_stack.engine.request import Event, Request
from tvm_stack.errors import GenerationError, RequestError
from tvm_stack.measure.clock import settle
from tvm_stack.profiling.engine_steps import TimedStep, watching
from tvm_stack.profiling.replay import Replay
from tvm_stack.profiling.samples import ENGINE, SAMPLING, VM, Samples, passes
from tvm_stack.runtime.runner import VmRunner
from tvm_stack.runtime.tower_plan import InputSizes
from tvm_stack.support.phrases import counted

DECODE_STEPS = 16  # in a round
_GREEDY: Any = {"temperature": 0, "ignore_eos": True, "checkpoint_settings": False}


class LanguageProfiler:
    def __init__(self, model: LanguageModel, progress: Callable[[str], None]) -> None:
        self._model, self._progress = model, progress
        self.runner = runner = cast(VmRunner, model.runner)
        self._on_cpu = runner.choice.kind == "cpu"
        self._random = np.random.default_rng(0)
        self._firsts = iter(self._random.permutation(runner.vocab_size).tolist())
        self.longest_context = runner.max_context - DECODE_STEPS - 2
        self.longest_prompt = runner.max_context - 1
        self._media = [_longest_source(runner)] if runner.max_source else []

    def check(self, batch: int, context: int | None, prompt_tokens: int | None) -> None:
        """A length is None where its phase is left out."""
        runner = self.runner
        for flag, asked, most in (
            ("--context", context, self.longest_context),
            ("--prompt-tokens", prompt_tokens, self.longest_prompt),
        ):
            if asked is not None and not 1 <= asked <= most:
                raise RequestError(
                    f"{flag} is {asked}, and a context of {runner.max_context} tokens has room for "
                    f"{max(most, 0)}. Lower it, or give the model more --memory."
                )
        if context is None:
            return
        if not 1 <= batch <= (most := min(self._model._engine.max_batch, runner.head_rows)):
            raise RequestError(f"--batch is {batch}, and must be from 1 to {most} for this model.")
        pages = batch * -(-(context + DECODE_STEPS + 2) // runner.page_size)
        if any(not group.window and group.pages < pages for group in runner.groups):
            raise _no_room(batch, context)

    def decode(self, batch: int, context: int, rounds: int) -> Samples:
        prompts = [self._prompt(context) for _ in range(batch)]
        for prompt in prompts:  # into the prefix cache, so that every round's sequences start together
            self._prefill(prompt)
        samples = Samples("decode", "", {})
        for index in range(rounds):
            self._progress(f"decode {index + 1}/{rounds}")
            settle()
            steps = self._decode_steps(prompts)
            for step, following in pairwise(steps):
                self._add_run(samples, [step], following.start - step.start)
            settle()
            replay = Replay(self.runner, middle := steps[len(steps) // 2])
            if not index:
                reached = round(float(middle.batch.positions.mean()))
                samples.title = f"Decode: one step of {counted(batch, 'sequence')} at {reached} tokens"
                samples.sizes = {"batch": batch, "context": reached}
                for call in replay.described():
                    samples.add_call(*call)
            for _ in passes():
                samples.kernels.append(replay.kernel_seconds())
                if self._on_cpu:
                    samples.add_outside(VM, replay.runner_seconds() - sum(samples.kernels[-1]))
        return samples

    def prefill(self, tokens: int, rounds: int) -> Samples:
        samples, replays = Samples("prefill", f"Prefill: {counted(tokens, 'token')}", {"tokens": tokens}), []
        for index in range(rounds):
            self._progress(f"prefill {index + 1}/{rounds}")
            settle()
            [single], _ = self._prefill_steps(1)  # it also wakes the engine's threads
            if not index:
                self._prefill_steps(min(tokens, self.runner.max_step_tokens))  # touches the scratch memory
            steps, seconds = self._prefill_steps(tokens)
            self._add_run(samples, steps, seconds)
            settle()
            if not index:
                replays = [Replay(self.runner, step) for step in steps]
                for call in (each for replay in replays for each in replay.described()):
                    samples.add_call(*call)
            for _ in passes():
                samples.kernels.append([each for replay in replays for each in replay.kernel_seconds()])
            if self._on_cpu:  # the VM does as much for one token, where it is not lost in the kernels' noise
                short = Replay(self.runner, single)
                for _ in passes():
                    samples.add_outside(
                        VM, len(steps) * (short.runner_seconds() - sum(short.kernel_seconds()))
                    )
        return samples

    def _add_run(self, samples: Samples, steps: list[TimedStep], seconds: float) -> None:
        samples.runs.append(seconds)
        if self._on_cpu:  # a GPU works while the host does
            samples.add_outside(SAMPLING, sampling := sum(step.in_reader for step in steps))
            samples.add_outside(ENGINE, seconds - sampling - sum(step.in_runner for step in steps))

    def _prompt(self, length: int) -> list[int]:
        """Each prompt has a first token of its own, so that it shares no page."""
        rest = self._random.integers(self.runner.vocab_size, size=length).tolist()
        return [next(self._firsts, rest[0]), *rest[1:]]

    def _request(self, prompt: list[int], **options: Any) -> Request:
        """The prompt is the decoder's own. Any source is the same for all, and so is encoded only once."""
        processor, task = self._model._processor, Task(prompt, "prompt", True, frozenset(), media=self._media)
        return processor.request(task, processor.plan(_GREEDY | options, task))

    def _prefill(self, prompt: list[int]) -> None:
        self._model._wait(self._request(prompt, max_tokens=1), AnswerParser())

    def _prefill_steps(self, tokens: int) -> tuple[list[TimedStep], float]:
        prompt = self._prompt(tokens)
        with watching(self.runner) as steps:
            start = time.perf_counter()
            self._prefill(prompt)
            seconds = time.perf_counter() - start
            self._drain()
        return [step for step in steps if step.start < start + seconds], seconds

    def _decode_steps(self, prompts: list[list[int]]) -> list[TimedStep]:
        """Consecutive steps in which every sequence takes one token."""
        engine, full, done, errors = self._model._engine, list[TimedStep](), threading.Event(), []

        def on_step(step: TimedStep) -> None:
            batch = step.batch
            if done.is_set():
                return
            if len(batch.tokens) == len(batch.wanted) == batch.tables.shape[1] == len(prompts):
                full.append(step)
            else:
                full.clear()
            if len(full) > DECODE_STEPS:
                done.set()

        def on_end(event: Event) -> None:
            if isinstance(event, GenerationError):
                errors.append(event)
            done.set()

        requests = [self._request(prompt) for prompt in prompts]
        with watching(self.runner, on_step):
            try:
                for request in requests:
                    engine.submit(request, on_end)
                done.wait()
            finally:
                for request in requests:
                    engine.cancel(request)
            self._drain()
        if errors:
            raise errors[0]
        if len(full) < 2:
            raise _no_room(len(prompts), len(prompts[0]))
        return full

    def _drain(self) -> None:
        """Returns once the engine has left the runner."""
        engine = self._model._engine
        while engine.stopped is None and (
            engine.scheduler.running or engine.scheduler.waiting or engine._flights
        ):
            time.sleep(0.001)


def _longest_source(runner: VmRunner) -> Media:
    ((modality, tower),) = runner.towers.items()
    shapes = InputSizes(tower.info, runner.max_source).largest(1)[0]
    inputs = [np.zeros(shape, spec.dtype) for shape, spec in zip(shapes, tower.info.inputs, strict=True)]
    return Media(modality, digest_of(inputs), lambda: inputs, runner.max_source)


def _no_room(batch: int, context: int) -> RequestError:
    return RequestError(
        f"{batch} sequences of {context} tokens cannot all decode at once in this KV cache and context. "
        "Lower --batch or --context, or raise --memory."
    )
