"""JSON responses, and errors in the shape of the path's protocol."""

import traceback
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tvm_stack.errors import RequestError

Json = dict[str, Any]

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_KINDS = {404: "not_found_error", 408: "timeout_error", 503: "overloaded_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}


class StatusError(Exception):
    """A refusal other than a 400, for which there is `RequestError`."""

    def __init__(self, status: int, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.field = field
        self.code = code


def json_response(body: Json | list[Json], status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, _HEADERS.get(status), "application/json")


def error_body(status: int, message: str, field: str | None = None, code: str | None = None) -> Json:
    kind = _KINDS.get(status, "invalid_request_error" if status < 500 else "server_error")
    # A chat template's own message may quote anything.
    message = message.encode(errors="backslashreplace").decode()
    return {"error": {"message": message, "type": kind, "param": field, "code": code}}


def anthropic_error_body(status: int, message: str) -> Json:
    error = error_body(status, message)["error"]
    kind = _ANTHROPIC_KINDS.get(status, error["type"] if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": error["message"]}}


def is_inference_path(path: str) -> bool:
    """Whether it belongs to the Open Inference Protocol."""
    return f"{path}/".startswith("/v2/")


def _is_anthropic_path(path: str) -> bool:
    return f"{path}/".startswith("/v1/messages/")


def error_response(
    status: int, message: str, field: str | None = None, code: str | None = None, path: str = ""
) -> Response:
    if _is_anthropic_path(path):
        return json_response(anthropic_error_body(status, message), status)
    body = error_body(status, message, field, code)
    return json_response({"error": body["error"]["message"]} if is_inference_path(path) else body, status)


def refusing_routes(paths: list[str], reason: str) -> list[Route]:
    """Routes that refuse the paths of another kind of model."""

    async def refuse(http: Request) -> Response:
        raise StatusError(404, reason, code="unsupported_endpoint")

    return [Route(path, refuse, methods=["GET", "POST", "DELETE"]) for path in paths]


async def on_error(http: Request, error: Exception) -> Response:
    path = http.scope["path"]
    if isinstance(error, StatusError | RequestError):
        _release_frames(error)
    if isinstance(error, StatusError):
        return error_response(error.status, str(error), error.field, error.code, path)
    if isinstance(error, RequestError):
        return error_response(400, str(error), error.field, error.code, path)
    if isinstance(error, HTTPException):
        response = error_response(error.status_code, f"{error.detail}: {http.method} {path}", path=path)
        response.headers.update(error.headers or {})
        return response
    return error_response(500, "The server failed on this request; its log has the details.", path=path)


def _release_frames(error: BaseException | None) -> None:
    """Frames hold the parsed body, in a cycle with the error that only a full collection would free."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
