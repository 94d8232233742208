"""CUDA source to a fatbin, with the libraries and headers of NVIDIA's pip packages alone."""

import ctypes
import functools
import os
import platform
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tvm_stack.artifact.manifest import Requirements
from tvm_stack.artifact.profiles import CudaProfile, machine_of
from tvm_stack.backends import kernel_cache
from tvm_stack.errors import BuildError
from tvm_stack.runtime.cuda.driver import CUDA_MAJOR, nvidia_file
from tvm_stack.support.host import usable_cores

_HEADERS = {
    "include/cuda_fp16.h": "nvidia-cuda-runtime",
    "include/crt/host_defines.h": "nvidia-cuda-crt",
    "include/cccl/cuda/std/cstdint": "nvidia-cuda-cccl",
}
# Float arithmetic that states no rounding, which PTX lets an assembler fuse into one rounding or not.
_FUSIBLE = re.compile(rb"(?<![\w.])(add|sub|mul)(?=(?:\.ftz)?(?:\.sat)?\.b?f(?:16|32|64))")


@dataclass(frozen=True)
class DeviceCode:
    fatbin: bytes
    ptx: str
    logs: dict[int, str]  # by compute capability: ptxas' count of registers, spills and shared memory
    chip_ptx: dict[int, str]  # what each cubin was assembled from


def cuda_requirements(profile: CudaProfile, version: int) -> Requirements:
    """What a library needs that was built by that version of NVRTC."""
    needs = Requirements("cuda", platform.system(), machine_of(profile), cuda_version=version)
    if profile.matrix_unit == "wgmma":  # no later chip can compile its PTX
        return replace(needs, cubins=(profile.ptx,), chip=f"sm_{profile.ptx}a")
    return replace(needs, cubins=tuple(sorted(set(profile.cubins))), ptx=profile.ptx)


class Toolchain:
    def __init__(self) -> None:
        # NVRTC opens its builtins by name, and finds them only if they are loaded already.
        _library(f"libnvrtc-builtins.so.{CUDA_MAJOR}.*", "nvidia-cuda-nvrtc")
        self._nvrtc = _library(f"libnvrtc.so.{CUDA_MAJOR}", "nvidia-cuda-nvrtc")
        self._fatbin = _library(f"libnvfatbin.so.{CUDA_MAJOR}", "nvidia-nvfatbin")
        self._nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
        self._fatbin.nvFatbinGetErrorString.restype = ctypes.c_char_p
        roots = [_find(name, package).parents[name.count("/") - 1] for name, package in _HEADERS.items()]
        self._includes = list(dict.fromkeys([*roots, roots[-1] / "cccl"]))

    @functools.cached_property
    def _identity(self) -> str:
        """The compiler's and the headers' files. NVRTC's own version leaves out the patch release."""
        files = [str(path) for path in Path(self._nvrtc._name).parent.glob("libnvrtc*")]
        for root in self._includes:
            files += [f"{folder}/{name}" for folder, _, names in os.walk(root) for name in names]
        stats = ((path, path.stat()) for path in map(Path, sorted(set(files))) if path.exists())
        return repr([self.version, *((str(path), stat.st_size, stat.st_mtime_ns) for path, stat in stats)])

    @property
    def version(self) -> int:
        """NVRTC's version, as 1000 * major + 10 * minor."""
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        return 1000 * major.value + 10 * minor.value

    @property
    def architectures(self) -> list[int]:
        count = ctypes.c_int()
        self._call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
        found = (ctypes.c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", found)
        return list(found)

    def compile(self, source: str, cubins: Sequence[int], ptx: int, suffix: str = "") -> DeviceCode:
        """With the suffix "a", the code may use a chip's own instructions, and runs on no other."""
        # A cubin's compilation gives that chip's PTX too.
        names = {ptx: f"compute_{ptx}{suffix}"} | {chip: f"sm_{chip}{suffix}" for chip in cubins}
        with ThreadPoolExecutor(usable_cores()) as pool:
            results = dict(
                zip(names, pool.map(functools.partial(self._compile, source), names.values()), strict=True)
            )
        # A driver that compiles the PTX gets none of our options, so the text itself must forbid fusing.
        text = _FUSIBLE.sub(rb"\1.rn", results[ptx]["PTX"])
        return DeviceCode(
            self._bundle(
                {f"{chip}{suffix}": results[chip]["CUBIN"] for chip in cubins}, f"{ptx}{suffix}", text
            ),
            _decode(text),
            {chip: _decode(results[chip]["ProgramLog"]) for chip in cubins},
            {chip: _decode(results[chip]["PTX"]) for chip in cubins},
        )

    def _compile(self, source: str, architecture: str) -> dict[str, bytes]:
        # No fast math: RoPE needs the sine of angles up to a million. NVRTC's cache would go through
        # the driver where there is one, and a hit in it has no log.
        options = [f"-arch={architecture}", "-default-device", "--no-cache", "--ptxas-options=-v"]
        # NVRTC still fuses products into sums, as the PTX shows. ptxas may fuse no more, or two kernels with
        # the same arithmetic in their PTX could differ in their last bits.
        options.append("--ptxas-options=--fmad=false")
        options += [f"-I{folder}" for folder in self._includes]
        return kernel_cache.cached(
            [self._identity, *options, source], lambda: self._run(source, architecture, options)
        )

    def _run(self, source: str, architecture: str, options: Sequence[str]) -> dict[str, bytes]:
        program = ctypes.c_void_p()
        self._call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None)
        try:
            if self._nvrtc.nvrtcCompileProgram(program, len(options), _strings(options)):
                log = _decode(self._fetch(program, "ProgramLog")).splitlines()
                errors = [line for line in log if "error" in line] or log
                raise BuildError(
                    f"NVRTC could not compile the kernels for {architecture}: {' '.join(errors[:3])} "
                    "Check that the nvidia-cuda packages are of one release; `--dump DIR` keeps the source."
                )
            return {part: self._fetch(program, part) for part in ("CUBIN", "PTX", "ProgramLog")}
        finally:
            self._call("nvrtcDestroyProgram", ctypes.byref(program))

    def _fetch(self, program: ctypes.c_void_p, part: str) -> bytes:
        return self._read(program, f"nvrtcGet{part}Size", f"nvrtcGet{part}")

    def _bundle(self, cubins: dict[str, bytes], ptx: str, text: bytes) -> bytes:
        handle = ctypes.c_void_p()
        self._call("nvFatbinCreate", ctypes.byref(handle), _strings(["-compress=false"]), ctypes.c_size_t(1))
        try:
            for chip, code in cubins.items():
                self._call(
                    "nvFatbinAddCubin", handle, code, ctypes.c_size_t(len(code)), chip.encode(), b"kernels"
                )
            self._call(
                "nvFatbinAddPTX", handle, text, ctypes.c_size_t(len(text)), ptx.encode(), b"kernels", b""
            )
            return self._read(handle, "nvFatbinSize", "nvFatbinGet")
        finally:
            self._call("nvFatbinDestroy", ctypes.byref(handle))

    def _read(self, handle: ctypes.c_void_p, size_function: str, function: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(size_function, handle, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        if size.value:
            self._call(function, handle, buffer)
        return buffer.raw

    def _call(self, name: str, *args: Any) -> None:
        library, prefix = (self._nvrtc, "nvrtc") if name.startswith("nvrtc") else (self._fatbin, "nvFatbin")
        if status := library[name](*args):
            reason = getattr(library, prefix + "GetErrorString")(status).decode()
            raise BuildError(
                f"NVIDIA's {name} failed: {reason}. Check that the nvidia packages are of one CUDA release."
            )


def _find(pattern: str, package: str) -> Path:
    if path := nvidia_file(pattern):
        return path
    raise BuildError(
        f"Building for CUDA needs {Path(pattern).name} from the package {package}, which is not installed. "
        f"Run `pip install '{package}=={CUDA_MAJOR}.0.*'`."
    )


def _library(name: str, package: str) -> ctypes.CDLL:
    path = _find(f"lib/{name}", package)
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(f"Cannot load {path.name}: {error}. Reinstall the package {package}.") from error


def _strings(items: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(items))(*(item.encode() for item in items))


def _decode(text: bytes) -> str:
    return text.rstrip(b"\0").decode(errors="replace")
