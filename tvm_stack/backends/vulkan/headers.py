"""Finding the Vulkan headers, which only compiling the runtime needs."""

import os
import re
import subprocess
from pathlib import Path

from tvm_stack.backends.link import find_compiler
from tvm_stack.errors import BuildError

_OLDEST_HEADERS = (1, 3)


def require_headers(machine: str = "") -> list[Path]:
    """The folders to add to the compiler's own. It is quick: call it before any long work."""
    includes = [Path(sdk, "include")] if (sdk := os.environ.get("VULKAN_SDK")) else []
    done = subprocess.run(
        [find_compiler(machine), *(f"-I{path}" for path in includes), "-E", "-dM", "-x", "c++", "-"],
        input="#include <vulkan/vulkan_core.h>\n",
        capture_output=True,
        text=True,
        check=False,
    )
    versions = re.findall(r"#define VK_VERSION_(\d+)_(\d+) ", done.stdout)
    newest = max((tuple(map(int, version)) for version in versions), default=())
    if newest < _OLDEST_HEADERS:
        found = f"those here are for {newest[0]}.{newest[1]}" if newest else "there are none here"
        raise BuildError(
            f"Building for Vulkan needs the headers of Vulkan 1.3 or later, and {found}. Install them "
            "(Debian and Ubuntu: `apt-get install libvulkan-dev`; Fedora: `dnf install vulkan-headers`), "
            "or set VULKAN_SDK to a folder that has include/vulkan."
        )
    return includes
