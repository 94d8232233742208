"""The settings of one transcription, checked against a speech model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypedDict

from tvm_stack.artifact.sound import SpeechInfo
from tvm_stack.engine.input_processor import InputProcessor
from tvm_stack.engine.options import Options, SamplingParams, resolve
from tvm_stack.errors import RequestError

MAX_SECONDS = 4 * 3600
MAX_PROMPT_CHARACTERS = 2**16

_FALLBACK = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_TOP_K = 50  # as Transformers samples, unless a checkpoint says otherwise


class SpeechKeywords(TypedDict, total=False):
    """The keyword arguments of `transcribe`. `None` means the default."""

    language: str | None  # a code or an English name; by default it is detected
    task: Literal["transcribe", "translate"] | None
    prompt: str | None  # text that is taken to come before each window
    timestamps: bool | None  # a sound of more than one window always has them
    temperature: float | Sequence[float] | None  # each is tried until a text passes; 0 is 0, 0.2 ... 1
    seed: int | None
    condition_on_previous_text: bool | None
    cache_salt: str | None


@dataclass(frozen=True)
class SpeechParams:
    language: str | None
    task: str
    prompt: list[int]
    timestamps: bool
    tries: list[SamplingParams]
    conditioned: bool


def resolve_speech(keywords: SpeechKeywords, info: SpeechInfo, processor: InputProcessor) -> SpeechParams:
    if unknown := sorted(keywords.keys() - SpeechKeywords.__optional_keys__):
        names = ", ".join(SpeechKeywords.__annotations__)
        raise TypeError(f"unknown option {unknown[0]!r}; the options are {names}")
    kinds = {"language": str, "prompt": str, "timestamps": bool, "condition_on_previous_text": bool}
    for name, kind in kinds.items():
        if not isinstance(value := keywords.get(name), kind | None):
            raise RequestError(f"{name} must be a {kind.__name__}, but is {value!r:.40}.", name)
    task = keywords.get("task") or info.task
    if task == "translate" and not info.languages:
        raise RequestError("This model knows only English, so it cannot translate. Transcribe instead.")
    if task not in ("transcribe", "translate"):
        raise RequestError(f"task must be 'transcribe' or 'translate', but is {task!r:.40}.", "task")
    timestamps, conditioned = keywords.get("timestamps"), keywords.get("condition_on_previous_text")
    return SpeechParams(
        _language(keywords.get("language"), info),
        task,
        _prompt(keywords.get("prompt") or "", processor),
        info.return_timestamps if timestamps is None else timestamps,
        _tries(keywords, {"top_k": _TOP_K} | processor.generation_defaults),
        info.condition_on_prev_tokens if conditioned is None else conditioned,
    )


def _language(given: str | None, info: SpeechInfo) -> str | None:
    codes, names = info.languages or ["en"], info.names
    name = (given or "").strip().lower()
    if not name:
        return info.language if info.languages else "en"
    if name == "auto" and info.languages:
        return None
    code = names.get(name, re.split("[-_]", "en" if name == "auto" else name)[0])  # as in pt-BR
    if code not in codes:
        raise RequestError(
            f"This model does not know the language {given!r:.40}. Give one of {', '.join(sorted(codes))}.",
            "language",
        )
    return code


def _prompt(text: str, processor: InputProcessor) -> list[int]:
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise RequestError(
            f"prompt has {len(text)} characters, and the limit is {MAX_PROMPT_CHARACTERS}. Give its end.",
            "prompt",
        )
    # Cut like this, the spelling of a control token or of a timestamp stays text.
    pieces = re.split(r"(?<=<)(?=\|)", f" {text.strip()}") if text.strip() else []
    return [token for piece in pieces for token in processor.tokenize(piece, add_special_tokens=False)]


def _tries(keywords: SpeechKeywords, defaults: dict[str, float]) -> list[SamplingParams]:
    given = keywords.get("temperature")
    temperatures: Sequence[float]
    if isinstance(given, list | tuple) and given:
        temperatures = given
    else:
        temperatures = _FALLBACK if given is None or given == 0 else [given]  # type: ignore[list-item]
    if None in temperatures:
        raise RequestError("temperature must be a number or a list of them, but has None.", "temperature")
    # With a seed of its own, a sound gives the same text each time, even where a window is tried again.
    params = resolve(Options(seed=keywords.get("seed") or 0, cache_salt=keywords.get("cache_salt")), defaults)
    return [replace(params, temperature=temperature) for temperature in temperatures]
