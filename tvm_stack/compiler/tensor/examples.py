"""Inputs to check a tensor model on, at several sizes."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tvm_stack.artifact.conditions import nearest_sizes, unmet
from tvm_stack.artifact.tensors import TensorInfo, TensorSpec
from tvm_stack.compiler.tensor.graph import Array
from tvm_stack.frontend.tensor_source import Tensors

Sizes = dict[str, int]

_UNLIKE = (3, 7, 5, 11, 4, 6)  # so that two axes cannot be mistaken for each other
_ALIKE = (4, 16, 64, 224)  # for a model that needs its sizes equal, or large, and does not say so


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
        if bounds := next((found for found in self._info.indices if found.input == spec.name), None):
            return rng.integers(max(bounds.least, 0), bounds.most + 1, size)
        if "mask" in spec.name.lower() and size and set(known.tolist()) <= {0, 1}:
            # Padding at the ends of rows, as real batches have.
            lengths = rng.integers(1, max(size[-1], 1) + 1, (*size[:-1], 1))
            return (np.arange(size[-1]) < lengths) == bool(known[0] if known.size else 1)
        if known.size:
            return rng.choice(known, size)
        return rng.integers(0, 256 if spec.dtype == "uint8" else 2, size) if len(size) > 1 else np.ones(size)
