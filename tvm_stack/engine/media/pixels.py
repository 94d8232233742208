"""Follows a recipe from an RGB picture to a model's pixel values."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.pictures import CenterCrop, Filter, PadToSquare, Patches, PictureRecipe
from tvm_stack.engine.media.geometry import Size, size_after

if TYPE_CHECKING:
    from PIL.Image import Image

Levels = NDArray[np.uint8]  # [pieces, 3, height, width]

# Scaling a thin strip before a crop, or padding it, would take gigabytes. Past this many pixels, only what
# will be seen is made.
_MOST_BETWEEN = 2**26


def pixel_values(recipe: PictureRecipe, picture: Image) -> NDArray[np.float32]:
    return normalized(recipe, levels_of(recipe, picture))


def levels_of(recipe: PictureRecipe, source: Image) -> Levels:
    resample, picture = get_args(Filter).index(recipe.filter), source
    for step, following in zip(recipe.steps, (*recipe.steps[1:], None), strict=False):
        size = size_after(step, (picture.height, picture.width))
        if isinstance(step, CenterCrop):
            picture = picture.crop(_center((picture.height, picture.width), size))
        elif isinstance(step, PadToSquare):
            picture = _square(picture, step.color, resample)
        elif isinstance(following, CenterCrop) and math.prod(size) > _MOST_BETWEEN:
            kept = min(following.height, size[0]), min(following.width, size[1])
            left, top, right, bottom = _center(size, kept)
            x, y = picture.width / size[1], picture.height / size[0]
            box = left * x, top * y, min(right * x, picture.width), min(bottom * y, picture.height)
            picture = picture.resize(kept[::-1], resample, box)
        elif size[::-1] != picture.size:
            picture = picture.resize(size[::-1], resample)
    piece = (recipe.tiles.height, recipe.tiles.width) if recipe.tiles else (picture.height, picture.width)
    parts = [picture]
    if recipe.tiles and piece[::-1] != picture.size:
        parts.append((source if recipe.tiles.overview == "source" else picture).resize(piece[::-1], resample))
    levels = np.empty(
        (picture.height * picture.width // math.prod(piece) + len(parts) - 1, 3, *piece), np.uint8
    )
    for part, pieces in zip(parts, (levels[: len(levels) - len(parts) + 1], levels[-1:]), strict=False):
        for channel, band in enumerate("BGR" if recipe.bgr else "RGB"):
            plane = np.frombuffer(part.tobytes("raw", band), np.uint8)
            tiles = plane.reshape(-1, piece[0], part.width // piece[1], piece[1]).swapaxes(1, 2)
            pieces.reshape(*tiles.shape[:2], 3, *piece)[:, :, channel] = tiles
    return levels


def normalized(recipe: PictureRecipe, levels: Levels) -> NDArray[np.float32]:
    gain, bias = (np.array(each, np.float32)[:, None, None] for each in (recipe.gain, recipe.bias))
    values = np.empty(levels.shape, np.float32)
    for piece, out in zip(levels, values, strict=True):  # each stays in the cache between the two passes
        np.multiply(piece, gain, out=out)
        out += bias
    return _patches(values[0], recipe.patches) if recipe.patches else values


def _patches(values: NDArray[Any], patches: Patches) -> NDArray[Any]:
    side, merge = patches.side, patches.merge
    lines, columns = (length // (side * merge) for length in values.shape[1:])
    split = values.reshape(3, 1, lines, merge, side, columns, merge, side)
    split = np.broadcast_to(split, (3, patches.frames, *split.shape[2:]))
    inner = (1, 4, 7, 0) if patches.channels_last else (0, 1, 4, 7)
    return np.array(split.transpose(2, 5, 3, 6, *inner), order="C").reshape(lines * columns * merge**2, -1)


def _center(size: Size, kept: Size) -> tuple[int, int, int, int]:
    top, left = (size[0] - kept[0]) // 2, (size[1] - kept[1]) // 2
    return left, top, left + kept[1], top + kept[0]


def _square(picture: Image, color: tuple[int, int, int], resample: int) -> Image:
    from PIL.Image import new

    if (scale := math.isqrt(_MOST_BETWEEN) / max(picture.size)) < 1:
        picture = picture.resize([max(1, round(side * scale)) for side in picture.size], resample)
    side = max(picture.size)
    square = new("RGB", (side, side), color)
    square.paste(picture, ((side - picture.width) // 2, (side - picture.height) // 2))
    return square
