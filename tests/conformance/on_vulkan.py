"""Vulkan kernels, on lavapipe under the validation layers."""

import re
import tempfile
from pathlib import Path

from msgspec.structs import replace

from tests.backends.cuda import harness
from tests.backends.vulkan import building, lavapipe


def _eager(name, **values):
    """With a schedule that splits keys even in short sequences."""
    profile = building.profile(name)
    text = harness.FOLDING + Path(profile.schedule).read_text()
    for key, value in {"least_bytes": 1, **values}.items():
        text, found = re.subn(rf"(?m)^{key} = \d+", f"{key} = {value}", text)
        assert found == 1
    path = lavapipe.scratch() / f"{name}.toml"
    path.write_text(text)
    return replace(profile, schedule=str(path))


PROFILES = {name: _eager(name) for name in ("vulkan-baseline", "vulkan-subgroup", "vulkan-dot")}
PROFILES["vulkan-lavapipe"] = _eager("vulkan-lavapipe", max_tokens=2)  # where the tests expect matrices
COMPLETE = ["vulkan-baseline", "vulkan-dot"]
WIDE_OFFSETS = False

backend = building.backend


def build(backend, function):
    folder = Path(tempfile.mkdtemp(dir=lavapipe.scratch()))
    with building.with_tools():
        library = harness.export_functions(backend, {"kernel": function}, folder)
    building.check_shaders(folder, backend.requirements)
    return library


def _call(profile, function, *arguments):
    # But for q4 and q8 matmuls, vulkan-dot runs the same shaders at a width of 8.
    width = 16 if profile.name == "vulkan-subgroup" else 8
    return lavapipe.on_lavapipe(function, backend(profile).runtime(), *arguments, width=width)


def run(profile, library, arguments, twice):
    return _call(profile, lavapipe.run_kernel, library, arguments)


def keep(profile, rows, first_row):
    assert first_row == 0
    return _call(profile, lavapipe.keep, rows)
