"""Reads the recording that a Python program or the command line names. The server never comes here."""

import os
from pathlib import Path
from typing import BinaryIO, cast

from tvm_stack.engine.media.sound_files import Audio
from tvm_stack.errors import RequestError

Recording = Audio | str | os.PathLike[str] | BinaryIO

MAX_FILE_BYTES = 2**31


def read_recording(recording: Recording) -> tuple[Audio, str]:
    """The sound, and its name for errors."""
    if isinstance(recording, str | os.PathLike):
        name, path = f"{os.fspath(recording)!r:.200}", Path(recording).expanduser()
        try:
            with path.open("rb") as file:
                return _whole(file, name, path.stat().st_size), name
        except RequestError:
            raise
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise RequestError(f"Cannot read {name} as a sound file: {reason}.", "audio") from None
    if isinstance(recording, bytes | bytearray | memoryview):
        return bytes(recording), "audio"
    if isinstance(recording, tuple) or not hasattr(recording, "read"):
        return cast(Audio, recording), "audio"  # decoding checks it
    return _whole(recording, "audio"), "audio"


def _whole(file: BinaryIO, name: str, known_size: int = 0) -> bytes:
    most = -1 if known_size else MAX_FILE_BYTES + 1
    if known_size > MAX_FILE_BYTES or len(data := file.read(most)) > MAX_FILE_BYTES:
        raise RequestError(
            f"{name} is over the limit of {MAX_FILE_BYTES} bytes. Compress it, or cut it.", "audio"
        )
    return data
