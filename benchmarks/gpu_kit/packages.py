"""The Python packages that a kit carries, at the versions installed here, with their licences."""

from pathlib import Path

from tvm_stack.artifact.scratch import scratch_folder
from tvm_stack.bundling.layout import CUDA_RUNTIME
from tvm_stack.bundling.packages import find_packages
from tvm_stack.bundling.platforms import choose_platform
from tvm_stack.bundling.pruning import copy_package

_ROOTS = ("apache-tvm", "apache-tvm-ffi", "ml-dtypes", "msgspec", "pytest", "safetensors")


def carry_packages(folder: Path, python: str, cuda: bool = True) -> dict[str, str]:
    """Copies them into `folder`, for a Python such as 3.12. Returns their versions.

    NumPy would not fit, so a kit uses the machine's.
    """
    roots = [*_ROOTS, *[CUDA_RUNTIME] * cuda]
    with scratch_folder() as downloads:
        found = find_packages(roots, choose_platform(python=python), downloads, without=["numpy"])
        for package in found.values():
            copy_package(package, folder)
        return {name: package.version for name, package in found.items()}
