"""The card under test: what it is, which libraries it runs, and how fast its memory is."""

import shutil
import statistics
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from benchmarks.gpu_kit.contents import READ_KERNEL, Carried, read_contents
from benchmarks.gpu_kit.outcomes import Figures, Skipped
from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.errors import DeviceError
from tvm_stack.measure.device import Device
from tvm_stack.profiling.ceilings import CeilingMeter
from tvm_stack.runtime.devices import Search, choose_device, obstacle
from tvm_stack.runtime.drivers import driver
from tvm_stack.runtime.program import Program

_SMI_FIELDS = "index,name,driver_version,power.limit,clocks.max.sm,clocks.max.memory,memory.used,compute_mode"
_BLOCK = 1_000_003  # random values, which repeat; zeros would draw less power than a model's weights


class Card:
    def __init__(self, cases: Path, device: str) -> None:
        self.contents, self._cases, self._asked = read_contents(cases), cases, device
        self._folder = cases / self.contents.formats[0]
        self._manifest = read_manifest(self._folder)
        try:
            self.choice = choose_device(self._manifest, device)
        except DeviceError as error:  # the remedy that follows is not a kit's
            raise Skipped(str(error).partition(" Add one with")[0]) from error
        self.device = Program(self._folder, self.choice).device
        self._modules: dict[str, Any] = {}

    def describe(self) -> Figures:
        choice, card = self.choice, self.choice.card
        assert card
        identity = driver(choice.kind).identity(choice.index)
        return {
            "name": identity,
            "device": f"{choice.kind}:{choice.index}",
            "emulated": card.software or "emulator" in identity,
            "free_bytes": choice.free_memory(),
            "largest_buffer": card.largest_buffer,
            "library": choice.library.target,
            "libraries": self.libraries(),
            "passed_over": choice.passed_over,
            "nvidia_smi": _nvidia_smi(),
        }

    def libraries(self) -> dict[str, str]:
        return library_obstacles(self._manifest, self._asked)

    def function(self, kernel: Carried) -> Any:
        if kernel.file not in self._modules:
            self._modules[kernel.file] = tvm.runtime.load_module(str(self._cases / kernel.file))
        return self._modules[kernel.file].get_function(kernel.symbol, query_imports=True)

    def bandwidth(self) -> Figures:
        """The better of two ways, so that no share of it is flattered. Both count bytes read and written."""
        choice, sizes = self.choice, self.contents.sizes
        assert choice.card
        kernel, device = (
            self.contents.suites[choice.library.target].kernels[READ_KERNEL],
            Device(choice.kind, self.device),
        )
        most = min(sizes.bandwidth_bytes, choice.free_memory() // 3, choice.card.largest_buffer or 2**62)
        rows = max(most // (4 * kernel.params[0].array_type().shape[1]), 1)
        block = np.random.default_rng(0).standard_normal(_BLOCK, np.float32)
        arrays = [np.resize(block, param.array_type(rows).shape) for param in kernel.params]
        timer = device.timer([[(self.function(kernel), device.copies(arrays, 1)[0])]])
        read = sum(array.nbytes for array in arrays) / statistics.median(timer() for _ in range(sizes.rounds))
        del timer  # the copy needs its memory
        meter = CeilingMeter(self._folder, choice, threads=1)
        meter.measure()
        copy = meter.ceilings.bytes_per_second or 0
        return {"bytes_per_second": max(read, copy), "read": read, "copy": copy}


def library_obstacles(manifest: Manifest, device: str) -> dict[str, str]:
    """Why each is not tested here, or "" if it is. Those that are come first, from the chosen one on."""
    chosen, *others = Search(manifest, device)
    place = chosen.kind, chosen.index
    reasons = {each.library.target: "" for each in (chosen, *others) if (each.kind, each.index) == place}
    for library in (library for library in manifest.libraries if library.target not in reasons):
        if (kind := library.requires.device) != chosen.kind:
            reason = f"The library is for {kind}, and this run is on {chosen.kind}:{chosen.index}."
        else:
            reason = obstacle(library, chosen.index) or f"--device {device} names another library."
        reasons[library.target] = reason
    return reasons


def _nvidia_smi() -> list[str]:
    """The driver's release, power limits and clocks, of every card."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", f"--query-gpu={_SMI_FIELDS}", "--format=csv"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=10)
    except (OSError, subprocess.TimeoutExpired) as error:
        return [str(error)]
    return (done.stdout + done.stderr).splitlines()
