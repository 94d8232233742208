"""Files from Hugging Face, and what to tell the user when they do not come."""

import contextlib
import logging
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import (
    constants,
    errors,
    get_cached_repo_tree,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars

from tvm_stack.checkpoints.hub_names import holds_only_gguf
from tvm_stack.errors import SourceError
from tvm_stack.support.full_disk import room_errors

# Files whose absence changes what a model answers, where any other's stops the build or changes nothing.
_DECISIVE = re.compile(
    r"(generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|adapter_config|modules"
    r"|sentence_bert_config|config_sentence_transformers)\.json|chat_template\.jinja|additional_chat_templates/.*"
)


def download_folder(repo: str, revision: str | None, patterns: list[str], marker: str) -> Path:
    """The snapshot with these small files. Without a network, a cached one that has `marker` will do.

    A pattern reaches into a subfolder only if it names one.
    """
    with _room_for(repo), _explained(repo, revision), _quiet():
        try:
            # The client's `*` also matches a slash.
            top = snapshot_download(
                repo, revision=revision, allow_patterns=[marker, *patterns], ignore_patterns=["*/*"]
            )
            folder, nested = Path(top), [pattern for pattern in patterns if "/" in pattern]
            if (folder / marker).is_file():
                snapshot_download(repo, revision=folder.name, allow_patterns=[marker, *nested])
            return folder
        except errors.LocalEntryNotFoundError as error:
            if isinstance(error, errors.IncompleteSnapshotError):
                if holds_only_gguf(listed_files(repo, folder := Path(error.snapshot_path))):
                    return folder  # none of its small files is read
            # Transformers fetches only the files that it reads, and ours are wider patterns.
            cached = try_to_load_from_cache(repo, marker, revision=revision)
            if not isinstance(cached, str):
                raise
        folder = Path(cached).parent
        listed = listed_files(repo, folder)
    if missing := [name for name in listed if _DECISIVE.fullmatch(name) and not (folder / name).is_file()]:
        raise SourceError(
            f"Hugging Face cannot be reached, and the cached {repo} lacks {', '.join(missing)}, without "
            "which it would answer otherwise. Build it once with a network."
        )
    warnings.warn(
        f"Hugging Face cannot be reached, and the cache holds only part of {repo}: "
        f"{', '.join(sorted(path.name for path in folder.iterdir()))}. These files are used.",
        stacklevel=2,
    )
    return folder


def find_snapshot(repo: str, revision: str | None) -> Path:
    """A revision's folder in the cache, named after its commit. Only the list of files is downloaded."""
    with _room_for(repo), _explained(repo, revision), _quiet():
        return Path(snapshot_download(repo, revision=revision, allow_patterns=[]))


def listed_files(repo: str, snapshot: Path) -> list[str]:
    """The repository's files at that commit. Where the cache has no list of them, those that it holds."""
    try:
        return [entry.path for entry in get_cached_repo_tree(repo, revision=snapshot.name)]
    except errors.CachedRepoTreeNotFoundError:
        return [str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()]


def download_file(repo: str, revision: str | None, name: str) -> Path | None:
    """Returns None if the repository has no such file."""
    with _room_for(repo), _explained(repo, revision, name):
        try:
            return Path(hf_hub_download(repo, name, revision=revision))
        except errors.RemoteEntryNotFoundError:
            return None


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Without progress bars, or the client's complaint when no file matches the patterns."""

    def is_news(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("No files matched")

    (logger := logging.getLogger(snapshot_download.__module__)).addFilter(is_news)
    try:
        with contextlib.nullcontext() if are_progress_bars_disabled() else disable_progress_bars():
            yield
    finally:
        logger.removeFilter(is_news)


def _room_for(repo: str) -> contextlib.AbstractContextManager[None]:
    return room_errors(f"download {repo}", Path(constants.HF_HUB_CACHE), "HF_HOME chooses another folder.")


@contextlib.contextmanager
def _explained(repo: str, revision: str | None, name: str = "") -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise SourceError(
            f"{repo} is a gated model. Accept its terms at {constants.ENDPOINT}/{repo}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise SourceError(
            f"{repo} has no revision {revision or 'main'!r}. Give --revision a branch, a tag or a commit."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise SourceError(
            f"{repo!r} is not a folder here, and Hugging Face has no model of that name that you may read. "
            "Check the name; a private model needs `hf auth login`."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        wanted = (f"{name} of " if name else "") + repo + (f" at {revision}" if revision else "")
        cause = (
            "HF_HUB_OFFLINE is set. Unset it"
            if constants.HF_HUB_OFFLINE
            else f"Hugging Face did not supply it ({_reason(error.__cause__ or error)}). "
            "Check the name and the network"
        )
        raise SourceError(
            f"{wanted} is not on this machine, and {cause}, or give a folder that holds the model."
        ) from error
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise SourceError(
            f"{repo!r} is not a folder here, and Hugging Face did not supply it ({_reason(error)}). "
            "Check the name and the network; a gated model needs `hf auth login`."
        ) from error


def _reason(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
