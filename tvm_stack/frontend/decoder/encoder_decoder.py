"""An encoder-decoder as a decoder that reads its encoder's rows, and that encoder as a tower.

The build runs a decoder on tokens alone. Here those tokens also name the source: a text is its own source,
as if the model were asked to copy it, and every text for a speech model goes with one made-up sound.
"""

import copy
import functools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from transformers.modeling_outputs import BaseModelOutput

from tvm_stack.artifact.modalities import Modality
from tvm_stack.checkpoints.checkpoint import Computed, LazyTensor
from tvm_stack.checkpoints.hub import Location, as_plain_utf8
from tvm_stack.checkpoints.sound import sample_sound
from tvm_stack.errors import UnsupportedModelError
from tvm_stack.frontend.decoder.source import SourceModel
from tvm_stack.frontend.tensor_source import TensorSource
from tvm_stack.frontend.torch.modules import import_object

_MODALITIES: dict[str, Modality] = {"input_ids": "text", "input_features": "audio"}
_SOUND_SECONDS = 10


class EncoderDecoder(SourceModel):
    modality: Modality

    def __init__(self, location: Location, weights: bool = True) -> None:
        super().__init__(location, weights)
        self._encoder, self._input = self.module.get_encoder(), self.module.main_input_name
        if problem := self._problem():
            raise UnsupportedModelError(
                f"{location.source.model} ({self.config.model_type}) cannot generate: {problem}. "
                "`--task tensor` builds one forward pass."
            )
        config, self.modality = self._encoder.config, _MODALITIES[self._input]
        self.state_widths = (config.hidden_size,)
        self.text_parameters = {name for name, _ in self.named_parameters()}
        self._longest_source = getattr(config, "max_position_embeddings", None) or self.max_context
        if weights:
            self.tensors |= self._unsaved_tables()
        self._last: tuple[bytes, torch.Tensor] = (b"", torch.empty(0))

    @property
    def input_vocab_size(self) -> int:
        return len(self.module.get_decoder().get_input_embeddings().weight)

    @property
    def max_source(self) -> int:
        """The most rows that the encoder gives. A sound always fills its window."""
        return (
            self._longest_source if self.modality == "text" else self.encoded(np.zeros(1, np.int32)).shape[1]
        )

    def outputs(self, tokens: torch.Tensor, states: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The one state is the encoder's rows. The trace has as many as tokens, which `cross.py` undoes."""
        return [self._decode(tokens[None], states[0][None])[0]]

    def call(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._decode(tokens, self._rows(self.source_of(tokens.numpy())).expand(len(tokens), -1, -1))

    def encoded(self, tokens: NDArray[np.int32]) -> NDArray[np.float32]:
        with self.running():
            return self._rows(self.source_of(tokens)).expand(len(tokens), -1, -1).contiguous().numpy()

    def logits_on(self, tokens: NDArray[np.int32], rows: NDArray[np.float32]) -> NDArray[np.float32]:
        """As `logits`, with these rows in place of the encoder's own."""
        with self.running():
            return self._decode(torch.from_numpy(tokens).long(), torch.from_numpy(rows)).numpy()

    def source_of(self, tokens: NDArray[Any]) -> NDArray[Any]:
        """The encoder's input for [sequences, length] tokens. All sequences share one sound."""
        if self.modality == "audio":
            return self._sound
        return tokens[:, 1 : 1 + self._longest_source].astype(np.int32)

    def tower(self, tokens: NDArray[np.int32]) -> TensorSource:
        """Imports the encoder, for one source at a time. It is checked on the source of these tokens."""
        real = {
            id(parameter): torch.nn.Parameter(_values(self.tensors[name]), requires_grad=False)
            for name, parameter in self.named_parameters()
            if any(parameter is own for own in self._encoder.parameters())
        }
        self.module.set_attn_implementation("eager")
        tower = _Tower(copy.deepcopy(self._encoder, real))
        inputs = {self._input: self.source_of(tokens[None])}
        length = torch.export.Dim("tokens", max=self._longest_source)
        shapes = {self._input: {1: length}} if self.modality == "text" else {}
        found = import_object(tower, inputs, shapes, f"the encoder of {self.location.name}")
        return replace(found, model_type=self.config.model_type, examples=(), made_up=(inputs,))

    def _problem(self) -> str | None:
        if self._input not in _MODALITIES:
            return f"its encoder takes {self._input}, and not text or log-mel features"
        if not hasattr(getattr(self._encoder, "config", None), "hidden_size"):
            return "its encoder is not one model that states its width"
        if self._input == "input_ids":
            if (read := len(self._encoder.get_input_embeddings().weight)) != self.input_vocab_size:
                return (
                    f"it reads {read} tokens and writes {self.input_vocab_size}, but can have one tokenizer"
                )
        return None

    def _decode(self, tokens: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """Without a mask, some decoders would hide a padding token that they wrote, unlike in `generate`."""
        return self.module(
            decoder_input_ids=tokens,
            decoder_attention_mask=torch.ones_like(tokens),
            encoder_outputs=BaseModelOutput(last_hidden_state=rows),
            use_cache=False,
        ).logits

    def _rows(self, source: NDArray[Any]) -> torch.Tensor:
        """Keeps the last, since a build asks for it several times. No gradient reaches the encoder."""
        if self._last[0] != (key := str(source.shape).encode() + source.tobytes()):
            with torch.no_grad():
                self._last = key, self._encoder(**{self._input: torch.from_numpy(source)})[0]
        return self._last[1]

    @functools.cached_property
    def _sound(self) -> NDArray[np.float32]:
        with as_plain_utf8(self.location.folder) as folder:
            extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)
        rate = extractor.sampling_rate
        sound = sample_sound(_SOUND_SECONDS * rate, rate)
        return np.asarray(extractor(sound, sampling_rate=rate, return_tensors="np")[self._input], np.float32)

    def _unsaved_tables(self) -> dict[str, LazyTensor]:
        """Tables of sines that a checkpoint leaves out, as the model's own code makes them."""
        spared = getattr(self.module, "_keys_to_ignore_on_load_missing", None) or ()
        found: dict[str, LazyTensor] = {}
        for name, parameter in self.named_parameters():
            if name not in self.tensors and any(re.search(pattern, name) for pattern in spared):
                first, second = (self._initialized(name) for _ in range(2))
                if torch.equal(first, second):  # and so neither random nor left as NaN
                    found[name] = Computed(
                        self.location.folder, name, tuple(parameter.shape), "F32", first.__getitem__
                    )
        return found

    def _initialized(self, name: str) -> torch.Tensor:
        path, _, attribute = name.rpartition(".")
        owner = copy.deepcopy(self.module.get_submodule(path))
        setattr(owner, attribute, torch.nn.Parameter(getattr(owner, attribute).contiguous(), False))
        with torch.no_grad():
            self.module._init_weights(owner)
        return getattr(owner, attribute).data


class _Tower(torch.nn.Module):
    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: Any = None, input_features: Any = None) -> dict[str, torch.Tensor]:
        """It gets one of the two, whose name the tower keeps."""
        return {"rows": self.encoder(input_features if input_ids is None else input_ids)[0]}


def _values(tensor: LazyTensor) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(list(tensor.slices())).reshape(tensor.shape))
