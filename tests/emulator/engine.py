"""The real engine on the emulated GPU. This runs in the emulator's process."""

import functools
import gc
import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from queue import SimpleQueue
from unittest import mock

import numpy as np

import tvm_stack
from tests.engine.fakes import wait_until
from tools.emulator import device
from tools.emulator.streams import counts
from tvm_stack.runtime.batch import Batch, Draw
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
        complete = functools.partial(model.complete, **OPTIONS)
        first = complete(alone)
        steps_alone = len(batches)
        return [first, *pool.map(complete, together)], batches[:steps_alone], batches[steps_alone:]


def answer_on_each(artifact, devices, prompt):
    """Each device's summary and tokens, from models that load and run side by side."""

    def run(name):
        with tvm_stack.load(artifact, name, max_context=16, max_batch=1) as model:
            return model.runner.summary, model.complete(prompt, **OPTIONS).token_ids

    with ThreadPoolExecutor(len(devices)) as pool:
        return list(pool.map(run, devices))


def serve(artifact, rounds, variant="graphs", cancel=None, end_ids=(), **settings):
    """A round is (prompt, options) pairs that start together. The one at `cancel` is dropped midway.

    Returns each round's completions, steps and counts of calls, and facts about the model.
    """
    from tvm_stack.runtime import gpu_runner, runner

    patches = {
        "graphs": [],
        "plain queue": [mock.patch.dict(gpu_runner.QUEUES, dict.fromkeys(gpu_runner.QUEUES, PlainQueue))],
        "host sampling": [mock.patch.object(gpu_runner, "GpuRunner", runner.VmRunner)],
    }
    with ExitStack() as stack:
        for patch in patches[variant]:
            stack.enter_context(patch)
        gc.collect()
        before = counts()
        settings = {"max_context": 128, "max_batch": 6, "batch_wait": 10_000, **settings}
        model = stack.enter_context(tvm_stack.load(artifact, device.kind(), **settings))
        model._processor._end_ids = frozenset(end_ids)
        results = [_round(model, jobs, cancel) for jobs in rounds]
        facts = {"allocated": (counts() - before)["device_bytes"], "plan": model.runner.plan}
        return results, {**facts, "stats": model._engine.stats()}


def _round(model, jobs, cancel):
    engine, before, ends = model._engine, counts(), SimpleQueue()
    engine.max_batch = len(jobs)  # it waits for so many
    requests = [
        model._processor.completion(prompt, {"ignore_eos": True, **options}) for prompt, options in jobs
    ]

    def listen(index, event):
        if isinstance(event, Exception) or event.completion:
            ends.put((index, getattr(event, "completion", str(event))))
        elif index == cancel and event.generated == 3:
            engine.cancel(requests[index])
            ends.put((index, None))

    with mock.patch.object(model.runner, "submit", wraps=model.runner.submit) as submit:
        for index, request in enumerate(requests):
            engine.submit(request, functools.partial(listen, index), streaming=True)
        done = dict(ends.get(timeout=300) for _ in jobs)
        wait_until(lambda: not engine._flights and not engine.scheduler.running)
    steps = [call.args[0].tokens.tolist() for call in submit.call_args_list]
    return [done[index] for index in range(len(jobs))], steps, counts() - before


def on_chip(artifact, capability, rounds, settings):
    """`serve`, on a card that gives that compute capability."""
    with mock.patch("tvm_stack.runtime.step_size.cuda", mock.Mock(capability=lambda index: capability)):
        return serve(artifact, rounds, **settings)


def misuse(artifact):
    """The runner's errors, in order."""

    def step(tokens, sequences=1):
        zeros = np.zeros(1, np.int32)
        return Batch(np.int32(tokens), zeros, zeros, np.zeros((sequences, 1), np.int32), zeros)

    errors = []
    with tvm_stack.load(artifact, device.kind(), max_context=16, max_batch=1) as model:
        for arguments in [
            (step([~0]), [Draw()]),
            (step([1], sequences=2), [Draw()]),
            (step([1]), []),
            (step([1]), [Draw()]),
            (step([~1]), [Draw()]),
            (step([~0]), [Draw()]),
            (step([1]), [Draw()]),
        ]:
            try:
                errors.append(model.runner.submit(*arguments))
            except tvm_stack.TvmStackError as error:
                errors.append(str(error))
    return errors


def damaged(artifact):
    """The outcome of one request with NaN in the first weight, and then with that weight put right."""
    with tvm_stack.load(artifact, device.kind(), max_context=16, max_batch=1) as model:
        weight, outcomes = model.runner.weights[0], []
        for values in (weight.numpy() * np.nan, weight.numpy()):
            weight.copyfrom(values)
            outcomes += _round(model, [([5, 6], {"temperature": 0, "max_tokens": 3})], None)[0]
        return outcomes
