"""Finding the conformance tests of each shipped profile, and compiling the kernels that they call."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
from tvm import tirx

from benchmarks.gpu_kit.conformance import ROOT, pytest_arguments
from benchmarks.gpu_kit.contents import PROFILES_VARIABLE, READ_KERNEL, SITE_VARIABLE, Carried, Suite
from tvm_stack.artifact.profiles import Profile
from tvm_stack.autotune.schedule_records import as_tables
from tvm_stack.compiler.functions import compile_functions, signature
from tvm_stack.compiler.library import make_backend
from tvm_stack.errors import BuildError
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder
from tvm_stack.kernels.gpu.schedule import Gpu
from tvm_stack.kernels.gpu.templates import GpuTemplates
from tvm_stack.support.host import usable_cores

_SURVEY = "tests.conformance.survey"
_PYTEST = (
    "import sys; sys.modules['torch'] = None; import pytest; sys.exit(pytest.main())"  # TVM would load it
)
_PER_FILE = 12  # kernels; a driver that compiles PTX takes a whole file at once, within one test's time
_READS, _READS_IN_FLIGHT = 32, 8  # vectors, of each thread


def build_suites(shipped: Sequence[Profile], selection: str, folder: Path) -> dict[str, Suite]:
    found, suites = _survey(shipped, selection), {}
    with ThreadPoolExecutor(usable_cores()) as pool:
        jobs = []
        for profile in shipped:
            needs, backend, kernels = found[profile.name], make_backend(profile), {}
            assert isinstance(backend.templates, GpuTemplates)
            gpu = backend.templates.gpu
            pairs = [(READ_KERNEL, _read_kernel(gpu)), *needs["functions"].items()]
            for start in range(0, len(pairs), _PER_FILE):
                file, functions = f"{profile.name}-{start // _PER_FILE}.so", {}
                for index, (key, function) in enumerate(pairs[start : start + _PER_FILE]):
                    functions[f"kernel{index}"] = function
                    kernels[key] = Carried(file, f"kernel{index}", signature(function))
                jobs.append(pool.submit(compile_functions, backend, functions, folder / file))
            suites[profile.name] = Suite(
                kernels, needs["answers"], tuple(needs["tests"]), as_tables(gpu.schedule)
            )
        for job in jobs:
            job.result()
    return suites


def _survey(profiles: Sequence[Profile], selection: str) -> dict[str, dict[str, Any]]:
    with tempfile.NamedTemporaryFile() as file:
        command = [sys.executable, "-c", _PYTEST, *pytest_arguments(), "--assert=plain"]
        command += ["-k", selection, "-p", _SURVEY, f"--survey={file.name}"]
        listed = msgspec.json.encode(profiles).decode()
        environment = {**os.environ, SITE_VARIABLE: _SURVEY, PROFILES_VARIABLE: listed}
        done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=ROOT, env=environment)
        if done.returncode:
            raise BuildError(f"The survey of the conformance tests failed:\n{done.stdout}{done.stderr}")
        return pickle.load(file)


def _read_kernel(gpu: Gpu) -> tirx.PrimFunc:
    """(x [n, width], out [n, threads]): only reads memory and sums it, as fast as the card can."""
    b, threads = GpuBuilder(gpu), gpu.threads(256)
    n = b.dim("n")
    x, out = b.param("x", (n, threads * _READS * QUAD)), b.param("out", (n, threads))
    for (row,) in b.launch([n.astype("int32")], threads):
        total = b.register(tirx.const(0, "float32"))
        for vector in b.strided(threads * _READS, b.thread, threads, _READS_IN_FLIGHT):
            values = b.load(x, row, vector, QUAD)
            total.value = total.value + ((values[0] + values[1]) + (values[2] + values[3]))
        out[row, b.thread] = total.value
    return b.finish()
