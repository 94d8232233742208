"""The real engine on the emulated GPU. This runs in the emulator's process."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import tvm_stack

OPTIONS = {"temperature": 0, "max_tokens": 7, "ignore_eos": True, "logprobs": 10}


class Guesser:
    """Guesses the token 3 again and again, which is wrong."""

    def chances(self, request):
        return itertools.repeat(1.0, 3)

    def draft(self, requests, lengths):
        return [[3] * length for length in lengths]

    def forget(self, request):
        pass


def answer(artifact, alone, together):
    """Completes one prompt, and then several at once. Returns the completions, and every step's batch."""
    from tvm_stack.runtime import gpu_runner

    batches, submit = [], gpu_runner.GpuRunner.submit

    def record(self, batch, draws):
        batches.append((batch.sequences.tolist(), batch.positions.tolist()))
        submit(self, batch, draws)

    settings = {"max_context": 128, "max_batch": len(together), "step_tokens": 24, "draft": "ngram"}
    with (
        mock.patch("tvm_stack.engine.ngram.NgramDrafter", Guesser),
        mock.patch.object(gpu_runner.GpuRunner, "submit", record),
        tvm_stack.load(artifact, "cuda", batch_wait=500, **settings) as model,
        ThreadPoolExecutor(len(together)) as pool,
    ):
        complete = functools.partial(model.complete, **OPTIONS)
        first = complete(alone)
        steps_alone = len(batches)
        return [first, *pool.map(complete, together)], batches[:steps_alone], batches[steps_alone:]
