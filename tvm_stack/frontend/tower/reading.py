"""Recording a wrapper on one sample, and reading off how it gives the rows to its language model."""

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tvm_stack.engine.media.tower_inputs import VALUES
from tvm_stack.errors import UnsupportedModelError
from tvm_stack.frontend.decoder.rows import RowReading
from tvm_stack.frontend.decoder.source import SourceModel
from tvm_stack.frontend.tower.attention import WAYS, recordable_attention
from tvm_stack.frontend.tower.recording import Node, Recorder, weights_of
from tvm_stack.frontend.tower.replay import side_by_side
from tvm_stack.frontend.tower.samples import Sample, decoder_call
from tvm_stack.support.phrases import first_few


class Recording(NamedTuple):
    rows: Node
    reading: RowReading
    shapes: dict[str, tuple[int, ...]]  # of the inputs that the run side can give
    way: str  # of attending


def record(source: SourceModel, sample: Sample, like: Recording | None) -> Recording:
    """It attends as the earlier recording did, or else in the first way that the model takes."""
    ways = [like.way] if like else WAYS
    for way in ways[:-1]:
        with contextlib.suppress(Exception):  # the model's own code, whose error the last try repeats
            return _record(source, sample, way)
    return _record(source, sample, ways[-1])


def _record(source: SourceModel, sample: Sample, way: str) -> Recording:
    model, count = source.module, len(sample.places)
    recorder = Recorder({id(value): name for name, value in model.named_parameters()})
    for name, (tensor, _) in sample.inputs.items():
        if tensor is not None:
            recorder.take_as(tensor, name, sensed=name == VALUES)
    with decoder_call(model, stops=True) as given, recordable_attention(model, way):
        with torch.inference_mode(), recorder:
            model(**sample.arguments, use_cache=False)
    rows = recorder.spliced
    if rows is None or math.prod(rows.shape) != count * given["inputs_embeds"].shape[-1]:
        raise UnsupportedModelError("it does not put one row of a tower in the place of each placeholder")
    columns, further, flags = [rows], [], []
    for name, value in given.items():
        tensors = [x for x in (value if isinstance(value, list | tuple) else [value]) if torch.is_tensor(x)]
        nodes = [recorder.node_of(x) for x in tensors]
        if name != "inputs_embeds" and any(node.sensed for node in nodes):
            if any(node.shape[:-1] != (count,) for node in nodes):
                raise UnsupportedModelError(f"its language model also takes {name} from the tower")
            columns += nodes
            further.append((name, None if torch.is_tensor(value) else len(nodes)))
        elif torch.is_tensor(value) and value.dtype == torch.bool:
            flags += [name] * np.array_equal(value, sample.tokens[None] == sample.placeholder)
    reading = RowReading(
        sample.placeholder,
        tuple(node.shape[-1] for node in columns),
        tuple(further),
        tuple(flags),
        *_rotary_axes(given.get("position_ids"), sample),
        _two_way(given.get("attention_mask"), sample),
    )
    rows = side_by_side(columns)
    if missing := sorted(weights_of(rows) - source.tensors.keys()):
        raise UnsupportedModelError(f"the checkpoint lacks its tensor {first_few(missing, 2)}")
    shapes = {name: x.shape for name, (_, x) in sample.inputs.items()}
    return Recording(rows, reading, shapes, way)


def rows_of(given: dict[str, Any], reading: RowReading, sample: Sample) -> NDArray[np.float32]:
    """[rows, width], from the arguments that the language model got in a real pass."""
    further = ([given[name]] if count is None else given[name] for name, count in reading.further)
    columns = [given["inputs_embeds"][0, sample.places], *(x for parts in further for x in parts)]
    return torch.cat(columns, dim=1).float().numpy()


def rotary_of(sample: Sample, axes: int) -> NDArray[np.int64]:
    """[tokens, axes], as the engine numbers them."""
    rotary, places = np.arange(len(sample.tokens))[:, None].repeat(axes, axis=1), sample.places
    if axes and sample.offsets is not None:
        for run in np.split(np.arange(len(places)), np.flatnonzero(np.diff(places) > 1) + 1):
            own, end = rotary[places[run[0]]] + sample.offsets[run], places[run[-1]]
            rotary[end + 1 :] += own.max() - rotary[end]
            rotary[places[run]] = own
    return rotary


def ends_of(sample: Sample) -> NDArray[np.int64]:
    """The last position that each token sees, where adjacent rows see each other."""
    ends = np.arange(len(sample.tokens))
    for run in np.split(sample.places, np.flatnonzero(np.diff(sample.places) > 1) + 1):
        ends[run] = run[-1]
    return ends


def _rotary_axes(positions: torch.Tensor | None, sample: Sample) -> tuple[int, bool]:
    if positions is None or positions.dim() < 3:
        return 0, False
    found = positions[:, 0].numpy().T
    axes = found.shape[1] if sample.offsets is None else sample.offsets.shape[1]
    plain = [np.arange(len(found))[:, None]] * (found.shape[1] > axes)
    if not np.array_equal(found, np.concatenate([*plain, rotary_of(sample, axes)], axis=1)):
        raise UnsupportedModelError("it numbers the rows for RoPE by a rule that is not followed")
    return axes, bool(plain)


def _two_way(masks: Any, sample: Sample) -> frozenset[bool]:
    """Masks for each kind of layer come by Transformers' names for those. One mask is for all."""
    found: set[bool] = set()
    for kind, mask in masks.items() if isinstance(masks, dict) else [(None, masks)]:
        if not torch.is_tensor(mask) or mask.dim() != 4:
            continue
        shown = (mask if mask.dtype == torch.bool else mask == 0)[0, 0].numpy()
        if np.triu(shown, 1).any():
            keys, window = np.arange(len(shown)), shown[:, 0].sum()
            if not np.array_equal(
                shown, (keys <= ends_of(sample)[:, None]) & (keys > keys[:, None] - window)
            ):
                raise UnsupportedModelError("its attention looks ahead further than to the end of the rows")
            found |= {kind != "full_attention"} if kind else {False, True}
    return frozenset(found)
