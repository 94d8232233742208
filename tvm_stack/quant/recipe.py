"""The options that go beyond one format for every matrix, checked before anything slow is imported."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from tvm_stack.errors import BuildError, DeviceError, RequestError
from tvm_stack.formats import CHOICES, Format
from tvm_stack.support.texts import read_text

CALIBRATION_TOKENS = 8192
FEWEST_TOKENS, MOST_TOKENS = 128, 1 << 20
_MOST_TEXT_BYTES = 256 * 10**6

Keep = str | Sequence[str] | Mapping[str, str]
Calibrate = str | os.PathLike[str] | bool | None


@dataclass(frozen=True)
class Rule:
    pattern: str
    format: Format

    def __str__(self) -> str:
        return f"{self.pattern}={self.format.name}"

    def matches(self, name: str) -> bool:
        """Matches whole words between dots, so that `layers.1` leaves `layers.10` alone."""
        return fnmatchcase(f".{name}.", f"*.{self.pattern.strip('.')}.*")


@dataclass(frozen=True)
class Text:
    path: Path
    content: str = field(repr=False)

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content.encode()).hexdigest()


@dataclass(frozen=True)
class Recipe:
    rules: tuple[Rule, ...] = ()  # a later one wins
    size: int | None = None  # the whole artifact's bytes
    calibrates: bool | None = None  # None leaves it to the build
    text: Text | None = None  # without one, the model writes its own
    tokens: int = CALIBRATION_TOKENS  # the most to calibrate on, where the user asked for it

    @property
    def words(self) -> list[str]:
        """The words that go in the default output's name, so that recipes do not replace each other."""
        text = (self.text and self.text.sha256, self.tokens) if self.calibrates else None
        key = hashlib.sha256(repr((list(map(str, self.rules)), self.size, text)).encode()).hexdigest()
        words = (["mixed"] if self.rules or self.size else []) + (["calibrated"] if text else [])
        return ["uncalibrated"] * (self.calibrates is False) + ([*words, key[:6]] if words else [])


def read_recipe(
    keep: Keep | None, size: int | str | None, calibrate: Calibrate, tokens: int | None
) -> Recipe:
    if isinstance(keep, Mapping):
        keep = [f"{pattern}={form}" for pattern, form in keep.items()]
    rules = tuple(map(_rule, [keep] if isinstance(keep, str) else keep or ()))
    calibrates = None if calibrate is None else calibrate is not False
    if tokens is not None and not calibrates:
        raise BuildError("--calibration-tokens needs --calibrate, with a text or without.")
    tokens = CALIBRATION_TOKENS if tokens is None else tokens
    if not isinstance(tokens, int) or not FEWEST_TOKENS <= tokens <= MOST_TOKENS:
        raise BuildError(
            f"--calibration-tokens is {tokens!r}. Give a whole number from {FEWEST_TOKENS} to {MOST_TOKENS}."
        )
    text = None if calibrate is None or isinstance(calibrate, bool) else _text(Path(calibrate).expanduser())
    return Recipe(rules, None if size is None else _bytes(size), calibrates, text, tokens)


def _rule(text: str) -> Rule:
    pattern, _, name = (word.strip() for word in str(text).rpartition("="))
    if not pattern or name not in CHOICES:
        raise BuildError(
            f"--keep {text!r} is not PATTERN=FORMAT, as in o_proj=q8. The formats are {', '.join(CHOICES)}."
        )
    return Rule(pattern, CHOICES[name])


def _bytes(size: int | str) -> int:
    from tvm_stack.runtime.memory import parse_bytes

    try:
        return parse_bytes(size)
    except DeviceError:
        raise BuildError(f"--size {size!r} is not a size. Write it as in 250MB, 2GB or 1.5GiB.") from None


def _text(path: Path) -> Text:
    try:
        content = read_text(path, _MOST_TEXT_BYTES)
    except RequestError as error:
        raise BuildError(f"--calibrate takes a text file. {error}") from error
    if not content.strip():
        raise BuildError(f"{path} is empty. --calibrate needs text like that which the model will see.")
    return Text(path.absolute(), content)
