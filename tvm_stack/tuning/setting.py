"""From an artifact and a device to what the search works on."""

import shlex
from pathlib import Path

from tvm_stack.artifact.manifest import Library, Manifest
from tvm_stack.artifact.profiles import Profile, resolve_target, shipped_profiles
from tvm_stack.autotune.schedule_records import Record
from tvm_stack.compiler.tuned.store import fingerprint, read_kernel
from tvm_stack.errors import ArtifactError, BuildError
from tvm_stack.measure.catalog import limits_of, read_catalog
from tvm_stack.runtime.devices import Choice
from tvm_stack.selftest.tensor_answers import ANSWERS_FILE
from tvm_stack.tuning.bench import Setting


def profile_of(artifact: Path, library: Library, given: str | None) -> Profile:
    """The profile that the library was made from. Other kernels would not give the artifact's bits."""
    target = given or library.target
    known = given or any(profile.name == target for profile in shipped_profiles())
    found = [
        profile for profile in (resolve_target(target) if known else []) if profile.name == library.target
    ]
    if not found:
        raise BuildError(
            f"The library {library.target} was built from a profile of that name, which "
            f"{f'{given} is not' if given else 'is not a shipped one'}. Give its file with --profile."
        )
    if library.fingerprint != fingerprint(found[0]) or not library.variants:
        rebuild = shlex.join(["tvmstack", "build", str(artifact), "--target", target])
        raise ArtifactError(
            f"The library {library.target} was built by another release, or from another profile or "
            f"schedule. Run `{rebuild}` first, which needs no source, or give that profile with --profile."
        )
    return found[0]


def make_setting(
    artifact: Path,
    manifest: Manifest,
    choice: Choice,
    profile: Profile,
    threads: int,
    kernels: Path,
) -> Setting:
    """`kernels` is the folder of those that were written elsewhere."""
    if not manifest.generates and ANSWERS_FILE not in manifest.files:
        raise ArtifactError(
            f"{manifest.name} holds no inputs to compare the tuned model on. "
            "Build it with small --example-inputs."
        )
    catalog, limits = read_catalog(artifact, manifest, choice.library), limits_of(manifest, choice.library)
    subjects = {name: entry.subject(limits) for name, entry in catalog.items()}
    if not subjects:
        raise ArtifactError(
            f"{manifest.name} has no matmul with a weight, so there is nothing to tune in it."
        )
    incumbents = {}
    for name, entry in catalog.items():
        variant = entry.variant(choice.selection.variants.get(name, entry.variants[0].name))
        incumbents[name] = record = Record.of(variant.record)
        try:
            if record.kernel:
                read_kernel(kernels, record)
        except BuildError:  # it was tuned on another machine; the whole model's times still guard it
            incumbents[name] = Record(record.changes)
    return Setting(artifact.absolute(), profile, choice, threads, subjects, incumbents, manifest)
