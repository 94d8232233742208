"""Vulkan kernels, on lavapipe under the validation layers."""

import tempfile
from pathlib import Path

from msgspec.structs import replace

from tests.gpu import harness
from tests.vulkan import building, lavapipe

_EAGER = harness.EAGER["ordinary"].schedule
PROFILES = {
    name: replace(building.profile(name), schedule=_EAGER)
    for name in ("vulkan-baseline", "vulkan-subgroup", "vulkan-dot", "vulkan-lavapipe")
}
PROFILES["vulkan-wide"] = replace(PROFILES["vulkan-subgroup"], description="On subgroups of 16")
COMPLETE = ["vulkan-baseline"]
WIDE_OFFSETS = False

backend = building.backend


def build(backend, function):
    folder = Path(tempfile.mkdtemp(dir=lavapipe.scratch()))
    with building.with_tools():
        library = harness.export_functions(backend, {"kernel": function}, folder)
    building.check_shaders(folder, backend.requirements)
    return library


def _call(profile, function, *arguments):
    width = 16 if profile == PROFILES["vulkan-wide"] else 8
    return lavapipe.on_lavapipe(function, backend(profile).runtime(), *arguments, width=width)


def run(profile, library, arguments, twice):
    return _call(profile, lavapipe.run_kernel, library, arguments)


def keep(profile, rows, first_row):
    assert first_row == 0
    return _call(profile, lavapipe.keep, rows)
