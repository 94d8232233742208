"""A checkpoint's tokenizer, chat template and generation settings, in the form that the engine reads."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tvm_stack.artifact.text import CHAT_TEMPLATE_FILE, TOKENIZER_FILE, TOOL_TEMPLATE_FILE, TextInfo
from tvm_stack.checkpoints.chat_templates import (
    Templates,
    folder_templates,
    for_engine,
    gguf_templates,
    named,
)
from tvm_stack.checkpoints.folder_tokenizer import load_tokenizer, plain_tokenizer, vocabularies
from tvm_stack.checkpoints.generation import decoder_start, end_token_ids, generation_settings
from tvm_stack.checkpoints.hub import Location
from tvm_stack.errors import SourceError, UnsupportedModelError
from tvm_stack.support.scratch import scratch_folder


@dataclass(frozen=True)
class _Text:
    tokenizer: Any = None  # a `tokenizers.Tokenizer`
    special_tokens: dict[str, str] = field(default_factory=dict)
    end_ids: tuple[int, ...] = ()
    templates: Templates = field(default_factory=dict)
    control_tokens: tuple[str, ...] | None = None
    sanitize_control_tokens: bool = False
    bos_in_chats: bool = False  # even where the template does not write it
    response_template: dict[str, Any] | None = None


def export_source_text(location: Location, out: Path, vocab_size: int, config: Any = None) -> TextInfo:
    """An adapter's own tokenizer and chat template, where it has them, take the place of its base model's.

    An encoder-decoder needs its Transformers `config`.
    """
    trusted, source = location.options.trust_remote_code, location.source
    with scratch_folder() as scratch:
        if location.gguf:
            text = _gguf_text(location.gguf, checkpoint := scratch)
        else:
            text = _folder_text(checkpoint := location.folder, trusted, source.model)
        if location.adapter and (folder := location.adapter.parent) != location.folder:
            if vocabularies(folder):
                own = _folder_text(folder, trusted, str(source.lora), checkpoint)
            else:
                own = replace(text, templates=folder_templates(folder))
            text = replace(own, templates=own.templates or text.templates)
        return _export(
            text, checkpoint, out, vocab_size, config if config and config.is_encoder_decoder else None
        )


def _export(text: _Text, checkpoint: Path, out: Path, vocab_size: int, encoder_decoder: Any) -> TextInfo:
    end_ids = [*end_token_ids(checkpoint), *text.end_ids]
    defaults, rules = generation_settings(checkpoint, vocab_size, end_ids, encoder_decoder)
    templates = text.templates if text.tokenizer else {}
    if text.tokenizer:
        out.mkdir(parents=True, exist_ok=True)
        text.tokenizer.save(str(out / TOKENIZER_FILE), pretty=False)
    for name, file in (("default", CHAT_TEMPLATE_FILE), ("tool_use", TOOL_TEMPLATE_FILE)):
        if name in templates:
            template = for_engine(templates[name], text.special_tokens, text.bos_in_chats)
            (out / file).write_text(template, encoding="utf-8")
    return TextInfo(
        has_tokenizer=text.tokenizer is not None,
        has_chat_template="default" in templates,
        has_tool_template="tool_use" in templates,
        # The model cannot produce an id outside its vocabulary, so such an id ends nothing.
        end_token_ids=tuple(sorted({token for token in end_ids if 0 <= token < vocab_size})),
        special_tokens=text.special_tokens,
        generation_defaults=defaults,
        generation_rules=rules,
        control_tokens=text.control_tokens,
        sanitize_control_tokens=text.sanitize_control_tokens,
        response_template=text.response_template,
        decoder_start=encoder_decoder and decoder_start(checkpoint, encoder_decoder, vocab_size),
    )


def _gguf_text(path: Path, folder: Path) -> _Text:
    """Also writes the file's generation_config.json into `folder`."""
    from tvm_stack.checkpoints.gguf.file import open_gguf  # these import torch and Transformers
    from tvm_stack.checkpoints.gguf.generation import gguf_generation
    from tvm_stack.checkpoints.gguf.tokenizer import gguf_tokenizer
    from tvm_stack.checkpoints.gguf.vocabulary import Vocabulary

    file, text = open_gguf(path), _Text()
    stated = (file.metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom"))
    ends = [token for token in stated if token is not None]
    if file.metadata.get("tokenizer.ggml.model", "none") not in ("none", "no_vocab"):
        try:
            vocabulary = Vocabulary(file)
            tokenizer = gguf_tokenizer(vocabulary)
        except UnsupportedModelError:
            raise
        except Exception as error:  # a damaged vocabulary surfaces as almost any type
            raise SourceError(f"Cannot make a tokenizer from {path} ({error}). Convert it again.") from error
        roles = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
        ids = {name: vocabulary.id_of(role) for name, role in roles.items()}
        special = {name: vocabulary.tokens[token] for name, token in ids.items() if token is not None}
        ends = sorted(vocabulary.end_ids)
        adds_bos = "bos_token" in special and tokenizer.encode("a").special_tokens_mask[:1] == [1]
        text = _Text(tokenizer, special, templates=gguf_templates(file.metadata, path), bos_in_chats=adds_bos)
    generation = gguf_generation(file) | {"eos_token_id": ends}
    (folder / "generation_config.json").write_text(json.dumps(generation), "utf-8")
    return text


def _folder_text(folder: Path, trust_remote_code: bool, name: str, base: Path | None = None) -> _Text:
    if (tokenizer := load_tokenizer(folder, trust_remote_code, name, base)) is None:
        return _Text()
    control = tokenizer.chat_control_tokens
    return _Text(
        plain_tokenizer(tokenizer),
        {key: value for key, value in tokenizer.special_tokens_map.items() if isinstance(value, str)},
        () if tokenizer.eos_token_id is None else (tokenizer.eos_token_id,),
        named(tokenizer.chat_template, folder) or folder_templates(folder),
        None if control is None else tuple(map(str, control)),
        bool(tokenizer.sanitize_control_tokens),
        response_template=stated if isinstance(stated := tokenizer.response_template, dict) else None,
    )
