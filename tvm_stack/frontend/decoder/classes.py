"""Which of Transformers' classes runs a checkpoint on text.

A wrapper is a model that also takes images or audio. It is made whole, since its own forward pass may scale,
cap or mask what its language model does. Text never reaches its towers, which encode the other inputs.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

_CAUSAL = "AutoModelForCausalLM"
# Each auto class, with its model class for each model type. Some models that take audio are only in the last.
AUTO_CLASSES = {
    _CAUSAL: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForMultimodalLM": modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
_ENCODER_DECODER_CLASSES = (
    "AutoModelForSeq2SeqLM",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForImageTextToText",
)


def auto_class(config: Any, trust_remote_code: bool = False) -> Any:
    """The auto class that makes a decoder from this config, or None.

    Some types have both a wrapper and a class for text alone. The config's `architectures` then chooses.
    """
    own = (getattr(config, "auto_map", None) or {}) if trust_remote_code else {}
    names = _ENCODER_DECODER_CLASSES if config.is_encoder_decoder else AUTO_CLASSES
    stock = [name for name in names if type(config) in getattr(transformers, name)._model_mapping]
    stated = config.architectures or ()
    found = [
        *(name for name in names if name in own),
        *(name for name in stock if AUTO_CLASSES.get(name, {}).get(config.model_type) in stated),
        *stock,
    ]
    return getattr(transformers, found[0]) if found else None


@contextlib.contextmanager
def optional_towers(config: Any) -> Iterator[None]:
    """Within it, a tower that needs a package which is not installed, such as timm, is made empty."""
    make, text = transformers.AutoModel.from_config, config.get_text_config()

    def make_or_leave_out(config: Any, **options: Any) -> Any:
        try:
            return make(config, **options)
        except ImportError:
            if type(config) is type(text):
                raise
            return torch.nn.Module()

    with mock.patch.object(transformers.AutoModel, "from_config", make_or_leave_out):
        yield


def text_generator(model: Any) -> Any:
    """The module whose forward pass takes text alone, and gives logits."""
    if type(model).forward is torch.nn.Module.forward:  # one that also speaks is a chain, with text first
        return next(model.children())
    image = inspect.signature(model.forward).parameters.get("pixel_values")
    inner = getattr(model, "language_model", None)
    if image and image.default is image.empty and isinstance(inner, transformers.GenerationMixin):
        # Such a wrapper, as BLIP-2, insists on an image. It stays, since the checkpoint has its names.
        model.forward = inner.forward
    return model


def language_modules(model: Any) -> list[Any]:
    """The modules that make up a model's language model: all of it, unless it is a wrapper."""
    if model.config.get_text_config() is model.config:
        return [model]
    return [part for part in (model.get_decoder(), model.get_output_embeddings()) if part is not None]
