"""A tokenizer that cuts text into a GGUF file's tokens as llama.cpp does."""

import re
import warnings
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tvm_stack.checkpoints.gguf.settings import refusal
from tvm_stack.checkpoints.gguf.splitting import RULES, Rule
from tvm_stack.checkpoints.gguf.vocabulary import Kind, Vocabulary

_HIDDEN = (Kind.CONTROL, Kind.UNKNOWN, Kind.UNUSED, Kind.UNDEFINED)  # they add no text to an answer
_WHOLE = (*_HIDDEN, Kind.USER_DEFINED)


def gguf_tokenizer(vocabulary: Vocabulary) -> Tokenizer:
    get, kinds = vocabulary.get, vocabulary.kinds
    model, split = get("model"), get("pre") or "default"
    if model not in ("gpt2", "llama", "gemma4") or (model == "gpt2" and split not in RULES):
        raise refusal(vocabulary.file, f"a tokenizer of the kind {model!r} ({split!r})")
    # Unused tokens at the end only pad the list to the embeddings' rows.
    count = next(n + 1 for n in reversed(range(len(kinds))) if kinds[n] is not Kind.UNUSED)
    ids = {text: n for text, n in vocabulary.ids.items() if n < count}
    tokenizer = (
        _byte_level(vocabulary, ids, RULES[split]) if model == "gpt2" else _sentencepiece(vocabulary, ids)
    )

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
    usual = {"bos": model != "gpt2" or RULES[split].adds_bos, "eos": False}
    added = [role for role in usual if get(f"add_{role}_token", usual[role])]
    added += ["bos"] * (model == "gemma4")  # early files deny it, although the model needs it
    edges = {role: n for role in added if (n := vocabulary.id_of(role)) is not None}
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[role for role in ("bos", "$A", "eos") if role in ("$A", *edges)],
        special_tokens=[
            {"id": role, "ids": [n], "tokens": [tokenizer.id_to_token(n)]} for role, n in edges.items()
        ],
    )
    return tokenizer


def _byte_level(vocabulary: Vocabulary, ids: dict[str, int], rule: Rule) -> Tokenizer:
    if not vocabulary.get("pre"):
        warnings.warn(
            f"{vocabulary.file.path} does not say how text is split, so llama.cpp's default rule is used. "
            "A newer conversion of the model would state its own.",
            stacklevel=2,
        )
    tokenizer = Tokenizer(models.BPE(ids, _stated_merges(vocabulary, ids), ignore_merges=rule.whole_words))
    if rule.composes:
        tokenizer.normalizer = normalizers.NFC()
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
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
    merges = (_stated_merges if vocabulary.get("model") == "gemma4" else _merges_by_score)(vocabulary, ids)
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=name, fuse_unk=True, byte_fallback=True))
    # Each run of text between added tokens may get a space before it. Early Gemma files fail to deny that.
    prefix = bool(vocabulary.get("add_space_prefix", not vocabulary.file.architecture.startswith("gemma")))
    parts: list[Any] = [normalizers.Prepend("▁")] if prefix else []
    tokenizer.normalizer = normalizers.Sequence([*parts, normalizers.Replace(" ", "▁")])
    parts = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*parts, decoders.Strip(" ", 1)] if prefix else parts)
    return tokenizer


def _stated_merges(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    if (stated := vocabulary.get("merges")) is None:
        raise ValueError("it has no tokenizer.ggml.merges")
    # The first of two equal merges counts. One that has no token can apply to no text.
    pairs = (merge.partition(" ")[::2] for merge in dict.fromkeys(stated))
    return [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]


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
