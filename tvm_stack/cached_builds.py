"""Artifacts that `run` and `serve` build for themselves when they are given a model."""

import contextlib
import glob
import hashlib
import importlib.metadata
import platform
import sys
from collections.abc import Sequence
from pathlib import Path

import tvm_stack
from tvm_stack.artifact.cache import STAMP_FILE
from tvm_stack.artifact.manifest import Source
from tvm_stack.artifact.profiles import data_folder, resolve_target
from tvm_stack.artifact.reader import manifest_bytes, open_artifact, read_manifest
from tvm_stack.artifact.writer import one_at_a_time
from tvm_stack.building.source_files import source_files
from tvm_stack.checkpoints.hub import Location, locate
from tvm_stack.compiler.tuned.store import local_stores
from tvm_stack.errors import ArtifactError
from tvm_stack.frontend.kinds import is_tensor_file
from tvm_stack.machine import device_targets
from tvm_stack.support.folders import cache_folder
from tvm_stack.support.scratch import remove_folder
from tvm_stack.support.staging import clear_partial, recover, write_errors

_SMALL_BYTES = 2**24  # a file up to this size is known by its contents
_PACKAGES = ("apache-tvm", "torch", "transformers", "tokenizers")


def cached_build(model: str, devices: Sequence[str]) -> Path:
    """Each model has one folder for each set of targets, which is built again when any input has changed."""
    if is_tensor_file(path := Path(model).expanduser()):
        location = Location(path.parent, Source(str(path.resolve()), None))
    else:
        location = locate(model)
    source = location.source
    # What the build reads, and whether each is local. One name may stand for an adapter and its base.
    parts = {path if is_tensor_file(path) else location.gguf or location.folder: not source.revision}
    parts |= {location.adapter.parent: not source.lora_revision} if location.adapter else {}
    targets = list(dict.fromkeys(target for device in devices for target in device_targets(device)))
    key = repr((str(path.resolve()) if path.exists() else model, targets, platform.machine()))
    root, tools = cache_folder(), _tools(targets)
    folder = root / f"{location.name[:100]}-{hashlib.sha256(key.encode()).hexdigest()[:12]}"

    def inputs(local: bool) -> bytes:
        files = [file for part in parts if parts[part] == local for file in source_files(part)]
        return repr((source, tools, [state for file in files if (state := _state(file, local))])).encode()

    clear_partial(root)  # a killed build's model may never come again
    recover(folder)
    if _is_current(folder, inputs(True) + inputs(False)) and _is_whole(folder):
        return folder
    with one_at_a_time(folder, lambda: print(f"Waiting for another build of {model}.", file=sys.stderr)):
        if _is_current(folder, (before := inputs(True)) + inputs(False)):
            if _is_whole(folder):
                return folder
            print(f"The cached build {folder} is damaged; building it again.", file=sys.stderr)
        if not _is_whole(folder):  # a build would take a folder without a manifest for the user's
            remove_folder(folder)
        _build(model, targets, folder, private=any(parts.values()))
        # A file that was edited during the build makes the next start build again. From the Hub, more came.
        with write_errors(folder / STAMP_FILE, "file"):
            (folder / STAMP_FILE).write_bytes(_stamp(folder, before + inputs(False)))
    _remove_superseded(root, location)
    return folder


def _build(model: str, targets: list[str], folder: Path, private: bool) -> None:
    """A local model may be private, and its copy is then so too."""
    with write_errors(folder, "artifact"):
        folder.mkdir(0o700 if private else 0o777, exist_ok=True)
    try:
        tvm_stack.build(model, targets, output=folder, progress=True)
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()  # if the build has left it empty


def _state(path: Path, local: bool) -> object:
    """Changes with any edit, since no program can set a ctime back. A commit stands for the Hub's weights."""
    try:
        if (found := path.stat()).st_size <= _SMALL_BYTES:
            return str(path.absolute()), hashlib.sha256(path.read_bytes()).digest()
    except OSError as error:
        return error.errno
    return local and (str(path.absolute()), found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def _tools(targets: list[str]) -> bytes:
    """A hash of this package's files, of the targets' tuning records, and of other packages' versions."""
    key = hashlib.sha256()
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            key.update(importlib.metadata.version(name).encode())
    data = [path for name in ("targets", "schedules") for path in data_folder(name).rglob("*.toml")]
    records = [
        store.path for name in targets for each in resolve_target(name) for store in local_stores(each)
    ]
    code = [path for path in Path(__file__).parent.rglob("*.*") if path.suffix != ".pyc"]
    for path in filter(Path.is_file, sorted([*code, *data, *records])):
        key.update(path.read_bytes())
    return key.digest()


def _stamp(folder: Path, inputs: bytes) -> bytes:
    return hashlib.sha256(inputs + manifest_bytes(folder)).hexdigest().encode()


def _is_current(folder: Path, inputs: bytes) -> bool:
    try:
        return (folder / STAMP_FILE).read_bytes() == _stamp(folder, inputs)
    except (OSError, ArtifactError):
        return False


def _is_whole(folder: Path) -> bool:
    try:
        open_artifact(folder)
    except ArtifactError:
        return False
    return True


def _remove_superseded(root: Path, location: Location) -> None:
    """Earlier releases made a new folder, with a longer hash in its name, for each state of a model."""
    for folder in root.glob(f"{glob.escape(location.name[:100])}-{'[0-9a-f]' * 16}"):
        with contextlib.suppress(ArtifactError):
            if read_manifest(folder).source.model == location.source.model:
                remove_folder(folder)
