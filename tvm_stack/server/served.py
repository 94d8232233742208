"""A server's models: the name of each, the routes of its kind, and which one a name means."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from starlette.routing import Route

from tvm_stack.engine.model import LanguageModel
from tvm_stack.engine.tensor.model import TensorModel
from tvm_stack.server.kserve.routes import TensorRoutes
from tvm_stack.server.language_routes import LanguageRoutes
from tvm_stack.server.metrics import ModelMetrics
from tvm_stack.server.responses import Json, StatusError
from tvm_stack.server.settings import ServerSettings
from tvm_stack.server.speech_routes import SpeechRoutes
from tvm_stack.server.status import Status

Model = LanguageModel | TensorModel

# What a model is called after the first of these paths that it serves. Refusals advise the paths.
_KINDS = {
    "/v1/audio/transcriptions": "a speech model",
    "/v1/chat/completions": "a language model",
    "/v1/completions": "a language model",
    "/v1/rerank": "a reranker",
    "/v1/embeddings": "a sentence encoder",
    "/classify": "an image classifier",
    "/v2/models/{name:path}/infer": "a tensor model",
}


class Service(Protocol):
    """The routes of one kind of model."""

    @property
    def routes(self) -> list[Route]: ...

    @property
    def card(self) -> Json:
        """Its own fields in /v1/models."""

    @property
    def metrics(self) -> ModelMetrics: ...

    @property
    def abort(self) -> Callable[[str], None]:
        """Ends every running and queued request with a 503 that has this message."""


class Served:
    def __init__(
        self, model: Model, name: str, check_name: Callable[[str], None], settings: ServerSettings
    ) -> None:
        self.model, self.name = model, name
        self.service: Service
        self.status: Status | None = None
        if isinstance(model, TensorModel):
            self.service = TensorRoutes(model, name, check_name, settings)
        elif model.transcribes:
            self.service, self.status = SpeechRoutes(model, name, check_name, settings), Status(model, 0)
        else:
            self.service = language = LanguageRoutes(model, name, check_name, settings)
            self.status = Status(model, language.generation.default_temperature)
        self.routes = {route.path: route for route in self.service.routes if route.name != "refuse"}
        self.refusals = [route for route in self.service.routes if route.name == "refuse"]
        chats = self.service.card.get("has_chat_template")  # without one, that route only says so
        own = [path for path in _KINDS if path in self.routes and (chats or path != "/v1/chat/completions")]
        self.kind = _KINDS[own[0]]
        self.paths = [path.replace("{name:path}", name) for path in own]
        self.use = " or ".join(f"POST {path}" for path in self.paths)

    @property
    def stopped(self) -> str | None:
        return self.model._engine.stopped


class Directory:
    """The models in the order in which they were given."""

    def __init__(self, models: Sequence[Model], settings: ServerSettings) -> None:
        own = [model.name for model in models]
        names = settings.names_for(own)
        self.all = [
            Served(model, name, partial(self._check, place), settings)
            for place, (model, name) in enumerate(zip(models, names, strict=True))
        ]
        self.several = len(models) > 1
        self._takes_any_name = not self.several and not settings.served_model_name
        # An artifact's own name works too, where it can mean no other model.
        self._named = {each.model.name: each for each in self.all if own.count(each.model.name) == 1}
        self._named |= {each.name: each for each in self.all}

    def get(self, name: str) -> Served | None:
        return self._named.get(name)

    def find(self, name: str) -> Served:
        """No name means the first model."""
        if not name or self._takes_any_name:
            return self.all[0]
        if (found := self.get(name)) is None:
            choices = " or ".join(
                f"{each.name!r} ({each.kind})" if self.several else repr(each.name) for each in self.all
            )
            message = f"The model {name!r:.80} is not served here. Use {choices}."
            raise StatusError(404, message, "model", "model_not_found")
        return found

    def _check(self, place: int, name: str) -> None:
        """A request has come to the model in that place. Any other that serves its path would have had it."""
        if name and (named := self.find(name)) is not (this := self.all[place]):
            raise StatusError(
                404,
                f"{named.name} is {named.kind}, which does not serve this path. "
                f"Give the model {this.name!r} here, or for {named.name} use {named.use}.",
                "model",
                "unsupported_endpoint",
            )
