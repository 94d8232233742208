"""What an artifact knows about text, beside its tokenizer and chat template files."""

import itertools
from typing import Annotated, Any

import msgspec

from tvm_stack.artifact.media import MediaInfo

TOKENIZER_FILE = "tokenizer.json"
CHAT_TEMPLATE_FILE = "chat_template.jinja"
TOOL_TEMPLATE_FILE = "tool_template.jinja"

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**40)]
_Bias = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]


class GenerationRules(msgspec.Struct, frozen=True, omit_defaults=True):
    """A checkpoint's generation settings beside those of sampling, under Transformers' names. 0 is off."""

    max_new_tokens: _Count = 0
    max_length: _Count = 0  # of the prompt and the answer together
    min_new_tokens: _Count | None = None
    min_length: _Count = 0
    stop_strings: tuple[str, ...] = ()
    banned: tuple[tuple[int, ...], ...] = ()  # from bad_words_ids and suppress_tokens
    sequence_bias: tuple[tuple[tuple[int, ...], _Bias], ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    no_repeat_ngram_size: _Count = 0
    encoder_no_repeat_ngram_size: _Count = 0  # for a decoder, these are the prompt's n-grams
    forced_bos_token_id: int | None = None  # after a prompt of one token
    forced_eos_token_id: tuple[int, ...] = ()  # forced as the last token that an answer has room for

    def fits(self, vocab_size: int) -> bool:
        words = [*self.banned, *(word for word, _ in self.sequence_bias)]
        singles = [*self.begin_suppress_tokens, *self.forced_eos_token_id, self.forced_bos_token_id or 0]
        return all(words) and all(0 <= token < vocab_size for token in itertools.chain(singles, *words))


class TextInfo(msgspec.Struct, frozen=True):
    has_tokenizer: bool = False  # without one, prompts are token ids
    has_chat_template: bool = False
    end_token_ids: tuple[int, ...] = ()  # every end token that the checkpoint names
    special_tokens: dict[str, str] = {}  # variables of the chat template, such as bos_token
    generation_defaults: dict[str, float] = {}  # sampling settings from generation_config.json
    has_tool_template: bool = False  # a second template, for requests with tools
    generation_rules: GenerationRules = GenerationRules()
    control_tokens: tuple[str, ...] | None = None  # beside the special ones; None: those that a template has
    sanitize_control_tokens: bool = False  # they stay text in every message, and in tools and variables
    response_template: dict[str, Any] | None = None  # the checkpoint's description of its answers
    media: MediaInfo = MediaInfo()
    decoder_start: int | None = None  # the token from which an encoder-decoder writes

    @property
    def files(self) -> list[str]:
        present = (self.has_tokenizer, self.has_chat_template, self.has_tool_template)
        return list(itertools.compress((TOKENIZER_FILE, CHAT_TEMPLATE_FILE, TOOL_TEMPLATE_FILE), present))
