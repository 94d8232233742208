"""Folders that the processes of a test run make once, and share."""

import fcntl
import functools
import os
import shutil
import tempfile
from pathlib import Path

RUN_VARIABLE = "TVMSTACK_TEST_RUN"  # the run's folder; conftest.py sets it


def made_once(name, make):
    """A folder that `make(folder)` has filled, in this process or in another."""
    folder = Path(os.environ.get(RUN_VARIABLE) or _own().name, name)
    done = folder.with_name(f"{name}.done")
    with folder.with_name(f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            shutil.rmtree(folder, ignore_errors=True)  # what a failure left
            folder.mkdir()
            make(folder)
            done.touch()
    return folder


def unmet_devices(folder):
    """Variables that give a process its own records of first loads, and the run's compiled code."""
    shared = Path(os.environ["XDG_CACHE_HOME"])
    for name in ("tvmstack/kernels", "tvmstack/vulkan", "mesa_shader_cache"):
        (shared / name).mkdir(parents=True, exist_ok=True)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(shared / name)
    return {"XDG_CACHE_HOME": str(folder)}


@functools.cache
def _own():
    return tempfile.TemporaryDirectory(prefix="tvmstack-tests-")
