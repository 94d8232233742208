"""Finding packages and their dependencies for a platform: as installed here, or else fetched by pip."""

import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.bundling.platforms import Platform
from tvm_stack.errors import BuildError

# What the run side imports. tests/bundling/test_imports.py holds this list to the source.
RUN_SIDE = (
    "apache-tvm",
    "apache-tvm-ffi",
    "click",
    "cryptography",
    "h11",
    "jinja2",
    "llguidance",
    "markdown-it-py",
    "ml-dtypes",
    "msgspec",
    "numpy",
    "prometheus-client",
    "prompt-toolkit",
    "pyyaml",
    "safetensors",
    "starlette",
    "tokenizers",
    "uvicorn",
)
# What it imports only to decode pictures, or sound and the forms that bring it.
PICTURES, SOUND = ("pillow",), ("av", "python-multipart")
UNUSED = (
    "huggingface-hub",
    "pycparser",
)  # tokenizers needs one only to download, and cffi the other to build


def decoders_for(manifest: Manifest) -> list[str]:
    """The packages beyond RUN_SIDE that a model needs."""
    pictures = "image" in manifest.towers if manifest.generates else bool(manifest.tensors.classifier)
    return [*PICTURES * pictures, *SOUND * ("audio" in manifest.towers)]


def find_packages(roots: Iterable[str], platform: Platform, downloads: Path) -> dict[str, Distribution]:
    """Finds packages at the versions installed here. Those that pip fetched lie under `downloads`."""
    found: dict[str, Distribution] = {}
    wanted = {name: Requirement(name) for name in roots}
    while wanted:
        missing = {}
        while wanted:
            name, requirement = wanted.popitem()
            here = next(iter(importlib.metadata.distributions(name=name)), None)
            if here and _suits(here, platform):
                found[name] = here
            else:
                missing[name] = f"{name}=={here.version}" if here else f"{name}{requirement.specifier}"
            wanted |= _dependencies(here, platform, {*found, *missing, *UNUSED}) if here else {}
        found |= (fetched := _fetch(missing, platform, downloads))
        for package in fetched.values():
            wanted |= _dependencies(package, platform, {*found, *UNUSED})
    return dict(sorted(found.items()))


def glibc_needed(package: Distribution, platform: Platform) -> int | None:
    return platform.glibc_needed(package.read_text("WHEEL") or "")


def _suits(package: Distribution, platform: Platform) -> bool:
    pythons = SpecifierSet(",".join(package.metadata.get_all("Requires-Python") or ()))
    return (
        glibc_needed(package, platform) is not None
        and f"{platform.python}.99" in pythons
        and package.read_text("RECORD") is not None  # a system's package manager leaves none
    )


def _dependencies(package: Distribution, platform: Platform, known: set[str]) -> dict[str, Requirement]:
    return {
        name: requirement
        for requirement in map(Requirement, package.requires or ())
        if (name := canonicalize_name(requirement.name)) not in known
        and (not requirement.marker or requirement.marker.evaluate(platform.markers))
    }


def _fetch(requirements: dict[str, str], platform: Platform, downloads: Path) -> dict[str, Distribution]:
    if not requirements:
        return {}
    if importlib.util.find_spec("pip") is None:
        raise BuildError(
            f"Fetching {', '.join(sorted(requirements))} for {platform} needs pip, which this Python lacks. "
            f"Run `{sys.executable} -m ensurepip`."
        )
    folder = tempfile.mkdtemp(dir=downloads)
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--no-user"]
    command += ["--disable-pip-version-check", "--only-binary=:all:"]
    command += ["--implementation=cp", f"--python-version={platform.python}", "--target", folder]
    command += [f"--platform={tag}" for tag in platform.wheel_platforms]
    command += sorted(requirements.values())
    environment = os.environ | {"TMPDIR": str(downloads)}  # so that a kill leaves nothing elsewhere
    done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    if done.returncode:
        reason = (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1]
        raise BuildError(
            f"pip could not fetch the packages for {platform} ({reason.removeprefix('ERROR: ')}). "
            "Choose a --python and --platform that have wheels, or with no network, "
            "set PIP_NO_INDEX=1 and PIP_FIND_LINKS to a folder of them."
        )
    fetched = {str(canonicalize_name(p.name)): p for p in importlib.metadata.distributions(path=[folder])}
    for name in requirements:
        if not _suits(fetched[name], platform):
            raise BuildError(
                f"{name} {fetched[name].version}, the version in use here, does not run with {platform}. "
                f"Install tvmstack under Python {platform.python}, and make the bundle there."
            )
    return {name: fetched[name] for name in requirements}
