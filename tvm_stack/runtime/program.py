"""A loaded library, with the selected variants in the place of its own kernels."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm.runtime.vm import VirtualMachine

from tvm_stack.artifact.manifest import SLOT_PREFIX
from tvm_stack.errors import DeviceError, first_line
from tvm_stack.runtime import code
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.selection import Symbol

_binding = threading.Lock()


@contextmanager
def loading(folder: Path, choice: Choice) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError, MemoryError, LookupError, ValueError, AttributeError, TypeError) as error:
        # A launch after a CUDA fault names it on the first line, and then gives the grid.
        reason = first_line(error) if "CUDALaunch" in str(error) else str(error).strip().rpartition("\n")[2]
        raise DeviceError(f"Cannot load {folder / choice.library.file} on {choice.kind}: {reason}") from error


class Program:
    """Each of the library's files loads when one of its functions is first asked for."""

    def __init__(self, folder: Path, choice: Choice) -> None:
        choice.load_runtime(folder)
        self.device = tvm.device(choice.kind, choice.index)
        self._folder, self._choice = folder, choice
        self._modules: dict[str, Any] = {}

    def module(self, file: str | None = None) -> Any:
        """The TVM module of one of its files, by default the main one."""
        file = file or self._choice.library.file
        if file not in self._modules:
            self._modules[file] = code.load_library(self._folder / file, self._choice.files[file])
        return self._modules[file]

    def function(self, name: str, tokens: int | None = None) -> Any:
        """The function of that name, or the variant that was selected in its place for such a step."""
        symbols = self._choice.selection.symbols_for(tokens)
        return self.load(symbols.get(name) or Symbol(self._choice.library.file, name))

    def load(self, symbol: Symbol) -> Any:
        return self.module(symbol.file).get_function(symbol.name, query_imports=True)

    def virtual_machine(
        self, pooled: bool, externals: Mapping[str, Any] | None = None, tokens: int | None = None
    ) -> VirtualMachine:
        """The VM looks each slot and external up among TVM's global functions, once, as it starts.

        So a variant costs nothing at a call, and models in one process can select differently.
        """
        variants, module = self._choice.library.variants, self.module()
        names = variants.slots if variants else ()
        slots = {SLOT_PREFIX + name: self.function(name, tokens) for name in names}
        slots |= externals or {}
        with _binding:
            for name, function in slots.items():
                tvm_ffi.register_global_func(name, function, override=True)
            try:
                return VirtualMachine(module, self.device, memory_cfg="pooled" if pooled else "naive")
            finally:
                for name in slots:
                    tvm_ffi.remove_global_func(name)
