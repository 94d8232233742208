"""Which model a request goes to: the one that it names, or else the first that serves its path.

Where one model serves a path, the request goes straight to it, and it checks the name as it parses the body.
Only where several do is the name looked for first, in a scan that makes none of the body's other values.
"""

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from tvm_stack.server.access_log import MODEL_KEY
from tvm_stack.server.admission import memory_of
from tvm_stack.server.forms import name_in_form
from tvm_stack.server.lanes import Lanes
from tvm_stack.server.openai.rerank import RERANK_PATHS
from tvm_stack.server.openai.tokens import MAX_TOKENIZE_BYTES
from tvm_stack.server.parsing import MAX_BODY_BYTES, read_body
from tvm_stack.server.responses import refusing_routes
from tvm_stack.server.served import Directory, Served
from tvm_stack.server.settings import ServerSettings

_INLINE_BYTES = 2**16  # scanning this much costs less than a trip to another thread


class _Named(msgspec.Struct):
    model: str | None = None


def name_in_json(data: bytes, content_type: str) -> str:
    """A body that is not valid names no model. The first then says what is wrong with it."""
    try:
        if (encoding := json.detect_encoding(data)) != "utf-8":
            data = data.decode(encoding).encode()
        return msgspec.json.decode(data, type=_Named).model or ""
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return ""


class _Path(NamedTuple):
    needs: str
    limit: int | None = MAX_BODY_BYTES  # None is --max-body
    name_in: Callable[[bytes, str], str] = name_in_json
    chats: bool = False  # a model with no chat template has the route only to say so


_CHAT = _Path("a language model", chats=True)
_CHAT_TOKENS = _CHAT._replace(limit=MAX_TOKENIZE_BYTES)
_TOKENS = _Path("a model with a tokenizer", MAX_TOKENIZE_BYTES)
_SPEECH = _Path("a speech model", None, name_in_form)
# The paths whose bodies name a model.
_PATHS = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/responses", "/v1/messages"), _CHAT),
    **dict.fromkeys(("/v1/responses/input_tokens", "/v1/messages/count_tokens"), _CHAT_TOKENS),
    "/v1/chat/completions/render": _CHAT_TOKENS,
    "/v1/completions": _Path("a language model"),
    "/v1/completions/render": _Path("a language model", MAX_TOKENIZE_BYTES),
    **dict.fromkeys(("/tokenize", "/detokenize"), _TOKENS),
    "/classify": _Path("an image classifier", None),
    "/v1/embeddings": _Path("a sentence encoder"),
    **dict.fromkeys(RERANK_PATHS, _Path("a reranker")),
    **dict.fromkeys(("/v1/audio/transcriptions", "/v1/audio/translations"), _SPEECH),
}


def model_routes(directory: Directory, settings: ServerSettings) -> list[Route]:
    """The paths that some model serves, and after them the refusals of the others."""
    offers: dict[str, list[Served]] = {}
    for each in directory.all:
        for path in each.routes:
            offers.setdefault(path, []).append(each)
    lanes = Lanes()
    routes = [
        Route(
            path,
            _Dispatch(path, models, directory, lanes, settings),
            methods=list(models[0].routes[path].methods or ()),
        )
        for path, models in offers.items()
    ]
    own = [route for each in directory.all for route in each.refusals if route.path not in offers]
    common = [
        route
        for path, kind in _PATHS.items()
        if path not in offers
        for route in refusing_routes([path], _nobody_serves(directory, kind.needs))
    ]
    return [*routes, *(common + own if directory.several else own + common)]


def _nobody_serves(directory: Directory, needs: str) -> str:
    if not directory.several:
        (only,) = directory.all
        return f"{only.name} is {only.kind}, and this path needs {needs}. Use {only.use}."
    kinds = "; ".join(f"{each.name} is {each.kind}, at {each.use}" for each in directory.all)
    return f"This path needs {needs}, and none is served here: {kinds}."


class _Dispatch:
    def __init__(
        self,
        path: str,
        models: Sequence[Served],
        directory: Directory,
        lanes: Lanes,
        settings: ServerSettings,
    ) -> None:
        self._path, self._kind, self._models = path, _PATHS.get(path), models
        self._directory, self._lanes, self._max_body = directory, lanes, settings.max_body
        takes_files = any("input_modalities" in each.service.card for each in models)
        if self._kind and takes_files and (self._kind.chats or path == "/tokenize"):
            self._kind = self._kind._replace(limit=None)
        chatting = (each for each in models if each.service.card.get("has_chat_template"))
        self._default = next(chatting, models[0]) if self._kind and self._kind.chats else models[0]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        name = scope["path_params"].get("name", "")
        if self._kind and len(self._models) > 1:
            name, receive = await self._read_name(self._kind, Request(scope, receive))
            name = name or Request(scope).query_params.get("model", "")  # for a body that is a file
        named = self._directory.get(name)
        model = named if named and named in self._models else self._default
        if self._directory.several:
            scope[MODEL_KEY] = model.name
        await model.routes[self._path].app(scope, receive, send)

    async def _read_name(self, kind: _Path, http: Request) -> tuple[str, Receive]:
        """The name, and what gives the body again."""
        remedy = "Send less" if kind.limit else "Send less, or raise --max-body"
        unread = [await read_body(http, kind.limit or self._max_body, remedy)]  # a list, to let it go
        size, content_type = len(unread[0]), http.headers.get("content-type", "")
        if size <= _INLINE_BYTES:
            name = kind.name_in(unread[0], content_type)
        else:
            name = await self._lanes.for_bytes(size).run(kind.name_in, unread[0], content_type)

        async def receive() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await http.receive()

        memory_of(http.scope).count(0)  # the model counts it as it reads, and nothing comes between
        return name, receive
