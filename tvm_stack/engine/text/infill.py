"""Prompts that ask a code model for the text between a prefix and a suffix."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from tvm_stack.errors import RequestError

_PARTS = [
    re.compile(rf"<\W?(?:fim|code)[_\u2581](?:{names})\W?>")
    for names in ("prefix|begin", "suffix|hole", "middle|end")
]
# A model ends the middle with one of these, which its checkpoint need not list as end tokens.
_ENDS = re.compile(r"<\W?(?:fim[_\u2581]\w+|file_sep(?:arator)?|repo_name|endoftext)\W?>")


class Infill(NamedTuple):
    text: str
    ends: frozenset[int]


def infill(prefix: object, suffix: object, added_tokens: Mapping[str, int]) -> Infill:
    if not isinstance(suffix, str):
        raise RequestError(f"suffix must be a string, but is {suffix!r:.40}.", "suffix")
    if not isinstance(prefix, str):
        raise RequestError("suffix needs a prompt that is text, and this one is token ids.", "suffix")
    first, second, last = (next(filter(part.fullmatch, added_tokens), "") for part in _PARTS)
    if not (first and second and last):
        raise RequestError(
            "suffix needs a model with fill-in-the-middle tokens, such as <|fim_prefix|>, and this one has "
            "none. Leave it out.",
            "suffix",
        )
    ends = frozenset(token for spelling, token in added_tokens.items() if _ENDS.fullmatch(spelling))
    return Infill(first + prefix + second + suffix + last, ends)
