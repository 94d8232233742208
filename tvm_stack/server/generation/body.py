"""The one kind of request behind every API: prompts or a conversation, and the engine's options."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import msgspec

from tvm_stack.engine.chat.template import ChatSettings
from tvm_stack.engine.input_processor import InputProcessor
from tvm_stack.engine.options import MAX_LOGIT_BIASES, Options
from tvm_stack.engine.scheduling.overtaking import BRIEF_ANSWER
from tvm_stack.errors import RequestError
from tvm_stack.server.generation.reply import Prepared, Prompt, Reply
from tvm_stack.server.parsing import Fields, Neutral
from tvm_stack.server.responses import Json

DEFAULT_TEMPERATURE = 1.0  # the APIs' clients expect it, where Python callers expect greedy decoding

# These fields are from OpenAI, vLLM and llama.cpp. A body that declares one of them follows it instead.
PROMPT_NEUTRAL: Neutral = {
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "reasoning_effort": (),
    "verbosity": ("medium",),
    "truncate_prompt_tokens": (),
}
NEUTRAL: Neutral = PROMPT_NEUTRAL | {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "stop": ([],),
    "max_tokens": (),
    "max_completion_tokens": (),
    "response_format": ({"type": "text"},),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "chat_template_kwargs": ({},),
    "add_special_tokens": (False,),
    "add_generation_prompt": (True,),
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
    "include_stop_str_in_output": (False,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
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
    "thinking_token_budget": (),
    "include_reasoning": (True,),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "moderation": (),
}
# These fields are for OpenAI's own storage, billing and speed, or tune what those above leave off.
IDLE = frozenset(
    (
        *("store", "metadata", "service_tier", "prediction", "request_id"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt"),
        *("repeat_last_n", "mirostat_tau", "mirostat_eta", "min_keep"),
    )
)


class Body(Fields, kw_only=True):
    """What every API takes. The engine checks the ranges of the settings that it shares by name."""

    neutral: ClassVar[Neutral] = NEUTRAL
    idle: ClassVar[frozenset[str]] = IDLE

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
    ignore_eos: bool = False
    stop_token_ids: list[int] | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    checkpoint_settings: bool = True
    # Some clients give an object for the user.
    user: Any = None
    safety_identifier: Any = None
    cache_salt: str = ""
    stream: bool = False

    def spellings(self) -> dict[str, str]:
        """The engine names fields as chat completions do. These patterns turn its names into the client's."""
        return {}

    def choices(self) -> int:
        """The answers for each prompt."""
        return 1

    def sequences(self) -> int:
        return self.choices()

    def prompts(self, processor: InputProcessor, options: Options) -> Iterator[Prompt]:
        raise NotImplementedError

    def reply_maker(self) -> tuple[Callable[[Prepared], Reply], int]:
        """What makes the reply, and the bytes of this body that it keeps."""
        raise NotImplementedError

    def is_brief(self) -> bool:
        most = self._own_options()["max_tokens"]
        return self.sequences() == 1 and most is not None and most <= BRIEF_ANSWER

    def options(
        self, default_temperature: float = DEFAULT_TEMPERATURE, share_prefixes: bool = False
    ) -> Options:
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
            ignore_eos=self.ignore_eos,
            stop_token_ids=self.stop_token_ids,
            skip_special_tokens=self.skip_special_tokens,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            seed=self.seed,
            cache_salt=self._salt(share_prefixes),
            checkpoint_settings=self.checkpoint_settings,
        )

    def _salt(self, share_prefixes: bool) -> str:
        """Requests share prefixes only if they agree in all that says whose they are."""
        owner = [self.cache_salt, *(() if share_prefixes else self._users())]
        while owner and owner[-1] in ("", None):  # the APIs have different numbers of such fields
            owner.pop()
        return hashlib.sha256(msgspec.json.encode(owner, order="sorted")).hexdigest() if owner else ""

    def _users(self) -> tuple[object, ...]:
        return self.user, self.safety_identifier

    def _own_options(self) -> Options:
        """The options that the APIs spell differently, `max_tokens` among them."""
        raise NotImplementedError


class ConversationBody(Body, kw_only=True):
    """A body that asks for the assistant's next turn."""

    takes_files: ClassVar[bool] = True

    def conversation(self) -> tuple[list[Json], ChatSettings]:
        """The messages and the settings, in the shapes of chat completions."""
        raise NotImplementedError

    def prompts(self, processor: InputProcessor, options: Options) -> Iterator[Prompt]:
        yield Prompt(processor.chat_task(*self.conversation(), options))


def with_verbosity(variables: Json | None, verbosity: str | None) -> Json | None:
    """It is a variable for the template, and so asks nothing of a model that was not trained for it."""
    return variables if verbosity is None else {"verbosity": verbosity} | (variables or {})


@contextmanager
def respelled(spellings: Mapping[str, str]) -> Iterator[None]:
    """Makes an error name its field as the client did."""
    try:
        yield
    except RequestError as error:
        given = error.field or ""
        names = (re.sub(pattern, name, given) for pattern, name in spellings.items())
        if field := next((name for name in names if name != given), None):
            # Past the start of a message, a name such as "messages" is just a word.
            mention = f"^{given}" if given.isalpha() else re.escape(given)
            error.args, error.field = (re.sub(mention, field, str(error), count=1),), field
        raise


@contextmanager
def of_prompt(index: int, count: int) -> Iterator[None]:
    """Makes an error say which of several prompts is at fault."""
    try:
        yield
    except RequestError as error:
        if error.field == "prompt" and count > 1:
            error.args, error.field = (f"prompt[{index}]: {error}",), f"prompt[{index}]"
        raise


def _token_id(key: str) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", key):
        raise RequestError(
            f'logit_bias has the key {key!r:.40}, but its keys must be token ids, such as "42". '
            "/tokenize gives the ids of a text.",
            "logit_bias",
        )
    return int(key)
