"""The emulated GPUs in processes that inherit nothing but their environment."""

import json
import subprocess
import sys

import pytest
from msgspec.structs import replace

from tests.emulator import builds
from tests.emulator.process import emulate, environment

_LOOK = """
import ctypes, json, sys
early = [name for name in ("tvm", "numpy", "tvm_stack") if name in sys.modules]
from tvm_stack.runtime.cuda import driver as cuda
from tvm_stack.runtime.rocm import driver as rocm
if cuda.device_count():
    threads = cuda._Driver().integer("cuDeviceGetAttribute", 1, 0)
else:
    threads = rocm._properties(0).maxThreadsPerBlock
print(json.dumps([early, (cuda if cuda.device_count() else rocm).identity(0), threads]))
"""
_THROUGH_A_CHILD = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]], check=True)"
on_both = pytest.mark.parametrize("kind", builds.PROFILES)


def look(**settings):
    return json.loads(subprocess.check_output([sys.executable, "-c", _THROUGH_A_CHILD, _LOOK], **settings))


@on_both
def test_a_grandchild_sees_the_profiles_gpu_and_imports_nothing_early(kind, tmp_path):
    profile = replace(builds.PROFILES[kind], max_threads_per_block=192)
    early, identity, threads = found = look(env=environment(profile), cwd=tmp_path)
    assert (early, threads) == ([], 192)
    assert identity.startswith({"cuda": "PTX emulator, sm_80", "rocm": "AMDGPU emulator (gfx1100)"}[kind])
    assert emulate(profile, look) == found


@on_both
def test_a_command_runs_its_kernels_there(kind):
    command = [sys.executable, "-m", "tvm_stack", "verify", builds.tiny(), "--self-test", "--json"]
    done = subprocess.run(
        [*command, "--device", kind],
        env=environment(builds.PROFILES[kind]),
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0 and f"on {kind}:0" in done.stderr, done.stderr
    assert json.loads(done.stdout)["agrees"]
