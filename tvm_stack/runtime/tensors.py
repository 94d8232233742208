"""Device memory: the weights in a library's own layout, and the KV pools."""

import contextlib
import math
import mmap
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (lets safetensors read bf16)
import numpy as np
import tvm
import tvm_ffi
from numpy.typing import NDArray

from tvm_stack.artifact.manifest import Library, Manifest, Parameter
from tvm_stack.artifact.weight_files import WeightFiles
from tvm_stack.artifact.weights import Weight
from tvm_stack.formats import ArrayType
from tvm_stack.runtime.drivers import driver
from tvm_stack.runtime.memory import byte_size
from tvm_stack.runtime.program import Program

_ALIGNMENT = 64  # what TVM asks of a tensor
_MAP_NORESERVE = 0x4000
_HUGE_PAGE = 2**21  # bytes
_INT32 = np.dtype(np.int32)


def load_weights(
    folder: Path,
    manifest: Manifest,
    library: Library,
    program: Program,
    threads: int,
    to_host: bool = False,
) -> list[tvm.runtime.Tensor]:
    """The arrays of all the library's parameters, in order. `to_host` leaves even a GPU's in host memory."""
    on_cpu = library.requires.device == "cpu"
    on_host = on_cpu or to_host
    weights = {weight.name: weight for weight in manifest.weights}
    kinds = [kind for parameter in library.parameters for kind in parameter.arrays]
    packs: dict[str | None, Any] = {
        each.pack: program.function(each.pack) for each in library.parameters if each.pack
    }
    arena = iter(host_arrays(kinds, huge_pages=True) if on_host else [])
    uploading = threading.RLock()  # so that a GPU holds only one matrix in both layouts

    def read(name: str, kind: ArrayType) -> NDArray[Any]:
        array = aligned(kind.shape, np.dtype("uint16" if kind.dtype == "bfloat16" else kind.dtype))
        files.read(name, kind, array)
        return array

    def load(parameter: Parameter, places: list[NDArray[Any]]) -> list[tvm.runtime.Tensor]:
        stored = [read(*array) for array in weights[parameter.weight].arrays.items()]
        pack = packs.get(parameter.pack)
        if not on_host:
            return upload(stored, parameter.arrays, pack)
        if pack and on_cpu:
            pack(*map(tvm.runtime.from_dlpack, [*stored, *places]))
        elif pack:
            with uploading:
                for place, tensor in zip(places, upload(stored, parameter.arrays, pack), strict=True):
                    place[...] = tensor.numpy()
        else:
            for place, array in zip(places, stored, strict=True):
                place[...] = array
        return list(map(tvm.runtime.from_dlpack, places))

    def upload(stored: list[NDArray[Any]], kinds: Sequence[ArrayType], pack: Any) -> list[tvm.runtime.Tensor]:
        with uploading:
            tensors = [tvm.runtime.tensor(array, program.device) for array in stored]
            if pack:
                packed = [tvm.runtime.empty(kind.shape, kind.dtype, program.device) for kind in kinds]
                pack(*tensors, *packed)
                program.device.sync()
                tensors = packed
        return tensors

    places = [[next(arena) for _ in parameter.arrays] if on_host else [] for parameter in library.parameters]
    # A driver that takes its memory from the host's may fail to allocate before Linux gives up a file cache.
    card = None if on_host else driver(library.requires.device).card(program.device.index)
    uncached = bool(card and card.integrated and not card.software)
    # Each thread holds one stored tensor.
    with WeightFiles(folder, manifest, uncached) as files, ThreadPoolExecutor(min(threads, 4)) as pool:
        return [tensor for tensors in pool.map(load, library.parameters, places) for tensor in tensors]


def read_stored(folder: Path, manifest: Manifest, weight: Weight) -> list[NDArray[Any]]:
    """A weight's arrays, as its format decodes them."""
    arrays = [np.empty(kind.shape, kind.dtype) for kind in weight.arrays.values()]
    with WeightFiles(folder, manifest) as files:
        for (name, kind), array in zip(weight.arrays.items(), arrays, strict=True):
            files.read(name, kind, array)
    return arrays


def allocate_pools(library: Library, pages: int, device: Any) -> list[tvm.runtime.Tensor]:
    kinds = [ArrayType((pages, *page.shape), page.dtype) for page in library.pools]
    if library.requires.device == "cpu":
        return [tvm.runtime.from_dlpack(array) for array in host_arrays(kinds)]
    return [tvm.runtime.empty(kind.shape, kind.dtype, device) for kind in kinds]


def zeros(kind: ArrayType, library: Library, device: Any) -> tvm.runtime.Tensor:
    if library.requires.device == "cpu":
        return tvm.runtime.from_dlpack(host_arrays([kind])[0])
    return tvm.runtime.tensor(np.zeros(kind.shape, kind.dtype), device)


def host_tensor(
    shape: tuple[int, ...], dtype: np.dtype[Any] = _INT32
) -> tuple[NDArray[Any], tvm.runtime.Tensor]:
    """An array and a tensor of the same memory, in a tenth of the time that `tvm.runtime.tensor` takes."""
    array = aligned(shape, dtype)
    return array, tvm_ffi.from_dlpack(array)


def aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.__array_interface__["data"][0] % _ALIGNMENT)


def host_arrays(kinds: list[ArrayType], huge_pages: bool = False) -> list[NDArray[Any]]:
    """Makes arrays in one mapping, which costs memory only where it is written.

    Huge pages read faster. Without `huge_pages`, each array starts in small ones, as it may stay unused.
    """
    starts = np.cumsum([0, *(-(-byte_size(kind) // _ALIGNMENT) * _ALIGNMENT for kind in kinds)]).tolist()
    memory = mmap.mmap(-1, starts[-1] or 1, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    with contextlib.suppress(OSError):  # a kernel without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
        for start in () if huge_pages else starts[:-1]:
            memory.madvise(mmap.MADV_NOHUGEPAGE, start - start % mmap.PAGESIZE, _HUGE_PAGE)
    return [
        np.ndarray(kind.shape, kind.dtype, memory, start) for kind, start in zip(kinds, starts, strict=False)
    ]
