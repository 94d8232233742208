"""The shallow model's logits against those of Transformers, for the same seeded weights."""

import functools
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu_kit.contents import LOGITS_FILE, Contents, Sizes
from benchmarks.gpu_kit.outcomes import Figures
from benchmarks.gpu_kit.steps import Span, batch_of, lay_out, load_runner, logits, steps_of
from benchmarks.gpu_kit.torch_client import ask_torch
from benchmarks.gpu_kit.weights import save_recipe
from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.measure.catalog import read_catalog
from tvm_stack.measure.compare import Array
from tvm_stack.measure.verdict import Rejected
from tvm_stack.ops import Linear
from tvm_stack.runtime.gpu_runner import GpuRunner
from tvm_stack.runtime.options import LoadOptions

# Of a row's RMS error over its deviation, by whether the activations are f16, or else bf16 or int8.
_TOLERANCE, _COARSE_TOLERANCE = 0.01, 0.05


def transformers_logits(
    python: str, config: dict[str, Any], manifest: Manifest, tokens: Array, positions: Array
) -> tuple[Array, Figures]:
    """[positions, vocabulary] in f32, and what made them."""
    layers = len(manifest.model.layers)
    config = config | {"num_hidden_layers": layers, "layer_types": config["layer_types"][:layers]}
    with tempfile.TemporaryDirectory() as work:
        save_recipe(manifest.weights, recipe := Path(work, "weights.npz"))
        request = {"config": config, "tokens": tokens.tolist(), "positions": positions.tolist()}
        about = ask_torch(python, "logits", **request, recipe=str(recipe), output=f"{work}/logits.npy")
        return np.load(f"{work}/logits.npy"), about


def compared_positions(sizes: Sizes) -> Array:
    """From the last to the first, with more of the early ones, so that a batch of them is ragged."""
    return np.unique(np.geomspace(1, sizes.compared, sizes.positions).round().astype(int))[::-1] - 1


class Logits:
    def __init__(self, folder: Path, device: str, contents: Contents) -> None:
        self._folder, self._contents, sizes = folder, contents, contents.sizes
        self._stored = dict(np.load(folder / LOGITS_FILE))
        self._tokens, self._positions = self._stored["tokens"], self._stored["positions"]
        self._options = LoadOptions(device, max_context=sizes.compared, max_batch=max(sizes.batches))

    def stored(self, way: str) -> Figures:
        """Against the sample of the vocabulary for which the kit's build kept Transformers' answer."""
        rows, ours = self._ours(way)
        return self._compare(rows, ours[:, self._stored["columns"]], self._stored["logits"])

    def live(self, python: str) -> Figures:
        """Against this machine's own Transformers, over the whole vocabulary."""
        manifest, config = read_manifest(self._folder), self._contents.config
        theirs, about = transformers_logits(python, config, manifest, self._tokens, self._positions)
        return about | {way: self._compare(*self._ours(way), theirs) for way in ("prefill", "decode-1")}

    @functools.cached_property
    def _runner(self) -> GpuRunner:
        return load_runner(self._folder, self._options)

    def _ours(self, way: str) -> tuple[Array, Array]:
        """Indices of the compared positions, and our logits at those."""
        runner, positions = self._runner, self._positions
        if way == "prefill":
            found: dict[int, Array] = {}
            for step in steps_of(runner, Span(self._tokens, len(self._tokens), 0)):
                if (wanted := np.flatnonzero(np.isin(step.positions, positions)).astype(np.int32)).size:
                    step = replace(step, wanted=wanted)
                found |= dict(zip(step.positions[step.wanted], logits(runner, step), strict=True))
            return np.arange(len(positions)), np.stack([found[position] for position in positions])
        count = self._contents.sizes.crowd if way == "mixed" else int(way.removeprefix("decode-"))
        rows = np.arange(count) % len(positions)
        sequences = [(self._tokens[: position + 1], 1) for position in positions[rows]]
        if way == "mixed":  # the longest sequence ends its prompt while the others decode
            sequences[0] = self._tokens, min(len(self._tokens), runner.max_step_tokens) // 2
        return rows, logits(runner, batch_of(runner, lay_out(runner, sequences)))

    def _compare(self, rows: Array, ours: Array, theirs: Array) -> Figures:
        manifest, theirs = read_manifest(self._folder), theirs[rows]
        entries = read_catalog(self._folder, manifest, self._runner.choice.library).values()
        ops = [use.op for entry in entries for use in entry.uses if isinstance(use.op, Linear)]
        coarse = any(op.quantized_input or op.x_dtype == "bfloat16" for op in ops)
        allowed = _COARSE_TOLERANCE if coarse else _TOLERANCE
        errors = np.sqrt(np.square(ours - theirs).mean(axis=1)) / theirs.std(axis=1)
        worst = int(errors.argmax())  # which is that of any NaN
        if not errors[worst] <= allowed:
            raise Rejected(
                "failed",
                f"At position {self._positions[rows[worst]]}, the logits differ from Transformers' by "
                f"{errors[worst]:.2g} of their deviation, where {allowed} is allowed.",
            )
        return {"error": float(errors[worst]), "allowed": allowed, "layers": len(manifest.model.layers)}
