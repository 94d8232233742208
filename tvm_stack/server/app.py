"""The application: what all of a server's models share, around the routes of each one's kind."""

import time
from collections.abc import Sequence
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
from tvm_stack.server.kserve.routes import server_routes
from tvm_stack.server.language_routes import LanguageRoutes
from tvm_stack.server.markdown import MARKDOWN_PATH, MarkdownRoute
from tvm_stack.server.metrics import HttpMetrics
from tvm_stack.server.middleware import Middleware
from tvm_stack.server.page_routes import chat_page, speech_page, tensor_page
from tvm_stack.server.responses import Json, StatusError, json_response, on_error
from tvm_stack.server.routing import model_routes
from tvm_stack.server.served import Directory, Model, Served
from tvm_stack.server.settings import ServerSettings
from tvm_stack.server.status import STATUS_PATH, version_of


class App:
    """The ASGI application for one model, or for several."""

    def __init__(
        self, models: Model | Sequence[Model], settings: ServerSettings, log: AccessLog | None = None
    ) -> None:
        self.settings = settings
        self._directory = Directory(models if isinstance(models, Sequence) else [models], settings)
        self.served = served = self._directory.all
        self.service = served[0].service
        self._created = int(time.time())
        self._metrics = HttpMetrics({each.name: each.service.metrics for each in served})
        tensors = [each for each in served if isinstance(each.model, TensorModel)]
        self.has_chat_page = any(isinstance(each.service, LanguageRoutes) for each in served)
        if self.has_chat_page:
            page, calls = chat_page(), [Route(MARKDOWN_PATH, MarkdownRoute().answer, methods=["POST"])]
        elif isinstance(first := served[0].model, TensorModel):
            name, *others = (each.name for each in served)
            page, calls = tensor_page(name, first.info, settings.api_key is not None, others), []
        else:
            page, calls = speech_page(served[0].name, settings.api_key is not None), []
        only_text = all(
            isinstance(each.model, LanguageModel) and not each.model.runner.towers for each in served
        )
        held = HELD_BYTES if only_text else max(HELD_BYTES, 2 * settings.max_body)

        routes = [
            *(server_routes([each.name for each in tensors], self._check_engines) if tensors else []),
            *model_routes(self._directory, settings),
            *calls,
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._one_model),
            Route("/health", self._health),
            Route("/version", self._version),
            Route(STATUS_PATH, self._report_status),
            Route("/metrics", self._report_metrics),
            *page,
        ]
        kinds = (RequestError, StatusError, HTTPException, Exception)
        inner = Starlette(routes=routes, exception_handlers=dict.fromkeys(kinds, on_error))
        paths, public = [route.path for route in routes], [route.path for route in page]
        self.gate = Middleware(inner, Access(settings), held, self._metrics, paths, public, log)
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
        """Why a tensor-parallel model has stopped. It is always served alone."""
        first = self.served[0]
        return (
            first.stopped if isinstance(first.model, LanguageModel) and first.model.runner.has_ranks else None
        )

    def recount(self) -> None:
        """Call this about once a second."""
        for each in self.served:
            if isinstance(each.service, LanguageRoutes):
                each.service.generation.recount()

    def abort(self, message: str) -> None:
        """End every running and queued request with a 503."""
        for each in self.served:
            each.service.abort(message)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._outer(scope, receive, send)

    def _check_engines(self) -> None:
        """A server is healthy only while all its models are. Those that are left go on answering.

        Probes carry no key, so a server that has one gives the model's place and not its name.
        """
        for place, each in enumerate(self.served, 1):
            if each.stopped is not None:
                label = each.name if self.settings.api_key is None else f"Model {place}"
                raise StatusError(
                    503, f"{label}: {each.stopped}" if self._directory.several else each.stopped
                )

    def _asked_about(self, http: Request) -> Served:
        return self._directory.find(http.query_params.get("model", ""))

    async def _health(self, http: Request) -> Response:
        self._check_engines()
        return json_response({"status": "ok"})

    async def _report_status(self, http: Request) -> Response:
        served = self._asked_about(http)
        if served.stopped is not None:
            raise StatusError(503, served.stopped)
        own = served.status.now() if served.status else {}
        response = json_response({"model": self._card(served), **version_of(served.model), **own})
        response.headers["cache-control"] = "no-store"
        return response

    async def _version(self, http: Request) -> Response:
        return json_response(version_of(self._asked_about(http).model))

    async def _report_metrics(self, http: Request) -> Response:
        return self._metrics.response(http.headers.get("accept", ""))

    async def _models(self, http: Request) -> Response:
        return json_response({"object": "list", "data": [self._listed(each, http) for each in self.served]})

    async def _one_model(self, http: Request) -> Response:
        return json_response(self._listed(self._directory.find(http.path_params["name"]), http))

    def _listed(self, served: Served, http: Request) -> Json:
        """Anthropic's clients ask the same paths as OpenAI's, and expect other fields."""
        card = self._card(served)
        if "anthropic-version" not in http.headers:
            return card
        return card | {
            "type": "model",
            "display_name": served.name,
            "created_at": datetime.fromtimestamp(self._created, UTC),
            "lifecycle": "active",
            "max_input_tokens": card.get("max_model_len"),
        }

    def _card(self, served: Served) -> Json:
        return {
            "id": served.name,
            "object": "model",
            "created": self._created,
            "owned_by": "tvmstack",
            **served.service.card,
            **({"paths": served.paths} if self._directory.several else {}),
        }
