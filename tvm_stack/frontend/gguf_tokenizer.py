"""A GGUF file's tokenizer, chat templates and generation settings, as a checkpoint's files."""

import json
import warnings
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers, processors
from transformers.integrations.gguf.gguf_tokenizer_mapping import (
    GGUF_PRE_TOKENIZER_SPLITS,
    GGUF_TOKENIZER_MAPPING,
    convert_gguf_tokenizer,
)

from tvm_stack.errors import SourceError, UnsupportedModelError
from tvm_stack.frontend.gguf_file import GgufFile

# Values of `tokenizer.ggml.pre`, which says how a byte-level vocabulary splits text before it merges.
_GPT2_SPLIT = ("gpt-2", "phi-2", "mpt", "olmo")
_DIGITS_FIRST = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b")
_WHOLE_WORDS_FIRST = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken")  # and BOS by default
_COMPOSED = ("qwen2", "deepseek-r1-qwen")  # NFC, which the file cannot state
_SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A file has one EOS id, so llama.cpp also stops at control tokens with these names.
_ENDINGS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>")
_ENDINGS_OF_GEMMA = ("<end_of_turn>", "<eos>")
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def write_text_files(file: GgufFile, folder: Path) -> None:
    def get(key: str, default: Any = None) -> Any:
        return file.metadata.get(f"tokenizer.{key}", default)

    ends = [get(f"ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    if get("ggml.model", "none") not in ("none", "no_vocab"):
        try:
            tokenizer = _tokenizer(file, get)
        except UnsupportedModelError:
            raise
        except Exception as error:  # a damaged vocabulary surfaces as almost any type
            raise SourceError(
                f"Cannot make a tokenizer from {file.path} ({error!r}). Convert it again."
            ) from error
        tokenizer.save_pretrained(folder)
        added = tokenizer.get_added_vocab()
        ends += [added.get(name) for name in (*_ENDINGS, *_ENDINGS_OF_GEMMA)]
    sampling = {
        name: round(file.metadata[f"general.sampling.{key}"], 6)  # stored as f32
        for key, name in _SAMPLING.items()
        if f"general.sampling.{key}" in file.metadata
    }
    generation = {"eos_token_id": [end for end in ends if end is not None], "do_sample": bool(sampling)}
    (folder / "generation_config.json").write_text(json.dumps(generation | sampling), "utf-8")


def _tokenizer(file: GgufFile, get: Any) -> Any:
    kind, split = get("ggml.model"), get("ggml.pre", "default")
    known = (*GGUF_PRE_TOKENIZER_SPLITS, *_GPT2_SPLIT, *_DIGITS_FIRST, "default")
    if kind not in ("gpt2", "llama") or (kind == "gpt2" and split not in known):
        raise UnsupportedModelError(
            f"{file.path} has a tokenizer of the kind {kind!r} ({split!r}), whose rules the file does not "
            "hold and the importer does not know. Build from the model's Hugging Face checkpoint."
        )
    if kind == "gpt2" and split == "default":
        warnings.warn(f"{file.path} does not say how text is split, so GPT-2's rule is used.", stacklevel=2)
    parts = {
        name: get(key) for key, name in GGUF_TOKENIZER_MAPPING["tokenizer"].items() if get(key) is not None
    }
    tokens = parts["tokens"]
    backend = _without_invented_tokens(convert_gguf_tokenizer(file.architecture, parts)[0], len(tokens))
    if kind == "llama":
        _set_spaces(backend, get("ggml.add_space_prefix", not file.architecture.startswith("gemma")))
    elif split in _DIGITS_FIRST:
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        )
    backend.model.ignore_merges = split in _WHOLE_WORDS_FIRST
    if split in _COMPOSED:
        backend.normalizer = normalizers.NFC()
    ids = {name: get(f"ggml.{key}_token_id") for name, key in _SPECIAL.items()}
    ids = {name: token for name, token in ids.items() if token is not None and token < len(tokens)}
    wanted = {"bos": kind == "llama" or split in _WHOLE_WORDS_FIRST, "eos": False}
    edges = [name for name in wanted if name in ids and get(f"ggml.add_{name}_token", wanted[name])]
    backend.post_processor = processors.TemplateProcessing(
        single=[name for name in ("bos", "$A", "eos") if name in ("$A", *edges)],
        special_tokens=[{"id": name, "ids": [ids[name]], "tokens": [tokens[ids[name]]]} for name in edges],
    )
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=backend, **{f"{name}_token": tokens[token] for name, token in ids.items()}
    )
    templates = {"default": get("chat_template"), "tool_use": get("chat_template.tool_use")}
    tokenizer.chat_template = {name: text for name, text in templates.items() if text} or None
    return tokenizer


def _without_invented_tokens(backend: Any, count: int) -> Any:
    """Transformers' classes add their own default special tokens, which the model has no rows for."""
    state = json.loads(backend.to_str())
    state["added_tokens"] = [token for token in state["added_tokens"] if token["id"] < count]
    return Tokenizer.from_str(json.dumps(state))


def _set_spaces(backend: Any, prefix: bool) -> None:
    """As SentencePiece in llama.cpp: each run of text between special tokens may get a space before it."""
    backend.pre_tokenizer = None
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁")] * prefix + [normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            *[decoders.Strip(" ", 1)] * prefix,
        ]
    )
