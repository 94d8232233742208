"""From an artifact and a device to what the search works on."""

import shlex
from pathlib import Path

import tvm

from tvm_stack.artifact.manifest import GRAPH_FILE, AnyManifest, Library, Manifest
from tvm_stack.backends.base import Backend
from tvm_stack.errors import ArtifactError, BuildError
from tvm_stack.profiles import Profile, resolve_target, shipped_profiles
from tvm_stack.runtime.devices import Choice
from tvm_stack.selftest.tensor_answers import ANSWERS_FILE
from tvm_stack.tuning.bench import Setting
from tvm_stack.tuning.records import Record, schedule_records
from tvm_stack.tuning.store import fingerprint, read_kernel
from tvm_stack.tuning.subjects import LONGEST_CONTEXT, find_subjects
from tvm_stack.tuning.templates import schedule_of


def profile_of(artifact: Path, library: Library, given: str | None) -> Profile:
    """The one that the library was made from. Other kernels would give other bits than the artifact's."""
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
    if library.fingerprint != fingerprint(found[0]):
        rebuild = shlex.join(["tvmstack", "build", str(artifact), "--target", target])
        raise ArtifactError(
            f"The library {library.target} was built by another release, or from another profile or "
            f"schedule. Run `{rebuild}` first, which needs no source, or give that profile with --profile."
        )
    return found[0]


def make_setting(
    artifact: Path,
    manifest: AnyManifest,
    choice: Choice,
    profile: Profile,
    backend: Backend,
    threads: int,
    kernels: Path,
) -> Setting:
    """`kernels` is the folder of those that were written elsewhere."""
    if not isinstance(manifest, Manifest) and ANSWERS_FILE not in manifest.files:
        raise ArtifactError(
            f"{manifest.name} holds no inputs to compare the tuned model on. "
            "Build it with small --example-inputs."
        )
    graph = tvm.ir.load_json((artifact / GRAPH_FILE).read_text(encoding="utf-8"))
    context = manifest.model.max_context if isinstance(manifest, Manifest) else LONGEST_CONTEXT
    subjects = {subject.name: subject for subject in find_subjects(graph, profile, backend, context)}
    if not subjects:
        raise ArtifactError(
            f"{manifest.name} has no matmul with a weight, so there is nothing to tune in it."
        )
    records = schedule_records(Path(profile.schedule), schedule_of(backend.templates))
    for name, key in choice.library.records:
        records[name] = record = Record.of(key)
        try:
            if record.kernel:
                read_kernel(kernels, record)
        except BuildError:  # it was tuned on another machine; the whole model's times still guard it
            records[name] = Record(record.changes)
    incumbents = {name: records.get(name, Record()) for name in subjects}
    return Setting(artifact.absolute(), profile, choice, threads, subjects, incumbents, manifest)
