"""From a compiled module to a shared library, in a way that reports a full disk.

LLVM ends the process when a write fails, and TVM and glslang leave a short file without a word. So they write
to memory, and Python writes the files.
"""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tvm_stack.support.scratch import scratch_folder

if TYPE_CHECKING:  # every command loads this file, and TVM takes seconds
    import tvm


@contextlib.contextmanager
def file_in_memory() -> Iterator[Path]:
    """The file's name is its descriptor's number, for a child process to inherit."""
    descriptor = os.memfd_create("tvmstack")
    try:
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


def export_module(
    module: "tvm.runtime.Module",
    path: Path,
    link: Callable[..., None],
    imports: "tvm.runtime.Module | None" = None,
    beside: Sequence["tvm.runtime.Module"] = (),
) -> None:
    """Works like TVM's `export_library`. `imports` replaces TVM's packing of the module's imports.

    The modules `beside` it are only linked in.
    """
    import tvm

    # Our host code is all LLVM's. C source is only TVM's placeholder, for a graph with no kernels.
    parts = [part for part in module._collect_dso_modules() if part.kind != "c"]
    if imports is None and module.imports:
        target = [part for part in parts if part.kind == "llvm"][-1].get_function("_get_target_string")()
        imports = tvm.get_global_func("runtime.ModulePackImportsToLLVM")(module, False, target, "")
    with file_in_memory() as library:
        with scratch_folder() as folder:
            objects = []
            for index, part in enumerate([*parts, *beside, *([] if imports is None else [imports])]):
                with file_in_memory() as code:
                    part.write_to_file(str(code), "o")
                    objects.append(str(shutil.copyfile(code, folder / f"lib{index}.o")))
            link(str(folder / path.name), objects)
            shutil.copy(folder / path.name, library)
        shutil.copy(library, path)  # this is outside, so that an error names the disk that is full
