"""The routes of a language model."""

from collections.abc import Callable
from dataclasses import asdict
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Send

from tvm_stack.engine.model import LanguageModel
from tvm_stack.server.admission import Admission, memory_of
from tvm_stack.server.anthropic.protocol import MessagesBody
from tvm_stack.server.generation.exchange import Deferred
from tvm_stack.server.generation.service import Endpoint, Generation
from tvm_stack.server.openai import tokens
from tvm_stack.server.openai.protocol import ChatBody, CompletionBody
from tvm_stack.server.openai.responses.protocol import STATELESS, ResponsesBody
from tvm_stack.server.parsing import Fields, parse
from tvm_stack.server.responses import Json, refusing_routes
from tvm_stack.server.settings import ServerSettings

MAX_TOKENIZER_REQUESTS = 256

_ID_BYTES = 4  # each byte of a text may become a packed id, which is held until the answer is read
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
        if model.modalities:
            limits = asdict(model._processor.readers.limits)
            self.card["input_modalities"] = ["text", *model.modalities]
            self.card["limits"] = {"max_body": settings.max_body} | {
                name: limit
                for name, limit in limits.items()
                if any(each in name for each in model.modalities)
            }
        # These have their own queue, so that counting tokens takes no place from a sequence.
        self._tokenizer_admission = Admission(MAX_TOKENIZER_REQUESTS, "tokenizer requests")

        self.routes = [
            Route("/v1/chat/completions", Endpoint(self.generation, ChatBody), methods=["POST"]),
            Route("/v1/completions", Endpoint(self.generation, CompletionBody), methods=["POST"]),
            Route("/v1/responses", Endpoint(self.generation, ResponsesBody), methods=["POST"]),
            Route("/v1/messages", Endpoint(self.generation, MessagesBody), methods=["POST"]),
            Route("/v1/responses/input_tokens", self._count_input, methods=["POST"]),
            Route("/v1/messages/count_tokens", self._count_messages, methods=["POST"]),
            Route("/v1/chat/completions/render", self._render_chat, methods=["POST"]),
            Route("/v1/completions/render", self._render_prompts, methods=["POST"]),
            Route("/tokenize", self._tokenize, methods=["POST"]),
            Route("/detokenize", self._detokenize, methods=["POST"]),
            *refusing_routes(
                ["/v1/embeddings", "/v2", "/v2/{path:path}"],
                f"{name} is a language model, and this path needs a tensor model or a sentence encoder. "
                "Use POST /v1/chat/completions or POST /v1/completions.",
            ),
            *refusing_routes(
                ["/v1/responses/{path:path}", "/v1/conversations", "/v1/conversations/{path:path}"],
                f"This path needs stored responses or conversations, but {STATELESS}.",
            ),
        ]

    async def _tokenize(self, http: Request) -> Response:
        processor, context = self._model._processor, self._model.runner.max_context
        return await self._convert(
            http, tokens.TokenizeBody, lambda b: tokens.tokenize(processor, b, context)
        )

    async def _detokenize(self, http: Request) -> Response:
        processor = self._model._processor
        return await self._convert(http, tokens.DetokenizeBody, lambda b: tokens.detokenize(processor, b))

    async def _render_chat(self, http: Request) -> Response:
        processor = self._model._processor
        return await self._convert(http, ChatBody, lambda b: tokens.render_chat(processor, b))

    async def _render_prompts(self, http: Request) -> Response:
        processor = self._model._processor
        return await self._convert(http, CompletionBody, lambda b: tokens.render_prompts(processor, b))

    async def _count_input(self, http: Request) -> Response:
        processor, kind = self._model._processor, {"object": "response.input_tokens"}
        return await self._convert(http, ResponsesBody, lambda b: kind | tokens.count(processor, b))

    async def _count_messages(self, http: Request) -> Response:
        processor = self._model._processor
        return await self._convert(http, MessagesBody, lambda b: tokens.count(processor, b))

    async def _convert(
        self, http: Request, kind: type[_B], convert: Callable[[_B], Json | list[Json]]
    ) -> Response:
        self._tokenizer_admission.check()
        data = await self.generation.read(http, kind, tokens.MAX_TOKENIZE_BYTES)

        def work() -> Json | list[Json]:
            body = parse(data, kind)
            self._check_name(body.model)
            return convert(body)

        async def answer(send: Send) -> None:
            lane = self.generation.lane_for(data)
            with self._tokenizer_admission.enter():
                memory_of(http.scope).resize(
                    len(data) + _ID_BYTES * min(len(data), tokens.MAX_TOKENIZE_BYTES)
                )
                value = await lane.run(work)
            await self.generation.writer.write_json(send, value)

        return Deferred(answer)
