"""Signing an artifact."""

import contextlib
import fcntl
import os
from pathlib import Path
from typing import TYPE_CHECKING

from tvm_stack.artifact.manifest import MANIFEST_FILE, SIGNATURE_FILE
from tvm_stack.artifact.reader import check_files, manifest_bytes, parse_manifest
from tvm_stack.artifact.signature import Signature
from tvm_stack.artifact.watch import watching
from tvm_stack.errors import ArtifactError
from tvm_stack.support.access import copy_access

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

_PARTIAL = f".{SIGNATURE_FILE}.partial-"


def sign_artifact(folder: Path, key: "Ed25519PrivateKey") -> Signature:
    """Checks every file first. It needs no TVM, and loads none of the artifact's code."""
    with watching() as watch:
        watch.add(folder, [MANIFEST_FILE])
        data = manifest_bytes(folder)
        check_files(folder, parse_manifest(data, folder / MANIFEST_FILE))
    signature = Signature.of(data, key)
    try:
        _write(folder, signature.encode())
    except OSError as error:
        raise ArtifactError(
            f"Cannot write {folder / SIGNATURE_FILE}: {error.strerror}. Any earlier signature is unchanged."
        ) from error
    if manifest_bytes(folder) != data:
        raise ArtifactError(f"{folder} was rebuilt while it was being signed. Sign it again.")
    return signature


def _write(folder: Path, data: bytes) -> None:
    """Writes by an atomic rename, which leaves alone the copies that share the old file by a hard link."""
    for debris in folder.glob(f"{_PARTIAL}*"):
        with contextlib.suppress(OSError), debris.open("r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # a live signer holds its own
            debris.unlink()
    partial = folder / f"{_PARTIAL}{os.urandom(4).hex()}"
    try:
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            earlier = folder / SIGNATURE_FILE
            copy_access(earlier if earlier.is_file() else folder / MANIFEST_FILE, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            partial.replace(folder / SIGNATURE_FILE)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
