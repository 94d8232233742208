"""Takes pictures and sounds out of messages, and leaves a mark for each, so that content stays one string.

No file or address is ever opened here, since the messages may be a client's.
"""

import binascii
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from tvm_stack.artifact.modalities import Modality
from tvm_stack.engine.media.limits import MOST_PARTS, MediaLimits, over_limit
from tvm_stack.errors import RequestError

# A mark is a lone surrogate, which no text may have. There are 2,048.
MARK = re.compile("[\ud800-\udfff]")
NOUNS: dict[Modality, str] = {"image": "picture", "audio": "sound"}
SOURCE_KEYS = ("url", "path", "base64")  # of Transformers' parts, beside the modality's own name

_FIRST_MARK = 0xD800
_MODALITIES: dict[str, Modality] = {
    **dict.fromkeys(("image_url", "image"), "image"),
    **dict.fromkeys(("input_audio", "audio_url", "audio"), "audio"),
}
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)

assert 2 * MOST_PARTS <= 2048


@dataclass(frozen=True)
class Attachment:
    """A part of a message that is not text."""

    modality: Modality
    source: Any  # a data URL or base64; from Python also a file's bytes, or a PIL image
    field: str  # as the caller spelled it
    is_url: bool = False

    @property
    def file_bytes(self) -> int:
        """At most."""
        source = self.source
        return (
            len(source) * 3 // 4
            if isinstance(source, str)
            else len(source)
            if isinstance(source, bytes)
            else 0
        )

    def content(self, limits: MediaLimits) -> Any:
        """The file's bytes, or the object that a Python caller gave."""
        source, field, name = self.source, self.field, f"max_{self.modality}_bytes"
        if isinstance(source, str):
            source = _payload(source, self.is_url, field).replace("\n", "").replace("\r", "").rstrip("=")
            size = len(source) * 3 // 4
        elif isinstance(source, bytes | bytearray | memoryview):
            source = bytes(source)
            size = len(source)
        else:
            return source
        if size > getattr(limits, name):
            raise over_limit(f"{field} has {size} bytes", name, getattr(limits, name), field)
        return _decoded(source, field) if isinstance(source, str) else source


def modality_of(part: object) -> Modality | None:
    kind = part.get("type") if isinstance(part, Mapping) else None
    return _MODALITIES.get(kind) if isinstance(kind, str) else None


def detached(messages: Sequence[Any], limits: MediaLimits) -> tuple[list[Any], list[Attachment]]:
    """Each such part becomes a text part with its mark. The template's check finds what is malformed."""
    result, found = list(messages), list[Attachment]()
    counts = dict.fromkeys(NOUNS, 0)
    for index, message in enumerate(messages):
        content = message.get("content") if isinstance(message, Mapping) else None
        if not isinstance(content, list | tuple):
            continue
        parts = list(content)
        for place, part in enumerate(content):
            if (attachment := _attachment(part, f"messages[{index}].content[{place}]")) is None:
                continue
            modality, field = attachment.modality, attachment.field
            counts[modality] += 1
            if counts[modality] > (most := getattr(limits, f"max_{modality}s")):
                clause = f"{field} is {NOUNS[modality]} number {counts[modality]} of this chat"
                raise over_limit(clause, f"max_{modality}s", most, field)
            if message.get("role") == "assistant":
                raise RequestError(
                    f"{field} is a {NOUNS[modality]} from the assistant, which writes only text. "
                    "Put it in a message from the user.",
                    field,
                )
            parts[place] = {"type": "text", "text": chr(_FIRST_MARK + len(found))}
            found.append(attachment)
        result[index] = {**message, "content": parts}
    return result, found


def joined(texts: Sequence[str], separator: str) -> str:
    """Nothing is put beside a mark, since what stands there is the template's choice."""
    pieces = list(texts[:1])
    for before, text in pairwise(texts):
        pieces += "" if MARK.fullmatch(before) or MARK.fullmatch(text) else separator, text
    return "".join(pieces)


def marked_in(text: str, attachments: Sequence[Attachment]) -> list[Attachment]:
    indices = [ord(mark) - _FIRST_MARK for mark in MARK.findall(text)]
    if any(index >= len(attachments) for index in indices):
        raise RequestError(
            "messages has a lone surrogate, which is not text. Give valid Unicode.", "messages"
        )
    return [attachments[index] for index in indices]


def as_parts(text: str, attachments: Sequence[Attachment]) -> list[dict[str, str]]:
    """The content as templates read it."""
    first, *others = MARK.split(text)
    parts = [{"type": "text", "text": first}]
    for attachment, after in zip(marked_in(text, attachments), others, strict=True):
        parts += {"type": attachment.modality}, {"type": "text", "text": after}
    return [part for part in parts if part.get("text") != ""]


def as_text(text: str, attachments: Sequence[Attachment], spell: Callable[[Modality], str]) -> str:
    return MARK.sub(lambda mark: spell(marked_in(mark[0], attachments)[0].modality), text)


def _attachment(part: Any, field: str) -> Attachment | None:
    if isinstance(part, Attachment):
        return part
    if (modality := modality_of(part)) is None:
        return None
    key = next((key for key in (part["type"], *SOURCE_KEYS) if part.get(key) is not None), part["type"])
    source = part.get(key)
    if isinstance(source, Mapping):
        source = source.get("data" if key == "input_audio" else "url")
    if source is None or isinstance(source, int | float | list | Mapping):
        inner = {"image_url": ".url", "audio_url": ".url", "input_audio": ".data"}.get(key, "")
        raise RequestError(f"{field} has no {NOUNS[modality]}. Give one in {key}{inner}.", field)
    return Attachment(modality, source, field, is_url=key not in ("input_audio", "base64"))


def _payload(text: str, is_url: bool, field: str) -> str:
    if opening := _DATA_URL.match(text):
        return text[opening.end() :]
    if is_url:
        raise not_inline(f"{field} is {text!r:.60}", field)
    return text


def not_inline(found: str, field: str) -> RequestError:
    return RequestError(
        f"{found}, but tvmstack fetches no address, and its server reads and stores no file for a client. "
        "Send the file itself in base64, as in the URL data:image/png;base64,iVBORw0K...",
        field,
    )


def _decoded(text: str, field: str) -> bytes:
    text = text.replace("-", "+").replace("_", "/")
    try:
        return binascii.a2b_base64(text + "=" * (-len(text) % 4), strict_mode=True)
    except ValueError as error:
        raise RequestError(f"{field} is not valid base64 ({error}). Encode the file again.", field) from None
