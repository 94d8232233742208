"""SHA256SUMS, as `sha256sum -c` reads it. It also says which files in a bundle are the bundle's own."""

import re
from collections.abc import Mapping
from pathlib import Path

from tvm_stack.artifact.files import file_record
from tvm_stack.bundling.layout import ARTIFACT_FOLDER, CHECKSUMS_FILE
from tvm_stack.errors import ArtifactError


def hash_files(folder: Path) -> dict[str, str]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): file_record(path).sha256 for path in paths}


def format_checksums(hashes: Mapping[str, str]) -> bytes:
    return "".join(f"{hashes[name]}  {name}\n" for name in sorted(hashes)).encode()


def read_checksums(bundle: Path) -> dict[str, str]:
    """The result is empty if they cannot be read."""
    try:
        text = (bundle / CHECKSUMS_FILE).read_text("utf-8")
    except (OSError, ValueError):
        return {}
    return {name: digest for digest, name in re.findall(r"^([0-9a-f]{64})  (.+)$", text, re.MULTILINE)}


def check_runtime(bundle: Path) -> None:
    """Checks every file but the artifact's, which its manifest covers."""
    if not (hashes := read_checksums(bundle)):
        raise ArtifactError(f"{bundle / CHECKSUMS_FILE} is missing or damaged. Copy the bundle again.")
    for name, digest in hashes.items():
        if name.startswith(f"{ARTIFACT_FOLDER}/"):
            continue
        if not (path := bundle / name).is_file() or file_record(path).sha256 != digest:
            raise ArtifactError(f"{path} is missing, or not as it was bundled. Copy the bundle again.")
