"""Writing a bundle, whole or not at all."""

import re
import warnings
from collections.abc import Callable, Sequence
from itertools import zip_longest
from pathlib import Path

from tvm_stack.artifact.keys import Trust, trusted_keys
from tvm_stack.artifact.manifest import MANIFEST_FILE, SIGNATURE_FILE, Manifest
from tvm_stack.artifact.names import distinct_names
from tvm_stack.artifact.origins import without_paths
from tvm_stack.artifact.reader import open_artifact, read_manifest, refuse_ranks
from tvm_stack.artifact.writer import Original, write_manifest
from tvm_stack.bundling import layout
from tvm_stack.bundling.archive import SUFFIX, is_archive, write_archive
from tvm_stack.bundling.checksums import read_checksums
from tvm_stack.bundling.contents import write_runtime
from tvm_stack.bundling.packages import PICTURES, RUN_SIDE, SOUND, decoders_for
from tvm_stack.bundling.platforms import Platform
from tvm_stack.bundling.pruning import copy_file
from tvm_stack.errors import ArtifactError, BuildError
from tvm_stack.support.access import Readers
from tvm_stack.support.progress import Progress
from tvm_stack.support.staging import staged_file, staged_folder

_OTHER_ARCHIVES = (".tar", ".gz", ".tgz", ".xz", ".bz2", ".zip", ".zst", ".tzst")


def write_bundle(
    artifacts: Sequence[Path],
    output: Path,
    platform: Platform,
    runtime_only: bool,
    trust: Trust | None,
    progress: Progress,
) -> None:
    """With `runtime_only`, the artifacts are only checked to run on what is made."""
    if not artifacts and not runtime_only:
        raise BuildError("A bundle needs an ARTIFACT. Name one, or give --runtime-only.")
    if not artifacts and trust is not None:
        raise BuildError("--trust checks an artifact's signature, and no ARTIFACT was named. Leave it out.")
    packed, keys = output.name.endswith(SUFFIX), trusted_keys(trust)
    _check_name(output, packed, artifacts)
    manifests = list(map(read_manifest, artifacts))
    devices = {
        device for pair in zip(manifests, artifacts, strict=True) for device in _devices(*pair, platform)
    }
    places = [] if runtime_only else _places(artifacts, manifests)
    readers: dict[str, Readers] = {}  # by place

    def fill(folder: Path) -> Readers:
        copies = []
        for artifact, place in zip_longest(artifacts, places):
            which = "the artifact" if len(artifacts) == 1 else artifact
            with progress.stage(f"Checking {which}"):
                manifest = open_artifact(artifact, keys)
            if place:
                with progress.stage(f"Copying {which}"):
                    readers[place] = Original(artifact, manifest).readers()
                    _copy_artifact(artifact, manifest, folder / place)
                    copies.append(open_artifact(folder / place, keys))  # it may have been rebuilt meanwhile
        decoders = [*PICTURES, *SOUND] if runtime_only else [x for each in copies for x in decoders_for(each)]
        roots = [*RUN_SIDE, *decoders, *[layout.CUDA_RUNTIME] * (runtime_only or "cuda" in devices)]
        names = distinct_names(list(map(Path, places)), copies)
        several = dict(zip(names, places, strict=True)) if len(places) > 1 else {}
        write_runtime(
            folder, roots, platform, ", ".join(names) if names else None, progress, artifacts=several
        )
        groups = {each.group for each in readers.values() if not each.everyone}
        return Readers(not groups, groups.pop() if len(groups) == 1 else None)  # of all the artifacts

    if packed:
        _write_packed(output, fill, progress)
        return
    made: set[str] = set()

    def restrict(folder: Path) -> None:
        for place, own in readers.items():
            own.restrict([*(folder / name for name in made if name.startswith(f"{place}/")), folder / place])

    with staged_folder(output, lambda path: _own_files(path, made), "bundle", restrict) as folder:
        fill(folder)
        made.update(read_checksums(folder))


def _places(artifacts: Sequence[Path], manifests: Sequence[Manifest]) -> list[str]:
    """Each one's folder in the bundle."""
    if len(artifacts) == 1:
        return [layout.ARTIFACT_FOLDER]
    names = [re.sub(r"[^\w.+-]+|^\.|^$", "_", name) for name in distinct_names(artifacts, manifests)]
    folded = [name.casefold() for name in names]  # as some file systems compare them
    if twice := [str(path) for path, name in zip(artifacts, folded, strict=True) if folded.count(name) > 1]:
        raise BuildError(
            f"{' and '.join(twice)} would have one name in the bundle. Name each artifact once; two builds "
            "of one model go by the names of their folders, which must differ."
        )
    return [f"{layout.ARTIFACTS_FOLDER}/{name}" for name in names]


def _write_packed(output: Path, fill: Callable[[Path], Readers], progress: Progress) -> None:
    if output.is_file() and output.stat().st_size and not is_archive(output):
        raise _not_a_bundle(output)
    readers = Readers()
    with staged_file(output, "bundle", lambda path: readers.restrict([path])) as path:
        folder = path.with_name(f"{path.name}.d") / output.name.removesuffix(SUFFIX)
        folder.mkdir(parents=True)
        readers = fill(folder)
        with progress.stage("Compressing"):
            write_archive(folder, path, private=not readers.everyone)


def _check_name(output: Path, packed: bool, artifacts: Sequence[Path]) -> None:
    if output.name.removesuffix(SUFFIX) in ("", ".", "..") if packed else output.suffix in _OTHER_ARCHIVES:
        raise BuildError(f"A bundle is a folder or NAME{SUFFIX}, and {output} is neither. Change -o.")
    for artifact in artifacts:
        if output.resolve().is_relative_to(artifact.resolve()):
            raise BuildError(f"The output {output} is inside the artifact {artifact}. Put it elsewhere.")


def _devices(manifest: Manifest, artifact: Path, platform: Platform) -> set[str]:
    refuse_ranks(artifact, manifest, "bundled, since ranks need torch")
    needs = [library.requires for library in manifest.libraries]
    if found := {each.device for each in needs if (each.system, each.machine) == ("Linux", platform.machine)}:
        return found
    held = ", ".join(sorted({f"{each.system}-{each.machine}".lower() for each in needs}))
    target = "cpu-arm64" if platform.machine == "aarch64" else "cpu-avx2"
    raise BuildError(
        f"{artifact} has libraries for {held}, and the bundle is for linux-{platform.machine}. "
        f"Change --platform, or add one with `tvmstack build ARTIFACT --target {target}`; "
        "`tvmstack targets` lists others."
    )


def _copy_artifact(source: Path, manifest: Manifest, folder: Path) -> None:
    signature = [SIGNATURE_FILE] if (source / SIGNATURE_FILE).is_file() else []
    for name in [MANIFEST_FILE, *signature, *manifest.files]:
        copy_file(source / name, folder / name)
    if without_paths(manifest) == manifest:  # only earlier releases wrote paths there
        return
    if not signature:
        write_manifest(folder, open_artifact(folder))
        return
    warnings.warn(
        f"The manifest of {source} names paths on the machine that built it, and its signature covers them, "
        f"so they are in the bundle. To drop them, run `tvmstack build {source}` and sign it again.",
        stacklevel=2,
    )


def _own_files(output: Path, made: set[str]) -> set[str]:
    """The files of an earlier bundle. `made` has the new one's, which must replace none of the user's."""
    if not output.exists() or (output.is_dir() and not any(output.iterdir())):
        return set()
    if not (description := layout.read_description(output)) or not (listed := read_checksums(output)):
        raise _not_a_bundle(output)
    own = {*listed, layout.CHECKSUMS_FILE}
    cached = output.glob(f"{layout.PACKAGES_FOLDER}/**/__pycache__/*.pyc")  # from importing them
    own |= {path.relative_to(output).as_posix() for path in cached}
    for place in description.artifact_folders.values():  # it may have been signed or rebuilt in place
        try:
            names = list(read_manifest(output / place).files)
        except ArtifactError:
            names = []
        own |= {f"{place}/{name}" for name in [SIGNATURE_FILE, *names]}
    if taken := sorted(name for name in made - own if (output / name).exists()):
        raise BuildError(
            f"{output / taken[0]} is not the earlier bundle's, and the new one has a file of that name. "
            "Move it, or choose another -o."
        )
    return own


def _not_a_bundle(output: Path) -> BuildError:
    return BuildError(
        f"{output} exists and is not a bundle, so it was left alone. Remove it, or choose another -o."
    )
