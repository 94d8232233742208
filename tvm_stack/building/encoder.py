"""What an encoder-decoder adds to a language build: its tower, and the manifest's account of its source."""

from pathlib import Path

import numpy as np
import tvm
from msgspec.structs import replace
from numpy.typing import NDArray

from tvm_stack.artifact.manifest import Manifest, ModelInfo
from tvm_stack.artifact.modalities import Modality
from tvm_stack.artifact.text import TOKENIZER_FILE, TextInfo
from tvm_stack.building.options import BuildOptions
from tvm_stack.building.towers import build_tower
from tvm_stack.checkpoints.sound import speech_info
from tvm_stack.errors import BuildError
from tvm_stack.frontend.decoder.encoder_decoder import EncoderDecoder
from tvm_stack.ir.calls import attention_layers
from tvm_stack.support.progress import Progress


class EncoderBuild:
    def __init__(
        self, source: EncoderDecoder, options: BuildOptions, folder: Path, progress: Progress
    ) -> None:
        self._source, self._options, self._folder, self._progress = source, options, folder, progress
        if options.draft_head not in (None, "none"):
            raise BuildError("A draft head cannot follow an encoder-decoder. Leave --draft-head out.")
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
        source = self._source
        built = build_tower(
            source.modality, lambda: source.tower(tokens), self._options, self._folder, self._progress
        )
        return {source.modality: built}
