"""Reads the files that a Python program or the command line names. The server never comes here."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tvm_stack.artifact.modalities import Modality
from tvm_stack.engine.chat.attachments import modality_of
from tvm_stack.engine.media.limits import MediaLimits, over_limit
from tvm_stack.errors import RequestError

_URL = re.compile(r"data:|[a-z][a-z0-9+.-]*://", re.IGNORECASE)


def with_files(messages: Any, limits: MediaLimits) -> Any:
    """Each path gives way to the file's bytes.

    A program may pass on messages that it got as JSON, so a path must be a `Path`, and is never a string.
    """
    if not isinstance(messages, list | tuple):
        return messages
    result = list(messages)
    for index, message in enumerate(messages):
        if isinstance(message, Mapping) and isinstance(content := message.get("content"), list | tuple):
            parts = [_read(part, limits, f"messages[{index}].content[{i}]") for i, part in enumerate(content)]
            result[index] = {**message, "content": parts}
    return result


def read_file(path: str | os.PathLike[str], modality: Modality, limits: MediaLimits, field: str) -> bytes:
    name = f"max_{modality}_bytes"
    most = getattr(limits, name)
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(most + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise RequestError(f"Cannot read {os.fspath(path)!r:.200}: {reason}.", field) from None
    if len(data) > most:
        raise over_limit(f"{os.fspath(path)!r:.200} has over {most} bytes", name, most, field)
    return data


def _read(part: Any, limits: MediaLimits, field: str) -> Any:
    if (modality := modality_of(part)) is None:
        return part
    for key, source in part.items():
        if isinstance(source, os.PathLike):
            return {**part, key: read_file(source, modality, limits, field)}
        if key in (modality, "path") and isinstance(source, str) and not _URL.match(source):
            raise RequestError(
                f"{field} has the string {source!r:.60}. To name a file, give a pathlib.Path.", field
            )
    return part
