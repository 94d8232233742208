"""From a model's name to its files, downloading from Hugging Face where it must."""

import contextlib
import json
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from tvm_stack.artifact.manifest import Source
from tvm_stack.checkpoints.download import download_file, download_folder, find_snapshot, listed_files
from tvm_stack.checkpoints.hub_names import HubName, choose_gguf, gguf_parts, holds_only_gguf, hub_name
from tvm_stack.errors import SourceError, UnsupportedModelError
from tvm_stack.support.scratch import scratch_folder

SINGLE_FILE = "model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
_WEIGHT_FILES = (SINGLE_FILE, "pytorch_model.bin")  # in order of preference; either may have an index instead
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
TEMPLATE_FOLDER = "additional_chat_templates"
GENERATION_CODE = "custom_generate/generate.py"
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", f"{TEMPLATE_FOLDER}/*.jinja"]
_CODE_FILES = ["*.py", "*.bpe", "*.spm", "*.codes", "*.tokenizer", GENERATION_CODE]  # with what code may read
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class SourceOptions:
    """How the user asked for a checkpoint to be read."""

    trust_remote_code: bool = False
    lora: str | None = None  # a PEFT adapter to merge
    rope_scaling: str | None = None  # JSON that replaces the config's own
    lora_revision: str | None = None


@dataclass(frozen=True)
class Location:
    folder: Path
    source: Source
    options: SourceOptions = field(default_factory=SourceOptions)
    gguf: Path | None = None  # a file in `folder` that holds the whole model
    adapter: Path | None = None  # the adapter's file of weights, beside its config

    @property
    def name(self) -> str:
        path = Path(self.source.model)
        if self.gguf:
            return re.sub(r"(-00001-of-\d{5})?\.gguf$", "", path.name, flags=re.IGNORECASE)
        cached = path.parent.name == "snapshots" and path.parent.parent.name.startswith("models--")
        return path.parent.parent.name.rpartition("--")[2] if cached else path.name

    @property
    def may_be_quantized(self) -> bool:
        return bool(self.gguf or quantization_of(self.folder))


def locate(model: str, revision: str | None = None, options: SourceOptions | None = None) -> Location:
    """Fetches only the small files, so that a model can be refused before its weights download."""
    options = options or SourceOptions()
    adapter, lora, lora_commit = (None, None, None) if options.lora is None else _locate_adapter(options)
    remote = hub_name(model, revision)
    if adapter and remote and not remote.revision and not remote.path and not remote.tag:
        stated = read_json(adapter.parent / ADAPTER_CONFIG)
        if stated.get("base_model_name_or_path") == remote.repo and stated.get("revision"):
            remote = replace(remote, revision=str(stated["revision"]))  # the one that it was trained on
    path, gguf = Path(model).expanduser(), None
    if remote and (remote.path or remote.tag):
        gguf, name, commit = _download_gguf(remote)
    elif not remote and (path.is_file() or (path.suffix.lower() == ".gguf" and not path.is_dir())):
        gguf = _local_gguf(model, revision)
        name, commit = str(gguf), None
    else:
        folder, name, commit = _locate_folder(remote or model, revision, options, "config.json")
        if commit and holds_only_gguf(listed_files(name, folder)):
            gguf, name, commit = _download_gguf(HubName(name, commit))
        else:
            _require_config(folder, model)
            if commit:
                _download_modules(folder, name, commit)
            if _holds_adapter(folder, name, commit) and not (adapter and adapter.parent.samefile(folder)):
                return _with_own_adapter(folder, name, commit, options)
    source = Source(name, commit, lora, lora_commit, options.rope_scaling, options.trust_remote_code)
    return Location(gguf.parent if gguf else folder, source, options, gguf, adapter)


def _holds_adapter(folder: Path, name: str, commit: str | None) -> bool:
    """A config that training left behind without its weights is no adapter."""
    return (folder / ADAPTER_CONFIG).is_file() and any(
        _is_at_hand(folder, name, commit, file) for file in _ADAPTER_FILES
    )


def _with_own_adapter(folder: Path, name: str, commit: str | None, options: SourceOptions) -> Location:
    """As in Transformers, a folder's adapter goes on its own weights, and a repository's on its base."""
    base = commit and read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    if options.lora is not None or (commit and not (isinstance(base, str) and hub_id_of(base))):
        reason = "only one can be merged" if options.lora else f"its base, {base}, is not on Hugging Face"
        raise UnsupportedModelError(
            f"{name} holds a PEFT adapter ({ADAPTER_CONFIG}), and {reason}. If its own weights have that "
            "adapter merged in already, build from a copy without the file."
        )
    warnings.warn(
        f"{name} holds a PEFT adapter, which is merged into {base or 'the weights beside it'}, as "
        f"Transformers applies it. To build its own weights alone, use a copy without {ADAPTER_CONFIG}.",
        stacklevel=2,
    )
    options = replace(options, lora=name, lora_revision=commit)
    return locate(base or name, commit if base == name else None, options)


def _download_modules(folder: Path, repo: str, commit: str) -> None:
    """The subfolders that sentence-transformers' modules.json lists, each with one copy of its weights."""
    try:
        paths = {str(module["path"]) for module in json.loads((folder / "modules.json").read_bytes())} - {""}
    except (OSError, ValueError, TypeError, KeyError):
        return  # there is none, or whoever reads it will say what is wrong
    for choice in _WEIGHT_FILES:
        lacking = [path for path in paths if not any((folder / path / x).is_file() for x in _WEIGHT_FILES)]
        if patterns := [f"{path}/{file}" for path in lacking for file in (*_SMALL_FILES, choice)]:
            download_folder(repo, commit, patterns, "modules.json")


def hub_id_of(name: str) -> str | None:
    """OWNER/REPOSITORY, from an id, a GGUF file's id, or a path into the Hub cache."""
    if cached := re.search(r"models--([^/]+?)--([^/]+)", name):
        return f"{cached[1]}/{cached[2]}"
    match = re.fullmatch(r"([\w-][\w.-]*/[\w.-]+)(/.+\.gguf)?", name)
    return match[1] if match else None


def locate_again(source: Source, moved_to: str | None = None, trust_remote_code: bool = False) -> Location:
    """What an artifact was built from. Leave to run code comes from the user, never from the record."""
    options = SourceOptions(trust_remote_code, source.lora, source.rope_scaling, source.lora_revision)
    return locate(moved_to, None, options) if moved_to else locate(source.model, source.revision, options)


def _locate_folder(
    name: HubName | str, revision: str | None, options: SourceOptions, marker: str
) -> tuple[Path, str, str | None]:
    """The folder, and the name and commit by which to find it again. A string is a path."""
    if isinstance(name, HubName):
        patterns = _SMALL_FILES + _CODE_FILES * options.trust_remote_code
        folder = download_folder(name.repo, name.revision, patterns, marker)
        return folder, name.repo, folder.name
    path = Path(name).expanduser()
    if not (name and path.is_dir()):
        raise SourceError(f"There is no folder {name!r}. Check the path, or give a Hugging Face id.")
    if (path / "snapshots").is_dir() and not (path / marker).exists():
        path = _snapshot(path, revision or "main")
    elif revision:
        raise SourceError(f"{name} is a folder, and --revision is for a Hugging Face id. Leave it out.")
    return path, str(path.resolve()), None


def _snapshot(cache: Path, revision: str) -> Path:
    """A revision's folder, within one model's folder of the Hub cache."""
    ref = cache / "refs" / revision
    folder = cache / "snapshots" / (ref.read_text("utf-8").strip() if ref.is_file() else revision)
    if not folder.is_dir():
        found = ", ".join(sorted(path.name for path in (cache / "snapshots").iterdir())) or "none"
        raise SourceError(f"{cache} has no revision {revision!r}. Give --revision one of: {found}.")
    return folder


def _require_config(folder: Path, model: str) -> None:
    if (folder / "config.json").is_file():
        if versions := read_json(folder / "config.json").get("configuration_files"):
            raise UnsupportedModelError(
                f"The config.json of {model} refers to others by configuration_files ({versions}). "
                "In a copy of the checkpoint, put the newest of them in its place."
            )
        return
    if (folder / ADAPTER_CONFIG).is_file():
        base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path") or "its base model"
        raise SourceError(f"{model} is a PEFT adapter. Build {base} with `--lora {model}`.")
    files = sorted(path.name for path in folder.glob("*.gguf")) or ["NAME.gguf"]
    raise SourceError(
        f"{model} has no config.json{_broken_links(folder, ['config.json'])}. Give a model as Transformers' "
        f"`save_pretrained` writes it, or one GGUF file, as {model.rstrip('/')}/{files[0]}."
    )


def _local_gguf(model: str, revision: str | None) -> Path:
    path = Path(model).expanduser()
    if not path.is_file():
        raise SourceError(f"There is no file {model!r}. Check the path, or give OWNER/REPOSITORY/NAME.gguf.")
    _refuse_pointer(path)
    if _start_of(path, 4) != b"GGUF":
        raise SourceError(
            f"{model} is a file, but not a GGUF file. Give the folder that holds config.json and the weights."
        )
    if revision:
        raise SourceError(f"{model} is a file, and --revision is for a Hugging Face id. Leave it out.")
    return path.parent.resolve() / path.name  # in the Hub cache, the link has the only good name


def _download_gguf(name: HubName) -> tuple[Path, str, str | None]:
    """The model's first file, and the name and commit by which to find it again."""
    repo, revision, path = name.repo, name.revision, name.path
    if name.tag or not path.lower().endswith(".gguf"):
        snapshot = find_snapshot(repo, revision)
        revision, path = snapshot.name, choose_gguf(name, listed_files(repo, snapshot))
    files, parts = [], gguf_parts(PurePath(path))
    for part in parts:
        if not (file := download_file(repo, revision, str(part))):
            raise SourceError(f"{repo} has no file {part}. Check its name on the model's page.")
        files.append(file)
        revision = file.parents[len(part.parts) - 1].name
    return files[0], f"{repo}/{parts[0]}", revision


def _locate_adapter(options: SourceOptions) -> tuple[Path, str, str | None]:
    assert options.lora is not None
    remote = hub_name(options.lora, options.lora_revision)
    if remote and (remote.path or remote.tag):
        raise SourceError(f"There is no folder {options.lora!r}. Give --lora a folder or a whole repository.")
    wanted = remote or options.lora
    folder, name, commit = _locate_folder(wanted, options.lora_revision, options, ADAPTER_CONFIG)
    if not (folder / ADAPTER_CONFIG).is_file():
        raise SourceError(f"{options.lora} has no {ADAPTER_CONFIG}. Give --lora a folder that PEFT saved.")
    files = _find_weights(folder, name, commit, _ADAPTER_FILES)
    return files[0], name, commit


def weight_files(location: Location) -> list[Path]:
    """The checkpoint's one file or its shards, downloaded if need be."""
    if location.gguf:
        return gguf_parts(location.gguf)
    folder, model, commit = location.folder, location.source.model, location.source.revision
    config = folder / "config.json"
    if (named := read_json(config).get("transformers_weights") if config.is_file() else None) is None:
        return _find_weights(folder, model, commit, _WEIGHT_FILES)
    if not re.fullmatch(r"(?!/|.*\.\./).+\.safetensors(\.index\.json)?", str(named)):
        raise SourceError(
            f"transformers_weights in {config} is {named!r}, but must name a safetensors file or index in "
            "that folder. Correct it."
        )
    listed = named.endswith(".json") and _is_at_hand(folder, model, commit, named)
    names = _shards(folder / named) if listed else [named]
    return [file for name in names for file in _find_weights(folder, model, commit, (name,))]


def _is_at_hand(folder: Path, model: str, commit: str | None, name: str) -> bool:
    """Downloads the file if it must and can."""
    return (folder / name).is_file() or bool(commit and download_file(model, commit, name))


def _find_weights(folder: Path, model: str, commit: str | None, choices: tuple[str, ...]) -> list[Path]:
    indexes = {name: folder / f"{name}.index.json" for name in choices}
    options = {
        name: _shards(index) if index.is_file() and not (folder / name).is_file() else [name]
        for name, index in indexes.items()
    }

    def here(name: str) -> bool:
        return (folder / name).is_file()

    for present in (here, partial(_is_at_hand, folder, model, commit)):
        for names in options.values():
            if all(map(present, names)):
                for name in names:
                    _refuse_pointer(folder / name)
                return [folder / name for name in names]
    for choice, index in indexes.items():
        if index.is_file():
            missing = [name for name in options[choice] if not here(name)]
            raise SourceError(
                f"{model} lacks {', '.join(missing)}{_broken_links(folder, missing)}. "
                f"{index.name} lists it, so download or copy the model again."
            )
    others = sorted(path.name for path in folder.glob("*.safetensors") if path.is_file())
    remedy = f"If {others[0]} holds the weights, rename it" if others else "Download or copy the model again"
    raise SourceError(f"{model} lacks {' or '.join(choices)}{_broken_links(folder, [*choices])}. {remedy}.")


def _shards(index: Path) -> list[str]:
    files = read_json(index).get("weight_map")
    if not files or not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise SourceError(f"{index} has no weight_map. Download or save the model again.")
    return sorted(set(files.values()))


def _broken_links(folder: Path, names: list[str]) -> str:
    if not any((folder / name).is_symlink() for name in names):
        return ""
    return " (it is a broken link: copy a Hub cache with its `blobs`, or with `cp -L`)"


def _start_of(path: Path, count: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from error


def _refuse_pointer(path: Path) -> None:
    if _start_of(path, len(_LFS_POINTER)) == _LFS_POINTER:
        raise SourceError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")


def quantization_of(folder: Path) -> dict[str, Any] | None:
    """Reads it from config.json, or from the file that ModelOpt or an early tool wrote beside it."""
    config = read_json(folder / "config.json")
    for section in (config, config.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            if isinstance(section, dict) and (found := section.get(key)):
                return found if isinstance(found, dict) else {"quant_method": found}
    for name, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        if (folder / name).is_file():
            return {"quant_method": method} | read_json(folder / name)
    if (folder / "hf_quant_config.json").is_file():
        section = read_json(folder / "hf_quant_config.json").get("quantization")
        return {"quant_method": "modelopt"} | (section if isinstance(section, dict) else {})
    return None


@contextlib.contextmanager
def as_plain_utf8(folder: Path) -> Iterator[Path]:
    """Yields the folder, or a linked copy without the byte-order marks that Transformers cannot read."""

    def marked_encoding(path: Path) -> str | None:
        if not any(map(path.match, ("*.json", "*.txt", "*.jinja"))) or not path.is_file():
            return None
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(3))  # given no more, it goes by the mark alone
        return None if encoding == "utf-8" else encoding

    with scratch_folder() as copy:
        try:
            paths = [path for path in folder.iterdir() if path.name != TEMPLATE_FOLDER]
            encodings = {
                path: marked_encoding(path) for path in (*paths, *folder.glob(f"{TEMPLATE_FOLDER}/*"))
            }
            (copy / TEMPLATE_FOLDER).mkdir()
            for path, marked in encodings.items():
                if marked:
                    (copy / path.relative_to(folder)).write_text(path.read_text(marked), "utf-8")
                else:
                    (copy / path.relative_to(folder)).symlink_to(path.absolute())
        except (OSError, UnicodeError) as error:
            raise SourceError(f"Cannot read the files in {folder}: {error}.") from error
        yield copy if any(encodings.values()) else folder


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())  # from bytes, json takes UTF-16 and a BOM too
    except (OSError, ValueError, RecursionError) as error:
        raise SourceError(f"Cannot read {path} as JSON: {error}. Correct it, or copy it again.") from error
    if not isinstance(value, dict):
        raise SourceError(f"{path} must hold a JSON object.")
    return value
