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

from benchmarks.gpu_kit.conformance import ROOT, pytest_arguments
from benchmarks.gpu_kit.contents import PROFILES_VARIABLE, SITE_VARIABLE, Suite
from benchmarks.gpu_kit.libraries import compile_kernels
from tvm_stack.errors import BuildError
from tvm_stack.profiles import Profile
from tvm_stack.runtime.host import usable_cores

_SURVEY = "tests.conformance.survey"
_PYTEST = (
    "import sys; sys.modules['torch'] = None; import pytest; sys.exit(pytest.main())"  # TVM would load it
)


def build_suites(shipped: Sequence[Profile], selection: str, folder: Path) -> tuple[Suite, ...]:
    found = _survey(shipped, selection)

    def build(profile: Profile) -> Suite:
        needs = found.pop(profile.name)
        kernels = compile_kernels(profile, needs["functions"], folder, profile.name)
        return Suite(profile.name, kernels, needs["answers"], tuple(needs["tests"]))

    with ThreadPoolExecutor(usable_cores()) as pool:
        return tuple(pool.map(build, shipped))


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
