"""For each `tokenizer.ggml.pre`, how a text is cut into words before a byte-level vocabulary merges them."""

from typing import NamedTuple

from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS


class Rule(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before has left
    whole_words: bool = False  # a word that is a token needs no merges
    adds_bos: bool = False  # unless the file says otherwise
    composes: bool = False  # the model's own tokenizer applies NFC, which a file cannot state


_LLAMA3, _QWEN2, _QWEN35, _TEKKEN, _GPT4O = (
    GGUF_PRE_TOKENIZER_SPLITS[name] for name in ("llama3", "qwen2", "qwen35", "tekken", "gpt-4o")
)
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_EASTERN = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+"
# Letters that have case, without the blocks that DeepSeek's first models left out.
_CASED = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8f}\x{2d00}-\x{2d2f}"
    r"\x{a790}-\x{ab6f}\x{10570}-\x{105bf}\x{10d50}-\x{10d8f}\x{16e40}-\x{1dfff}]]"
)
_PUNCTUATION = r"[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]"
_DEEPSEEK3 = (
    r"\p{N}{1,3}",
    r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
# GPT-4o's rule, with Chinese characters in words of their own, and no slash after punctuation's line breaks.
_KIMI = r"\p{Han}+|" + _GPT4O.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace(r"\n/]", r"\n]")

_RULES = {
    "default": Rule((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "falcon": Rule((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo gigachat a.x-4.0 mellum exaone4 jais trillion granite-docling": Rule((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Rule((r"\p{N}", _GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 pixtral midm-2.0 lfm2 jina-v5-nano": Rule(
        (_LLAMA3,), whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": Rule((_LLAMA3,)),
    "glm4 glm5": Rule((_LLAMA3,), whole_words=True),
    "minicpm5": Rule((r"\p{N}{1,3}", _LLAMA3), whole_words=True),
    "qwen2 deepseek-r1-qwen": Rule((_QWEN2,), composes=True),
    "kormo f2llmv2 megrez stablelm2 hunyuan solar-open": Rule((_QWEN2,)),
    "qwen35": Rule((_QWEN35,)),
    "tekken": Rule((_TEKKEN,), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": Rule((_GPT4O,)),
    "kimi-k2": Rule((_KIMI,)),
    "deepseek-llm": Rule(
        (r"[\r\n]", rf"\s?{_CASED}+", rf"\s?{_PUNCTUATION}+", r"\s+$", _EASTERN, r"\p{N}+"),
    ),
    "deepseek-coder": Rule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EASTERN, r"\p{N}")),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": Rule(_DEEPSEEK3),
}
RULES = {name: rule for names, rule in _RULES.items() for name in names.split()}
