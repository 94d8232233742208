"""Hugging Face encoders, classifiers and vision models, as tensor models."""

import contextlib
import copy
import inspect
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars

from tvm_stack.checkpoints.folder_tokenizer import load_tokenizer
from tvm_stack.checkpoints.hub import Location, as_plain_utf8, read_json, weight_files
from tvm_stack.errors import SourceError, UnsupportedModelError, first_line
from tvm_stack.frontend.encoder.reranker_files import (
    architecture,
    is_saved_reranker,
    read_reranker_backbone,
    score_tokens,
    scores_by_token,
)
from tvm_stack.frontend.encoder.sentence_files import Backbone, is_sentence_model, read_backbone
from tvm_stack.frontend.kinds import read_onnx
from tvm_stack.frontend.tasks import Task
from tvm_stack.frontend.tensor_source import TensorSource

_ONNX_FILES = ("model.onnx", "onnx/model.onnx")
_IMAGE_SIZE = 224  # where neither the model nor its preprocessor gives one


def import_pretrained(
    location: Location, examples: Any, dynamic_shapes: Any, task: Task | None = None
) -> TensorSource:
    """Imports a Hugging Face model from its PyTorch weights, or from its ONNX export if it has only that."""
    if location.adapter:
        raise UnsupportedModelError(
            f"{location.name} holds a PEFT adapter, which is merged only into a language model. "
            "Save the result of PEFT's merge_and_unload, and build that."
        )
    try:
        weight_files(location)
    except SourceError:
        with contextlib.suppress(SourceError):
            _fetch(location, [f"{name}{data}" for name in _ONNX_FILES for data in ("", "_data", ".data")])
        if not (exports := [path for name in _ONNX_FILES if (path := location.folder / name).is_file()]):
            raise
        found = read_onnx(exports[0], examples, dynamic_shapes)
        return replace(found, name=location.name, source=location.source)
    from tvm_stack.frontend.torch.modules import import_object

    model = _load(location, task)
    examples = _examples(model, location, task) if examples is None else examples
    found = import_object(model, examples, dynamic_shapes, location.name, location.source)
    return replace(found, model_type=model.config.model_type, folder=location.folder)


def _fetch(location: Location, patterns: list[str]) -> None:
    source = location.source
    if source.revision:
        try:
            with contextlib.nullcontext() if are_progress_bars_disabled() else disable_progress_bars():
                snapshot_download(source.model, revision=source.revision, allow_patterns=patterns)
        except Exception as error:  # the client raises its HTTP library's errors as well as its own
            if not any(any(location.folder.glob(pattern)) for pattern in patterns):
                raise SourceError(
                    f"Hugging Face did not supply {patterns[0]} of {source.model} ({first_line(error)})."
                ) from error


def _load(location: Location, task: Task | None = None) -> Any:
    import torch
    import transformers

    from tvm_stack.frontend.decoder.source import quiet_transformers

    fields, trusted = read_json(location.folder / "config.json"), location.options.trust_remote_code
    if fields.get("quantization_config"):
        raise UnsupportedModelError(
            f"{location.name} is already quantized, which only a language model may be. "
            "Build from its f16, bf16 or f32 checkpoint, and choose the format with --quant."
        )
    if fields.get("auto_map") and not trusted:
        raise UnsupportedModelError(
            f"{location.name} comes with code of its own, which runs only with --trust-remote-code."
        )
    kind = getattr(transformers, str((fields.get("architectures") or [""])[0]) or "AutoModel", None)
    whole = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    embeds = task == "embed" or (task != "rerank" and is_sentence_model(location.folder))
    ranks = task == "rerank" or (task is None and is_saved_reranker(location.folder))
    backbone, by_token = Backbone(), ranks and scores_by_token(location.folder)
    if embeds or ranks:
        with contextlib.suppress(SourceError, UnsupportedModelError):  # the encoder's export reports it
            backbone = (read_backbone if embeds else read_reranker_backbone)(location.folder)
    if by_token:
        kind = transformers.AutoModelForCausalLM
    elif ranks and architecture(fields).endswith("ForSequenceClassification"):
        kind = transformers.AutoModelForSequenceClassification
    elif embeds and fields.get("model_type") in ("t5", "mt5", "umt5"):
        kind = transformers.AutoModelForTextEncoding
    elif not whole or fields.get("auto_map") or embeds:
        kind = transformers.AutoModel
    assert kind
    # Kernels of other kinds compute what the eager code does, and SDPA may leave out a soft cap.
    attention = None if backbone.attn_implementation in (None, "sdpa") else "eager"
    try:
        with quiet_transformers(), _no_progress_bars(), as_plain_utf8(location.folder) as folder:
            config = (
                transformers.AutoConfig.from_pretrained(
                    folder, trust_remote_code=trusted, **backbone.config_kwargs
                )
                if backbone.config_kwargs
                else None
            )
            model, report = kind.from_pretrained(
                folder,
                config=config,
                attn_implementation=attention,
                dtype=torch.float32,
                output_loading_info=True,
                trust_remote_code=trusted,
                weights_only=True,
            )
    except Exception as error:  # each model class validates in its own way
        raise SourceError(f"Transformers cannot load {location.name} ({first_line(error)}).") from error
    # Transformers makes up whatever is missing.
    missing = sorted(name for name in report["missing_keys"] if not name.endswith("masked_spec_embed"))
    if missing and all(name.startswith("pooler.") for name in missing):
        model.pooler = None
    elif missing:
        raise SourceError(
            f"{location.name} lacks {len(missing)} tensors of {type(model).__name__}, such as {missing[0]}. "
            "Check `architectures` in its config.json."
        )
    model.config.use_cache = False
    if by_token:
        _keep_logits(model, score_tokens(location.folder, load_tokenizer(location.folder, trusted)))
    return model.eval()


def _keep_logits(model: Any, tokens: list[int]) -> None:
    """Leaves the head only those rows. Any scale or cap on the logits stays the model's own."""
    import torch

    head = copy.copy(model.get_output_embeddings())
    head._parameters = {
        name: None if whole is None else torch.nn.Parameter(whole.detach()[tokens])
        for name, whole in head._parameters.items()
    }
    model.set_output_embeddings(head)


@contextlib.contextmanager
def _no_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


def _examples(model: Any, location: Location, task: Task | None = None) -> dict[str, Any]:
    import torch

    config, random = model.config, torch.Generator().manual_seed(0)
    if model.main_input_name == "input_ids" and hasattr(config, "vocab_size"):
        length = min(9, getattr(config, "max_position_embeddings", 9))
        inputs = {"input_ids": torch.randint(config.vocab_size, (2, length), generator=random)}
        inputs["attention_mask"] = (torch.arange(length) < torch.tensor([[length], [length - 2]])).long()
        if (
            "token_type_ids" in inspect.signature(model.forward).parameters
            and getattr(config, "type_vocab_size", 0) > 1
        ):
            inputs["token_type_ids"] = (torch.arange(length) > length // 2).long() * inputs["attention_mask"]
        if (
            task == "tensor"
            and getattr(config, "is_encoder_decoder", False)
            and not hasattr(model, "classification_head")
        ):
            inputs["decoder_input_ids"] = torch.randint(config.vocab_size, (2, 5), generator=random)
        return inputs
    if model.main_input_name == "pixel_values":
        shape = (2, getattr(config, "num_channels", 3), *_image_size(config, location.folder))
        return {"pixel_values": torch.randn(shape, generator=random)}
    raise SourceError(
        f"{location.name} takes {model.main_input_name}, whose shape its config does not give. "
        "Give it --example-inputs FILE.npz."
    )


def _image_size(config: Any, folder: Path) -> tuple[int, int]:
    """What its preprocessor makes of a picture."""
    path = folder / "preprocessor_config.json"
    settings = read_json(path) if path.is_file() else {}
    crop = settings.get("crop_size") if settings.get("do_center_crop", True) else None
    size: Any = crop or settings.get("size") or getattr(config, "image_size", _IMAGE_SIZE)
    if isinstance(size, dict):
        edge: Any = size.get("shortest_edge", _IMAGE_SIZE)
        return int(size.get("height", edge)), int(size.get("width", edge))
    return (size, size) if isinstance(size, int) else (int(size[0]), int(size[-1]))
