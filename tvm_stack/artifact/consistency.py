"""What a manifest's parts must say of each other. Kernels trust these numbers, so they are checked first."""

from tvm_stack.artifact.files import is_inner_name
from tvm_stack.artifact.manifest import GRAPH_FILE, MANIFEST_FILE, SIGNATURE_FILE, AnyManifest, Manifest


def check_consistency(manifest: AnyManifest) -> None:
    """Raises a ValueError whose message goes on from "the manifest is damaged"."""
    _check_names(manifest)


def _check_names(manifest: AnyManifest) -> None:
    needed = [GRAPH_FILE, *(name for library in manifest.libraries for name in library.files)]
    if isinstance(manifest, Manifest):
        needed += manifest.text.files
    elif manifest.tensors.encoder:
        needed += manifest.tensors.encoder.files
    for name in (*manifest.files, *needed):
        _need(is_inner_name(name), f"it names {name!r:.80}, outside the artifact")
        _need(name in manifest.files, f"it gives no hash for {name}")
        _need(name not in (MANIFEST_FILE, SIGNATURE_FILE), f"it lists {name}, which can have no hash")
    used = {parameter.weight for library in manifest.libraries for parameter in library.parameters}
    if unknown := used - {weight.name for weight in manifest.weights}:
        raise ValueError(f"it has no record of the weight {min(unknown)}")


def _need(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
