"""Finding the conformance tests for GPUs, and compiling the kernels that they call."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from benchmarks.gpu_kit.conformance import ROOT, pytest_arguments
from benchmarks.gpu_kit.contents import SITE_VARIABLE, Suite
from benchmarks.gpu_kit.libraries import compile_kernels
from tvm_stack.errors import BuildError
from tvm_stack.profiles import CudaProfile, Profile

_SURVEY = "tests.conformance.survey"
_PYTEST = (
    "import sys; sys.modules['torch'] = None; import pytest; sys.exit(pytest.main())"  # TVM would load it
)


def build_suites(shipped: Sequence[Profile], selection: str, folder: Path) -> tuple[Suite, ...]:
    found, suites = _survey(selection), []
    profiles = {name: _like_shipped(needs["profile"], shipped) for name, needs in found.items()}
    for name, needs in found.items():
        profile = _with_chips(profiles[name], profiles.values(), shipped)
        kernels = compile_kernels(profile, needs["functions"], folder, name)
        suites.append(Suite(name, kernels, needs["answers"], tuple(needs["tests"])))
    return tuple(suites)


def _survey(selection: str) -> dict[str, dict[str, Any]]:
    with tempfile.NamedTemporaryFile() as file:
        command = [sys.executable, "-c", _PYTEST, *pytest_arguments(), "--assert=plain"]
        command += ["-k", selection, "-p", _SURVEY, f"--survey={file.name}"]
        environment = {**os.environ, SITE_VARIABLE: _SURVEY}
        done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=ROOT, env=environment)
        if done.returncode:
            raise BuildError(f"The survey of the conformance tests failed:\n{done.stdout}{done.stderr}")
        return pickle.load(file)


def _like_shipped(profile: Profile, shipped: Sequence[Profile]) -> Profile:
    """The tests build portable kernels for the emulator's chip, but they are shipped for an older one."""
    profile = replace(profile, schedule=shipped[0].schedule)  # its own went with the survey, which used it
    if not isinstance(profile, CudaProfile):
        return profile
    alike = [p.ptx for p in shipped if isinstance(p, CudaProfile) and p.matrix_unit == profile.matrix_unit]
    return replace(profile, ptx=min([profile.ptx, *alike]))


def _with_chips(profile: Profile, tested: Iterable[Profile], shipped: Sequence[Profile]) -> Profile:
    """A chip gets machine code of the newest profiles that it can run, and compiles the others' PTX."""
    if not isinstance(profile, CudaProfile):
        return profile
    chips = {chip for each in shipped if isinstance(each, CudaProfile) for chip in each.cubins}
    newer = [each.ptx for each in tested if isinstance(each, CudaProfile) and each.ptx > profile.ptx]
    own = (chip for chip in sorted(chips) if chip >= profile.ptx and all(chip < ptx for ptx in newer))
    return replace(profile, cubins=tuple(own))
