"""The emulated GPU lives in a process of its own, so that no other test finds a driver."""

import atexit
import functools
import multiprocessing
import os
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from tests.quick_loads import skip_first_loads
from tools.emulator import device, hip, inherited
from tools.emulator.toolchain import HIP, build_hip, build_stand_ins
from tvm_stack.artifact.profiles import RocmProfile
from tvm_stack.backends.rocm.runtime import runtime_library


@functools.cache
def scratch():
    """Holds the stand-ins, and whatever else lasts as long as the test run."""
    folder = Path(tempfile.mkdtemp(prefix="emulator-"))
    atexit.register(shutil.rmtree, folder)
    build_stand_ins(folder)
    return folder


@functools.cache
def rocm_path():
    """A ROCm installation whose HIP is the stand-in."""
    build_hip(scratch())
    return (scratch() / HIP).parents[1]


@functools.cache
def _worker(amd):
    start = (
        (hip.install, (scratch(), rocm_path(), runtime_library())) if amd else (device.install, (scratch(),))
    )
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), *start)
    pool.submit(skip_first_loads)
    return pool


def environment(profile) -> dict[str, str]:
    """This process's, with what makes any Python under it, and its children, see the profile's GPU.

    It holds for as long as this process lives. ROCm libraries need `hip.register_dump`, as ever.
    """
    return os.environ | _variables(profile)


def _variables(profile):
    here = Path(inherited.__file__).parent
    if isinstance(profile, RocmProfile):
        rocm_path()
    path = [str(here / "startup"), str(here.parents[1]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    limits = f"{profile.max_threads_per_block} {profile.shared_memory_bytes}"
    return {
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, path))),
        inherited.VARIABLE: f"{limits} {_chip(profile)} {scratch()}",
    }


def _chip(profile):
    if isinstance(profile, RocmProfile):
        return profile.chip
    return "sm_90" if profile.matrix_unit == "wgmma" else "sm_80"


def emulate(profile, function, *arguments):
    """Calls a module-level function in a process whose GPU is emulated, as the profile describes it."""
    limits = profile.max_threads_per_block, profile.shared_memory_bytes
    try:
        call = limits, _chip(profile), _variables(profile), function, arguments
        return _worker(isinstance(profile, RocmProfile)).submit(device.call, *call).result()
    except BrokenProcessPool:
        _worker.cache_clear()  # so that a crash fails only its own test
        raise
