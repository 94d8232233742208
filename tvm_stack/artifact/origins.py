"""The paths that an artifact was built from. They stay in this machine's cache, and do not travel with it."""

import hashlib
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tvm_stack.artifact.files import read_small
from tvm_stack.artifact.manifest import Manifest
from tvm_stack.errors import BuildError
from tvm_stack.support.folders import cache_folder
from tvm_stack.support.staging import staged_file

ELIDED = ".../"  # stands in a manifest for the folders of a path, before its last name
_MOST_PLACES = 8  # for each path of one artifact, whose source may have been built from several copies
_MOST_BYTES = 2**20

_Places = dict[str, list[str]]  # paths by the manifest's field, the latest first


def without_paths(manifest: Manifest) -> Manifest:
    """Cuts the paths of a local source, adapter, draft head and calibration text down to their last names."""
    return _changed(manifest, lambda _, name: ELIDED + Path(name).name if name.startswith("/") else name)


def with_paths(manifest: Manifest) -> Manifest:
    """Puts back the paths that this machine built it from. Any other still starts with `ELIDED`."""
    known = _read(manifest)

    def path_of(field: str, name: str) -> str:
        places = known.get(field, []) if name.startswith(ELIDED) else []
        return next(filter(os.path.exists, places), places[0] if places else name)

    return _changed(manifest, path_of)


def remember_paths(manifest: Manifest) -> None:
    """Keeps what `without_paths` drops, for `with_paths`. The manifest must list its files."""
    if not (paths := {field: name for field, name in _names(manifest).items() if name.startswith("/")}):
        return
    known = _read(manifest)
    for field, path in paths.items():
        known[field] = list(dict.fromkeys([path, *known.get(field, [])]))[:_MOST_PLACES]
    try:
        (record := _record(manifest)).parent.mkdir(0o700, parents=True, exist_ok=True)
        with staged_file(record) as partial:
            partial.write_bytes(msgspec.json.encode(known))
    except (OSError, RuntimeError, BuildError):
        warnings.warn(
            f"The cache folder cannot keep where {manifest.name} was built from, so `tvmstack verify` will "
            "need --source. Set XDG_CACHE_HOME to a folder that can be written.",
            stacklevel=2,
        )


def _names(manifest: Manifest) -> dict[str, str]:
    text = manifest.calibration
    source = manifest.source
    names = {
        "model": source.model,
        "lora": source.lora,
        "head": source.draft_head,
        "text": text and text.file,
    }
    return {field: name for field, name in names.items() if isinstance(name, str)}


def _changed(manifest: Manifest, change: Callable[[str, str], str]) -> Manifest:
    names = {field: change(field, name) for field, name in _names(manifest).items()}
    changes: dict[str, object] = {
        "source": replace(
            manifest.source, model=names["model"], lora=names.get("lora"), draft_head=names.get("head")
        )
    }
    if manifest.calibration:
        changes["calibration"] = replace(manifest.calibration, file=names["text"])
    return replace(manifest, **changes)


def _record(manifest: Manifest) -> Path:
    """The record's name stays the same when the artifact is moved, signed, tuned or given a target."""
    weights = sorted(manifest.files[name].sha256 for name in manifest.weight_files)
    key = msgspec.json.encode([_names(without_paths(manifest)), weights])
    return cache_folder() / "sources" / f"{hashlib.sha256(key).hexdigest()[:32]}.json"


def _read(manifest: Manifest) -> _Places:
    try:
        return msgspec.json.decode(read_small(_record(manifest), _MOST_BYTES), type=_Places)
    except (OSError, RuntimeError, ValueError, msgspec.DecodeError):
        return {}
