"""Import a Hugging Face decoder, or say why it cannot be reproduced."""

import tvm

from tvm_stack.checkpoints.hub import Location
from tvm_stack.checkpoints.reading import config_fields, make_config
from tvm_stack.errors import UnsupportedModelError
from tvm_stack.formats import FORMATS
from tvm_stack.frontend.decoder.cached_generation import context_with_cache, refuse_cache_settings
from tvm_stack.frontend.decoder.encoder_decoder import EncoderDecoder
from tvm_stack.frontend.decoder.latent import cache_latents
from tvm_stack.frontend.decoder.source import SourceModel
from tvm_stack.frontend.decoder.to_relax import Precision, to_relax
from tvm_stack.frontend.decoder.trace import trace
from tvm_stack.ir.calls import attention_layers


def open_decoder(location: Location) -> SourceModel:
    """Tracing needs no weights, so a model that would be refused is refused before they download."""
    present = location.gguf or any(
        path.suffix in (".safetensors", ".bin") for path in location.folder.iterdir()
    )
    if location.source.revision and not present:
        _refuse_architecture(location)
        return read_source(location)
    try:
        return read_source(location)
    except UnsupportedModelError:
        _refuse_architecture(location)  # first, since weights in another form would not help then
        raise


def read_source(location: Location, weights: bool = True) -> SourceModel:
    encodes = make_config(location, config_fields(location)).is_encoder_decoder
    return (EncoderDecoder if encodes else SourceModel)(location, weights)


def _refuse_architecture(location: Location) -> None:
    _import(read_source(location, weights=False), Precision(FORMATS["f32"], FORMATS["f32"], "float32"))


def import_decoder(source: SourceModel, precision: Precision) -> tvm.IRModule:
    module = _import(source, precision)
    source.require_tensors()
    return cache_latents(module)


def _import(source: SourceModel, precision: Precision) -> tvm.IRModule:
    config = source.config.get_text_config(decoder=True)
    try:
        refuse_cache_settings(config)
        module = to_relax(source, *trace(source), precision)
    except UnsupportedModelError as error:
        raise refusal(source, str(error)) from error
    windows = [layer.window for layer in attention_layers(module)]
    if (context := context_with_cache(config, windows, source.max_context)) < source.max_context:
        source.max_context = context
        return _import(source, precision)
    return module


def refusal(source: SourceModel, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"Cannot build {source.location.source.model} ({source.config.model_type}): {reason}."
    )
