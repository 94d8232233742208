"""A tokenizer that cuts text into a GGUF file's tokens as llama.cpp does."""

import re
import warnings
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from tvm_stack.checkpoints.gguf.vocabulary import Kind, Vocabulary
from tvm_stack.errors import UnsupportedModelError

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_LLAMA3_KIN = (
    *("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "pixtral", "midm-2.0", "lfm2"),
    "jina-v5-nano",
)
# For each `tokenizer.ggml.pre`, the patterns that cut a text in turn, before a byte-level vocabulary merges.
_SPLITS = {
    name: patterns
    for names, patterns in {
        ("default",): [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"],
        ("gpt-2", "phi-2", "mpt", "olmo"): [_GPT2],
        ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"): [
            r"\p{N}",
            _GPT2,
        ],
        (*_LLAMA3_KIN, "dbrx", "smaug-bpe"): [GGUF_PRE_TOKENIZER_SPLITS["llama3"]],
        ("qwen2", "deepseek-r1-qwen", "kormo", "f2llmv2", "megrez"): [GGUF_PRE_TOKENIZER_SPLITS["qwen2"]],
        ("qwen35",): [GGUF_PRE_TOKENIZER_SPLITS["qwen35"]],
        ("tekken",): [GGUF_PRE_TOKENIZER_SPLITS["tekken"]],
        ("gpt-4o", "llama4", "kanana2", "talkie", "minimax-m2"): [GGUF_PRE_TOKENIZER_SPLITS["gpt-4o"]],
    }.items()
    for name in names
}
_WHOLE_WORDS_FIRST = (*_LLAMA3_KIN, "tekken")  # these also add BOS, unless the file says otherwise
_COMPOSED = ("qwen2", "deepseek-r1-qwen")  # their own tokenizers apply NFC, which a file cannot state
_HIDDEN = (Kind.CONTROL, Kind.UNKNOWN, Kind.UNUSED, Kind.UNDEFINED)  # they add no text to an answer
_WHOLE = (*_HIDDEN, Kind.USER_DEFINED)


def gguf_tokenizer(vocabulary: Vocabulary) -> Tokenizer:
    get, kinds = vocabulary.get, vocabulary.kinds
    model, split = get("model"), get("pre") or "default"
    if model not in ("gpt2", "llama") or (model == "gpt2" and split not in _SPLITS):
        raise UnsupportedModelError(
            f"{vocabulary.file.path} has a tokenizer of the kind {model!r} ({split!r}), whose rules the file "
            "does not hold and the importer does not know. Build from the model's Hugging Face checkpoint."
        )
    # Unused tokens at the end only pad the list to the embeddings' rows.
    count = next(n + 1 for n in reversed(range(len(kinds))) if kinds[n] is not Kind.UNUSED)
    ids = {text: n for text, n in vocabulary.ids.items() if n < count}
    tokenizer = _sentencepiece(vocabulary, ids) if model == "llama" else _byte_level(vocabulary, ids, split)

    # Phi-3's added tokens swallow the whitespace after them. Only the model's name tells of that.
    strips = bool(re.search("phi-?3", str(vocabulary.file.metadata.get("general.name")).lower()))
    tokenizer.add_tokens(  # each keeps its id, since the model has it under the same spelling
        [
            AddedToken(
                text,
                rstrip=strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
                normalized=False,
                special=kinds[n] in _HIDDEN,
            )
            for text, n in ids.items()
            if kinds[n] in _WHOLE
        ]
    )
    usual = {"bos": model == "llama" or split in _WHOLE_WORDS_FIRST, "eos": False}
    added = [role for role in usual if get(f"add_{role}_token", usual[role])]
    edges = {role: n for role in added if (n := vocabulary.id_of(role)) is not None}
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[role for role in ("bos", "$A", "eos") if role in ("$A", *edges)],
        special_tokens=[
            {"id": role, "ids": [n], "tokens": [tokenizer.id_to_token(n)]} for role, n in edges.items()
        ],
    )
    return tokenizer


def _byte_level(vocabulary: Vocabulary, ids: dict[str, int], split: str) -> Tokenizer:
    if not vocabulary.get("pre"):
        warnings.warn(
            f"{vocabulary.file.path} does not say how text is split, so llama.cpp's default rule is used. "
            "A newer conversion of the model would state its own.",
            stacklevel=2,
        )
    if (stated := vocabulary.get("merges")) is None:
        raise ValueError("it has no tokenizer.ggml.merges")
    # The first of two equal merges counts. One that has no token can apply to no text.
    pairs = (merge.partition(" ")[::2] for merge in dict.fromkeys(stated))
    merges = [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=split in _WHOLE_WORDS_FIRST))
    if split in _COMPOSED:
        tokenizer.normalizer = normalizers.NFC()
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[split]]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])

    # Added tokens are plain text, but the decoder would read a letter such as é as the name of a byte.
    decoder = decoders.ByteLevel()
    respelled = [
        decoders.Replace(Regex(rf"\A{re.escape(text)}\z"), to_bytes.pre_tokenize_str(text)[0][0])
        for text, n in ids.items()
        if vocabulary.kinds[n] is Kind.USER_DEFINED and decoder.decode([text]) != text
    ]
    tokenizer.decoder = decoders.Sequence([*respelled, decoder]) if respelled else decoder
    return tokenizer


def _sentencepiece(vocabulary: Vocabulary, ids: dict[str, int]) -> Tokenizer:
    unknown = vocabulary.id_of("unknown")
    name = None if unknown is None else vocabulary.tokens[unknown]
    merges = _merges_by_score(vocabulary, ids)
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=name, fuse_unk=True, byte_fallback=True))
    # Each run of text between added tokens may get a space before it. Early Gemma files fail to deny that.
    prefix = bool(vocabulary.get("add_space_prefix", not vocabulary.file.architecture.startswith("gemma")))
    parts: list[Any] = [normalizers.Prepend("▁")] if prefix else []
    tokenizer.normalizer = normalizers.Sequence([*parts, normalizers.Replace(" ", "▁")])
    parts = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*parts, decoders.Strip(" ", 1)] if prefix else parts)
    return tokenizer


def _merges_by_score(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token of the best score, the leftmost first."""
    scores = vocabulary.get("scores") or [0] * len(ids)
    made = [text for text, n in ids.items() if vocabulary.kinds[n] not in (*_HIDDEN, Kind.BYTE)]
    # Llama's runs of spaces all score alike. To favour the longest, and a long left part, grows the leftmost.
    made.sort(key=lambda text: (-scores[ids[text]], 0 if text.strip("▁") else -len(text)))
    return [
        (text[:cut], text[cut:])
        for text in made
        for cut in range(len(text) - 1, 0, -1)
        if text[:cut] in ids and text[cut:] in ids
    ]
