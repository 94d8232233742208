"""The text that a model is calibrated on, measured on or given."""

import json
from pathlib import Path
from pydoc_data.topics import topics
from typing import BinaryIO

from tvm_stack.errors import RequestError


def reference_text(*names: str) -> str:
    """Real prose that every Python has: topics of its language reference."""
    return " ".join(" ".join(topics[name] for name in names).split())


def read_text(path: Path, most_bytes: int | None = None) -> str:
    try:
        with path.open("rb") as file:
            return read_stream(file, str(path), most_bytes).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise RequestError(f"Cannot read {path} as UTF-8 text: {error}.") from error


def read_stream(file: BinaryIO, name: str, most_bytes: int | None) -> str:
    """Reads all of it as UTF-8, or as UTF-16 after a byte-order mark. `name` is for messages."""
    try:
        raw = file.read(-1 if most_bytes is None else most_bytes + 1)
        if most_bytes is not None and len(raw) > most_bytes:
            raise RequestError(
                f"Cannot read {name}: it is over the limit of {most_bytes // 10**6} MB. Give a part of it."
            )
        text = raw.decode(json.detect_encoding(raw[:3]))  # given no more, it goes by the mark alone
    except (OSError, UnicodeError) as error:
        raise RequestError(f"Cannot read {name} as UTF-8 text: {error}.") from error
    if "\0" in text:
        raise RequestError(f"Cannot read {name} as UTF-8 text: it holds zero bytes. Save it as UTF-8.")
    return text
