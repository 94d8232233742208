"""From a model's name to a folder of files, downloading from Hugging Face where it must."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars

from tvm_stack.artifact.manifest import Source
from tvm_stack.errors import SourceError

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


@dataclass(frozen=True)
class SourceOptions:
    """How the user asked for a checkpoint to be read."""

    trust_remote_code: bool = False
    lora: str | None = None  # a PEFT adapter to merge
    rope_scaling: str | None = None  # JSON that replaces the config's own


@dataclass(frozen=True)
class Location:
    folder: Path
    source: Source
    options: SourceOptions = field(default_factory=SourceOptions)

    @property
    def name(self) -> str:
        return Path(self.source.model).name


def locate(model: str, revision: str | None = None, options: SourceOptions | None = None) -> Location:
    """Fetches only the small files, so that a model can be refused before its weights download."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        location = Location(path, Source(str(path.resolve()), None))
    elif path.is_file():
        raise SourceError(
            f"{model} is a file. Give the folder that holds config.json and the safetensors files."
        )
    elif (
        not model
        or model.startswith((".", "/", "~"))
        or model.count("/") > 1
        or path.parent.name == "artifacts"
    ):
        raise SourceError(f"There is no folder {model!r}. Check the path, or give a Hugging Face id.")
    else:
        with disable_progress_bars() if not are_progress_bars_disabled() else contextlib.nullcontext():
            folder = _download(model, revision, _SMALL_FILES)
        location = Location(folder, Source(model, folder.name))
    if not (location.folder / "config.json").is_file():
        raise SourceError(
            f"{model} has no config.json. Give a model as Transformers' `save_pretrained` writes it."
        )
    return Location(location.folder, location.source, options or SourceOptions())


def weight_files(location: Location) -> list[Path]:
    """The checkpoint's one file or its shards, downloaded if need be."""
    folder, names = location.folder, [SINGLE_FILE]
    sharded = (folder / INDEX_FILE).is_file() and not (folder / SINGLE_FILE).is_file()
    if sharded:
        files = read_json(folder / INDEX_FILE).get("weight_map")
        if (
            not files
            or not isinstance(files, dict)
            or not all(isinstance(name, str) for name in files.values())
        ):
            raise SourceError(f"{folder / INDEX_FILE} has no weight_map. Download or save the model again.")
        names = sorted(set(files.values()))
    if location.source.revision and not all((folder / name).is_file() for name in names):
        _download(location.source.model, location.source.revision, names)
    if missing := [name for name in names if not (folder / name).is_file()]:
        remedy = (
            f"{INDEX_FILE} lists it, so download or copy the model again"
            if sharded
            else "Weights are read from safetensors only; `save_pretrained` converts other files"
        )
        raise SourceError(f"{location.source.model} lacks {', '.join(missing)}. {remedy}.")
    return [folder / name for name in names]


@contextlib.contextmanager
def as_plain_utf8(folder: Path) -> Iterator[Path]:
    """The folder, or a linked copy without the byte-order marks that Transformers cannot read."""

    def encoding(path: Path) -> str | None:
        if not any(map(path.match, ("*.json", "*.txt", "*.jinja"))) or not path.is_file():
            return None
        with path.open("rb") as file:
            start = file.read(3)
        return (
            "utf-8-sig"
            if start == b"\xef\xbb\xbf"
            else "utf-16"
            if start[:2] in (b"\xff\xfe", b"\xfe\xff")
            else None
        )

    with tempfile.TemporaryDirectory() as copy:
        try:
            encodings = {path: encoding(path) for path in folder.iterdir()}
            for path, marked in encodings.items():
                if marked:
                    Path(copy, path.name).write_text(path.read_text(marked), "utf-8")
                else:
                    Path(copy, path.name).symlink_to(path.absolute())
        except (OSError, UnicodeError) as error:
            raise SourceError(f"Cannot read the files in {folder}: {error}.") from error
        yield Path(copy) if any(encodings.values()) else folder


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())  # from bytes, json takes UTF-16 and a BOM too
    except (OSError, ValueError, RecursionError) as error:
        raise SourceError(f"Cannot read {path} as JSON: {error}.") from error
    if not isinstance(value, dict):
        raise SourceError(f"{path} must hold a JSON object.")
    return value


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(
            snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"])
        )
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise SourceError(
            f"{model!r} is not a folder here, and Hugging Face did not supply it ({reason}). "
            "Check the name and the network; a gated model needs `hf auth login`."
        ) from error
