"""How many pictures and sounds a request may have, and how large."""

from dataclasses import dataclass, fields
from typing import TypedDict

from tvm_stack.errors import RequestError

MOST_PARTS = 1024  # of one modality
_MOST = {
    "max_images": MOST_PARTS,
    "max_audios": MOST_PARTS,
    "max_image_pixels": 178_956_970,  # Pillow opens nothing larger
}


@dataclass(frozen=True)
class MediaLimits:
    """Counts are of a whole chat, with its earlier turns. The others are of one file."""

    max_images: int = 32
    max_image_bytes: int = 20 * 2**20
    max_image_pixels: int = 2**26
    max_audios: int = 8
    max_audio_bytes: int = 25 * 2**20
    max_audio_seconds: int = 3600

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            value, most = getattr(self, name), _MOST.get(name, 2**32)
            if type(value) is not int or not 0 <= value <= most:
                raise RequestError(f"{name} must be from 0 to {most}, but is {value!r:.40}.", name)


class LimitKeywords(TypedDict, total=False):
    max_images: int
    max_image_bytes: int
    max_image_pixels: int
    max_audios: int
    max_audio_bytes: int
    max_audio_seconds: int


def over_limit(found: str, name: str, limit: int, field: str) -> RequestError:
    """`found` is a whole clause, such as "image has 9 bytes"."""
    flag = name.replace("_", "-")
    return RequestError(f"{found}, but the limit is {limit}. Give less, or raise --{flag}.", field)
