"""What every request passes first: who may enter, the drain, the bytes that it holds, and its record."""

import time
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tvm_stack.server.access import Access
from tvm_stack.server.access_log import MODEL_KEY, REQUEST_ID_HEADER, AccessLog, Entry, client_of, request_id
from tvm_stack.server.admission import FREE_BYTES, MEMORY_KEY, Admission, Ticket
from tvm_stack.server.markdown import MARKDOWN_PATH
from tvm_stack.server.metrics import HttpMetrics
from tvm_stack.server.responses import StatusError, error_response, is_inference_path
from tvm_stack.server.status import STATUS_PATH

_HUNG_UP = 499  # nginx's number for it
_PROBES = ("/health", "/v2/health/live", "/v2/health/ready")  # an orchestrator has no key
_OPEN_IN_DRAIN = ("/metrics", "/v2/health/live")  # a failed liveness probe would cut the drain short
_PAGE_CALLS = (STATUS_PATH, MARKDOWN_PATH)  # recorded, these would drown the real traffic
_ID_HEADER = REQUEST_ID_HEADER.encode()
_SLICE_BYTES = 2**16


class Middleware:
    def __init__(
        self,
        app: ASGIApp,
        access: Access,
        held_bytes: int,
        metrics: HttpMetrics,
        routes: list[str],
        public: Collection[str] = (),
        log: AccessLog | None = None,
    ) -> None:
        self.access = access
        self.memory = Admission(held_bytes, "bytes of requests and answers", always=FREE_BYTES)
        self.draining = False
        self.open_requests = 0
        self._app = app
        self._metrics = metrics
        self._log = log
        self._public = frozenset(public)
        self._routes = frozenset(routes)
        self._patterns = [compile_path(route)[:2] for route in routes if is_inference_path(route)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, outcome = _HUNG_UP, _HUNG_UP
        path, began = scope["path"], time.perf_counter()
        name = request_id(Headers(scope=scope).get(REQUEST_ID_HEADER))
        memory = scope[MEMORY_KEY] = Ticket(self.memory)

        async def observe(message: Message) -> None:
            nonlocal status, outcome
            if message["type"] == "http.response.start":
                status = message["status"]
                message = {**message, "headers": [*message["headers"], (_ID_HEADER, name.encode())]}
            elif not message.get("more_body"):
                outcome = status
            await (_in_slices(message, memory, send) if _is_large(message) else send(message))

        self.open_requests += 1
        try:
            await (self._refusal(scope) or self._app)(scope, receive, observe)
        except ClientDisconnect:  # part-way through the body
            outcome = _HUNG_UP
        finally:
            memory.count(0)
            self.open_requests -= 1
            if path not in _PAGE_CALLS or outcome != 200:
                model = "" if outcome == 404 else scope.get(MODEL_KEY, "")  # it may have meant another
                self._metrics.answered(self._label(path), outcome, model)
                if self._log:
                    spent = round(1000 * (time.perf_counter() - began), 1)
                    server = "{}:{}".format(*scope["server"])
                    self._log.record(
                        Entry(client_of(scope), scope["method"], path, outcome, spent, name, server, model)
                    )

    def _label(self, path: str) -> str:
        if path in self._routes:
            return path
        return next((template for pattern, template in self._patterns if pattern.match(path)), "other")

    def _refusal(self, scope: Scope) -> Response | None:
        path = scope["path"]
        try:
            if path not in _PROBES:
                self.access.check(Headers(scope=scope), needs_key=path not in self._public)
        except StatusError as error:
            return error_response(error.status, str(error), code=error.code, path=path)
        if self.draining and path not in _OPEN_IN_DRAIN:
            message = "The server is shutting down and takes no new requests. Try another, or try later."
            response = error_response(503, message, code="shutting_down", path=path)
            response.headers["connection"] = "close"
            return response
        return None


def _is_large(message: Message) -> bool:
    return len(message.get("body", b"")) > _SLICE_BYTES


async def _in_slices(message: Message, memory: Ticket, send: Send) -> None:
    """Each slice waits for the client, so the socket keeps no copy and an unread answer stays counted."""
    body = message["body"]
    memory.count(max(memory.places, len(body)))
    for start in range(0, len(body), _SLICE_BYTES):
        end = start + _SLICE_BYTES
        more = end < len(body) or message.get("more_body", False)
        await send(message | {"body": bytes(body[start:end]), "more_body": more})  # type: ignore[operator]
