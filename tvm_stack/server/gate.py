"""What every request passes first: the key, the refusal during a drain, and the count."""

import hashlib
import hmac
from collections.abc import Collection

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tvm_stack.server.metrics import HttpMetrics
from tvm_stack.server.responses import error_response, is_inference_path
from tvm_stack.server.status import STATUS_PATH

_HUNG_UP = 499  # nginx's number for it
_PROBES = ("/health", "/v2/health/live", "/v2/health/ready")  # an orchestrator has no key
_OPEN_IN_DRAIN = ("/metrics", "/v2/health/live")  # a failed liveness probe would cut the drain short


class Gate:
    def __init__(
        self,
        app: ASGIApp,
        api_key: str | None,
        metrics: HttpMetrics,
        routes: list[str],
        public: Collection[str] = (),
    ) -> None:
        self.draining = False
        self.open_requests = 0
        self._app = app
        self._key_digest = None if api_key is None else _digest(api_key.encode())
        self._metrics = metrics
        self._keyless = frozenset((*_PROBES, *public))
        self._routes = frozenset(routes)
        self._patterns = [compile_path(route)[:2] for route in routes if is_inference_path(route)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, outcome = _HUNG_UP, _HUNG_UP

        async def observe(message: Message) -> None:
            nonlocal status, outcome
            if message["type"] == "http.response.start":
                status = message["status"]
            elif not message.get("more_body"):
                outcome = status
            await send(message)

        path = scope["path"]
        self.open_requests += 1
        try:
            await (self._refusal(scope) or self._app)(scope, receive, observe)
        except ClientDisconnect:  # part-way through the body
            outcome = _HUNG_UP
        finally:
            self.open_requests -= 1
            if (path, outcome) != (STATUS_PATH, 200):  # an open page would drown the real traffic
                self._metrics.answered(self._label(path), outcome)

    def _label(self, path: str) -> str:
        if path in self._routes:
            return path
        return next((template for pattern, template in self._patterns if pattern.match(path)), "other")

    def _refusal(self, scope: Scope) -> Response | None:
        path = scope["path"]
        if path not in self._keyless and not self._has_key(scope):
            message = "The API key is missing or wrong. Send the header 'Authorization: Bearer KEY'."
            return error_response(401, message, code="invalid_api_key", path=path)
        if self.draining and path not in _OPEN_IN_DRAIN:
            message = "The server is shutting down and takes no new requests. Try another, or try later."
            response = error_response(503, message, code="shutting_down", path=path)
            response.headers["connection"] = "close"
            return response
        return None

    def _has_key(self, scope: Scope) -> bool:
        if self._key_digest is None:
            return True
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(_digest(key.strip()), self._key_digest)


def _digest(key: bytes) -> bytes:
    """Digests have one length, so the time to compare them does not give away the key's."""
    return hashlib.sha256(key).digest()
