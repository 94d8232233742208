"""The recipes that a processor's settings could mean. Only trials tell which, if any, it follows."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, get_args

import msgspec
import numpy as np

from tvm_stack.artifact import pictures
from tvm_stack.artifact.pictures import Filter, Patches, PictureRecipe, Step, Tiles

Settings = dict[str, Any]
_Geometry = tuple[list[Step], Tiles | None]

_MERGES = ("merge_size", "spatial_merge_size", "pooling_kernel_size")
_CROP_SHARE = 224 / 256  # ImageNet's custom, which some processors follow without a setting


def settings_of(processor: Any) -> Settings:
    """Of an image processor, or of a whole processor, whose own settings come first."""
    images = getattr(processor, "image_processor", processor)
    settings = {name: getattr(images, name, None) for name in images.valid_kwargs.__annotations__}
    if images is not processor:
        settings |= {
            name: getattr(processor, name) for name in ("patch_size", *_MERGES) if hasattr(processor, name)
        }
        settings |= processor._merge_kwargs(tokenizer_init_kwargs=processor.tokenizer.init_kwargs)[
            "images_kwargs"
        ]
    return {name: value for name, value in settings.items() if value is not None}


def candidates(settings: Settings) -> list[PictureRecipe]:
    scale = settings.get("rescale_factor", 1) if settings.get("do_rescale") else 1
    mean, deviation = (
        (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize") else (0, 1)
    )
    gain = np.broadcast_to(scale / np.array(deviation, float), 3)
    offset = bool(settings.get("do_rescale") and settings.get("rescale_offset"))
    bias = np.broadcast_to(-(offset + np.array(mean, float)) / deviation, 3)
    if settings.get("include_top"):  # it divides once more
        gain, bias = gain / settings["image_std"], bias / settings["image_std"]
    shared = {
        "filter": get_args(Filter)[int(settings.get("resample", 2))],
        "gain": gain.tolist(),
        "bias": bias.tolist(),
        "bgr": bool(settings.get("do_flip_channel_order")),
    }
    found = []
    for (steps, tiles), patches in itertools.product(_geometries(settings), _patches(settings)):
        fields = msgspec.to_builtins(shared | {"steps": steps, "tiles": tiles, "patches": patches})
        with contextlib.suppress(msgspec.ValidationError):  # such as an area that was read as a side
            recipe = msgspec.convert(fields, PictureRecipe)
            if not patches or (recipe.cell and recipe.cell % (patches.side * patches.merge) == 0):
                found.append(recipe)
    return list(dict.fromkeys(found))


def _geometries(settings: Settings) -> Iterator[_Geometry]:
    size, crop = (_lengths(settings.get(name)) for name in ("size", "crop_size"))
    short, long, box = size.get("shortest_edge"), size.get("longest_edge"), _box(size)
    resizes: list[list[Step]] = [[pictures.Stretch(*box)]] if box else []
    if short:
        resizes += [[pictures.ShortSide(short)], [pictures.Stretch(short, short)]]
    if not settings.get("do_resize"):
        resizes.append([])
    cropped = (
        [[pictures.CenterCrop(*kept)]] if (kept := _box(crop)) and settings.get("do_center_crop") else [[]]
    )
    color = [int(level * 255) for level in np.broadcast_to(settings.get("image_mean", 0), 3)]
    square = pictures.PadToSquare((color[0], color[1], color[2]))
    padded = [[], [square]] if settings.get("do_pad") else [[]]
    for before, resize, after in itertools.product(padded, resizes, cropped):
        yield [*before, *resize, *after], None

    if short:
        wider = int(short / settings.get("crop_pct", _CROP_SHARE))
        for resized in (pictures.ShortSide(wider), pictures.Stretch(wider, wider)):
            yield [resized, pictures.CenterCrop(*kept or (short, short))], None

    if long and (tile := _lengths(settings.get("max_image_size")).get("longest_edge")):
        first: list[Step] = [pictures.LongSide(long)] if settings.get("do_resize") else []
        yield [*first, pictures.WholeTiles(tile)], Tiles(tile, tile, "resized")
        yield [*first, pictures.Stretch(tile, tile)], None
    if box and (least := settings.get("min_size")):
        yield [pictures.NearLongSide(box[0], least), square], None
    if box and (most := settings.get("max_patches")):
        yield [pictures.NearestGrid(*box, settings.get("min_patches", 1), most)], Tiles(*box, "source")

    if side := _patch_side(settings):
        for cell in dict.fromkeys(side * settings.get(name, 1) for name in _MERGES):
            if short and long:
                for frames, widens in itertools.product(
                    {1, settings.get("temporal_patch_size", 1)}, (False, True)
                ):
                    yield [pictures.AreaBetween(cell, short // frames, long // frames, widens)], None
            if bounds := (long, long) if long else box:
                yield [pictures.Within(cell, *bounds)], None
            if most := settings.get("max_soft_tokens"):
                yield [pictures.FillCells(cell, most)], None


def _patches(settings: Settings) -> Iterator[Patches | None]:
    yield None
    if side := _patch_side(settings):
        for merge, last in itertools.product((1, settings.get("merge_size", 1)), (False, True)):
            yield Patches(side, merge, settings.get("temporal_patch_size", 1), last)


def _patch_side(settings: Settings) -> int | None:
    side = settings.get("patch_size")
    return side if isinstance(side, int) else _lengths(side).get("height")


def _lengths(size: Any) -> dict[str, int]:
    """Transformers gives a size as a dictionary, or as an object that iterates as one's items."""
    return {name: length for name, length in dict(size or {}).items() if length}


def _box(lengths: dict[str, int]) -> tuple[int, int] | None:
    return (lengths["height"], lengths["width"]) if {"height", "width"} <= lengths.keys() else None
