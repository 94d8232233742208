"""The routes of a language model."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tvm_stack.engine.model import LanguageModel
from tvm_stack.server import tokens
from tvm_stack.server.admission import Admission
from tvm_stack.server.generation import Endpoint, Generation
from tvm_stack.server.parsing import Fields, parse, read_body
from tvm_stack.server.protocol import ChatBody, CompletionBody
from tvm_stack.server.responses import Json, json_response, refusing_routes
from tvm_stack.server.settings import ServerSettings

MAX_TOKENIZER_REQUESTS = 256

_B = TypeVar("_B", bound=Fields)


class LanguageRoutes:
    def __init__(
        self, model: LanguageModel, name: str, check_name: Callable[[str], None], settings: ServerSettings
    ) -> None:
        self._model = model
        self._check_name = check_name
        self.generation = Generation(model, name, check_name, settings)
        self.metrics, self.abort = self.generation.metrics, self.generation.abort
        self.card: Json = {
            "max_model_len": model.runner.max_context,
            "has_chat_template": model.has_chat_template,
        }
        # Their own thread and queue, so that counting tokens and generating never wait for each other.
        self._tokenizer_worker = ThreadPoolExecutor(1, "tvmstack-tokenize")
        self._tokenizer_admission = Admission(MAX_TOKENIZER_REQUESTS, "tokenizer requests")

        self.routes = [
            Route("/v1/chat/completions", Endpoint(self.generation, ChatBody), methods=["POST"]),
            Route("/v1/completions", Endpoint(self.generation, CompletionBody), methods=["POST"]),
            Route("/v1/chat/completions/render", self._render_chat, methods=["POST"]),
            Route("/v1/completions/render", self._render_prompts, methods=["POST"]),
            Route("/tokenize", self._tokenize, methods=["POST"]),
            Route("/detokenize", self._detokenize, methods=["POST"]),
            *refusing_routes(
                ["/v1/embeddings", "/v2", "/v2/{path:path}"],
                f"{name} is a language model, and this path needs a tensor model or a sentence encoder. "
                "Use POST /v1/chat/completions or POST /v1/completions.",
            ),
        ]

    async def _tokenize(self, http: Request) -> Response:
        intake, context = self._model._intake, self._model.runner.max_context
        return await self._convert(http, tokens.TokenizeBody, lambda b: tokens.tokenize(intake, b, context))

    async def _detokenize(self, http: Request) -> Response:
        intake = self._model._intake
        return await self._convert(http, tokens.DetokenizeBody, lambda b: tokens.detokenize(intake, b))

    async def _render_chat(self, http: Request) -> Response:
        intake = self._model._intake
        return await self._convert(http, ChatBody, lambda b: tokens.render_chat(intake, b))

    async def _render_prompts(self, http: Request) -> Response:
        intake = self._model._intake
        return await self._convert(http, CompletionBody, lambda b: tokens.render_prompts(intake, b))

    async def _convert(
        self, http: Request, kind: type[_B], convert: Callable[[_B], Json | list[Json]]
    ) -> Response:
        data = await read_body(http, tokens.MAX_TOKENIZE_BYTES)

        def work() -> Response:
            body = parse(data, kind)
            self._check_name(body.model)
            return json_response(convert(body))

        with self._tokenizer_admission.enter():
            return await asyncio.get_running_loop().run_in_executor(self._tokenizer_worker, work)
