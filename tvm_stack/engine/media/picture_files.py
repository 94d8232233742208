"""Decodes a picture's file to what a viewer shows: upright, in RGB, on white."""

from __future__ import annotations

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from tvm_stack.engine.media.geometry import MAX_SIDE
from tvm_stack.engine.media.limits import MediaLimits, over_limit
from tvm_stack.errors import RequestError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow reads dozens more, with little-tried code, and for some it runs other programs.
FORMATS = ("JPEG", "PNG", "WebP", "GIF", "BMP", "TIFF", "AVIF")

# Held from decoding to resizing, so that a process has only one or two pictures at their full size.
DECODING = threading.BoundedSemaphore(2)

_ORIENTATION = 0x0112
_TURNS = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}  # from EXIF's numbers to those of `Image.Transpose`


def opened(source: bytes | Image, limits: MediaLimits, field: str) -> Image:
    """Reads only the header, and refuses what is over a limit."""
    from PIL import Image

    if not isinstance(source, bytes | Image.Image):
        raise RequestError(f"{field} must be a path, bytes or a PIL image, but is {source!r:.40}.", field)
    if isinstance(source, bytes):
        try:
            with _refusing(field):
                source = Image.open(io.BytesIO(source), formats=[name.upper() for name in FORMATS])
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            found = f"{field} has over {Image.MAX_IMAGE_PIXELS} pixels"
            raise over_limit(found, "max_image_pixels", limits.max_image_pixels, field) from None
    found = f"{field} has {source.width} by {source.height} pixels"
    if source.width * source.height > limits.max_image_pixels:
        raise over_limit(found, "max_image_pixels", limits.max_image_pixels, field)
    if not 0 < min(source.size) <= max(source.size) <= MAX_SIDE:
        raise RequestError(f"{found}, but a side must have 1 to {MAX_SIDE}. Resize it.", field)
    if source.mode in ("I", "F"):
        raise RequestError(
            f"{field} has signed or 32-bit values, which do not say what is black and what is white. "
            "Save it with 8 or 16 bits.",
            field,
        )
    return source


def decoded(picture: Image, field: str) -> Image:
    """Of an animation or a document, the first frame. It may be the same object, but never a changed one."""
    from PIL import Image

    with _refusing(field):
        picture.load()
        turn = _turn(picture)
        if picture.mode.startswith("I;16"):  # Pillow would clip it
            wide = np.asarray(picture)
            narrow = (wide >> 8).astype(np.uint8)
            if (clear := picture.info.get("transparency")) is not None:
                narrow[wide == clear] = 255
            picture = Image.fromarray(narrow)
        if picture.has_transparency_data:
            front = picture if picture.mode == "RGBA" else picture.convert("RGBA")
            picture = Image.new("RGB", picture.size, "white")
            picture.paste(front, mask=front)
            del front  # before a turn makes one more copy
        elif picture.mode != "RGB":
            picture = picture.convert("RGB")
        return picture if turn is None else picture.transpose(Image.Transpose(turn))


def _turn(picture: Image) -> int | None:
    try:
        return _TURNS.get(picture.getexif().get(_ORIENTATION, 1))
    except Exception:  # a viewer too shows a picture whose EXIF is damaged as it is stored
        return None


@contextmanager
def _refusing(field: str) -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except UnidentifiedImageError:
        raise RequestError(
            f"{field} is not a picture in {', '.join(FORMATS[:-1])} or {FORMATS[-1]}. Convert it to one.",
            field,
        ) from None
    except (MemoryError, Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise
    except Exception as error:  # damaged files surface as almost any type
        raise RequestError(
            f"{field} is cut short or damaged ({first_line(error)}). Give the whole file.", field
        ) from None
