"""The settings of one request, and their limits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, TypedDict

from tvm_stack.errors import RequestError
from tvm_stack.runtime.batch import MAX_TOP_LOGPROBS as MAX_TOP_LOGPROBS

# Stop strings are matched on the engine thread, where a slow request slows all the others.
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 1024
MAX_TEMPERATURE = 100
MAX_LOGIT_BIASES = 4096

# What a checkpoint's generation_config.json can set.
CHECKPOINT_SETTINGS = {
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "min_p": float,
    "typical_p": float,
    "epsilon_cutoff": float,
    "eta_cutoff": float,
    "repetition_penalty": float,
}


class Options(TypedDict, total=False):
    """The keyword arguments of the generating methods. `None` means the default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    epsilon_cutoff: float | None
    eta_cutoff: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    min_tokens: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    truncate_prompt_tokens: int | None
    thinking_token_budget: int | None
    logprobs: int | None
    prompt_logprobs: int | None
    cache_salt: str | None
    checkpoint_settings: bool | None


@dataclass(frozen=True)
class SamplingParams:
    """`Options`, checked and with the defaults filled in."""

    max_tokens: int | None = None  # None: until the context is full
    temperature: float = 0.0
    top_k: int = 0  # 0 or -1: off
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0  # end tokens and stop strings do not end an answer before this
    seed: int | None = None  # None or -1: random
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()  # these end an answer even with ignore_eos, and add no text
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None  # keeps the prompt's end; -1: what fits beside max_tokens
    thinking_token_budget: int | None = None  # reasoning is closed once the answer has so many tokens
    logprobs: int | None = None  # alternatives to report for each generated token; None: no logprobs
    prompt_logprobs: int | None = None  # the same for each prompt token
    cache_salt: str = ""  # requests share cached prefixes only if their salts are equal
    checkpoint_settings: bool = True  # false leaves out all that the checkpoint says of generation

    def __post_init__(self) -> None:
        _check_number("max_tokens", self.max_tokens, Integral, 0)
        _check_number("temperature", self.temperature, Real, 0, MAX_TEMPERATURE)
        _check_number("top_k", self.top_k, Integral, -1)
        _check_number("top_p", self.top_p, Real, 0, 1)
        for name in ("min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"):
            _check_number(name, getattr(self, name), Real, 0, 1)
        _check_number("thinking_token_budget", self.thinking_token_budget, Integral, 0)
        if self.truncate_prompt_tokens != -1:
            _check_number("truncate_prompt_tokens", self.truncate_prompt_tokens, Integral, 1)
        switches = dict.fromkeys(("ignore_eos", "skip_special_tokens", "checkpoint_settings"), bool)
        for name, kind in (*switches.items(), ("cache_salt", str)):
            if not isinstance(value := getattr(self, name), kind):
                raise RequestError(f"{name} must be a {kind.__name__}, but is {value!r:.40}.", name)
        _check_number("presence_penalty", self.presence_penalty, Real, -2, 2)
        _check_number("frequency_penalty", self.frequency_penalty, Real, -2, 2)
        _check_number("repetition_penalty", self.repetition_penalty, Real, 0.01, 100)
        _check_number(
            "min_tokens",
            self.min_tokens,
            Integral,
            0,
            math.inf if self.max_tokens is None else self.max_tokens,
        )
        if not isinstance(self.logit_bias, Mapping) or len(self.logit_bias) > MAX_LOGIT_BIASES:
            raise RequestError(
                f"logit_bias must map at most {MAX_LOGIT_BIASES} token ids to numbers.", "logit_bias"
            )
        for token, bias in self.logit_bias.items():
            if not isinstance(token, Integral) or bias is None:
                raise RequestError(
                    f"logit_bias must map token ids to numbers, but has {token!r:.40}.", "logit_bias"
                )
            _check_number("logit_bias", bias, Real, -100, 100)
        _check_number("seed", self.seed, Integral, -(2**63), 2**64 - 1)
        _check_number("logprobs", self.logprobs, Integral, 0, MAX_TOP_LOGPROBS)
        _check_number("prompt_logprobs", self.prompt_logprobs, Integral, 0, MAX_TOP_LOGPROBS)


def resolve(options: Options, generation_defaults: dict[str, float]) -> SamplingParams:
    """The caller's settings, over the checkpoint's, over ours."""
    if unknown := sorted(options.keys() - Options.__optional_keys__):
        raise TypeError(
            f"unknown option {unknown[0]!r}; the options are {', '.join(Options.__annotations__)}"
        )
    values: dict[str, Any] = {
        name: kind(generation_defaults[name])
        for name, kind in CHECKPOINT_SETTINGS.items()
        if name in generation_defaults and options.get("checkpoint_settings") is not False
    }
    values |= {name: value for name, value in options.items() if value is not None}
    values["stop"] = _stop_strings(values.get("stop", ()))
    values["stop_token_ids"] = _stop_tokens(values.get("stop_token_ids", ()))
    return SamplingParams(**values)


def _check_number(name: str, value: Any, kind: type, low: float, high: float = math.inf) -> None:
    if value is None or (isinstance(value, kind) and not isinstance(value, bool) and low <= value <= high):  # type: ignore[operator]
        return
    noun = "an integer" if kind is Integral else "a number"
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    raise RequestError(f"{name} must be {noun} {bounds}, but is {value!r:.40}.", name)


def _stop_tokens(ids: Any) -> frozenset[int]:
    if (
        not isinstance(ids, list | tuple)
        or len(ids) > MAX_STOP_TOKENS
        or not all(isinstance(token, Integral) and not isinstance(token, bool) for token in ids)
    ):
        raise RequestError(
            f"stop_token_ids must be a list of at most {MAX_STOP_TOKENS} token ids, but is {ids!r:.40}.",
            "stop_token_ids",
        )
    return frozenset(map(int, ids))


def _stop_strings(stop: object) -> tuple[str, ...]:
    strings = [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, Sequence) or not all(isinstance(string, str) for string in strings):
        raise RequestError(f"stop must be a string or a list of strings, but is {stop!r:.40}.", "stop")
    if len(strings) > MAX_STOP_STRINGS:
        raise RequestError(f"stop has {len(strings)} strings; give at most {MAX_STOP_STRINGS}.", "stop")
    for string in strings:
        if not 0 < len(string) <= MAX_STOP_LENGTH:
            raise RequestError(
                f"A stop string has {len(string)} characters; each needs 1 to {MAX_STOP_LENGTH}.", "stop"
            )
    return tuple(strings)
