"""Markdown for the chat page, as a list of elements. The page builds those, so no string becomes HTML."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from starlette.requests import Request
from starlette.responses import Response

from tvm_stack.errors import RequestError
from tvm_stack.server.admission import Admission
from tvm_stack.server.lanes import Lane
from tvm_stack.server.parsing import Fields, parse, read_body
from tvm_stack.server.responses import Json, json_response

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token

MARKDOWN_PATH = "/page/markdown"
MAX_CHARACTERS = 2**16  # markdown.js sends a longer text in parts of this size

_MAX_REQUESTS = 16
_MAX_DEPTH = 40  # the parser drops what lies deeper than its own limit
_UNSETTLED = 2  # blocks: a line that is still growing may yet join the block before it
_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_LINE_END = re.compile(r"\r\n?|\n")

Part = Json | str | None  # an element's start, text, or the end of the last element that is open


class _Body(Fields, kw_only=True):
    text: str


class MarkdownRoute:
    def __init__(self) -> None:
        self._admission = Admission(_MAX_REQUESTS, "Markdown requests")
        self._lane = Lane(yields=True)

    async def answer(self, http: Request) -> Response:
        text = parse(await read_body(http, 8 * MAX_CHARACTERS), _Body).text
        if len(text) > MAX_CHARACTERS:
            raise RequestError(f"The text is over the limit of {MAX_CHARACTERS} characters.", "text")
        with self._admission.enter():
            return json_response(await self._lane.run(blocks_of, text))


def blocks_of(text: str) -> Json:
    """More text cannot change the `settled` blocks, so a stream need only send its `rest` again."""
    blocks: list[list[Token]] = []
    for token in _parser().parse(text):
        if token.level == 0 and token.nesting >= 0:
            blocks.append([])
        blocks[-1].append(token)
    lines = [0, *(found.end() for found in _LINE_END.finditer(text))]
    starts = [0, *(lines[(block[0].map or [0])[0]] for block in blocks[1:]), len(text)]
    shown = [_block(block, text[starts[i] : starts[i + 1]]) for i, block in enumerate(blocks)]
    count = max(len(blocks) - _UNSETTLED, 0)
    return {"settled": shown[:count], "unsettled": shown[count:], "rest": text[starts[count] :]}


@functools.cache
def _parser() -> MarkdownIt:
    from markdown_it import MarkdownIt  # here, since it would add 50 ms to a server's start

    class Parser(MarkdownIt):
        def validateLink(self, url: str) -> bool:
            """Any other link stays the text that it was written as."""
            return bool(_LINK.match(url))

    # A link's definition would vanish from the text, where a model mostly means it as a list of sources.
    return Parser("js-default", {"maxNesting": _MAX_DEPTH + 2}).disable("reference")


def _block(tokens: list[Token], source: str) -> list[Part]:
    parts, depth = list(_parts(tokens)), 0
    for part in parts:
        depth += isinstance(part, dict) - (part is None)
        if depth > _MAX_DEPTH:
            return [{"tag": "p"}, source.rstrip(), None]
    return parts


def _parts(tokens: Iterable[Token]) -> Iterator[Part]:
    for token in tokens:
        if token.hidden:  # the paragraphs of a tight list
            continue
        if token.nesting:
            yield {"tag": token.tag, **token.attrs} if token.nesting > 0 else None
        elif token.type == "inline":
            yield from _parts(token.children or ())
        elif token.type == "image":  # it becomes a link, so that nothing loads
            yield from ({"tag": "a", "href": token.attrs["src"]}, token.content or "image", None)
        elif token.type in ("fence", "code_block"):
            yield from ({"tag": "pre", "language": "".join(token.info.split()[:1])}, token.content, None)
        elif token.type in ("code_inline", "hr"):
            yield from ({"tag": token.tag}, token.content, None)
        else:
            yield "\n" if token.tag == "br" else token.content
