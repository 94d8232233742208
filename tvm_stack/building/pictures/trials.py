"""Running a checkpoint's processor on made-up pictures."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from PIL import Image

from tvm_stack.artifact import pictures
from tvm_stack.artifact.pictures import PictureRecipe
from tvm_stack.engine.media.geometry import Size, plan
from tvm_stack.engine.media.pixels import pixel_values

# Nearest neighbours of noise show any difference in geometry, and cost a fraction of a real filter.
GEOMETRY_ONLY = {"resample": 0, "do_rescale": False, "do_normalize": False}

_TOLERANCE = 0.01  # of one level in 255; only the rounding of floats may differ
_USUAL = ((1, 1), (2, 3), (37, 5), (9, 1500), (1301, 11), (480, 640), (1920, 1080), (777, 778), (3024, 4032))
_MOST_PIXELS = 2**25  # of a trial's picture


def noise(size: Size) -> Image.Image:
    data = np.random.default_rng(size).bytes(math.prod(size) * 3)
    return Image.frombytes("RGB", size[::-1], data)


def processor_outputs(processor: Any, images: Sequence[Image.Image], **options: Any) -> Any:
    """What a whole processor gives, in torch tensors, for a short chat with these pictures."""
    return processor.apply_chat_template(
        chat_with(images),
        tokenize=True,
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
    )


def chat_with(images: Sequence[Image.Image]) -> list[dict[str, Any]]:
    texts = ["What is this?", "\nAnd this one?"]
    parts = []
    for index, image in enumerate(images):
        parts += [{"type": "image", "image": image}, {"type": "text", "text": texts[index % 2]}]
    return [{"role": "user", "content": parts}]


def run(processor: Any, picture: Image.Image, options: dict[str, Any]) -> tuple[NDArray[Any], str]:
    """Its pixel values, and what a whole processor writes for the placeholder."""
    if not hasattr(processor, "image_processor"):
        options = options | ({"include_top": False} if options and hasattr(processor, "include_top") else {})
        return np.asarray(processor(picture, **options)["pixel_values"]), ""
    outputs = processor(
        images=[[picture]], text=[processor.image_token], return_text_replacement_offsets=True, **options
    )
    return np.asarray(outputs["pixel_values"]), outputs["text_replacement_offsets"][0][0]["replacement"]


def agrees(recipe: PictureRecipe, picture: Image.Image, expected: NDArray[Any], geometry_only: bool) -> bool:
    if not geometry_only:
        return _gives(recipe, picture, expected)
    levels = replace(recipe, gain=(1, 1, 1), bias=(0, 0, 0))
    # A few processors keep their own filter, whatever they are told.
    return _gives(replace(levels, filter="nearest"), picture, expected) or _gives(levels, picture, expected)


def _gives(recipe: PictureRecipe, picture: Image.Image, expected: NDArray[Any]) -> bool:
    count, *shape = plan(recipe, (picture.height, picture.width)).shape
    if expected.shape[-len(shape) :] != tuple(shape):
        return False
    expected = expected.reshape(-1, *shape)
    if len(expected) < count or expected[count:].any():  # zeros may pad it
        return False
    difference = pixel_values(recipe, picture)
    difference -= expected[:count]
    return bool(max(difference.max(), -difference.min()) <= _TOLERANCE * min(map(abs, recipe.gain)))


def sizes_for(recipes: Sequence[PictureRecipe]) -> list[Size]:
    """Tiny, thin, usual and huge ones, and those on either side of each step's borders."""
    borders = (size for recipe in recipes for step in recipe.steps for size in _borders(step))
    sizes = dict.fromkeys((*_USUAL, *borders))
    return [size for size in sizes if min(size) > 0 and math.prod(size) <= _MOST_PIXELS]


def _borders(step: pictures.Step) -> Iterator[Size]:
    match step:
        case pictures.Stretch() | pictures.CenterCrop():
            yield from ((step.height, step.width), (step.height + 1, step.width - 1))
        case pictures.ShortSide() | pictures.LongSide() | pictures.NearLongSide():
            yield from ((step.length, step.length), (step.length - 1, step.length), (step.length + 1, 77))
        case pictures.WholeTiles():
            yield from ((step.tile, 2 * step.tile), (2 * step.tile, step.tile + 1), (step.tile, step.tile))
        case pictures.NearestGrid():
            height, width = step.height, step.width
            yield from ((height, 2 * width), (height + 1, 2 * width + 2), (2 * height, 3 * width))
            yield from ((int(height * factor), int(width * factor)) for factor in (1.41, 1.42, 2.12, 2.13))
            yield from ((4 * height, 5 * width), (5 * height, 2 * width))
        case pictures.Within():
            yield from (
                (step.height, step.width),
                (step.height + 1, step.cell + 1),
                (step.cell, step.width + 1),
            )
        case pictures.AreaBetween():
            cell = step.cell
            yield cell - 1, 3 * cell + cell // 2 - 1
            for side in (math.isqrt(step.least) // cell * cell, math.isqrt(step.most) // cell * cell):
                yield from ((side, side - cell // 2), (side + cell // 2 + 1, side + cell // 2))
        case pictures.FillCells():
            yield from ((3, 3 * step.most), (3 * step.most + 1, 3), (2, 2 * step.most - 1))
