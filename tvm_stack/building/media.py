"""The towers of a model that also takes pictures or sound. One that cannot be reproduced is left out."""

import contextlib
import dataclasses
import functools
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tvm
from msgspec.structs import replace

from tvm_stack.artifact.manifest import Manifest, ModelInfo
from tvm_stack.artifact.media import MediaInfo
from tvm_stack.artifact.modalities import Modality, tower_folder
from tvm_stack.artifact.rebuilding import DECLINED
from tvm_stack.artifact.text import TextInfo
from tvm_stack.building.media_check import check_rows
from tvm_stack.building.media_samples import largest_shapes, picture_samples, sound_samples
from tvm_stack.building.options import BuildOptions
from tvm_stack.building.pictures.recipe import picture_recipe
from tvm_stack.building.towers import build_tower
from tvm_stack.checkpoints.processors import load_processor
from tvm_stack.checkpoints.sound import sound_recipe
from tvm_stack.errors import BuildError, UnsupportedModelError
from tvm_stack.frontend.decoder.rows import RowReading
from tvm_stack.frontend.decoder.source import SourceModel
from tvm_stack.frontend.tower.source import Tower
from tvm_stack.support.progress import Progress

# Each modality's part of a config, and the word for its inputs.
_KINDS: dict[Modality, tuple[str, str]] = {
    "image": ("vision_config", "pictures"),
    "audio": ("audio_config", "sound"),
}


class MediaBuild:
    def __init__(self, source: SourceModel, options: BuildOptions, folder: Path, progress: Progress) -> None:
        self._source, self._options, self._folder, self._progress = source, options, folder, progress
        self._found: dict[Modality, Tower] = {}
        self._recipes: dict[Modality, Any] = {}
        self._refused: dict[Modality, str] = {}
        self.towers: dict[Modality, Manifest] = {}

    def find(self, text: TextInfo, vocab_size: int) -> None:
        """Derives the recipes, and records the towers. The tokenizer is in the folder already."""
        processor = functools.cache(lambda: load_processor(self._source.location.folder))
        for modality in modalities_of(self._source):
            if self._options.language_model_only:
                self._refused[modality] = DECLINED
                continue
            with (
                self.or_left_out(modality),
                self._progress.stage(f"Finding how it reads {_KINDS[modality][1]}"),
            ):
                if modality == "image":
                    self._recipes[modality] = picture_recipe(processor(), text, self._folder, vocab_size)
                    samples = picture_samples(processor(), self._recipes[modality])
                else:
                    self._recipes[modality] = sound_recipe(processor())
                    samples = sound_samples(processor(), self._recipes[modality])
                self._found[modality] = tower = Tower(self._source, samples)
                if not _can_share(self.reading, tower.reading):
                    raise UnsupportedModelError("its language model reads it otherwise than it does pictures")

    @property
    def reading(self) -> RowReading | None:
        """The first tower's, since one decoder serves all."""
        return next((tower.reading for tower in self._found.values()), None)

    def build(self, graph: tvm.IRModule, text_error: float) -> None:
        """Checks a decoder that reads rows with each tower, and then writes that tower."""
        # Four bits move SmolVLM's rows by 0.28 of their size, and eight by 0.02.
        quant = self._options.quant if self._options.quant in ("f32", "f16") else "q8"
        options = dataclasses.replace(self._options, quant=quant)
        for modality, tower in list(self._found.items()):
            with self.or_left_out(modality):
                with self._progress.stage(f"Checking it with {_KINDS[modality][1]} against Transformers"):
                    check_rows(graph, self._source, tower, text_error)
                extremes = largest_shapes(self._recipes[modality])
                read = functools.partial(tower.imported, f"the {modality} tower", extremes)
                if modality in self.towers:  # it was written beside an earlier graph
                    continue
                built = build_tower(modality, read, options, self._folder, self._progress)
                self.towers[modality] = replace(
                    built, signature=replace(built.tensors, batched=tower.batched)
                )

    @contextlib.contextmanager
    def or_left_out(self, *modalities: Modality) -> Iterator[None]:
        """With none named, a refusal leaves out all."""
        try:
            yield
        except (UnsupportedModelError, BuildError) as error:
            reason = str(error).removesuffix(".")
            for modality in modalities or list(self._found):
                self._found.pop(modality, None)
                if self.towers.pop(modality, None):
                    shutil.rmtree(self._folder / tower_folder(modality))
                self._refused[modality] = reason
                name, word = self._source.location.name, _KINDS[modality][1]
                warnings.warn(f"{name} is built without its tower for {word}: {reason}.", stacklevel=2)

    def with_rows(self, model: ModelInfo) -> ModelInfo:
        if not (reading := self._source.rows):
            return model
        two_way = tuple(modality for modality, tower in self._found.items() if tower.reading.two_way)
        return replace(model, media_width=reading.width, rotary_axes=reading.rotary_axes, two_way=two_way)

    def with_recipes(self, text: TextInfo) -> TextInfo:
        recipes = {str(modality): self._recipes[modality] for modality in self.towers}
        return replace(text, media=MediaInfo(**recipes, refused=self._refused))


def modalities_of(source: SourceModel) -> list[Modality]:
    model = source.module
    if model.config.get_text_config() is model.config or model.config.is_encoder_decoder:
        return []
    return [
        modality
        for modality, (part, _) in _KINDS.items()
        if getattr(model.config, part, modality in model.input_modalities or None) is not None
    ]


def _can_share(first: RowReading | None, other: RowReading) -> bool:
    """The check shows whether the wrapper treats both placeholders alike."""
    assert first
    two_way = other.two_way or first.two_way
    return first == dataclasses.replace(other, placeholder=first.placeholder, two_way=two_way)
