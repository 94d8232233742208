"""The request bodies of OpenAI's two endpoints, and what they refuse."""

import hashlib
import re
from typing import Annotated, Any, ClassVar

import msgspec

from tvm_stack.engine.chat.template import ChatSettings
from tvm_stack.engine.options import MAX_LOGIT_BIASES, MAX_TOP_LOGPROBS, Options
from tvm_stack.engine.scheduling.overtaking import BRIEF_ANSWER
from tvm_stack.errors import RequestError
from tvm_stack.server.parsing import Fields, Neutral

DEFAULT_TEMPERATURE = 1.0  # OpenAI's clients expect it, where Python callers expect greedy decoding
MAX_N = 128
MAX_SEQUENCES = 256  # prompts times n

# These fields are from OpenAI, vLLM and llama.cpp.
PROMPT_NEUTRAL: Neutral = {
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "functions": ([],),
    "function_call": ("none", "auto"),
}
_NEUTRAL: Neutral = PROMPT_NEUTRAL | {
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "repeat_penalty": (1,),
    "mirostat": (0,),
    "dynatemp_range": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "n_predict": (-1,),
    "n_probs": (0,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "stop_token_ids": ([],),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "truncate_prompt_tokens": (),
    "prompt_logprobs": (),
    "prompt_embeds": (),
    "do_sample": (),
    "max_new_tokens": (),
    "min_new_tokens": (),
    "num_beams": (1,),
    "no_repeat_ngram_size": (0,),
    "stop_sequences": ([],),
    "top_a": (0,),
    "top_n_sigma": (0, -1),
    "tfs_z": (1,),
    "samplers": (),
    "spaces_between_special_tokens": (True,),
    "priority": (0,),
    "lora": ([],),
    "suffix": ("",),
    "structured_outputs": (),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "grammar": ("",),
    "json_schema": (),
    "reasoning_effort": (),
    "include_reasoning": (True,),
    "verbosity": ("medium",),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "moderation": (),
}
# These fields are for OpenAI's own storage, billing and speed, or tune what those above leave off.
_IDLE = frozenset(
    (
        *("store", "metadata", "service_tier", "prediction", "request_id"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt"),
        *("repeat_last_n", "mirostat_tau", "mirostat_eta", "min_keep"),
    )
)

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Alternatives = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOP_LOGPROBS)]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(Fields, kw_only=True):
    """What both endpoints take. The engine checks the ranges of the settings that it shares by name."""

    idle: ClassVar[frozenset[str]] = _IDLE

    n: Annotated[int, msgspec.Meta(ge=1, le=MAX_N)] = 1
    best_of: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, Any] = msgspec.field(default_factory=dict)
    seed: int | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool = False
    response_format: dict[str, Any] | None = None
    checkpoint_settings: bool = True
    # Some clients give an object for the user.
    user: Any = None
    safety_identifier: Any = None
    cache_salt: str = ""
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)

    def sequences(self) -> int:
        return self.n

    def is_brief(self) -> bool:
        most = self._own_options()["max_tokens"]
        return self.sequences() == 1 and most is not None and most <= BRIEF_ANSWER

    def options(self, default_temperature: float, share_prefixes: bool) -> Options:
        if self.best_of not in (None, self.n):
            raise RequestError(
                f"best_of is {self.best_of}, but this server does not rank answers. "
                f"Leave it out, or set it to n, which is {self.n}.",
                "best_of",
            )
        if len(self.logit_bias) > MAX_LOGIT_BIASES:
            raise RequestError(f"logit_bias must have at most {MAX_LOGIT_BIASES} entries.", "logit_bias")
        if not self.checkpoint_settings:
            default_temperature = DEFAULT_TEMPERATURE
        return self._own_options() | Options(
            min_tokens=self.min_tokens,
            temperature=default_temperature if self.temperature is None else self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            typical_p=self.typical_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias={_token_id(key): bias for key, bias in self.logit_bias.items()},
            stop=self.stop or None,
            ignore_eos=self.ignore_eos,
            seed=self.seed,
            cache_salt=self._salt(share_prefixes),
            checkpoint_settings=self.checkpoint_settings,
        )

    def _salt(self, share_prefixes: bool) -> str:
        """Requests share prefixes only if they agree in all that says whose they are."""
        owner = [self.cache_salt, *((None, None) if share_prefixes else (self.user, self.safety_identifier))]
        if all(part in ("", None) for part in owner):
            return ""
        return hashlib.sha256(msgspec.json.encode(owner, order="sorted")).hexdigest()

    def _own_options(self) -> Options:
        """The options that the endpoints spell differently."""
        return Options(max_tokens=self.max_tokens)


class CompletionBody(Body, kw_only=True):
    neutral: ClassVar[Neutral] = _NEUTRAL | {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "chat_template_kwargs": ({},),
        "add_special_tokens": (True,),
        "max_completion_tokens": (),
        "top_logprobs": (0,),
    }

    prompt: str | list[Any]
    max_tokens: int | None = 16  # OpenAI's default
    logprobs: _Alternatives | None = None
    echo: bool = False

    def prompts(self) -> list[Any]:
        """Each prompt should be text or a list of token ids; the engine checks that."""
        prompt = self.prompt
        return (
            prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
        )

    def sequences(self) -> int:
        count = len(self.prompts())
        if count * self.n > MAX_SEQUENCES:
            raise RequestError(
                f"prompt holds {count} prompts and n is {self.n}, but a request may ask for at most "
                f"{MAX_SEQUENCES} answers. Split it into several requests.",
                "prompt",
            )
        return count * self.n

    def _own_options(self) -> Options:
        return super()._own_options() | Options(
            logprobs=self.logprobs, prompt_logprobs=self.logprobs if self.echo else None
        )


class ChatBody(Body, kw_only=True):
    neutral: ClassVar[Neutral] = _NEUTRAL | {"echo": (False,), "add_special_tokens": (False,)}

    messages: list[dict[str, Any]]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    # The engine checks what is inside these.
    tools: list[Any] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True

    def settings(self) -> ChatSettings:
        return ChatSettings(
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.response_format,
            chat_template_kwargs=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
        )

    def _own_options(self) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return Options(
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )


def _token_id(key: str) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", key):
        raise RequestError(
            f'logit_bias has the key {key!r:.40}, but its keys must be token ids, such as "42". '
            "/tokenize gives the ids of a text.",
            "logit_bias",
        )
    return int(key)
