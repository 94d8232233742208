"""A wrapper's tower with its projector, as a tensor model."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tvm_stack.artifact.conditions import unmet
from tvm_stack.artifact.tensors import Dimension
from tvm_stack.engine.media.tower_inputs import GRID, VALUES
from tvm_stack.errors import TvmStackError, UnsupportedModelError, first_line
from tvm_stack.frontend.decoder.source import SourceModel
from tvm_stack.frontend.quiet import quiet_export
from tvm_stack.frontend.tensor_source import Tensors, TensorSource
from tvm_stack.frontend.torch.guards import is_inequality
from tvm_stack.frontend.torch.program import import_program
from tvm_stack.frontend.tower.reading import Recording, record, rows_of
from tvm_stack.frontend.tower.replay import Replay
from tvm_stack.frontend.tower.samples import Sample, decoder_call

Shapes = Mapping[str, tuple[int, ...]]  # by the names of inputs

_OUTPUT = "rows"


class Tower:
    """It is recorded on samples of many sizes, among them the largest. Only the smallest are run in full."""

    def __init__(self, source: SourceModel, samples: Iterable[Sample]) -> None:
        self._source = source
        self._recordings: list[Recording] = []
        kept: list[Sample] = []
        with _explained():
            for sample in samples:
                try:
                    self._recordings.append(record(source, sample, next(iter(self._recordings), None)))
                except RuntimeError:
                    if len(sample.places) > 1 or not sample.grid:
                        raise
                    continue  # Transformers fails on a grid of one cell in some models, such as Mistral 3
                kept = _cheapest([*kept, sample])
        readings = {each.reading for each in self._recordings}
        # One row alone has no other to see.
        self.reading = max(readings, key=lambda reading: len(reading.two_way))
        if len({dataclasses.replace(each, two_way=frozenset()) for each in readings}) > 1:
            raise UnsupportedModelError("its language model takes other arguments for inputs of other sizes")
        if len({tuple(each.shapes) for each in self._recordings}) > 1:
            raise UnsupportedModelError("its processor gives other tensors for inputs of other sizes")
        pieces = {each.shapes[VALUES][0] for each in self._recordings}
        self.batched = kept[0].grid is None and len(pieces) > 1
        # The first goes through the language model too.
        self.samples = [kept[-1].first(1), kept[-1].first(2)] if self.batched else kept[::-1]
        self._rows: dict[Sample, NDArray[np.float32]] = {}

    def logits(self) -> NDArray[np.float32]:
        """What Transformers gives for the first of `samples`, from the processor's outputs."""
        return self._run(self.samples[0], stops=False).logits[0].numpy()

    def rows(self, sample: Sample) -> NDArray[np.float32]:
        """[rows, width], as Transformers gives them to its language model."""
        if sample not in self._rows:
            self._run(sample, stops=True)
        return self._rows[sample]

    def _run(self, sample: Sample, stops: bool) -> Any:
        model, outputs = self._source.module, None
        with _explained(), decoder_call(model, stops) as given, self._source.running():
            outputs = model(**sample.arguments, use_cache=False)
        self._rows[sample] = rows_of(given, self.reading, sample)
        if not np.isfinite(self._rows[sample]).all():
            raise UnsupportedModelError("Transformers itself gives it rows that are not finite")
        return outputs

    def replay(self) -> Replay:
        """It reads the tower's weights, and holds them at f32."""
        shapes = {
            name: [each.shapes[name] for each in self._recordings] for name in self._recordings[0].shapes
        }
        if len(set(shapes.get(GRID, ()))) == 1:
            del shapes[GRID]
        return Replay(tuple(each.rows for each in self._recordings), shapes, self._weight, self.batched)

    def _weight(self, name: str) -> torch.Tensor:
        return self._source.tensors[name].read().float()

    def imported(self, name: str, extremes: Sequence[Shapes] = ()) -> TensorSource:
        """It takes sizes up to those of its samples, and of inputs of the shapes in `extremes`."""
        replay = self.replay()
        # Otherwise torch would require of each size that it is not 1. The smallest sample checks that case.
        with torch.fx.experimental._config.patch(backed_size_oblivious=True), _explained():
            with quiet_export(), torch.no_grad():
                program = _export(replay)
            source = import_program(program, name, self._source.location.source, shared_batch=self.batched)
        cases = [{key: sample.inputs[key][1] for key in replay.inputs} for sample in self.samples]
        if self.batched:
            self._require_independent_pieces()

        def reference(inputs: Tensors) -> Tensors:
            for case, sample in zip(cases, self.samples, strict=True):
                if all(np.array_equal(x, inputs[key]) for key, x in case.items()):
                    rows = self.rows(sample)
                    return {_OUTPUT: rows.reshape(*sample.values.shape[: self.batched], -1, rows.shape[1])}
            raise ValueError("only a processor's outputs can be run")

        for sample in self.samples:  # here, since the check takes an error for a refusal of its inputs
            self.rows(sample)
        source = dataclasses.replace(
            source,
            model_type=self._source.config.model_type,
            outputs=(_OUTPUT,),
            reference=reference,
            examples=(),
            made_up=tuple(cases),
        )
        return _bounded(source, replay, extremes)

    def _require_independent_pieces(self) -> None:
        alone, both = map(self.rows, self.samples)
        if (
            len(both) != 2 * len(alone)
            or np.abs(both[: len(alone)] - alone).max() > 1e-3 * np.abs(alone).max()
        ):
            raise UnsupportedModelError("the rows of one of its pieces depend on the others")


def _cheapest(samples: list[Sample]) -> list[Sample]:
    """The smallest, and the smallest with unlike axes, and with several of any windows or chunks."""

    def is_telling(sample: Sample) -> bool:
        if sample.grid is None:
            return len(sample.values) > 1
        if sample.frames:
            return len(sample.places) > 30
        return sample.grid[0] != sample.grid[1] and min(sample.grid) > 4

    ranked = sorted(samples, key=lambda sample: (sample.values.size, len(sample.places)))
    return list(dict.fromkeys([ranked[0], next(filter(is_telling, ranked), ranked[0])]))


def _export(replay: Replay) -> Any:
    """The example's sizes are unlike each other, and large, so that none which follows from them is 1."""
    seen = list(replay.inputs.values())
    varying = [
        [axis for axis, sizes in enumerate(zip(*each, strict=True)) if len(set(sizes)) > 1] for each in seen
    ]

    def merit(index: int) -> tuple[int, int, int]:
        sizes = [each[index][axis] for each, axes in zip(seen, varying, strict=True) for axis in axes]
        return len(set(sizes)), min(sizes, default=0), -math.prod(sizes)

    best = max(range(len(seen[0])), key=merit)
    example = {
        name: torch.zeros(each[best], dtype=replay.dtypes[name]) for name, each in replay.inputs.items()
    }
    free = torch.export.Dim.DYNAMIC
    shapes = {name: dict.fromkeys(axes, free) for name, axes in zip(example, varying, strict=True)}
    return torch.export.export(replay, (), example, dynamic_shapes=shapes, strict=False)


def _bounded(source: TensorSource, replay: Replay, extremes: Sequence[Shapes]) -> TensorSource:
    def sizes_of(shapes: Shapes) -> dict[str, int]:
        axes = (zip(spec.shape, shapes.get(spec.name, ()), strict=False) for spec in source.inputs)
        return {str(name): size for each in axes for name, size in each}

    each_input = zip(*replay.inputs.values(), strict=True)
    recorded = [sizes_of(dict(zip(replay.inputs, shapes, strict=True))) for shapes in each_input]
    # Torch takes no size to be 1, and so overstates the least of one that follows from others.
    derived = {condition.left for condition in source.conditions if condition.op == "=="}
    # Each size that it takes to differ from another is such a case too, as where one window covers a grid.
    conditions = tuple(each for each in source.conditions if not is_inequality(each))
    dimensions = []
    for each in source.dimensions:
        least, seen = 1 if each.name in derived else each.least, [sizes[each.name] for sizes in recorded]
        if min(seen) < least or max(seen) > (each.most or math.inf):
            raise UnsupportedModelError(
                f"torch traces it only where {each.name} is from {least} to {each.most or 'any size'}"
            )
        most = max(*seen, *(sizes_of(shapes).get(each.name, 1) for shapes in extremes))
        dimensions.append(Dimension(each.name, least, min(most, each.most or most)))
    if failed := next(filter(None, (unmet(conditions, sizes) for sizes in recorded)), None):
        raise UnsupportedModelError(f"torch traces it for only some sizes. {failed}")
    return dataclasses.replace(source, dimensions=tuple(dimensions), conditions=conditions)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except TvmStackError:
        raise
    except Exception as error:  # the model's own code, or torch's tracer
        raise UnsupportedModelError(
            f"it could not be run or traced ({type(error).__name__}: {first_line(error)})"
        ) from error
