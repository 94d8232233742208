"""conda-forge's Vulkan tools, which `make test` installs by running this file, and the environment for them.

Debian 12's will not do: its glslang lacks cooperative matrices, and its lavapipe ends long loops silently.
Nothing here changes this process, as the loader reads its environment once: give `environment` to a child.
"""

import asyncio
import os
import platform
import sys
from pathlib import Path

PREFIX = Path(sys.prefix).resolve() / "vulkan"  # the packages record it
PACKAGES = (
    "glslang==16.6.0",
    "spirv-tools==2026.4",
    "mesa-lavapipe==26.2.3",
    "libvulkan-loader==1.4.341.0",
    "libvulkan-headers==1.4.341.0",
    "vulkan-validation-layers==1.4.341.0",
)
LOADER = PREFIX / "lib" / "libvulkan.so.1"
_STAMP = PREFIX / "installed"
_SIGNS = ("VUID-", "SYNC-HAZARD", "Validation Error", "Validation Warning")


def installed() -> bool:
    return _STAMP.is_file() and _STAMP.read_text().split() == list(PACKAGES)


def install() -> None:
    import rattler

    async def work():
        records = await rattler.solve(
            ["conda-forge"], PACKAGES, virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(records, PREFIX, show_progress=False)

    asyncio.run(work())
    _STAMP.write_text("\n".join(PACKAGES))


def _before(variable: str, folder: Path) -> dict[str, str]:
    return {variable: os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))}


def build_variables() -> dict[str, str]:
    """glslang, spirv-val and the headers. They show no device, so a test may set them in its own process."""
    assert installed(), "The Vulkan tools are missing: run `make vulkan-tools`."
    return _before("PATH", PREFIX / "bin") | {"VULKAN_SDK": str(PREFIX)}


def environment(validate: bool = True, optimize: bool = False) -> dict[str, str]:
    """The whole environment of a child that builds for Vulkan, and whose only device is lavapipe.

    Validation reopens the child's stderr, so make that a pipe. It also announces itself on stdout.
    Most shaders here run for less time than LLVM would take to `optimize` them.
    """
    variables = build_variables() | _before("LD_LIBRARY_PATH", PREFIX / "lib")
    variables |= {
        "VK_DRIVER_FILES": str(PREFIX / f"share/vulkan/icd.d/lvp_icd.{platform.machine()}.json"),
        "VK_LAYER_PATH": str(PREFIX / "share/vulkan/explicit_layer.d"),
        "VK_LOADER_LAYERS_DISABLE": "~implicit~",
        "GALLIVM_PERF": "" if optimize else "nopt",
    }
    if validate:
        variables |= {
            "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
            "VK_KHRONOS_VALIDATION_VALIDATE_SYNC": "true",
            "VK_KHRONOS_VALIDATION_REPORT_FLAGS": "error,warn",
            "VK_KHRONOS_VALIDATION_LOG_FILENAME": "/dev/stderr",
        }
    return os.environ | variables


def complaints(stderr: str) -> list[str]:
    """The validation layers' messages among what a child printed."""
    return [line for line in stderr.splitlines() if any(sign in line for sign in _SIGNS)]


if __name__ == "__main__" and not installed():
    install()
    os._exit(0)  # rattler's threads outlive its work, and at times crash the interpreter as it shuts down
