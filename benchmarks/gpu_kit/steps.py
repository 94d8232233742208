"""Loading a carried model, and laying out steps for its runner."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.gpu_kit.outcomes import Skipped
from benchmarks.gpu_kit.weights import with_weights
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.errors import DeviceError
from tvm_stack.measure.catalog import FixedVariants
from tvm_stack.measure.compare import Array
from tvm_stack.measure.worker import doing
from tvm_stack.runtime.batch import Batch, run_logits
from tvm_stack.runtime.devices import choose_device
from tvm_stack.runtime.gpu_runner import GpuRunner
from tvm_stack.runtime.loader import load_runners, plan_for
from tvm_stack.runtime.options import LoadOptions


class Span(NamedTuple):
    """A sequence's part of a step."""

    tokens: Array  # all of the sequence so far
    new: int  # the last of those, which the step takes
    first_page: int  # it owns those that follow too


def require_room(folder: Path, options: LoadOptions) -> int:
    """Returns the bytes that the model would take."""
    manifest = read_manifest(folder)
    try:
        plan = plan_for([(manifest, choose_device(manifest, options.device))], options)
    except DeviceError as error:
        raise Skipped(f"The card is too small for {folder.name}. {error}") from error
    return plan.weight_bytes + plan.scratch_bytes + plan.kv_bytes


def load_runner(folder: Path, options: LoadOptions, picks: Mapping[str, str] | None = None) -> GpuRunner:
    """With those variants or else the first ones, and with no first load."""
    require_room(folder, options)
    (runner,) = load_runners([(folder, with_weights(folder))], options, FixedVariants(picks))
    assert isinstance(runner, GpuRunner)
    return runner


def lay_out(runner: GpuRunner, sequences: Sequence[tuple[Array, int]]) -> list[Span]:
    """Gives pages to each pair of `tokens` and `new`, and runs the tokens before the new ones."""
    starts = np.cumsum([0, *(-(-len(tokens) // runner.page_size) for tokens, _ in sequences)]).tolist()
    if starts[-1] > runner.num_pages:
        raise Skipped(f"It needs {starts[-1]} KV pages, and the card has room for {runner.num_pages}.")
    spans = [Span(*pair, start) for pair, start in zip(sequences, starts, strict=False)]
    for span in spans:
        doing("filling pages")
        for step in steps_of(
            runner, span._replace(tokens=span.tokens[: -span.new], new=len(span.tokens) - span.new)
        ):
            logits(runner, step)
    return spans


def steps_of(runner: GpuRunner, span: Span) -> list[Batch]:
    """As few as hold its new tokens."""
    end, most = len(span.tokens), runner.max_step_tokens
    if runner.max_step_pairs and end:
        most = min(most, max(runner.max_step_pairs // end, 1))
    return [
        batch_of(runner, [Span(span.tokens[: start + most], min(most, end - start), span.first_page)])
        for start in range(end - span.new, end, most)
    ]


def batch_of(runner: GpuRunner, spans: Sequence[Span]) -> Batch:
    """It wants the last row of each."""
    counts, size = [span.new for span in spans], runner.page_size
    if sum(counts) > runner.max_step_tokens:
        raise Skipped(f"It has {sum(counts)} tokens, and a step holds {runner.max_step_tokens}.")
    pages = np.array([[-(-len(span.tokens) // size)] for span in spans])
    columns = np.arange(pages.max())
    arrays = (
        np.concatenate([span.tokens[-span.new :] for span in spans]),
        np.concatenate([np.arange(len(span.tokens))[-span.new :] for span in spans]),
        np.repeat(np.arange(len(spans)), counts),
        np.where(columns < pages, np.array([[span.first_page] for span in spans]) + columns, 0),
        np.cumsum(counts) - 1,
    )
    return Batch(*(array.astype(np.int32) for array in arrays))


def logits(runner: GpuRunner, batch: Batch) -> Array:
    return run_logits(runner, batch)
