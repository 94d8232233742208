"""The sizes that a picture takes under a recipe. Rounding follows Transformers' processors to the pixel."""

import math
from dataclasses import dataclass
from typing import assert_never

from tvm_stack.artifact import pictures
from tvm_stack.artifact.pictures import PictureRecipe, Step

Size = tuple[int, int]  # height and width

MAX_SIDE = 65_535  # as in JPEG; resampling takes memory for each pixel of a side

_THINNEST = 200  # the greatest aspect that a processor with `AreaBetween` takes


@dataclass(frozen=True)
class Plan:
    size: Size  # after the recipe's steps
    grid: Size  # the lines and columns of its tiles or cells
    overview: bool
    shape: tuple[int, ...]  # of its pixel values

    @property
    def count(self) -> int:
        """Its tiles with the overview, or its cells."""
        return math.prod(self.grid) + self.overview


def plan(recipe: PictureRecipe, size: Size) -> Plan:
    for step in recipe.steps:
        size = size_after(step, size)
    height, width = size
    if tiles := recipe.tiles:
        grid = height // tiles.height, width // tiles.width
        overview = grid != (1, 1)
        return Plan(size, grid, overview, (math.prod(grid) + overview, 3, tiles.height, tiles.width))
    grid = (height // recipe.cell, width // recipe.cell) if recipe.cell else (1, 1)
    if patches := recipe.patches:
        area = patches.side**2
        return Plan(size, grid, False, (height * width // area, 3 * patches.frames * area))
    return Plan(size, grid, False, (1, 3, *size))


def largest(recipe: PictureRecipe) -> list[Size]:
    """Sizes of pictures that reach the most tiles or cells, the greatest height and the greatest width."""
    sizes = [(short, long) for short in (1, 2, 7) for long in range(short, 256 * short)]
    sizes += [(max(1, MAX_SIDE * part // 512), MAX_SIDE) for part in range(513)]
    for step in recipe.steps:
        if isinstance(step, pictures.AreaBetween):
            cells = step.most // step.cell**2
            sizes += [(n * step.cell, cells // n * step.cell) for n in range(1, math.isqrt(cells) + 1)]
    plans = {
        each: plan(recipe, each) for size in sizes if max(size) <= MAX_SIDE for each in (size, size[::-1])
    }
    measures = {size: (each.count, *each.size) for size, each in plans.items()}
    return [max(measures, key=lambda size: (measures[size][axis], -math.prod(size))) for axis in range(3)]


def size_after(step: Step, size: Size) -> Size:
    height, width = size
    match step:
        case pictures.Stretch() | pictures.CenterCrop():
            return step.height, step.width
        case pictures.PadToSquare():
            return max(size), max(size)
        case pictures.ShortSide():
            return _turned_as(size, step.length, int(step.length * max(size) / min(size)))
        case pictures.LongSide():
            short = _short_side(size, step.length)
            return _turned_as(size, max(1, short + short % 2), step.length)
        case pictures.NearLongSide():
            return _turned_as(
                size, max(step.least, round(min(size) * (step.length / max(size)))), step.length
            )
        case pictures.WholeTiles():
            long = _up_to(max(size), step.tile)
            return _turned_as(size, _up_to(_short_side(size, long), step.tile), long)
        case pictures.NearestGrid():
            return _nearest_grid(step, height, width)
        case pictures.Within():
            ratio = max(1, height / step.height, width / step.width)
            return _up_to(int(height / ratio), step.cell), _up_to(int(width / ratio), step.cell)
        case pictures.AreaBetween():
            return _area_between(step, height, width)
        case pictures.FillCells():
            factor = math.sqrt(step.most * step.cell**2 / (height * width))
            short, long = (int(factor * side / step.cell) for side in sorted(size))
            if not short:
                short, long = 1, min(max(size) // min(size), step.most)
            return _turned_as(size, short * step.cell, long * step.cell)
    assert_never(step)


def _turned_as(size: Size, short: int, long: int) -> Size:
    return (short, long) if size[0] <= size[1] else (long, short)


def _short_side(size: Size, long: int) -> int:
    aspect = size[1] / size[0]
    return int(long / aspect if aspect >= 1 else long * aspect)


def _up_to(length: int, unit: int) -> int:
    return max(1, math.ceil(length / unit)) * unit


def _nearest_grid(step: pictures.NearestGrid, height: int, width: int) -> Size:
    """Of grids with one aspect, it takes the largest that the picture would fill by over a half."""
    best, error = (1, 1), math.inf
    for count in range(step.least, step.most + 1):
        for columns in (n for n in range(1, count + 1) if count % n == 0):
            miss = abs(width / height - columns / (count // columns))
            if miss < error or (miss == error and 2 * height * width > step.height * step.width * count):
                best, error = (count // columns, columns), miss
    return best[0] * step.height, best[1] * step.width


def _area_between(step: pictures.AreaBetween, height: int, width: int) -> Size:
    if step.widens and (scale := step.cell / min(height, width)) > 1:
        height, width = int(height * scale), int(width * scale)
    cell, area = step.cell, height * width
    cells = [round(side / cell) for side in (height, width)]
    if math.prod(cells) * cell**2 > step.most:
        cells = [int(side / math.sqrt(area / step.most) / cell) for side in (height, width)]
    elif math.prod(cells) * cell**2 < step.least:
        cells = [math.ceil(side * math.sqrt(step.least / area) / cell) for side in (height, width)]
    # A strip that is thinner than a cell outgrows the area. Past the processors' thinnest, it is squeezed.
    longest = max(step.most // cell**2, math.isqrt(_THINNEST * step.most // cell**2) + 1)
    lines, columns = (max(1, min(count, longest)) * cell for count in cells)
    return lines, columns
