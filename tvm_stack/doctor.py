"""What this machine can build and run. Each check calls what building or loading calls, for its message."""

import importlib.util
import os
import platform
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path

import msgspec

from tvm_stack import machine
from tvm_stack.artifact.keys import trusted_keys
from tvm_stack.artifact.manifest import Library, Manifest
from tvm_stack.artifact.reader import open_artifact
from tvm_stack.backends.link import find_compiler, link
from tvm_stack.bundling.checksums import check_runtime
from tvm_stack.bundling.layout import CUDA_RUNTIME, Description, running_bundle
from tvm_stack.errors import BuildError, DeviceError, TvmStackError
from tvm_stack.readiness import check_library
from tvm_stack.runtime.cuda import driver as cuda
from tvm_stack.runtime.drivers import GPU_KINDS, driver
from tvm_stack.runtime.memory import format_bytes
from tvm_stack.support import host
from tvm_stack.support.tvm_import import import_tvm

_TOOLS = {"cuda": "CUDA compiler", "rocm": "ROCm linker", "vulkan": "Vulkan tools"}


class Check(msgspec.Struct, frozen=True):
    name: str
    ok: bool
    detail: str  # what was found; on failure, also what was needed and the remedy


class Report(msgspec.Struct, frozen=True):
    builds: list[str]  # kinds of device
    runs: list[str]
    artifact_runs: list[str] | None  # as "TARGET" or "TARGET:INDEX", which --device takes
    checks: list[Check]


def examine(artifact: Path | None) -> Report:
    if bundle := running_bundle():
        basics, tools = [_check("bundle", partial(_bundle, *bundle))], {}
    else:
        basics = [_check("C++ compiler", _linker), _check("build packages", _build_packages)]
        tools = {kind: _check(name, partial(machine.tools, kind)) for kind, name in _TOOLS.items()}
    tvm, cpu = _check("TVM", _tvm), _check("cpu", _cpu)
    cudart, nvidia = _check("CUDA runtime", _cudart), _check("NVIDIA driver", _driver)
    gpus = {
        kind: [_check(f"{kind}:{index}", partial(_gpu, kind, index)) for index in _indices(kind)]
        for kind in GPU_KINDS
        if kind != "cuda" or nvidia.ok
    }
    checks = [*basics, *tools.values(), tvm, cpu, cudart, nvidia, *chain(*gpus.values())]

    builds_cpu = not bundle and all(check.ok for check in basics) and tvm.ok
    builds = {"cpu": builds_cpu, **{kind: builds_cpu and check.ok for kind, check in tools.items()}}
    runs = {"cpu": tvm.ok and cpu.ok, **{kind: any(gpu.ok for gpu in found) for kind, found in gpus.items()}}
    usable = None
    if artifact is not None:
        files, libraries = _artifact(artifact)
        checks += [files, *libraries]
        usable = [check.name.removeprefix("artifact on ") for check in libraries if check.ok]
    return Report(
        [kind for kind in builds if builds[kind]], [kind for kind in runs if runs[kind]], usable, checks
    )


def _check(name: str, probe: Callable[[], str]) -> Check:
    try:
        return Check(name, True, probe())
    except Exception as error:
        return _failure(name, error)


def _failure(name: str, error: Exception) -> Check:
    """A broken installation can raise anything, and this is the command that must still answer."""
    known = isinstance(error, TvmStackError)
    return Check(name, False, str(error) if known else f"{type(error).__name__}: {error}")


def _bundle(folder: Path, about: Description) -> str:
    check_runtime(folder)
    return f"tvmstack {about.tvmstack_version} for Python {about.python} on {about.machine}, all files intact"


def _cudart() -> str:
    if (bundle := running_bundle()) and CUDA_RUNTIME not in bundle[1].packages:
        raise DeviceError("This bundle has none, as its artifact has no library for CUDA.")
    return cuda.load_cudart()


def _linker() -> str:
    compiler = find_compiler()
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.cc")
        source.write_text("int probe() { return 0; }\n")
        link(str(source.with_suffix(".so")), [str(source)])
    return compiler


def _build_packages() -> str:
    names = ["torch", "transformers"]
    if missing := [name for name in names if importlib.util.find_spec(name) is None]:
        raise BuildError(
            f"Building needs {' and '.join(missing)}, which this Python lacks. "
            f"Run `pip install {' '.join(missing)}`."
        )
    return ", ".join(names)


def _tvm() -> str:
    if "tvm" not in sys.modules:
        os.environ.setdefault("TVM_USE_RUNTIME_LIB", "1")  # as `run` and `serve` load it
    try:
        import_tvm()
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(f"TVM does not load ({error}). Reinstall tvmstack, which pins it.") from error
    return sys.modules["tvm"].__version__


def _cpu() -> str:
    return (
        f"{platform.machine()}, {host.usable_cores()} usable cores, {format_bytes(host.free_memory())} free"
    )


def _driver() -> str:
    version = cuda.driver_version()
    if problem := cuda.driver_obstacle(version, cuda.CUDA_MAJOR * 1000):
        raise DeviceError(problem)
    return f"supports CUDA {cuda.release(version)}"


def _indices(kind: str) -> range:
    """Lists the devices of a kind. With none it lists the first all the same, whose check says why."""
    return range(max(driver(kind).device_count(), 1) if kind in GPU_KINDS else 1)


def _gpu(kind: str, index: int) -> str:
    """Against every shipped profile that a build with no --target would consider."""
    problems = {profile.name: machine.obstacle(profile, index) for profile in machine.gpu_profiles(kind)}
    if all(problems.values()):
        raise DeviceError(list(problems.values())[-1])  # a family lists its least demanding member last
    _tvm()
    if kind == "cuda":
        _cudart()
        cuda.load_runtime()
    card, free = driver(kind).card(index), format_bytes(driver(kind).free_memory(index))
    best = next(name for name, problem in problems.items() if not problem)
    return f"{card.name}, {free} free; takes {best}" + (", but in software" if card.software else "")


def _artifact(folder: Path) -> tuple[Check, list[Check]]:
    try:
        manifest = open_artifact(folder.expanduser(), trusted_keys())
    except Exception as error:
        return _failure("artifact", error), []
    libraries = []
    for library in manifest.libraries:
        on_cpu = library.requires.device == "cpu"
        for index in _indices(library.requires.device):
            device = library.target if on_cpu else f"{library.target}:{index}"
            libraries.append(_check(f"artifact on {device}", partial(_library, manifest, library, index)))
    return Check("artifact", True, f"{manifest.name} at {manifest.quant}, all files intact"), libraries


def _library(manifest: Manifest, library: Library, index: int) -> str:
    """The steps of loading, up to the artifact's own code."""
    fit = check_library(manifest, library, index)
    _tvm()
    if library.requires.device == "cuda":
        cuda.load_runtime()
    return fit
