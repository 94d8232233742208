"""A checkpoint's tokenizer, chat template and generation settings, in the form that the engine reads."""

import importlib.util
from pathlib import Path
from typing import Any

import tokenizers

from tvm_stack.artifact.scratch import scratch_folder
from tvm_stack.artifact.text import CHAT_TEMPLATE_FILE, TOKENIZER_FILE, TOOL_TEMPLATE_FILE, TextInfo
from tvm_stack.errors import SourceError, UnsupportedModelError
from tvm_stack.frontend.generation import end_token_ids, generation_defaults
from tvm_stack.frontend.hub import Location, as_plain_utf8, read_json

_VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
)
_PROBES = ("Hello, world!", " two  spaces\n\n\tdef f(x): return 12345", "naïve 你好 🙂")


def export_source_text(location: Location, out: Path, vocab_size: int) -> TextInfo:
    """An adapter's own tokenizer, where it has one, takes the place of its base model's."""
    with scratch_folder() as scratch:
        checkpoint, adapter = location.folder, location.adapter and location.adapter.parent
        if location.gguf:
            from tvm_stack.frontend.gguf_file import open_gguf  # these import torch and Transformers
            from tvm_stack.frontend.gguf_tokenizer import write_text_files

            write_text_files(open_gguf(location.gguf), checkpoint := scratch)
        tokenizer = adapter if adapter and _vocabularies(adapter) else None
        return export_text(checkpoint, out, vocab_size, location.options.trust_remote_code, tokenizer)


def export_text(
    checkpoint: Path,
    out: Path,
    vocab_size: int,
    trust_remote_code: bool = False,
    tokenizer_folder: Path | None = None,
) -> TextInfo:
    """Write the tokenizer and the chat template of the folder `checkpoint` into the folder `out`."""
    end_ids = end_token_ids(checkpoint)
    template: Any = None
    tool_template = None
    special_tokens = {}

    tokenizer = _load_tokenizer(tokenizer_folder or checkpoint, trust_remote_code)
    if tokenizer is not None:
        out.mkdir(parents=True, exist_ok=True)
        _write_tokenizer(tokenizer, out / TOKENIZER_FILE)
        special_tokens = {k: v for k, v in tokenizer.special_tokens_map.items() if isinstance(v, str)}
        if tokenizer.eos_token_id is not None:
            end_ids.append(tokenizer.eos_token_id)
        template = tokenizer.chat_template
        if isinstance(template, dict):  # named templates; Transformers picks only between these two
            template, tool_template = template.get("default"), template.get("tool_use")
        if tool_template:
            (out / TOOL_TEMPLATE_FILE).write_text(tool_template, encoding="utf-8")
        if template:
            (out / CHAT_TEMPLATE_FILE).write_text(template, encoding="utf-8")

    return TextInfo(
        has_tokenizer=tokenizer is not None,
        has_chat_template=bool(template),
        has_tool_template=bool(tool_template),
        # The model cannot produce an id outside its vocabulary, so such an id ends nothing.
        end_token_ids=tuple(sorted({token for token in end_ids if 0 <= token < vocab_size})),
        special_tokens=special_tokens,
        generation_defaults=generation_defaults(checkpoint, vocab_size),
    )


def _vocabularies(checkpoint: Path) -> list[str]:
    return [name for name in _VOCABULARY_FILES if (checkpoint / name).exists()]


def _load_tokenizer(checkpoint: Path, trust_remote_code: bool) -> Any:
    found, settings = _vocabularies(checkpoint), _read_json(checkpoint / "tokenizer_config.json")
    classes = settings.get("auto_map")
    own_code = classes.get("AutoTokenizer") if isinstance(classes, dict) else classes
    if own_code and not trust_remote_code and not (found and _is_stock(settings.get("tokenizer_class"))):
        raise UnsupportedModelError(
            f"The tokenizer in {checkpoint} is code of its own ({settings.get('tokenizer_class')}), "
            "which runs only with --trust-remote-code."
        )
    if not found and not own_code:
        if (checkpoint / "tokenizer_config.json").exists():  # Transformers would invent an empty vocabulary
            raise SourceError(
                f"{checkpoint} has tokenizer_config.json but no vocabulary. "
                f"Add the model's {TOKENIZER_FILE}, or download the checkpoint again."
            )
        return None

    if found and all(name.endswith(".model") for name in found) and not _can_read_sentencepiece():
        raise SourceError(
            f"The tokenizer in {checkpoint} is only a SentencePiece model, which needs the sentencepiece "
            "and protobuf packages: `pip install sentencepiece protobuf`."
        )

    from transformers import AutoTokenizer  # slow to import

    try:
        with as_plain_utf8(checkpoint) as folder:
            return AutoTokenizer.from_pretrained(
                folder, trust_remote_code=trust_remote_code, local_files_only=True
            )
    except Exception as error:  # damaged files surface as almost any type
        raise SourceError(
            f"Cannot load the tokenizer in {checkpoint} ({', '.join(found)}): {error}. "
            f"Download the checkpoint again, or give it a valid {TOKENIZER_FILE}."
        ) from error


def _is_stock(name: object) -> bool:
    """For a class that it lacks, Transformers would quietly put a general one."""
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    found = tokenizer_class_from_name(name) if isinstance(name, str) else None
    return found is not None and found.__module__.startswith("transformers.")


def _can_read_sentencepiece() -> bool:
    return all(map(importlib.util.find_spec, ("sentencepiece", "google", "google.protobuf")))


def _write_tokenizer(tokenizer: Any, path: Path) -> None:
    name = type(tokenizer).__name__
    remedy = (
        f"Convert it to a self-contained {TOKENIZER_FILE}, or remove its files and prompt with token ids."
    )
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UnsupportedModelError(f"The tokenizer {name} does not run on the tokenizers library. {remedy}")
    # Not the checkpoint's own file: Transformers amends that from tokenizer_config.json, as for BOS.
    plain = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    plain.no_truncation()
    plain.no_padding()
    for text in (*_PROBES, f"a{tokenizer.eos_token or ''} b"):
        try:
            expected, found = tokenizer.encode(text), plain.encode(text).ids
        except Exception as error:
            raise SourceError(f"The tokenizer {name} cannot encode {text!r}: {error}. {remedy}") from error
        if found != expected:
            raise UnsupportedModelError(
                f"The tokenizer {name} encodes {text!r} as {expected} in Transformers, "
                f"but as {found} without it. {remedy}"
            )
    plain.save(str(path), pretty=False)


def _read_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
