"""The ways to name a model on Hugging Face, and which of a repository's GGUF files a name stands for."""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import TypeVar

from huggingface_hub import constants, errors, parse_hf_uri

from tvm_stack.errors import SourceError

AnyPath = TypeVar("AnyPath", bound=PurePath)

_ADDRESS = re.compile(r"\w+://|(hf|huggingface)\.co/", re.IGNORECASE)
_USUAL_TAGS = ("Q4_K_M", "Q8_0")  # what llama.cpp takes, in this order, from a name with no tag
# Files beside a model's own: its image encoder, calibration data and draft models.
_COMPANION = re.compile(r"mmproj|imatrix\.|^imatrix|^(mtp|eagle3|dflash|dspark)-", re.IGNORECASE)
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


@dataclass(frozen=True)
class HubName:
    repo: str
    revision: str | None = None
    path: str = ""  # a file or a folder of the repository
    tag: str = ""  # a quantization such as Q4_K_M, a file's name, or `latest`


def hub_name(name: str, revision: str | None = None) -> HubName | None:
    """Reads OWNER/REPOSITORY[/PATH][:TAG], or the same as an address. None for a path on this machine."""
    if not name or Path(name).expanduser().exists():
        return None
    tag = match[1] if (match := re.search(r"(?<=.):([\w.+-]+)$", name)) else ""
    body = name.removesuffix(f":{tag}") if tag else name
    if _ADDRESS.match(name):
        return _from_address(body, revision, tag)
    words = body.rstrip("/").split("/")
    repo, path = "/".join(words[:2]), "/".join(words[2:])
    local = name.startswith((".", "/", "~")) or Path(name).parent.name == "artifacts"
    if local or (Path(words[0]).is_dir() if path else repo.lower().endswith(".gguf")):
        return None
    return HubName(repo, revision, path, tag)


def _from_address(address: str, revision: str | None, tag: str) -> HubName:
    try:
        found = parse_hf_uri(address, constants.ENDPOINT)
    except errors.HfUriError as error:
        raise SourceError(
            f"{address} is not the address of a model or a file on Hugging Face. Give "
            "OWNER/REPOSITORY, or download the model and give its path."
        ) from error
    if found.type != "model":
        raise SourceError(f"{address} is a {found.type} on Hugging Face. Give the address of a model.")
    if revision and found.revision not in (None, revision):
        raise SourceError(f"{address} names the revision {found.revision!r}. Leave --revision out.")
    return HubName(found.id, found.revision or revision, found.path_in_repo.rstrip("/"), tag)


def gguf_parts(path: AnyPath) -> list[AnyPath]:
    """Every file of a model that `llama-gguf-split` has cut, from the name of any one."""
    if not (match := _PART.fullmatch(path.name)):
        return [path]
    return [path.with_name(f"{match[1]}-{n + 1:05}-of-{match[3]}.gguf") for n in range(int(match[3]) or 1)]


def gguf_models(files: list[str]) -> list[str]:
    """The first file of each model among a repository's files. Plainer, shorter names come first."""
    paths = (PurePath(file) for file in files if file.lower().endswith(".gguf"))
    firsts = {str(gguf_parts(path)[0]) for path in paths if not _COMPANION.search(path.name)}
    return sorted(firsts, key=lambda file: (len(file), file))


def holds_only_gguf(files: list[str]) -> bool:
    """Such a repository often has the original's config.json too."""
    weights = (file for file in files if re.fullmatch(r"[^/]*(\.safetensors|model[^/]*\.bin)", file))
    return bool(gguf_models(files)) and not any(weights)


def choose_gguf(name: HubName, files: list[str]) -> str:
    """The model under the name's path that has its tag, as a whole word and in either case."""
    models = gguf_models(files)
    inside = [file for file in models if not name.path or file.startswith(f"{name.path}/")]
    if name.tag in ("", "latest"):
        found = next(filter(None, (_tagged(inside, tag) for tag in _USUAL_TAGS)), inside)
    else:
        found = _tagged(inside, name.tag)
    if not found:
        wanted = (f" under {name.path}" if name.path else "") + (f" named {name.tag}" if name.tag else "")
        remedy = (
            f"Give {name.repo}/FILE, with one of: {', '.join(sorted(models))}."
            if models
            else f"For its Transformers checkpoint, give {name.repo} alone."
        )
        raise SourceError(f"{name.repo} has no GGUF model{wanted}. {remedy}")
    if len(found) > 1:
        warnings.warn(
            f"{len(found)} files of {name.repo} fit that name, and {found[0]} is used. "
            f"For another, give its path, as in {name.repo}/{found[1]}.",
            stacklevel=2,
        )
    return found[0]


def _tagged(files: list[str], tag: str) -> list[str]:
    """F16 is not BF16, nor is Q6_K Q6_K_L. A folder's name counts only where no file's has the tag."""
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}([./-]|$)", re.IGNORECASE)
    return [file for file in files if pattern.search(PurePath(file).name)] or [*filter(pattern.search, files)]
