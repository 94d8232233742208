"""A GGUF file's tokens and their roles, with the corrections that llama.cpp makes as it loads them."""

from collections import Counter
from enum import IntEnum
from typing import Any

from tvm_stack.checkpoints.gguf.file import GgufFile


class Kind(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    UNDEFINED = 0
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4  # matched whole in a text, as control tokens are, but shown in an answer
    UNUSED = 5
    BYTE = 6


# A file has one EOS id, and converters have mistyped tokens, so these end an answer by their names alone.
_ENDINGS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<eos>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>", "<EOT>", "_<EOT>", "[EOT]"),
    *("[EOS]", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "[e~["),
    "<\uff5cend▁of▁sentence\uff5c>",
)
# The tokens for filling in the middle of code: the roles that may state each one's id, and else its names.
_INFILL = {
    ("fim_pre", "prefix"): (
        *("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<\uff5cfim▁begin\uff5c>", "<PRE>", "▁<PRE>"),
        *("<|code_prefix|>", "<|prefix|>"),
    ),
    ("fim_suf", "suffix"): (
        *("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<\uff5cfim▁hole\uff5c>", "<SUF>", "▁<SUF>"),
        *("<|code_suffix|>", "<|suffix|>"),
    ),
    ("fim_mid", "middle"): (
        *("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<\uff5cfim▁end\uff5c>", "<MID>", "▁<MID>"),
        *("<|code_middle|>", "<|middle|>"),
    ),
    ("fim_pad",): ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    ("fim_rep",): ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    ("fim_sep",): ("<|file_sep|>",),
}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_CHANNEL_MARKS = ("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>")  # shown within an answer
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # where a file states none


class Vocabulary:
    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.tokens: list[str] = [text or f"[EMPTY_{n}]" for n, text in enumerate(self.get("tokens"))]
        self.ids = {text: n for n, text in enumerate(self.tokens)}
        if len(self.ids) < len(self.tokens):
            raise ValueError(f"it has the token {Counter(self.tokens).most_common(1)[0][0]!r} twice")
        stated = self.get("token_type", [Kind.NORMAL] * len(self.tokens))
        self.kinds = [Kind(stated[n]) for n in range(len(self.tokens))]
        self.end_ids = {token for role in _ENDING_ROLES if (token := self.id_of(role)) is not None}
        self._correct_kinds()

    def get(self, key: str, default: Any = None) -> Any:
        return self.file.metadata.get(f"tokenizer.ggml.{key}", default)

    def id_of(self, role: str) -> int | None:
        """The token for a role such as `bos`. An id outside the vocabulary counts as not stated."""
        default = _SENTENCEPIECE_IDS.get(role) if self.get("model") == "llama" else None
        candidates = (self.get(f"{role}_token_id"), default)
        return next((n for n in candidates if n is not None and 0 <= n < len(self.tokens)), None)

    def _named(self, *names: str) -> set[int]:
        return {self.ids[name] for name in names if name in self.ids}

    def _correct_kinds(self) -> None:
        # llama.cpp ends at any </s>, but to Gemma and Qwen it is an HTML tag, unless they were tuned to it.
        html = self.file.architecture.startswith(("gemma", "qwen"))
        control = {n for n in self._named("</s>") if not html or self.kinds[n] is Kind.CONTROL}
        control |= self._named(*_ENDINGS)
        self.end_ids |= control
        for roles, names in _INFILL.items():
            if all(self.id_of(role) is None for role in roles):
                control |= self._named(*names)
                self.end_ids |= self._named(*names) if roles[0] in _ENDING_ROLES else set()
        # A chat template writes these two as text.
        control |= {token for role in ("bos", "eos") if (token := self.id_of(role)) is not None}
        shown = self._named(*_CHANNEL_MARKS)
        if self._named("<|call|>", "<|calls|>") and self._named("<|return|>", "<|flush|>"):
            shown |= self._named("<|end|>")  # there it ends one message of an answer
            self.end_ids -= self._named("<|end|>")
        for tokens, kind in ((control, Kind.CONTROL), (shown, Kind.USER_DEFINED)):
            for token in tokens:
                self.kinds[token] = kind
