"""Compiling a stored graph, of either kind of model, for several targets."""

import contextlib
import dataclasses
import shutil
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import tvm
from msgspec.structs import replace

from tvm_stack.artifact.manifest import (
    FORMAT_VERSION,
    GRAPH_FILE,
    MANIFEST_FILE,
    SIGNATURE_FILE,
    Library,
    Manifest,
    VariantLevel,
    rank_folder,
)
from tvm_stack.artifact.modalities import tower_folder
from tvm_stack.artifact.profiles import Profile
from tvm_stack.artifact.reader import open_artifact
from tvm_stack.artifact.writer import Original, one_at_a_time, staged_folder, write_manifest
from tvm_stack.autotune.schedule_records import Record, schedule_variants
from tvm_stack.backends.base import Backend
from tvm_stack.backends.link import find_compiler
from tvm_stack.building.options import BuildOptions
from tvm_stack.compiler.library import LanguageLibrary, LoweredLibrary, make_backend
from tvm_stack.compiler.tensor.library import TensorLibrary
from tvm_stack.compiler.tuned import store
from tvm_stack.compiler.tuned.templates import TunedTemplates
from tvm_stack.errors import BuildError, OldToolchainError, TvmStackError, first_line
from tvm_stack.support.host import usable_cores
from tvm_stack.support.progress import Progress


@dataclass(frozen=True)
class Compiling:
    """How libraries are compiled."""

    dump: Path | None
    progress: Progress
    variants: VariantLevel
    records: Mapping[str, Record] | None = None  # without them, each profile takes those of this machine


def add_targets(
    artifact: Path,
    options: BuildOptions,
    output: Path,
    progress: Progress,
    manifest: Manifest | None,
) -> None:
    """Compile an artifact's own graph for more targets. Its source is not needed.

    With `manifest`, which the caller has checked, an artifact that has changed since is refused.
    """
    backends = make_backends(options.profiles, options.optional)
    turn = one_at_a_time(output, lambda: progress.note(f"Waiting for another build that adds to {output}."))
    with turn if artifact.resolve() == output.resolve() else contextlib.nullcontext():
        manifest = manifest or open_artifact(artifact)
        _keep_tuned(manifest, backends, options, progress)
        with staged_folder(output, Original(artifact, manifest)) as folder:
            how = Compiling(options.dump, progress, options.variants)
            replace_libraries(artifact, manifest, backends, folder, how, output)


def _keep_tuned(
    manifest: Manifest, backends: dict[Profile, Backend], options: BuildOptions, progress: Progress
) -> None:
    for library in manifest.libraries:
        profile = next((each for each in backends if each.name == library.target), None)
        if not profile or not library.records:
            continue
        alike = library.variants and library.variants.level == options.variants and not options.dump
        if alike and library.fingerprint == store.fingerprint(profile) and store.records_folder():
            progress.note(f"{profile.name} is tuned, and is kept. {store.VARIABLE}=off builds it anew.")
            del backends[profile]
        else:
            progress.note(f"{profile.name} was tuned, and is built anew with the records that apply here.")


def replace_libraries(
    artifact: Path,
    manifest: Manifest,
    backends: dict[Profile, Backend],
    folder: Path,
    how: Compiling,
    output: Path | None = None,
) -> None:
    """Fills `folder`, which is to become `output`, with the artifact and new libraries for those profiles."""
    names = {profile.name for profile in backends}
    ranks = manifest.ranks
    sets = [rank.libraries for rank in ranks] or [manifest.libraries]
    kept = [_without(each, names) for each in sets]
    replaced = _files(*sets) - _files(*kept)
    towers = manifest.towers if how.records is None and backends else {}  # given records are the decoder's
    for modality, tower in towers.items():
        gone = _files(tower.libraries) - _files(_without(tower.libraries, names))
        replaced |= {f"{tower_folder(modality)}/{name}" for name in gone}
    with compiler_errors(manifest.name):
        Original(artifact, manifest).carry(sorted(manifest.files.keys() - replaced), folder, output or folder)
        if not backends and (artifact / SIGNATURE_FILE).is_file():  # the signature is of these very bytes
            shutil.copyfile(artifact / MANIFEST_FILE, folder / MANIFEST_FILE)
            Original(artifact, manifest).check()
            return
        if backends:  # the new libraries need it
            manifest = replace(manifest, format_version=FORMAT_VERSION)
        for modality, tower in towers.items():
            own = dataclasses.replace(how, dump=how.dump and how.dump / tower_folder(modality))
            tower = _with_libraries(tower, backends, folder / tower_folder(modality), own)
            manifest = replace(manifest, towers=manifest.towers | {modality: tower})
        if ranks:
            new = compile_ranks(len(ranks), backends, folder, how)
            ranks = tuple(replace(rank, libraries=a + b) for rank, a, b in zip(ranks, kept, new, strict=True))
            write_manifest(folder, replace(manifest, libraries=ranks[0].libraries, ranks=ranks))
            return
        write_manifest(folder, _with_libraries(manifest, backends, folder, how) if backends else manifest)


def _without(libraries: Iterable[Library], targets: Collection[str]) -> tuple[Library, ...]:
    return tuple(library for library in libraries if library.target not in targets)


def _files(*sets: Iterable[Library]) -> set[str]:
    return {name for libraries in sets for library in libraries for name in library.files}


def _with_libraries(
    manifest: Manifest, backends: dict[Profile, Backend], folder: Path, how: Compiling
) -> Manifest:
    """Compiles the graph in `folder` for those profiles."""
    graph = tvm.ir.load_json((folder / GRAPH_FILE).read_text(encoding="utf-8"))
    kind = LanguageLibrary if manifest.generates else TensorLibrary
    kept = _without(manifest.libraries, {profile.name for profile in backends})
    return replace(manifest, libraries=(*kept, *compile_libraries(kind, graph, backends, folder, how)))


def compile_ranks(
    count: int, backends: dict[Profile, Backend], folder: Path, how: Compiling
) -> list[tuple[Library, ...]]:
    """Compiles the ranks' graphs in `folder`. Ranks with the same graph share their libraries."""
    texts = [(folder / rank_folder(rank) / GRAPH_FILE).read_text(encoding="utf-8") for rank in range(count)]
    libraries = {}
    for text in dict.fromkeys(texts):
        own = dataclasses.replace(how, dump=how.dump and how.dump / rank_folder(texts.index(text)))
        libraries[text] = compile_libraries(LanguageLibrary, tvm.ir.load_json(text), backends, folder, own)
    return [libraries[text] for text in texts]


@contextlib.contextmanager
def compiler_errors(name: str) -> Iterator[None]:
    """Any model may come, and TVM reports what it cannot compile as errors of many kinds."""
    try:
        yield
    except (TvmStackError, OSError):
        raise
    except Exception as error:
        raise BuildError(
            f"The compiler failed on {name} ({type(error).__name__}: {first_line(error)}). "
            "`--dump DIR` shows the last pass that ran, and `tvm_stack.build` in Python gives the traceback."
        ) from error


def make_backends(profiles: Sequence[Profile], optional: Collection[str] = ()) -> dict[Profile, Backend]:
    """Made first, so that a missing tool or a bad schedule stops the build before any long work."""
    find_compiler()
    backends, failures = {}, {}
    for profile in profiles:
        try:
            backends[profile] = make_backend(profile)
            _tuned(profile, backends[profile], Progress(False), None)
            schedule_variants(Path(profile.schedule), backends[profile].templates.schedule)
        except OldToolchainError as error:
            failures[profile] = error
    for profile, failure in failures.items():
        if profile.name not in optional or type(profile) not in map(type, backends):
            raise failure
    for profile, failure in failures.items():
        warnings.warn(f"The variant {profile.name} is left out. {failure}", stacklevel=4)
    return backends


def compile_libraries(
    kind: type[LoweredLibrary],
    graph: tvm.IRModule,
    backends: dict[Profile, Backend],
    folder: Path,
    how: Compiling,
) -> tuple[Library, ...]:
    progress, records = how.progress, how.records
    tuned = {profile: _tuned(profile, backend, progress, records) for profile, backend in backends.items()}
    title = f"Compiling for {', '.join(profile.name for profile in backends)}"
    with progress.stage(title, len(backends)) as advance, ThreadPoolExecutor(usable_cores()) as pool:
        lowered = [
            kind(graph, each, backend, how.dump, tuned[each], how.variants)
            for each, backend in backends.items()
        ]
        jobs = [pool.submit(library.compile, folder) for library in lowered]
        for job in jobs:
            job.add_done_callback(lambda _: advance(1))
        libraries = [job.result() for job in jobs]
    for profile, templates in tuned.items():
        if templates.used and records is None:
            progress.note(store.announcement(profile, len(templates.used)))
    return tuple(
        replace(library, fingerprint=store.fingerprint(profile), records=tuned[profile].used)
        for profile, library in zip(backends, libraries, strict=True)
    )


def _tuned(
    profile: Profile, backend: Backend, progress: Progress, records: Mapping[str, Record] | None
) -> TunedTemplates:
    if records is None:
        records = store.stored_records(profile, backend.templates.schedule, progress.note)
    return TunedTemplates(profile, backend.templates, records)
