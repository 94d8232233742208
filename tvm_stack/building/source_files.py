"""Which files a build of a local model may read, found without loading any framework."""

import contextlib
import json
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from tvm_stack.checkpoints.hub import ADAPTER_CONFIG
from tvm_stack.checkpoints.hub_names import gguf_parts

# Any other file in a model's folder counts, so that an unknown one costs a rebuild and never a stale model.
_NOTE = re.compile(
    r"\..*|.*~|(licen[cs]e|notice|readme|todo|notes)|events\.out\..*"
    r"|(?!.*(vocab|merges|dict|tokens)).*\.txt"
    r"|.*\.(md|rst|pdf|html?|docx?|png|jpe?g|gif|svg|webp|log|out|csv|tsv|jsonl|ipynb|sh|bak|tar\.zst)",
    re.IGNORECASE | re.DOTALL,
)
_SETTINGS = re.compile(r".*\.(json|txt|jinja|model|tiktoken)|.*(vocab|spm|bpe).*", re.DOTALL)
_TEXT_MARKS = ("modules.json", "tokenizer*", "vocab.*", "*.model", "tekken.json")
_SUBFOLDERS = ("additional_chat_templates", "custom_generate", "onnx")
_EXTERNAL_DATA = b"\x0a\x08location\x12"  # how protobuf writes that key; the value's length and bytes follow

_Json = TypeVar("_Json")


def source_files(source: Path) -> list[Path]:
    """Lists the files that exist now. `source` is a checkpoint's folder, or a GGUF, ONNX or torch file."""
    if source.is_dir():
        found = [*_checkpoint(source), *_base_model(source)]
    elif source.suffix.lower() == ".onnx":
        found = [source, *_text_files(source.parent), *_text_files(source.parent.resolve().parent)]
        if source.parent.resolve().name == "onnx":
            found += _text_files(source.parent.resolve().parent.parent)
    else:
        found = gguf_parts(source)
    found += [data for path in found if path.suffix.lower() == ".onnx" for data in _external_data(path)]
    return sorted({path for path in found if os.path.isfile(path)})  # noqa: PTH113


def _checkpoint(folder: Path) -> Iterator[Path]:
    yield from _listed(folder)
    yield from _parts(folder)
    yield from _text_files(folder.resolve().parent)
    named = folder / (_read(folder / "config.json", _Config, _Config()).transformers_weights or "")
    yield named
    for index in (*folder.glob("*.index.json"), *([named] if named.name.endswith(".json") else [])):
        shards = _read(index, _Index, _Index()).weight_map.values()
        yield from (place / name for name in shards for place in {folder, index.parent})


def _base_model(folder: Path) -> Iterator[Path]:
    """Transformers follows an adapter's config to its base, where a checkpoint's folder has one."""
    if name := _read(folder / ADAPTER_CONFIG, _Adapter, _Adapter()).base_model_name_or_path:
        yield from _checkpoint(Path(name))


def _text_files(folder: Path) -> Iterator[Path]:
    """An encoder's tokenizer and modules may lie beside its weights or above them, among unrelated files."""
    paths = _listed(folder)
    if any(path.match(mark) for path in paths for mark in _TEXT_MARKS):
        yield from (path for path in paths if _SETTINGS.fullmatch(path.name))
        yield from (path for path in _parts(folder) if not path.is_relative_to(folder / "onnx"))


def _parts(folder: Path) -> Iterator[Path]:
    """The files in the subfolders that belong to the model."""
    modules = [module.path for module in _read(folder / "modules.json", list[_Module], [])]
    for name in (*_SUBFOLDERS, *modules):
        if (folder / name).resolve() != folder.resolve():
            for path in _listed(folder / name):
                yield from (path, *_listed(path))


def _listed(folder: Path) -> list[Path]:
    try:
        return [path for path in folder.iterdir() if not _NOTE.fullmatch(path.name)]
    except (OSError, ValueError):
        return []


def _external_data(model: Path) -> Iterator[Path]:
    """Finds an ONNX file's external data, also that of subgraphs, by a search, which beats parsing."""
    with (
        contextlib.suppress(OSError, ValueError, IndexError),
        model.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        start = 0
        while (start := data.find(_EXTERNAL_DATA, start)) >= 0:
            start += len(_EXTERNAL_DATA) + 1
            if (length := data[start - 1]) > 127:  # seven bits to a byte, the lowest first
                length, start = length - 128 + (data[start] << 7), start + 1
            yield model.parent / os.fsdecode(data[start : start + length])


class _Module(msgspec.Struct):
    path: str = ""


class _Config(msgspec.Struct):
    transformers_weights: str | None = None


class _Index(msgspec.Struct):
    weight_map: dict[str, str] = {}


class _Adapter(msgspec.Struct):
    base_model_name_or_path: str | None = None


def _read(path: Path, kind: type[_Json], default: _Json) -> _Json:
    """A damaged file is for the build to report."""
    try:
        return msgspec.convert(json.loads(path.read_bytes()), kind)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError):
        return default
