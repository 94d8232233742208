"""The application: what every kind of model shares, around the routes of its own kind."""

import time
from datetime import UTC, datetime

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tvm_stack.engine.model import LanguageModel
from tvm_stack.engine.tensor.model import TensorModel
from tvm_stack.errors import RequestError
from tvm_stack.server.access import Access
from tvm_stack.server.access_log import AccessLog
from tvm_stack.server.admission import HELD_BYTES
from tvm_stack.server.kserve.routes import TensorRoutes
from tvm_stack.server.language_routes import LanguageRoutes
from tvm_stack.server.markdown import MARKDOWN_PATH, MarkdownRoute
from tvm_stack.server.middleware import Middleware
from tvm_stack.server.page_routes import chat_page, tensor_page
from tvm_stack.server.responses import Json, StatusError, error_response, json_response, on_error
from tvm_stack.server.settings import ServerSettings
from tvm_stack.server.status import STATUS_PATH, Status, version_of


class App:
    """The ASGI application for one model."""

    def __init__(
        self, model: LanguageModel | TensorModel, settings: ServerSettings, log: AccessLog | None = None
    ) -> None:
        self.settings = settings
        self.name = settings.served_model_name or model.name
        self._model = model
        self._in_group = isinstance(model, LanguageModel) and model.runner.has_ranks
        self._created = int(time.time())
        self._status: Status | None = None
        self.service: LanguageRoutes | TensorRoutes
        if isinstance(model, TensorModel):
            self.service = TensorRoutes(model, self.name, self._check_name, settings)
            page = tensor_page(self.name, model.info, settings.api_key is not None)
            own, held = self.service.routes, max(HELD_BYTES, 2 * settings.max_body)
        else:
            self.service = LanguageRoutes(model, self.name, self._check_name, settings)
            self._status = Status(model, self.service.generation.default_temperature)
            page = chat_page()
            markdown = Route(MARKDOWN_PATH, MarkdownRoute().answer, methods=["POST"])
            own, held = [*self.service.routes, markdown], HELD_BYTES

        routes = [
            *own,
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._one_model),
            Route("/health", self._health),
            Route("/version", self._version),
            Route(STATUS_PATH, self._report_status),
            Route("/metrics", self._metrics),
            *page,
        ]
        kinds = (RequestError, StatusError, HTTPException, Exception)
        inner = Starlette(routes=routes, exception_handlers=dict.fromkeys(kinds, on_error))
        paths, public = [route.path for route in routes], [route.path for route in page]
        self.gate = Middleware(inner, Access(settings), held, self.service.metrics, paths, public, log)
        self._outer: ASGIApp = self.gate
        if settings.cors_origins:  # outside `Middleware`, since a browser's preflight carries no key
            self._outer = CORSMiddleware(
                self.gate,
                allow_origins=settings.cors_origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                expose_headers=["Retry-After", "X-Request-Id", "Inference-Header-Content-Length"],
            )

    @property
    def lost_rank(self) -> str | None:
        """Why a tensor-parallel model has stopped."""
        return self._model._engine.stopped if self._in_group else None

    def recount(self) -> None:
        """Call this about once a second."""
        if isinstance(self.service, LanguageRoutes):
            self.service.generation.recount()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._outer(scope, receive, send)

    async def _health(self, http: Request) -> Response:
        if (reason := self._model._engine.stopped) is not None:
            return error_response(503, reason)
        return json_response({"status": "ok"})

    async def _report_status(self, http: Request) -> Response:
        if (reason := self._model._engine.stopped) is not None:
            return error_response(503, reason)
        own = self._status.now() if self._status else {}
        response = json_response({"model": self._card(), **version_of(self._model), **own})
        response.headers["cache-control"] = "no-store"
        return response

    async def _version(self, http: Request) -> Response:
        return json_response(version_of(self._model))

    async def _metrics(self, http: Request) -> Response:
        return self.service.metrics.response(http.headers.get("accept", ""))

    async def _models(self, http: Request) -> Response:
        return json_response({"object": "list", "data": [self._listed(http)]})

    async def _one_model(self, http: Request) -> Response:
        self._check_name(http.path_params["name"])
        return json_response(self._listed(http))

    def _check_name(self, name: str) -> None:
        if self.settings.served_model_name and name not in ("", self.name, self._model.name):
            message = f"The model {name!r:.80} is not served here. Use {self.name!r}."
            raise StatusError(404, message, "model", "model_not_found")

    def _listed(self, http: Request) -> Json:
        """Anthropic's clients ask the same paths as OpenAI's, and expect other fields."""
        card = self._card()
        if "anthropic-version" not in http.headers:
            return card
        return card | {
            "type": "model",
            "display_name": self.name,
            "created_at": datetime.fromtimestamp(self._created, UTC),
            "lifecycle": "active",
            "max_input_tokens": card.get("max_model_len"),
        }

    def _card(self) -> Json:
        return {
            "id": self.name,
            "object": "model",
            "created": self._created,
            "owned_by": "tvmstack",
            **self.service.card,
        }
