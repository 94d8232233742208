"""An artifact and its tuned copy, side by side: their results, and their times for whole steps."""

import gc
import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.errors import DeviceError
from tvm_stack.measure.catalog import FixedVariants
from tvm_stack.measure.compare import Array
from tvm_stack.measure.verdict import Rejected, Samples
from tvm_stack.runtime.batch import Batch, Runner, run_logits
from tvm_stack.runtime.loader import load_runners
from tvm_stack.runtime.options import LoadOptions
from tvm_stack.runtime.tensor.loader import load_tensor_step
from tvm_stack.selftest.tensor_answers import difference, read_answers

Steps = dict[str, Callable[[], list[Array]]]

BATCH = 16  # sequences
_SHARED = 128  # tokens that all the sequences begin with
_SAMPLE_SECONDS = 0.05
# On a GPU, the fast order's RMS distance from the deterministic one may grow so many times, or to this.
_DRIFT, _LEAST_DRIFT = 4, 0.02


class ModelPair:
    """Making one raises Rejected unless the two agree."""

    def __init__(
        self,
        folders: tuple[Path, Path],
        picks: tuple[Mapping[str, str], Mapping[str, str]],
        device: str,
        threads: int,
        prefill: int,
        original: Manifest | None = None,
    ) -> None:
        self._manifests = original or read_manifest(folders[0]), read_manifest(folders[1])
        self._folders, self._device, self._threads, self._prefill = folders, device, threads, prefill
        self._picks = picks  # the variants that each model uses
        self._loaded: dict[int, Steps] = {}
        self._repeats: dict[str, int] = {}
        self._round = 0
        target = device.partition(":")[0]
        libraries = self._manifests[0].libraries
        on_host = any(each.target == target and each.requires.device == "cpu" for each in libraries)
        exact, tuned = (self._results(side, deterministic=True) for side in (0, 1))
        for name, arrays in exact.items():
            if not all(map(_same_bits, arrays, tuned[name])):
                raise Rejected("reordered", f"the whole model's results in {name} have other bits")
        if not on_host:
            self._loaded.clear()
            old, new = (self._results(side, deterministic=False) for side in (0, 1))
            for name, arrays in exact.items():
                before, after = (_distance(each[name], arrays) for each in (old, new))
                if not after <= max(_DRIFT * before, _LEAST_DRIFT):
                    raise Rejected("wrong", f"the whole model's results in {name} are {after:.1%} off")

    def time(self) -> Samples:
        """Times one round. If only one model fits, each loads once in it."""
        self._round += 1
        sides, seconds = (self._round % 2, 1 - self._round % 2), {}
        names = list(self._repeats)
        by_step = [(side, name) for name in names for side in sides]
        for side, name in (
            by_step if len(self._loaded) == 2 else sorted(by_step, key=lambda x: x[0] != sides[0])
        ):
            if side not in self._loaded:
                self._results(side, deterministic=False)
            start = time.perf_counter()
            for _ in range(self._repeats[name]):
                self._loaded[side][name]()
            seconds[side, name] = (time.perf_counter() - start) / self._repeats[name]
        return {name: [(seconds[0, name], seconds[1, name])] for name in names}

    def _results(self, side: int, deterministic: bool) -> dict[str, list[Array]]:
        """Loads one side's model, and runs each step."""
        gc.collect()
        try:
            self._loaded[side] = self._load(side, deterministic)
        except DeviceError:
            if not self._loaded:
                raise
            self._loaded.clear()
            return self._results(side, deterministic)
        results = {}
        for name, step in self._loaded[side].items():
            start = time.perf_counter()
            results[name] = step()
            self._repeats.setdefault(name, math.ceil(_SAMPLE_SECONDS / (time.perf_counter() - start)))
        return results

    def _load(self, side: int, deterministic: bool) -> Steps:
        folder, preparer = self._folders[side], FixedVariants(self._picks[side])
        options = LoadOptions(self._device, self._threads, deterministic=deterministic)
        if not (manifest := self._manifests[side]).generates:
            step = load_tensor_step(folder, manifest, options, preparer)
            inputs = read_answers(folder, "input") or {}
            return {"a run": partial(step.run, [inputs[spec.name] for spec in manifest.tensors.inputs])}
        context = min(manifest.model.max_context, self._prefill + BATCH * manifest.model.page_size)
        options = replace(options, max_context=context, max_batch=BATCH)
        (runner,) = load_runners([(folder, manifest)], options, preparer)
        batches = _batches(runner, manifest, min(self._prefill, runner.max_step_tokens, context - 1))
        return {name: partial(_logits, runner, batch) for name, batch in batches.items()}


def _batches(runner: Runner, manifest: Manifest, count: int) -> dict[str, Batch]:
    """Prefill comes first, as the others read its pages. Each can run again and again."""
    size, rng = runner.page_size, np.random.default_rng(0)
    pages, shared = count // size + 1, min(count, _SHARED) // size
    own = np.arange(pages)[None]
    many = np.arange(max(min(BATCH, runner.max_step_tokens, runner.num_pages - pages), 1))
    last = (pages + many) % runner.num_pages
    table = np.column_stack([np.tile(own[:, :shared], (len(many), 1)), last])

    def batch(positions: Array, sequences: Array, table: Array, wanted: Array) -> Batch:
        tokens = rng.integers(manifest.model.input_vocab_size, size=len(positions))
        return Batch(
            *(np.ascontiguousarray(x, np.int32) for x in (tokens, positions, sequences, table, wanted))
        )

    positions, zero = np.arange(count), np.zeros(1)
    return {
        "prefill": batch(positions, 0 * positions, own, positions[-1:]),
        "decode": batch(zero + count, zero, own, zero),
        "batch": batch(0 * many + shared * size, many, table, many),
    }


def _logits(runner: Runner, batch: Batch) -> list[Array]:
    return [run_logits(runner, batch)]


def _same_bits(first: Array, second: Array) -> bool:
    return first.shape == second.shape and first.tobytes() == second.tobytes()


def _distance(arrays: list[Array], expected: list[Array]) -> float:
    return max(difference(*pair, largest=False) for pair in zip(arrays, expected, strict=True))
