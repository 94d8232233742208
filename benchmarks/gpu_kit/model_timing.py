"""Timing a whole model through the product's own runner, on random weights and a random KV cache."""

import functools
import re
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from benchmarks.gpu_kit.gpu import TooLarge, this_gpu
from benchmarks.gpu_kit.random_weights import RandomTensors
from tvm_stack.artifact.manifest import Library, Manifest
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.artifact.weights import ArrayType
from tvm_stack.errors import DeviceError
from tvm_stack.measure.catalog import FixedVariants
from tvm_stack.runtime.batch import NOT_FINITE, Batch, Draw, SamplingRunner
from tvm_stack.runtime.loader import load_runners
from tvm_stack.runtime.memory import byte_size, plan_memory
from tvm_stack.runtime.options import LoadOptions

_WARM_UP = 0.3  # of the time that is measured
_TOLERANCE = 0.05  # between decode's logits and prefill's, as RMS over their deviation


class ModelTasks:
    def __call__(self, task: str) -> dict[str, Any]:
        _, form, step = task.split("/")
        return _load(form).prefill() if step == "prefill" else _load(form).decode(int(step.split("-")[1]))


class _Model:
    def __init__(self, form: str) -> None:
        gpu = this_gpu()
        self._effort, self._random = gpu.contents.effort, np.random.default_rng(0)
        folder = gpu.folder / gpu.contents.models[form]
        manifest = read_manifest(folder)
        (library,) = (each for each in manifest.libraries if each.target == gpu.choice.library.target)
        context, batch = self._effort.prompt, max(self._effort.batches)
        try:
            plan_memory([(manifest.model, library)], gpu.choice.free_memory(), None, context, batch, gpu.card)
        except DeviceError as error:
            reason = re.split(" (?:Raise|Build|Lower) ", str(error))[0]  # the remedies are not the kit's
            raise TooLarge(f"The card is too small for {form}. {reason}") from error
        tensors = RandomTensors(gpu)

        def pools(_: Library, pages: int, device: Any) -> list[Any]:
            made = [tensors.pool(ArrayType((pages, *page.shape), page.dtype)) for page in library.pools]
            device.sync()  # the runner's stream does not wait for these copies, or for those of the weights
            return made

        with mock.patch.multiple(
            "tvm_stack.runtime.runner",
            load_weights=lambda *_: _weights(manifest, library, tensors),
            allocate_pools=pools,
        ):
            device = f"{library.target}:{gpu.choice.index}"
            (runner,) = load_runners(
                [(folder, manifest)], LoadOptions(device, None, context, None, batch), FixedVariants()
            )
        assert isinstance(runner, SamplingRunner)
        self._runner = runner
        # A step reads only a row of the embedding.
        streamed = (each for each in library.parameters if "embed_tokens" not in each.weight)
        self._weight_bytes = sum(byte_size(array) for parameter in streamed for array in parameter.arrays)
        self._token_bytes = sum(map(byte_size, library.pools)) // manifest.model.page_size

    def prefill(self) -> dict[str, Any]:
        count = min(self._effort.prompt, self._runner.max_step_tokens)
        batch = self._batch(1, count, count)
        seconds, figures = self._time(lambda: self._step(batch))
        # The last token again, by the kernels of decode.
        last = Batch(
            batch.tokens[-1:], batch.positions[-1:], batch.sequences[-1:], batch.block_table, _range(1)
        )
        whole, alone = self._logits(batch), self._logits(last)
        error = float(np.sqrt(np.mean((whole - alone) ** 2)) / whole.std())
        assert error < _TOLERANCE, f"Decode's logits differ from prefill's by {error:.2g} of their deviation."
        return {**figures, "tokens": count, "tokens_per_second": count / seconds, "decode_error": error}

    def decode(self, sequences: int) -> dict[str, Any]:
        runner = self._runner
        context = min(self._effort.prompt, runner.num_pages // sequences * runner.page_size)
        if not context:
            raise TooLarge(f"The card has room for {runner.num_pages} KV pages, and {sequences} are needed.")
        batch = self._batch(sequences, 1, context)
        # As in the engine, each step takes the tokens of the one before, and is queued while that runs.
        runner.submit(batch, [Draw()] * sequences)
        following = replace(batch, tokens=~_range(sequences))
        seconds, figures = self._time(lambda: self._step(following))
        runner.reset()
        if context < self._effort.prompt:
            figures["note"] = f"A batch of {sequences} had room for a context of only {context} tokens."
        size = self._weight_bytes + sequences * context * self._token_bytes
        speeds = {"tokens_per_second": sequences / seconds, "bytes_per_second": size / seconds}
        return {**figures, "context": context, **speeds}

    def _batch(self, sequences: int, tokens: int, context: int) -> Batch:
        """The last `tokens` of each sequence's context."""
        width = -(-context // self._runner.page_size)
        return Batch(
            self._random.integers(self._runner.vocab_size, size=sequences * tokens, dtype=np.int32),
            np.tile(_range(context)[-tokens:], sequences),
            np.repeat(_range(sequences), tokens),
            _range(sequences * width).reshape(sequences, width),
            _range(sequences * tokens)[tokens - 1 :: tokens].copy(),
        )

    def _step(self, batch: Batch) -> None:
        """Submits a greedy step, and reads the oldest one."""
        self._runner.submit(batch, [Draw()] * len(batch.wanted))
        assert NOT_FINITE not in list(self._runner.results()), "The logits are not finite."

    def _logits(self, batch: Batch) -> NDArray[np.float32]:
        self._runner.submit(batch)
        return np.concatenate(list(self._runner.collect()))

    def _time(self, step: Callable[[], object]) -> tuple[float, dict[str, Any]]:
        """The mean by the host's clock, since the host's work is a part of each step."""
        for share in (_WARM_UP, 1):
            started, steps = time.perf_counter(), 0
            while not steps or time.perf_counter() - started < share * self._effort.model_seconds:
                step()
                steps += 1
        seconds = (time.perf_counter() - started) / steps
        return seconds, {"seconds": seconds, "steps": steps, "runner": self._runner.summary}


_load = functools.cache(_Model)


def _range(count: int) -> NDArray[np.int32]:
    return np.arange(count, dtype=np.int32)


def _weights(manifest: Manifest, library: Library, tensors: RandomTensors) -> list[Any]:
    records, made = {weight.name: weight for weight in manifest.weights}, []
    for parameter in library.parameters:
        weight = records[parameter.weight]
        if len(weight.shape) == 2:
            made += tensors.matrix(parameter.arrays, weight.format, weight.shape[1])
        else:  # a norm's weight
            made += [tensors.gpu.upload(np.ones(kind.shape, kind.dtype)) for kind in parameter.arrays]
    return made
