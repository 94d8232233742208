"""Reading an artifact. Everything here happens before any of its native code loads."""

import importlib.metadata
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from tvm_stack.artifact.consistency import check_consistency
from tvm_stack.artifact.entry_points import TENSOR_ENTRY_POINTS, decoder_entry_points, state_groups
from tvm_stack.artifact.files import COPY_AGAIN, file_record, places_for_files, read_small
from tvm_stack.artifact.keys import Keys
from tvm_stack.artifact.manifest import (
    FORMAT_NAME,
    FORMAT_VERSION,
    GRAPH_FILE,
    MANIFEST_FILE,
    SIGNATURE_FILE,
    TENSOR_ANSWERS_FILE,
    Library,
    Manifest,
    Rank,
)
from tvm_stack.artifact.modalities import tower_folder
from tvm_stack.artifact.signature import check_signature
from tvm_stack.artifact.watch import Watch, steadily
from tvm_stack.errors import ArtifactError, first_line
from tvm_stack.formats import Count
from tvm_stack.version import __version__

MOST_MANIFEST_BYTES = 128 * 2**20


def looks_like_artifact(path: Path) -> bool:
    """Tells an artifact, whole or damaged, from a model's folder."""
    if not path.is_dir() or (path / "config.json").is_file():
        return False
    return any(
        any(path.glob(pattern))
        for pattern in (MANIFEST_FILE, GRAPH_FILE, "weights-*.safetensors", "lib/*.so")
    )


def language_manifest(folder: Path, manifest: Manifest) -> Manifest:
    if not manifest.generates:
        raise ArtifactError(
            f"{folder} holds a tensor model, and this needs a language model. "
            "Use `tvmstack serve`, or `tvm_stack.load(...).run` in Python."
        )
    return manifest


def refuse_ranks(folder: Path, manifest: Manifest, done: str) -> None:
    """`done` is what cannot be done to a tensor-parallel artifact, such as "tuned"."""
    if ranks := len(manifest.ranks):
        raise ArtifactError(
            f"{folder} is split among {ranks} ranks, and cannot be {done}. "
            "Build one without --tensor-parallel for that."
        )


def open_artifact(
    folder: Path, keys: Keys | None = None, watch: Watch | None = None, rank: int | None = None
) -> Manifest:
    """The manifest, once this release is known to run it and every listed file matches.

    With `keys`, one of them must have signed it. A caller that goes on to read the files gives its `watch`.
    Of a tensor-parallel artifact, a `rank` reads and checks only its own files.
    """
    if watch is None:
        return steadily(lambda watch: open_artifact(folder, keys, watch, rank))
    manifest = read_manifest(folder, keys, watch)
    if reason := tvm_obstacle(manifest):
        from tvm_stack.artifact.rebuilding import rebuild_command

        raise ArtifactError(
            f"{folder} {reason}. Install the same, or rebuild it with `{rebuild_command(manifest, folder)}`."
        )
    own = manifest.of_rank(rank) if rank is not None and rank < len(manifest.ranks) else manifest
    check_files(folder, own)
    return manifest


def tvm_obstacle(manifest: Manifest) -> str | None:
    """Why none of the artifact's libraries can load, as the end of a sentence about it."""
    if manifest.tvm_version == (installed := importlib.metadata.version("apache-tvm")):
        return None
    return f"was compiled with TVM {manifest.tvm_version}, and this machine has TVM {installed}"


def read_manifest(folder: Path, keys: Keys | None = None, watch: Watch | None = None) -> Manifest:
    if watch:
        watch.add(folder, [MANIFEST_FILE, SIGNATURE_FILE])
    data = manifest_bytes(folder)
    if keys is not None:
        check_signature(folder, data, keys)
    manifest = parse_manifest(data, folder / MANIFEST_FILE)
    if watch:
        watch.add(folder, manifest.files)
    return manifest


def manifest_bytes(folder: Path) -> bytes:
    path = folder / MANIFEST_FILE
    if not folder.is_dir():
        raise ArtifactError(f"There is no artifact folder {folder}. Make one with `tvmstack build`.")
    try:
        return read_small(path, MOST_MANIFEST_BYTES)
    except FileNotFoundError as error:
        raise ArtifactError(
            f"{path} is missing, so this is no artifact or a damaged one. {COPY_AGAIN}"
        ) from error
    except OSError as error:
        raise ArtifactError(f"{path} cannot be read ({error.strerror}). {COPY_AGAIN}") from error


def parse_manifest(data: bytes, path: Path) -> Manifest:
    """`path` is for messages."""
    try:
        # Unlike json, msgspec refuses NaN, and halves of characters, which could not be printed.
        fields = msgspec.json.decode(data.decode(json.detect_encoding(data)))
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise ArtifactError(f"{path} cannot be read ({first_line(error)}). {COPY_AGAIN}") from error
    if not isinstance(fields, dict) or fields.get("format") != FORMAT_NAME:
        raise ArtifactError(
            f"{path} is not the manifest of a tvmstack artifact. Make one with `tvmstack build`."
        )
    try:
        if (version := fields.get("format_version")) not in range(1, FORMAT_VERSION + 1):
            raise ArtifactError(
                f"{path} has format version {version!r:.20}, and tvmstack {__version__} reads "
                f"version 1 to {FORMAT_VERSION}. "
                "Upgrade tvmstack, or rebuild the artifact with `tvmstack build`."
            )
        manifest = _upgrade(msgspec.convert(fields, Manifest), fields, path)
        check_consistency(manifest)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ArtifactError(f"{path} is damaged ({first_line(error)}). {COPY_AGAIN}") from error
    return manifest


class _Earlier(msgspec.Struct):
    """What a library said of its functions and its state before it had `entry_points`."""

    switches_order: bool = False  # its functions take `deterministic`
    pool_windows: tuple[Count, ...] = ()  # without them, all pools share one block table and keep every page


def _upgrade(manifest: Manifest, fields: dict[str, Any], path: Path) -> Manifest:
    """Names the entry points and the state of earlier libraries. Their other new fields have defaults."""

    def upgraded(library: Library, earlier: _Earlier) -> Library:
        if library.entry_points:
            return library
        if not manifest.generates:
            return replace(library, entry_points=TENSOR_ENTRY_POINTS)
        if library.requires.device != "cpu" and not earlier.switches_order:
            raise ArtifactError(
                f"{path} lists the library {library.target!r:.80}, which is older than any release of "
                "tvmstack. Build the artifact again from its source."
            )
        entry_points = decoder_entry_points(
            slots=False,
            lengths=bool(manifest.model.length_rule),
            deterministic=earlier.switches_order,
            scratch=bool(library.step),
        )
        state = state_groups(earlier.pool_windows or [0] * len(library.pools))
        return replace(library, entry_points=entry_points, state=state)

    def libraries(owner: Manifest | Rank, written: dict[str, Any]) -> tuple[Library, ...]:
        return tuple(map(upgraded, owner.libraries, msgspec.convert(written["libraries"], list[_Earlier])))

    pairs = zip(manifest.ranks, fields.get("ranks", ()), strict=True)
    ranks = tuple(replace(rank, libraries=libraries(rank, written)) for rank, written in pairs)
    return replace(manifest, libraries=libraries(manifest, fields), ranks=ranks)


def check_files(folder: Path, manifest: Manifest) -> None:
    try:
        _check_places_and_sizes(folder, manifest)  # first, since they cost nothing
        with ThreadPoolExecutor() as pool:
            found = list(pool.map(file_record, (folder / name for name in manifest.files)))
    except OSError as error:
        raise ArtifactError(f"{error.filename or folder} cannot be read: {error.strerror}.") from error
    for (name, record), actual in zip(manifest.files.items(), found, strict=True):
        if actual != record:
            raise ArtifactError(
                f"{folder / name} does not have the SHA-256 that the manifest gives: "
                f"it is damaged, or from another build. {COPY_AGAIN}"
            )
    _check_stored_weights(folder, manifest)
    for modality in manifest.towers:
        _check_stored_weights(folder / tower_folder(modality), manifest.of_tower(modality))


def _check_stored_weights(folder: Path, manifest: Manifest) -> None:
    if manifest.weight_files:  # a benchmark's artifact has only the shapes
        from tvm_stack.artifact.weight_files import WeightFiles  # which needs NumPy

        for part in manifest.parts:
            with WeightFiles(folder, part) as stored:
                for array in (array for weight in part.weights for array in weight.arrays.items()):
                    stored.find(*array)


def _check_places_and_sizes(folder: Path, manifest: Manifest) -> None:
    places = places_for_files(folder)
    for name in (*manifest.files, SIGNATURE_FILE):  # a bundle would copy the last, which has no hash
        path = folder / name
        if not any(map(Path(os.path.realpath(path)).is_relative_to, places)):
            raise ArtifactError(
                f"{path} is a link to a place outside the artifact. If you made that link, put the file "
                "itself there, or move the whole artifact and link to its folder."
            )
    for name, record in manifest.files.items():
        if not (path := folder / name).is_file():
            problem = "is not an ordinary file" if path.exists() else "is missing"
            raise ArtifactError(f"{path} {problem}. {COPY_AGAIN}")
        if (size := path.stat().st_size) != record.size:
            raise ArtifactError(f"{path} has {size} bytes, and the manifest says {record.size}. {COPY_AGAIN}")
    # The one file that is read if it is there, whatever the manifest says.
    for start in ("", *(f"{tower_folder(modality)}/" for modality in manifest.towers)):
        if (name := start + TENSOR_ANSWERS_FILE) not in manifest.files and os.path.lexists(folder / name):
            raise ArtifactError(
                f"{folder / name} is not in the manifest, so it is from another build. Remove it."
            )
