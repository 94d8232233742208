"""An artifact beside its source on a chat with a made-up picture or sound, from the file to the logprobs."""

import io
import wave
from typing import Any

import numpy as np
import torch

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.modalities import Modality
from tvm_stack.building.media_samples import made_up_picture
from tvm_stack.building.pictures.trials import processor_outputs as picture_outputs
from tvm_stack.checkpoints.hub import Location
from tvm_stack.checkpoints.processors import load_processor
from tvm_stack.checkpoints.sound import processor_outputs as sound_outputs
from tvm_stack.checkpoints.sound import sample_sound
from tvm_stack.engine.chat.output_parser import AnswerParser
from tvm_stack.engine.model import LanguageModel
from tvm_stack.frontend.decoder.importer import read_source
from tvm_stack.frontend.decoder.source import quiet_transformers

_PICTURE = 96, 400  # a wide one has few tiles
_SECONDS = 1.5


def media_logprobs(
    model: LanguageModel, manifest: Manifest, location: Location, modality: Modality, text: list[int]
) -> tuple[list[int], torch.Tensor, torch.Tensor]:
    """The tokens after the rows, which end with some of `text`; our logprobs for them; the source's."""
    with quiet_transformers():
        part, arguments = _part(load_processor(location.folder), manifest, modality)
        request, _ = model._request([{"role": "user", "content": [part]}], {"max_tokens": 1}, chat=True)
        (item,) = request.media
        assert item.places is not None
        ids = [*request.prompt, *text][: model.runner.max_context]
        request = model._processor.continuation(ids, None, {"max_tokens": 0})
        request.media, ours = [item], np.empty((len(ids), model.runner.vocab_size), np.float32)
        request.record_distributions(ours)
        model._wait(request, AnswerParser())
        arguments = _for_tokens(arguments, torch.tensor([ids]), ids[item.places[0]])
        source = read_source(location)
        with source.running():
            theirs = source.module(**arguments, use_cache=False).logits[0]
    last = int(item.places[-1])
    return ids[last + 1 :], torch.from_numpy(ours[last:-1]), theirs[last:-1].log_softmax(dim=1)


def _part(processor: Any, manifest: Manifest, modality: Modality) -> tuple[dict[str, Any], dict[str, Any]]:
    """A chat's part with a file, and what the processor makes of its content."""
    file, recipe = io.BytesIO(), manifest.text.media.audio
    if modality == "image":
        (picture := made_up_picture(_PICTURE)).save(file, "PNG")
        return {"type": "image", "image": file.getvalue()}, dict(picture_outputs(processor, [picture]))
    assert recipe
    rate = recipe.features.rate
    levels = (sample_sound(min(int(_SECONDS * rate), recipe.most_samples), rate) * 2**15).astype("<i2")
    with wave.open(file, "wb") as out:
        out.setparams((1, 2, rate, 0, "NONE", ""))
        out.writeframes(levels.tobytes())
    arguments = sound_outputs(processor, recipe.placeholder, [(levels / 2**15).astype(np.float32)])
    return {"type": "audio", "audio": file.getvalue()}, arguments


def _for_tokens(arguments: dict[str, Any], tokens: torch.Tensor, placeholder: int) -> dict[str, Any]:
    """A processor gives each token a type, which is 0 for text."""
    is_row = arguments["input_ids"] == placeholder
    types = {
        name: x[is_row][0] * (tokens == placeholder) for name, x in arguments.items() if "type_ids" in name
    }
    return arguments | types | {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
