"""Inputs to check a tensor model on, at several sizes."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tvm_stack.artifact.conditions import nearest_sizes, unmet
from tvm_stack.artifact.tensors import TensorInfo, TensorSpec
from tvm_stack.frontend.tensor_source import Tensors
from tvm_stack.ir.tensor_graph import Array

Sizes = dict[str, int]

_UNLIKE = (3, 7, 5, 11, 4, 6)  # so that two axes cannot be mistaken for each other
_ALIKE = (4, 16, 64, 224)  # for a model that needs its sizes equal, or large, and does not say so
# Values to invent, in the order that they are tried: a model may take a logarithm, or read a count.
_FLOATS = (None, (0.05, 0.95), (1.0, 255.0))  # normal, or uniform between those
_INTEGERS = ((0, 7), (0, 1), (1, 1), (0, 0))


class Examples:
    def __init__(self, info: TensorInfo, given: Sequence[Tensors]) -> None:
        self._info, self._given, self._rng = info, given, np.random.default_rng(0)

    def sizes_of(self, inputs: Tensors) -> Sizes:
        pairs = (zip(spec.shape, inputs[spec.name].shape, strict=True) for spec in self._info.inputs)
        return {name: size for axes in pairs for name, size in axes if isinstance(name, str)}

    def allowed(self, sizes: Sizes) -> bool:
        inside = (d.least <= sizes[d.name] <= (d.most or sizes[d.name]) for d in self._info.dimensions)
        return all(inside) and not unmet(self._info.conditions, sizes)

    def other_sizes(self) -> Iterator[Sizes]:
        """The most telling come first. The source may refuse any of them."""
        names, first = [d.name for d in self._info.dimensions], {spec.shape[:1] for spec in self._info.inputs}
        wishes = [{name: _UNLIKE[index % len(_UNLIKE)] for index, name in enumerate(names)}]
        if self._given:
            known = self.sizes_of(self._given[0])
            wishes = [{n: size + (size == known[n]) for n, size in wishes[0].items()}]
            wishes += [{n: size + step for n, size in known.items()} for step in (1, 2)]
        wishes += [{name: 3 if (name,) in first else size for name in names} for size in _ALIKE]
        ranges = {d.name: (d.least, d.most) for d in self._info.dimensions}
        for wish in wishes if names else wishes[:1]:
            wish = {
                n: min(max(size, ranges[n][0]), ranges[n][1] or size + ranges[n][0])
                for n, size in wish.items()
            }
            if (sizes := nearest_sizes(self._info.conditions, ranges, wish)) is not None:
                yield sizes

    def at(self, sizes: Mapping[str, int]) -> Tensors:
        return {
            spec.name: np.asarray(self._values(spec, [sizes.get(str(s), s) for s in spec.shape])).astype(
                spec.dtype
            )
            for spec in self._info.inputs
        }

    def invented(self, sizes: Mapping[str, int]) -> Iterator[Tensors]:
        """Inputs that owe nothing to the given ones, the most telling first."""
        specs, rng = self._info.inputs, np.random.default_rng(1)
        kinds = {"float" in spec.dtype for spec in specs}
        for integers, floats in itertools.product(
            _INTEGERS if False in kinds else _INTEGERS[:1], _FLOATS if True in kinds else _FLOATS[:1]
        ):
            inputs = {}
            for spec in specs:
                size = tuple(int(sizes.get(str(s), s)) for s in spec.shape)
                if "float" in spec.dtype:
                    values = rng.uniform(floats[0], floats[1], size) if floats else rng.standard_normal(size)
                else:
                    values = self._invented_integers(spec, size, integers, rng)
                inputs[spec.name] = np.asarray(values).astype(spec.dtype)
            yield inputs

    def _invented_integers(
        self, spec: TensorSpec, size: tuple[int, ...], span: tuple[int, int], rng: np.random.Generator
    ) -> Array:
        varied = span[0] < span[1]
        if bounds := self._bounds(spec):
            return (
                rng.integers(*bounds, size, endpoint=True)
                if varied
                else np.full(size, np.clip(span[0], *bounds))
            )
        if varied and "mask" in spec.name.lower() and size:  # either value may be the one that hides
            return _padding(size, rng) == (span == _INTEGERS[0])
        most = {"bool": 1, "uint8": 255}.get(spec.dtype, span[1]) if span == _INTEGERS[0] else span[1]
        return rng.integers(span[0], most, size, endpoint=True)

    def _bounds(self, spec: TensorSpec) -> tuple[int, int] | None:
        found = next((found for found in self._info.indices if found.input == spec.name), None)
        return (max(found.least, 0), found.most) if found else None

    def _values(self, spec: TensorSpec, shape: list[int | str]) -> Array:
        size, rng = tuple(map(int, shape)), self._rng
        known = self._given[0][spec.name].ravel() if self._given else np.empty(0)
        if "float" in spec.dtype:
            sample = known[:: len(known) // 4096 or 1].astype(np.float64)
            if len(distinct := np.unique(sample)) < 2:
                return rng.standard_normal(size)
            if 2 * len(distinct) <= len(sample) or not np.isfinite(distinct).all():  # such as a mask
                return rng.choice(known, size)
            # Between its values, since repeats would tie, and a sort may break ties either way.
            return np.interp(rng.uniform(0, len(distinct) - 1, size), np.arange(len(distinct)), distinct)
        if bounds := self._bounds(spec):
            return rng.integers(*bounds, size, endpoint=True)
        if "mask" in spec.name.lower() and size and set(known.tolist()) <= {0, 1}:
            return _padding(size, rng) == bool(known[0] if known.size else 1)
        if known.size:
            return rng.choice(known, size)
        return rng.integers(0, 256 if spec.dtype == "uint8" else 2, size) if len(size) > 1 else np.ones(size)


def _padding(size: tuple[int, ...], rng: np.random.Generator) -> Array:
    """False at the ends of rows, as in the mask of a real batch."""
    return np.arange(size[-1]) < rng.integers(1, max(size[-1], 1) + 1, (*size[:-1], 1))
