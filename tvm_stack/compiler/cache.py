"""Artifacts that `run` and `serve` build for themselves when they are given a model."""

import hashlib
import platform
import sys
from pathlib import Path

import tvm_stack
from tvm_stack.artifact.manifest import MANIFEST_FILE, Source
from tvm_stack.artifact.reader import open_any_artifact
from tvm_stack.artifact.staging import clear_partial, recover
from tvm_stack.artifact.writer import one_at_a_time
from tvm_stack.errors import ArtifactError
from tvm_stack.folders import cache_folder
from tvm_stack.frontend.hub import Location, gguf_parts, locate
from tvm_stack.frontend.kinds import is_tensor_file
from tvm_stack.machine import device_targets
from tvm_stack.profiles import data_folder, resolve_target
from tvm_stack.tuning.store import local_stores


def cached_build(model: str, device: str, *others: str) -> Path:
    """The key covers the source's revision or files, the targets, their records, and this package's files."""
    if is_tensor_file(file := Path(model).expanduser()):  # its weights may lie in other files beside it
        location = Location(file.parent, Source(str(file.resolve()), None))
    else:
        location = locate(model)
    named = map(device_targets, (device, *others))
    targets = list(dict.fromkeys(target for each in named for target in each))
    key = hashlib.sha256(repr((location.source, targets, platform.machine())).encode())
    if not location.source.revision:
        files = gguf_parts(location.gguf) if location.gguf else sorted(location.folder.iterdir())
        stats = {path.name: path.stat() for path in files if path.is_file()}
        key.update(repr([(name, stat.st_size, stat.st_ctime_ns) for name, stat in stats.items()]).encode())
    data = [path for name in ("targets", "schedules") for path in data_folder(name).rglob("*.toml")]
    records = [
        store.path for name in targets for each in resolve_target(name) for store in local_stores(each)
    ]
    code = [path for path in Path(tvm_stack.__file__).parent.rglob("*.*") if path.suffix != ".pyc"]
    for path in filter(Path.is_file, sorted([*code, *data, *records])):
        key.update(path.read_bytes())
    root = cache_folder()
    folder = root / f"{location.name[:100]}-{key.hexdigest()[:16]}"
    clear_partial(root)  # a killed build's key may never come again
    recover(folder)
    if _is_whole(folder):
        return folder
    with one_at_a_time(folder, lambda: print(f"Waiting for another build of {model}.", file=sys.stderr)):
        if _is_whole(folder):
            return folder
        if (folder / MANIFEST_FILE).exists():
            print(f"The cached build {folder} is damaged; building it again.", file=sys.stderr)
        return tvm_stack.build(model, targets, output=folder, progress=True)


def _is_whole(folder: Path) -> bool:
    try:
        open_any_artifact(folder)
    except ArtifactError:
        return False
    return True
