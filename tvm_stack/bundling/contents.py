"""Filling a folder with a bundle."""

import hashlib
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from tvm_stack.bundling import layout
from tvm_stack.bundling.bytecode import compile_modules
from tvm_stack.bundling.checksums import format_checksums, hash_files
from tvm_stack.bundling.packages import find_packages, glibc_needed
from tvm_stack.bundling.platforms import Platform
from tvm_stack.bundling.pruning import copy_file, copy_package, own_licence
from tvm_stack.bundling.run_side import run_side_files
from tvm_stack.support.progress import Progress
from tvm_stack.version import __version__

# To a shell this is a script, and to Python a string. So no Python starts with the machine's own settings.
_HEADER = '''#!/bin/sh
"""":
for python in ${TVMSTACK_PYTHON:+"$TVMSTACK_PYTHON"} python3 pythonVERSION; do
    command -v "$python" >/dev/null && exec "$python" -I -S -- "$0" "$@"
    [ -z "$TVMSTACK_PYTHON" ] || break
done
echo "Error: This bundle needs Python VERSION, and found no ${TVMSTACK_PYTHON:-python3}." \\
    "Install it, or name it in TVMSTACK_PYTHON." >&2
exit 1
"""
'''


def write_runtime(
    folder: Path,
    roots: Sequence[str],
    platform: Platform,
    artifact: str | None,
    progress: Progress,
    sources: Mapping[Path, Path] | None = None,
    programs: Mapping[str, str] | None = None,
    artifacts: Mapping[str, str] | None = None,
) -> None:
    """Writes all but the artifact, which is in place by now if there is one.

    `sources` are further files by their places among the packages, and are not compiled.
    `programs` and `artifacts` are as in the description.
    """
    packages, licences = folder / layout.PACKAGES_FOLDER, folder / layout.LICENCES_FOLDER
    with (
        progress.stage(f"Collecting the packages for {platform}"),
        tempfile.TemporaryDirectory(dir=folder) as downloads,
    ):
        found = find_packages(roots, platform, Path(downloads))
        versions = {name: package.version for name, package in found.items()}
        glibc = max(glibc_needed(package, platform) or 0 for package in found.values())
        for name, package in found.items():
            for path in copy_package(package, packages):
                top, *rest = path.relative_to(packages).parts
                inside = rest[rest[0] == "licenses" :] if top.endswith(".dist-info") else [top, *rest]
                copy_file(path, licences.joinpath(name, *inside))
        for place, source in run_side_files().items():
            copy_file(source, packages / place)
        copy_file(own_licence(), licences / "tvmstack" / "LICENSE")
    digest = hashlib.sha256(format_checksums(hash_files(packages))).hexdigest()[:16]
    with progress.stage("Compiling bytecode"):
        compiled = compile_modules(packages, platform.python)
    if not compiled:
        warnings.warn(
            f"There is no python{platform.python} on the PATH, so the bundle has no bytecode. "
            "Its first start will be slow, and will keep bytecode in the user's cache folder.",
            stacklevel=2,
        )
    for place, source in (sources or {}).items():
        copy_file(source, packages / place)
    for name in (layout.LAUNCHER_FILE, *(programs or {})):
        _write_launcher(folder / name, platform.python)
    description = layout.Description(
        format=layout.FORMAT_NAME,
        tvmstack_version=__version__,
        artifact=artifact,
        python=platform.python,
        machine=platform.machine,
        glibc=f"2.{glibc}",
        bytecode=compiled,
        digest=digest,
        packages=versions,
        programs=dict(programs or {}),
        artifacts=dict(artifacts or {}),
    )
    (folder / layout.DESCRIPTION_FILE).write_bytes(
        msgspec.json.format(msgspec.json.encode(description)) + b"\n"
    )
    (folder / layout.CHECKSUMS_FILE).write_bytes(format_checksums(hash_files(folder)))


def _write_launcher(path: Path, python: str) -> None:
    source = Path(__file__).with_name("launcher.py").read_text("utf-8")
    path.write_text(_HEADER.replace("VERSION", python) + source, "utf-8")
    mode = path.stat().st_mode
    path.chmod(mode | (mode & 0o444) >> 2)  # whoever may read it may run it
