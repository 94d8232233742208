"""Spending a size budget on the matrices that lose most at 4 bits."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.weights import Part, Weight
from tvm_stack.artifact.writer import with_files
from tvm_stack.errors import BuildError
from tvm_stack.formats import FORMATS, Format
from tvm_stack.quant.store import SHARD_BYTES
from tvm_stack.runtime.memory import byte_size, format_bytes

_ENTRY_BYTES = 100  # the most that an array takes in a safetensors header, besides its name
_RECORD_BYTES = 512  # the most that a file of weights adds to the manifest and to the headers


def weight_bytes(weights: Iterable[Weight]) -> int:
    return sum(byte_size(array) for weight in weights for array in weight.arrays.values())


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def other_bytes(folder: Path, manifest: Manifest) -> int:
    """A bound on all but the weights' own bytes, for a folder that lacks only them and the manifest."""
    text = msgspec.json.format(msgspec.json.encode(with_files(folder, manifest)), indent=1)
    headers = sum(len(name.encode()) + _ENTRY_BYTES for weight in manifest.weights for name in weight.arrays)
    records = _RECORD_BYTES * (weight_bytes(manifest.weights) // SHARD_BYTES + 1)
    return folder_bytes(folder) + len(text) + headers + records


class Budget:
    """Matrices that are fused are raised together, so that they stay one kernel."""

    def __init__(self, size: int, weights: Sequence[Weight], fixed: Mapping[str, Format]) -> None:
        """`weights` are those of the smallest build, and `fixed` the formats that rules gave."""
        self.size, self._smallest = size, weight_bytes(weights)
        self._candidates = [
            weight
            for weight in weights
            if weight.format.bits == 4 and not any(part.source in fixed for part in weight.parts)
        ]

    @property
    def parts(self) -> list[Part]:
        return [part for weight in self._candidates for part in weight.parts]

    def spare(self, other: int) -> int:
        """What is left, where the artifact's other files take `other` bytes."""
        if self.size < self._smallest + other:
            raise BuildError(
                f"--size is {format_bytes(self.size)} ({self.size:,} bytes), but the smallest weights take "
                f"{format_bytes(self._smallest)}, and the other files at least {format_bytes(other)}. "
                "Allow more, or build a smaller model."
            )
        return self.size - self._smallest - other

    def raised(self, losses: Mapping[Part, float], other: int) -> dict[str, Format]:
        """Gives q8 to the parameters that lose most for each byte that it adds, as far as they fit."""
        spare, formats = self.spare(other), dict[str, Format]()
        sharing = collections.defaultdict(list)  # weights that are cut from one parameter get one format
        for weight in self._candidates:
            sharing[tuple(part.source for part in weight.parts)].append(weight)

        def gain(sources: tuple[str, ...]) -> float:
            return sum(losses[part] for w in sharing[sources] for part in w.parts) / _cost(sharing[sources])

        for sources in sorted(sharing, key=gain, reverse=True):
            if (cost := _cost(sharing[sources])) <= spare:
                spare -= cost
                formats |= dict.fromkeys(sources, FORMATS["q8"])
        return formats


def _cost(weights: Sequence[Weight]) -> int:
    return weight_bytes(replace(weight, format=FORMATS["q8"]) for weight in weights) - weight_bytes(weights)
