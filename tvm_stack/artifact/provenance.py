"""Which build a loaded model is, so that a rollout can be confirmed."""

import hashlib
from pathlib import Path
from typing import Literal

import msgspec

from tvm_stack.artifact.keys import Keys, fingerprint
from tvm_stack.artifact.manifest import Manifest, Source
from tvm_stack.artifact.origins import without_paths
from tvm_stack.artifact.reader import manifest_bytes
from tvm_stack.artifact.signature import check_signature, read_signature
from tvm_stack.errors import TrustError

Verdict = Literal["none", "invalid", "valid", "trusted"]


class Provenance(msgspec.Struct, frozen=True):
    name: str
    source: Source
    built_by: str  # the release of tvmstack
    manifest_sha256: str
    signature: Verdict
    signer: str | None  # the key's fingerprint, only if its signature fits the manifest


def read_provenance(folder: Path, manifest: Manifest, keys: Keys | None) -> Provenance:
    """Call it under the `Watch` that read `manifest`, so that all of it is of one build."""
    data = manifest_bytes(folder)
    return Provenance(
        manifest.name,
        without_paths(manifest).source,
        manifest.tvmstack_version,
        hashlib.sha256(data).hexdigest(),
        *_signed(folder, data, keys),
    )


def _signed(folder: Path, manifest: bytes, keys: Keys | None) -> tuple[Verdict, str | None]:
    try:
        if (signature := read_signature(folder)) is None:
            return "none", None
        check_signature(folder, manifest, keys or Keys(frozenset({signature.key})))
    except TrustError:
        return "invalid", None
    return "trusted" if keys else "valid", fingerprint(signature.key)
