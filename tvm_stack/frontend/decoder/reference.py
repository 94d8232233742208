"""A source's own logits, for comparing an artifact with."""

from typing import Any

import torch

from tvm_stack.checkpoints.hub import Location, as_plain_utf8, weight_files
from tvm_stack.checkpoints.reading import config_fields, make_config
from tvm_stack.errors import SourceError, TvmStackError, first_line
from tvm_stack.frontend.decoder.classes import auto_class, optional_towers, text_generator
from tvm_stack.frontend.decoder.importer import read_source
from tvm_stack.frontend.decoder.rope_scaling import apply_rope_scaling
from tvm_stack.frontend.decoder.source import quiet_transformers


def source_logits(location: Location, ids: list[int], encoded: Any = None) -> torch.Tensor:
    """[tokens, vocabulary] at f32. Where Transformers can load the source alone, it does.

    `encoded` is an encoder-decoder's input, as `EncoderDecoder.source_of` gives it for these tokens.
    """
    options, tokens = location.options, torch.tensor([ids])
    try:
        with quiet_transformers(), torch.no_grad():
            if location.may_be_quantized or location.adapter:
                source = read_source(location)
                source.require_tensors()
                return torch.from_numpy(source.logits(tokens.int().numpy()))[0]
            config = make_config(location, config_fields(location))
            apply_rope_scaling(config, options.rope_scaling)
            weight_files(location)
            with as_plain_utf8(location.folder) as folder, optional_towers(config):
                model = auto_class(config, options.trust_remote_code).from_pretrained(
                    folder,
                    config=config,
                    dtype=torch.float32,
                    attn_implementation="eager",
                    trust_remote_code=options.trust_remote_code,
                )
            if encoded is not None:
                decoded = {"decoder_input_ids": tokens, "decoder_attention_mask": torch.ones_like(tokens)}
                return model(torch.tensor(encoded), **decoded, use_cache=False).logits[0]
            return text_generator(model)(input_ids=tokens, use_cache=False).logits[0]
    except TvmStackError as error:
        raise SourceError(str(error)) from error
    except Exception as error:  # the model's own code
        raise SourceError(
            f"Transformers cannot run {location.source.model} ({first_line(error)})."
        ) from error
