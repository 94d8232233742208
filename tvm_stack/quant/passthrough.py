"""Carrying a quantized source's values into our formats unchanged, and saying where that cannot be done."""

import collections
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from tvm_stack.artifact.weights import Part, Weight
from tvm_stack.checkpoints.checkpoint import LazyTensor
from tvm_stack.formats import FORMATS, Format, groups_of, quantize
from tvm_stack.formats.codec import Floats
from tvm_stack.frontend.decoder.source import SourceModel
from tvm_stack.quant.importance import Importance
from tvm_stack.quant.store import Shifted

_FLOAT_FORMATS = {"F16": "f16", "BF16": "bf16", "F32": "f32"}

Arranged = tuple[Weight, NDArray[np.int64] | None]  # with the order of each matrix's columns, if regrouped


class KeptValues:
    """For a source with no quantized tensor, it chooses nothing and rounds as usual."""

    def __init__(self, source: SourceModel, quant: str, quant_given: bool) -> None:
        """Unless the user has given `quant`, the matrices of a quantized source keep their own formats."""
        self._source = source
        self._changes: dict[Weight, dict[str, tuple[str, str]]] = collections.defaultdict(dict)
        self.formats: dict[str, Format] = {}  # keyed by each matrix's parameter
        self._default, self._arranged = FORMATS[quant], dict[Weight, Arranged]()
        self._scattered: set[str] = set()  # parameters whose groups no order of columns brings together
        self.importance = Importance()  # the check fills it
        self.quant = quant  # the commonest of `formats`
        if not quant_given and any(tensor.encoding for tensor in source.tensors.values()):
            sizes = collections.Counter[str]()
            for name, tensor in source.tensors.items():
                if len(tensor.shape) > 1:
                    self.formats[name] = FORMATS[form := _exact_format(tensor) or quant]
                    sizes[form] += math.prod(tensor.shape) if tensor.encoding else 0
            self.quant = max(sizes, key=sizes.__getitem__)

    @property
    def _rounded(self) -> dict[str, tuple[str, str]]:
        """Maps each rounded tensor to its old and new format."""
        return {name: change for changes in self._changes.values() for name, change in changes.items()}

    def keep_only(self, weights: Iterable[Weight]) -> None:
        """Forgets the weights that were rounded on trial."""
        self._changes = collections.defaultdict(dict, {weight: self._changes[weight] for weight in weights})

    @property
    def requantized(self) -> tuple[str, ...]:
        """The result is known only once the weights are stored."""
        return tuple(self._rounded)

    @property
    def notice(self) -> str | None:
        if not self._rounded:
            return None
        changes = collections.defaultdict(list)
        for name, change in self._rounded.items():
            changes[change].append(name)
        found = [
            f"{len(names)} from {old} to {new} ({names[0]}{', ...' if len(names) > 1 else ''})"
            for (old, new), names in changes.items()
        ]
        return (
            f"Tensors were requantized, so their values differ from the checkpoint's: {'; '.join(found)}. "
            "The manifest lists them. `--quant f32` keeps every value."
        )

    def is_exact(self, weight: Weight) -> bool:
        """Whether the source has it in groups that its quantized format holds."""
        return all(self._holds(weight.format, part) for part in weight.parts)

    def _holds(self, form: Format, part: Part) -> bool:
        exact = (encoding := self._source.tensor_of(part).encoding) and encoding.exact
        usable = form.quantized and part.source not in self._scattered
        return bool(exact and usable and groups_of(form).holds(groups_of(FORMATS[exact])))

    def arranged(self, weight: Weight, may_regroup: bool) -> Arranged:
        """How to store a weight of one part: as it is, with its columns regrouped, or else rounded."""
        if weight not in self._arranged:
            self._arranged[weight] = self._arrange(weight, may_regroup)
        return self._arranged[weight]

    def _arrange(self, weight: Weight, may_regroup: bool) -> Arranged:
        if weight.parts[0].head_rows:
            return self._arrange_heads(weight), None
        if not self.is_exact(weight):
            return weight, None
        (part,), in_order = weight.parts, np.arange(weight.shape[1])
        places = self._source.tensors[part.source].column_places(part.transposed)
        if (places == in_order).all() or next(self._exact_runs(weight)):
            return weight, None
        regrouped = replace(weight, parts=(replace(part, regrouped=True),))
        if may_regroup and (np.sort(places) == in_order).all() and next(self._exact_runs(regrouped)):
            return regrouped, places.argsort(axis=1)
        self._scattered.add(part.source)
        if self.formats.get(part.source) != weight.format:  # the user chose it
            return weight, None
        return replace(weight, format=self._default), None

    def _arrange_heads(self, weight: Weight) -> Weight:
        """Half of a latent's expansion. It is small, so it becomes f32 if its rows cut across the groups."""
        (part,) = weight.parts
        encoding = self._source.tensor_of(part).encoding
        if encoding and encoding.exact and self.formats.get(part.source) == weight.format:
            weight = replace(weight, format=FORMATS[encoding.exact])
        cut_across = self.is_exact(weight) and not all(self._exact_runs(weight))
        return replace(weight, format=FORMATS["f32"]) if cut_across else weight

    def _exact_runs(self, weight: Weight) -> Iterator[bool]:
        """Whether its format keeps the values, for each run of rows."""
        for rows, factors in zip(self._source.slices(weight), self._factors(weight), strict=True):
            yield groups_of(weight.format).encode_exactly(rows, factors) is not None

    def note_rounded(self, weight: Weight) -> None:
        """Records a weight that is not stored through `encode`."""
        for part in weight.parts:
            if encoding := self._source.tensor_of(part).encoding:
                self._changes[weight][part.source] = encoding.name, weight.format.name

    def encode(self, weight: Weight) -> Iterator[list[NDArray[Any]]]:
        """The weight's arrays, in runs of rows."""
        form = weight.format
        for part in weight.parts:
            encoding, single = self._source.tensor_of(part).encoding, replace(weight, parts=(part,))
            factors = self._factors(single) if self.is_exact(single) else None
            for rows in Shifted(self._source).slices(single):
                if factors and (exact := groups_of(form).encode_exactly(rows, next(factors))):
                    yield exact
                    continue
                arrays = quantize(rows, form, self.importance.of(part, weight.shifts))
                if encoding and (form.quantized or not np.array_equal(arrays[0], rows)):
                    self._changes[weight][part.source] = encoding.name, form.name
                yield arrays

    def _factors(self, weight: Weight) -> Iterator[dict[str, Floats]]:
        """Each value's factors by name, in the same runs of rows as the values."""
        names = [factor.name for factor in groups_of(weight.format).factors]
        for runs in zip(*(self._spread(weight, name) for name in names), strict=True):
            yield dict(zip(names, runs, strict=True))

    def _spread(self, weight: Weight, factor: str) -> Iterator[Floats]:
        for part in weight.parts:
            yield from self._source.part_slices(self._source.tensor_of(part).factor(factor), part, weight)


def _exact_format(tensor: LazyTensor) -> str | None:
    return tensor.encoding.exact if tensor.encoding else _FLOAT_FORMATS.get(tensor.dtype)
