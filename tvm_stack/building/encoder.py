"""What an encoder-decoder adds to a language build: its tower, and the manifest's account of its source."""

import dataclasses
import functools
from pathlib import Path

import numpy as np
import tvm
from msgspec.structs import replace
from numpy.typing import NDArray

from tvm_stack.artifact.manifest import Manifest, ModelInfo
from tvm_stack.artifact.modalities import Modality
from tvm_stack.artifact.text import TOKENIZER_FILE, TextInfo
from tvm_stack.building.check import source_logits
from tvm_stack.building.options import BuildOptions
from tvm_stack.building.towers import build_tower
from tvm_stack.checkpoints.sound import speech_info
from tvm_stack.errors import BuildError
from tvm_stack.formats import FORMATS
from tvm_stack.frontend.decoder.encoder_decoder import EncoderDecoder
from tvm_stack.frontend.tensor_source import Tensors
from tvm_stack.ir.calls import attention_layers
from tvm_stack.ops import Matrix
from tvm_stack.quant.budget import folder_bytes
from tvm_stack.selftest.answers import divergence_limit, mean_divergence
from tvm_stack.support.progress import Progress

_SHARE = 0.25  # of the divergence that the formats allow, which the encoder's rounding alone may take


class EncoderBuild:
    def __init__(
        self, source: EncoderDecoder, options: BuildOptions, folder: Path, progress: Progress
    ) -> None:
        self._source, self._options, self._folder, self._progress = source, options, folder, progress
        self.shipped_rows: NDArray[np.float32] | None = None  # of a rounded tower, for the measured text
        if options.draft_head not in (None, "none"):
            raise BuildError("A draft head cannot follow an encoder-decoder. Leave --draft-head out.")
        if options.ranks > 1:
            raise BuildError("An encoder-decoder cannot be split among ranks. Leave --tensor-parallel out.")
        if source.modality == "audio" and options.recipe.calibrates:
            raise BuildError(
                "--calibrate fits the rounding to a text, and this model reads sound. Leave it out; "
                "--keep widens single matrices."
            )

    def described(self, graph: tvm.IRModule, model: ModelInfo, text: TextInfo) -> tuple[ModelInfo, TextInfo]:
        source = self._source
        if source.modality == "audio":
            speech = speech_info(source.location.folder, source.config, self._folder / TOKENIZER_FILE)
            text = replace(text, media=replace(text.media, speech=speech))
        layers, (width,) = attention_layers(graph, cross=True), source.state_widths
        return replace(model, cross_layers=layers, media_width=width, max_source=source.max_source), text

    def towers(self, tokens: NDArray[np.int32]) -> dict[Modality, Manifest]:
        """The tower's self-test keeps the source of these tokens, which the decoder's then takes too."""
        source, options = self._source, self._options
        if (size := options.recipe.size) and size >= folder_bytes(self._folder) + self._bytes_at_q8():
            options = dataclasses.replace(options, quant="q8")  # --size raises only the decoder's matrices
        (expected,) = source_logits(source, tokens[None])
        most = _SHARE * divergence_limit([options.quant], options.kv_dtype)

        def accepts(outputs: Tensors | None) -> bool:
            if outputs is None or not np.isfinite(rows := next(iter(outputs.values()))).all():
                return False
            self.shipped_rows = rows
            loss = mean_divergence(expected, source.logits_on(tokens[None], rows)[0])
            return loss <= most

        read = functools.partial(source.tower, tokens)
        return {
            source.modality: build_tower(
                source.modality, read, options, self._folder, self._progress, accepts
            )
        }

    def _bytes_at_q8(self) -> int:
        """Of both halves' weights. A text tower has its own copy of the embeddings."""
        source, (width,) = self._source, self._source.state_widths
        rows = source.parameter_count // width + source.input_vocab_size * (source.modality == "text")
        return Matrix(rows, width, FORMATS["q8"]).stored_bytes
