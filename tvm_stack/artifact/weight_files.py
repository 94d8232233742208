"""Reading stored arrays from an artifact's safetensors files, straight into the caller's memory.

The library's own reader maps the file, so that the pages count as resident, and copies with the GIL held.
Here it only validates each header.
"""

import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.weights import Weight
from tvm_stack.errors import ArtifactError
from tvm_stack.formats import ArrayType

_LENGTH_BYTES = 8  # a file starts with the length of its JSON header
_KINDS = {"BF": "bfloat", "F": "float", "I": "int", "U": "uint"}


class _Entry(NamedTuple):
    path: Path
    descriptor: int
    offset: int
    type: ArrayType


class WeightFiles:
    """Any number of threads may read at once.

    With `uncached`, the files leave Linux's file cache: at the start, as they are read, and at the end.
    """

    def __init__(self, folder: Path, manifest: Manifest, uncached: bool = False) -> None:
        self._folder, self._uncached = folder, uncached
        self._entries: dict[str, _Entry] = {}
        with ExitStack() as files:
            for name in manifest.weight_files:
                descriptor = files.enter_context((folder / name).open("rb")).fileno()
                self._index(folder / name, descriptor)
                self._drop_cache(descriptor)  # which checking the file's hash has filled
                files.callback(self._drop_cache, descriptor)
            self._files = files.pop_all()

    def find(self, name: str, expected: ArrayType) -> _Entry:
        if (entry := self._entries.get(name)) is None or entry.type != expected:
            found = f"{entry.type.dtype} {list(entry.type.shape)}" if entry else "absent"
            raise ArtifactError(
                f"The weight {name} in {self._folder} is {found}, and the manifest says "
                f"{expected.dtype} {list(expected.shape)}. Rebuild the artifact."
            )
        return entry

    def read(self, name: str, expected: ArrayType, out: NDArray[Any], start: int = 0) -> None:
        """Fills `out`, which is contiguous, with the array's bytes from `start` on."""
        entry = self.find(name, expected)
        rest, offset = out.reshape(-1).view(np.uint8), entry.offset + start
        while rest.size:  # one call reads at most 2 GiB
            if not (count := os.preadv(entry.descriptor, [rest.data], offset)):
                raise ArtifactError(f"{entry.path} was cut short while it was read. Copy the artifact again.")
            rest, offset = rest[count:], offset + count
        self._drop_cache(entry.descriptor, entry.offset, out.nbytes)

    def read_rows(self, weight: Weight, rows: NDArray[Any]) -> list[NDArray[Any]]:
        """Reads those rows of each of a matrix's arrays. Adjacent rows are read at once."""
        runs, arrays = np.flatnonzero(np.diff(rows) != 1) + 1, []
        for name, kind in weight.arrays.items():
            arrays.append(array := np.empty((len(rows), *kind.shape[1:]), kind.dtype))
            for wanted, part in zip(np.split(rows, runs), np.split(array, runs), strict=True):
                self.read(name, kind, part, int(wanted[0]) * array[0].nbytes)
        return arrays

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._files.close()

    def _drop_cache(self, descriptor: int, offset: int = 0, size: int = 0) -> None:
        """A size of 0 reaches the file's end."""
        if self._uncached:
            with suppress(OSError):  # it is only advice, and a file system may take none
                os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)

    def _index(self, path: Path, descriptor: int) -> None:
        try:
            with safe_open(path, "np"):
                length = int.from_bytes(os.pread(descriptor, _LENGTH_BYTES, 0), "little")
                header = msgspec.json.decode(os.pread(descriptor, length, _LENGTH_BYTES))
        except (SafetensorError, msgspec.DecodeError) as error:
            raise ArtifactError(f"{path} cannot be read ({error}). Rebuild the artifact.") from error
        header.pop("__metadata__", None)
        for name, fields in header.items():
            kind = fields["dtype"].rstrip("0123456789")
            dtype = fields["dtype"].replace(kind, _KINDS.get(kind, kind.lower()))
            offset = _LENGTH_BYTES + length + fields["data_offsets"][0]
            self._entries[name] = _Entry(path, descriptor, offset, ArrayType(tuple(fields["shape"]), dtype))
