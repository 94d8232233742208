"""What a bundle holds, and whether this process runs from one."""

import functools
from pathlib import Path

import msgspec

from tvm_stack.errors import BuildError

DESCRIPTION_FILE = "bundle.json"
CHECKSUMS_FILE = "SHA256SUMS"
LAUNCHER_FILE = "tvmstack"
ARTIFACT_FOLDER = "artifact"
ARTIFACTS_FOLDER = "artifacts"  # in its place, where there are several
PACKAGES_FOLDER = "lib"
LICENCES_FOLDER = "licenses"
FORMAT_NAME = "tvmstack-bundle"
CUDA_RUNTIME = "nvidia-cuda-runtime"  # the package


class Description(msgspec.Struct, frozen=True, kw_only=True):
    """bundle.json, which launcher.py reads too."""

    format: str
    tvmstack_version: str
    artifact: str | None  # the model's name, or the models'; None for a runtime alone
    python: str  # such as 3.11
    machine: str  # as `uname -m` prints it
    glibc: str  # the oldest that all its packages run on
    bytecode: bool
    digest: str  # a hash of the packages' files; it names the cache of a bundle without bytecode
    packages: dict[str, str]  # their versions
    programs: dict[str, str] = {}  # further launchers, and the module whose `main` each one calls
    artifacts: dict[str, str] = {}  # where there are several, each one's folder by its name, in their order

    @property
    def artifact_folders(self) -> dict[str, str]:
        return self.artifacts or ({} if self.artifact is None else {self.artifact: ARTIFACT_FOLDER})


def read_description(folder: Path) -> Description | None:
    """Returns None if the folder is no bundle."""
    try:
        found = msgspec.json.decode((folder / DESCRIPTION_FILE).read_bytes(), type=Description)
    except (OSError, ValueError, RecursionError):
        return None
    return found if found.format == FORMAT_NAME else None


@functools.cache
def running_bundle() -> tuple[Path, Description] | None:
    packages = Path(__file__).resolve().parents[2]
    found = read_description(packages.parent) if packages.name == PACKAGES_FOLDER else None
    return (packages.parent, found) if found else None


def refuse_in_bundle(work: str) -> None:
    if running_bundle():
        raise BuildError(
            f"{work} needs a full installation of tvmstack, and this is a bundle, which only runs artifacts. "
            "Do it where tvmstack is installed, and copy the result here."
        )
