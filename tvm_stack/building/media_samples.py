"""Made-up pictures and sounds of many sizes, as a model's processor and as our recipe prepare them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from tvm_stack.artifact.pictures import PictureRecipe
from tvm_stack.artifact.sound import SoundRecipe, WhisperMel
from tvm_stack.building.pictures.trials import processor_outputs
from tvm_stack.checkpoints import sound
from tvm_stack.engine.media.geometry import Size, largest, plan
from tvm_stack.engine.media.log_mel import features_of, frame_count, row_count
from tvm_stack.engine.media.pictures import grid_offsets
from tvm_stack.engine.media.pixels import pixel_values
from tvm_stack.engine.media.tower_inputs import GRID, VALUES
from tvm_stack.frontend.tower.samples import Sample

# Lines and columns, with every remainder by a small number.
_GRIDS = (
    (1, 1),
    (1, 4),
    (5, 1),
    (2, 3),
    (4, 4),
    (7, 5),
    (3, 8),
    (6, 11),
    (13, 6),
    (8, 17),
    (19, 10),
    (12, 23),
)
_SECONDS = (0.13, 0.2, 0.31, 0.42, 0.48, 0.57, 0.66, 0.79, 0.96, 1.0, 1.18, 1.45, 1.92, 2.4, 4.37, 11.29)
_LONGEST_SECONDS = 140


def picture_samples(processor: Any, recipe: PictureRecipe) -> Iterator[Sample]:
    assert recipe.layout
    unit = recipe.cell or (recipe.tiles.height // 3 if recipe.tiles else 32)
    sizes = [
        *((lines * unit, columns * unit) for lines, columns in _GRIDS),
        plan(recipe, largest(recipe)[0]).size,
    ]
    plans = {size: plan(recipe, size) for size in sizes}
    distinct = {(each.grid if recipe.cell else each.count): size for size, each in reversed(plans.items())}
    placeholder = processor.tokenizer.convert_tokens_to_ids(recipe.layout.row_token)
    for size in distinct.values():
        picture, grid = made_up_picture(size), plans[size].grid
        yield Sample(
            dict(processor_outputs(processor, [picture])),
            placeholder,
            pixel_values(recipe, picture),
            grid if recipe.cell else None,
            offsets=grid_offsets(grid) if recipe.cell else None,
        )


def largest_shapes(recipe: PictureRecipe | SoundRecipe) -> list[dict[str, tuple[int, ...]]]:
    """Of a tower's inputs, or their first axes, for the pictures or sounds that reach each limit."""
    if isinstance(recipe, SoundRecipe):
        features, frames = recipe.features, frame_count(recipe.most_samples, recipe.features)
        shape = (-(-frames // features.frames),) if isinstance(features, WhisperMel) else (1, frames)
        return [{VALUES: shape, GRID: (1, row_count(recipe.most_samples, recipe))}]
    return [
        {VALUES: each.shape, GRID: each.grid} for each in (plan(recipe, size) for size in largest(recipe))
    ]


def made_up_picture(size: Size) -> Image.Image:
    """It has detail at every scale, the more the coarser, as a photograph does."""
    rng, picture = np.random.default_rng(0), Image.new("RGB", (2, 2), "grey")
    for octave in range(2, 9):
        detail = Image.fromarray(rng.integers(0, 256, (2**octave, 2**octave, 3), np.uint8))
        picture = Image.blend(picture.resize(detail.size, Image.Resampling.BICUBIC), detail, 3 / octave**2)
    return picture.resize(size[::-1], Image.Resampling.BILINEAR)


def sound_samples(processor: Any, recipe: SoundRecipe) -> Iterator[Sample]:
    features, placeholder = recipe.features, processor.tokenizer.convert_tokens_to_ids(recipe.placeholder)
    longest = min(recipe.most_samples / features.rate, _LONGEST_SECONDS)
    for seconds in sorted(
        {min(each, longest) for each in (*_SECONDS, longest * 0.37, longest * 0.71, longest)}
    ):
        samples = sound.sample_sound(int(seconds * features.rate), features.rate)
        yield Sample(
            sound.processor_outputs(processor, f"Listen. {recipe.placeholder} What is it?", [samples]),
            placeholder,
            features_of(samples, features),
            (1, row_count(len(samples), recipe)),
            frame_count(len(samples), features),
        )
