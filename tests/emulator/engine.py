"""The real engine on the emulated GPU. This runs in the emulator's process."""

import functools
import gc
import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from queue import SimpleQueue
from unittest import mock

import numpy as np
import pytest

import tvm_stack
from tests.engine.fakes import always_guess, wait_until
from tools.emulator import device
from tools.emulator.streams import counts
from tvm_stack.runtime.batch import Batch, Draw, Sampling
from tvm_stack.runtime.edits import Change, Edits, Operation
from tvm_stack.runtime.queue import PlainQueue

OPTIONS = {"temperature": 0, "max_tokens": 7, "ignore_eos": True, "logprobs": 10}


class Guesser:
    """Guesses the token 3 again and again, which is wrong."""

    runs_model = True  # so that no step overlaps

    def chances(self, request):
        return itertools.repeat(1.0, 3)

    def draft(self, requests, lengths):
        return [[3] * length for length in lengths]

    def forget(self, request):
        pass


class Oracle(Guesser):
    """Knows each answer by its prompt, and gets every token wrong whose position is a multiple of five."""

    runs_model = False

    def __init__(self, answers):
        self._texts = {prompt: [*prompt, *answer] for prompt, answer in answers.items()}

    def chances(self, request):
        return itertools.repeat(1.0, 15 * (tuple(request.prompt) in self._texts))

    def draft(self, requests, lengths):
        texts = [[t ^ (i % 5 == 0) for i, t in enumerate(self._texts[tuple(r.prompt)])] for r in requests]
        return [text[len(r.tokens) :][:n] for text, r, n in zip(texts, requests, lengths, strict=True)]


class Residues:
    """Stands for a grammar, which needs a tokenizer. Modulo 7, each token is one more than the last."""

    last = 0

    def allowed(self):
        return next(self.allowed_after([self.last]))

    def allowed_after(self, guess):
        return (np.arange(259) % 7 == (token + 1) % 7 for token in guess)

    def advance(self, token):
        self.last = token


def answer(artifact, alone, together, kind=None):
    """Completes one prompt, and then several at once. Returns the completions, and every step's batch."""
    from tvm_stack.runtime import gpu_runner

    batches, submit = [], gpu_runner.GpuRunner.submit

    def record(self, batch, draws):
        batches.append((batch.sequences.tolist(), batch.positions.tolist()))
        submit(self, batch, draws)

    settings = {"max_context": 128, "max_batch": len(together), "step_tokens": 24, "draft": "ngram"}
    with (
        mock.patch("tvm_stack.loading.NgramDrafter", Guesser),
        mock.patch.object(gpu_runner.GpuRunner, "submit", record),
        tvm_stack.load(artifact, kind or device.kind(), batch_wait=500, **settings) as model,
        ThreadPoolExecutor(len(together)) as pool,
    ):
        assert model.runner.edits, model.runner.summary
        complete = functools.partial(model.complete, **OPTIONS)
        first = complete(alone)
        steps_alone = len(batches)
        return [first, *pool.map(complete, together)], batches[:steps_alone], batches[steps_alone:]


def guessed(artifact, kind, answers):
    """Greedy answers that an `Oracle` guesses; whether the device judged any guesses; and the statistics."""
    with (
        pytest.MonkeyPatch.context() as patches,
        mock.patch("tvm_stack.loading._drafters", return_value=[Oracle(answers)]),
        tvm_stack.load(artifact, kind, max_context=64, max_batch=24) as model,
        mock.patch.object(model.runner, "submit", wraps=model.runner.submit) as submit,
        ThreadPoolExecutor(len(answers)) as pool,
    ):
        always_guess(patches)
        options = {"temperature": 0, "ignore_eos": True}
        done = list(pool.map(lambda p: model.complete(p, max_tokens=len(answers[p]), **options), answers))
        judged = any(len(call.args[0].guesses) for call in submit.call_args_list)
        return [each.token_ids for each in done], judged, model._engine.stats()


def answer_on_each(artifact, devices, prompt):
    """Each device's summary and tokens, from models that load and run side by side."""

    def run(name):
        with tvm_stack.load(artifact, name, max_context=16, max_batch=1) as model:
            return model.runner.summary, model.complete(prompt, **OPTIONS).token_ids

    with ThreadPoolExecutor(len(devices)) as pool:
        return list(pool.map(run, devices))


def serve(artifact, rounds, variant="graphs", cancel=None, end_ids=(), answers=None, **settings):
    """A round is (prompt, options) pairs that start together. The one at `cancel` is dropped midway.

    With `answers`, an `Oracle` guesses them.

    Returns each round's completions, steps and counts of calls, and facts about the model.
    """
    from tvm_stack.runtime import gpu_runner, orders, runner

    patches = {
        "graphs": [],
        "plain queue": [mock.patch.dict(gpu_runner.QUEUES, dict.fromkeys(gpu_runner.QUEUES, PlainQueue))],
        "host sampling": [mock.patch.object(gpu_runner, "GpuRunner", runner.VmRunner)],
        "failed check": [_without_kernel("mask")],
        "failed cutoffs": [_without_kernel("cut")],
        "earlier functions": [mock.patch.object(gpu_runner.GpuRunner, "function", _earlier_function)],
        # As with NCCL, but by way of the host.
        "ranks overlap": [
            mock.patch("tvm_stack.runtime.parallel.gpu_runner.GpuRankRunner.overlaps", True),
            _without_kernel("cut"),  # so that some rows go to the host
        ],
        "small orders": [mock.patch.object(orders, "part_sizes", lambda rows, _: [1] * len(rows))],
    }
    with ExitStack() as stack:
        for patch in patches[variant]:
            stack.enter_context(patch)
        if answers:
            always_guess(stack.enter_context(pytest.MonkeyPatch.context()))
            stack.enter_context(mock.patch("tvm_stack.loading._drafters", return_value=[Oracle(answers)]))
        gc.collect()
        before = counts()
        settings = {"max_context": 128, "max_batch": 6, "batch_wait": 10_000, **settings}
        model = stack.enter_context(tvm_stack.load(artifact, device.kind(), **settings))
        model._processor._end_ids = frozenset(end_ids)
        model._processor.grammars.compile = lambda *_: Residues
        results = [_round(model, jobs, cancel) for jobs in rounds]
        facts = {"allocated": (counts() - before)["device_bytes"], "plan": model.runner.plan}
        return results, {**facts, "stats": model._engine.stats(), "summary": model.runner.summary}


def _without_kernel(name):
    def function(runner, asked):
        return mock.Mock() if asked == f"step_{name}" else runner._program.function(asked)

    return mock.patch("tvm_stack.runtime.gpu_runner.GpuRunner.function", function)


def edits_without(artifact, name):
    """Whether a runner would trust its kernels, if that one did nothing."""
    with _without_kernel(name), tvm_stack.load(artifact, device.kind(), max_context=16, max_batch=1) as model:
        return model.runner.edits and model.runner.cuts


def _earlier_function(runner, name):
    assert name in ("step_unpack", "step_unpack_rows", "step_sample")
    return runner._program.function(name)


def _round(model, jobs, cancel):
    engine, before, ends = model._engine, counts(), SimpleQueue()
    engine.max_batch = len(jobs)  # it waits for so many
    requests = [
        model._request(prompt, {"ignore_eos": True, **options}, chat=False)[0] for prompt, options in jobs
    ]

    def listen(index, event):
        if isinstance(event, Exception) or event.completion:
            ends.put((index, getattr(event, "completion", str(event))))
        elif index == cancel and event.generated == 3:
            engine.cancel(requests[index])
            ends.put((index, None))

    calls = mock.Mock()
    with ExitStack() as stack:
        for name in ("submit", "results"):
            watched = mock.patch.object(model.runner, name, wraps=getattr(model.runner, name))
            calls.attach_mock(stack.enter_context(watched), name)
        for index, request in enumerate(requests):
            engine.submit(request, functools.partial(listen, index), streaming=True)
        done = dict(ends.get(timeout=300) for _ in jobs)
        wait_until(lambda: not engine._flights and not engine.scheduler.running)
    steps = [call.args[0].tokens.tolist() for call in calls.submit.call_args_list]
    counted = counts() - before
    # Only `results` waits for a step, so two submissions in a row mean that the device is never left idle.
    in_flight = itertools.accumulate(1 if name == "submit" else -1 for name, *_ in calls.mock_calls)
    counted["overlapped"] = list(in_flight).count(2)
    return [done[index] for index in range(len(jobs))], steps, counted


def on_chip(artifact, capability, rounds, settings):
    """`serve`, on a card that gives that compute capability."""
    with mock.patch("tvm_stack.runtime.step_size.cuda", mock.Mock(capability=lambda index: capability)):
        return serve(artifact, rounds, **settings)


def misuse(artifact):
    """The runner's errors, in order."""

    def step(tokens, sequences=1):
        zeros = np.zeros(1, np.int32)
        return Batch(np.int32(tokens), zeros, zeros, np.zeros((sequences, 1), np.int32), zeros)

    def attempt(method, *arguments):
        try:
            errors.append(method(*arguments))
        except tvm_stack.TvmStackError as error:
            errors.append(str(error))

    errors = []
    with tvm_stack.load(artifact, device.kind(), max_context=16, max_batch=1) as model:
        for arguments in [
            (step([~0]), [Draw()]),
            (step([1], sequences=2), [Draw()]),
            (step([1]), []),
            (step([1]), [Draw()]),
            (step([~1]), [Draw()]),
            (replace(step([~0]), guesses=np.int32([1])), None),
            (step([~0]), [Draw()]),
            (step([1]), [Draw()]),
        ]:
            attempt(model.runner.submit, *arguments)
        attempt(model.runner.sample, [Sampling()])
        beyond = Change(Operation.ADD, np.int32([259]), np.ones(1))
        for rows in [
            [],
            [Sampling(token=259)],
            [Sampling(edits=Edits([], np.ones(3, bool)))],
            [Sampling(edits=Edits([beyond]))],
        ]:
            model.runner.reset()
            model.runner.submit(step([1]))
            attempt(model.runner.sample, rows)
    return errors


def damaged(artifact):
    """The outcome of one request with NaN in the first weight, and then with that weight put right."""
    with tvm_stack.load(artifact, device.kind(), max_context=16, max_batch=1) as model:
        weight, outcomes = model.runner.weights[0], []
        for values in (weight.numpy() * np.nan, weight.numpy()):
            weight.copyfrom(values)
            outcomes += _round(model, [([5, 6], {"temperature": 0, "max_tokens": 3})], None)[0]
        return outcomes
