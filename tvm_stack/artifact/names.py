"""The names by which artifacts that are served or bundled together are told apart."""

from collections.abc import Sequence
from pathlib import Path

from tvm_stack.artifact.manifest import Manifest


def distinct_names(folders: Sequence[Path], manifests: Sequence[Manifest]) -> list[str]:
    """Two builds of one model have one name, so those go by their folders'. These may be equal too."""
    own = [manifest.name for manifest in manifests]
    pairs = zip(own, folders, strict=True)
    return [name if own.count(name) == 1 else folder.absolute().name for name, folder in pairs]
