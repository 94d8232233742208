"""The routes of a tensor model: the Open Inference Protocol, and those of an encoder or a reranker."""

from collections.abc import Callable, Sequence

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tvm_stack.engine.tensor.model import TensorModel
from tvm_stack.server.kserve.inference import Inference
from tvm_stack.server.kserve.protocol import VERSION, tensor_metadata
from tvm_stack.server.openai.rerank import RERANK_PATHS
from tvm_stack.server.responses import Json, StatusError, json_response, refusing_routes
from tvm_stack.server.settings import ServerSettings
from tvm_stack.version import __version__


def server_routes(names: Sequence[str], check_engines: Callable[[], None]) -> list[Route]:
    """The protocol's routes that are about the server, and not one of its tensor models."""

    async def server(http: Request) -> Response:
        return json_response(
            {"name": "tvmstack", "version": __version__, "extensions": ["binary_tensor_data"]}
        )

    async def health(http: Request) -> Response:
        check_engines()
        return json_response(
            {"live": True} | ({} if http.scope["path"].endswith("live") else {"ready": True})
        )

    async def models(http: Request) -> Response:
        return json_response({"models": names})

    paths = {"/v2": server, "/v2/health/live": health, "/v2/health/ready": health, "/v2/models": models}
    return [Route(path, handler) for path, handler in paths.items()]


class TensorRoutes:
    def __init__(
        self, model: TensorModel, name: str, check_name: Callable[[str], None], settings: ServerSettings
    ) -> None:
        self._model = model
        self._name = name
        self._check_name = check_name
        inference = self._inference = Inference(model, name, check_name, settings)
        self.metrics, self.abort = inference.metrics, inference.abort
        encoder = model.info.encoder
        self.card: Json = {} if encoder is None else {"max_model_len": encoder.max_tokens}

        self.routes: list[Route] = []
        # A name may have slashes, so the longer paths come first.
        for end, handler, methods in (
            ("/infer", self._infer, ["GET", "POST"]),
            ("/ready", self._ready, ["GET"]),
            ("", self._metadata, ["GET"]),
        ):
            for start in ("/v2/models/{name:path}/versions/{version}", "/v2/models/{name:path}"):
                self.routes.append(Route(start + end, handler, methods=methods))

        if model.info.classifier:
            self.routes.append(Route("/classify", inference.classify, methods=["POST"]))
        texts = {"/tokenize": inference.tokenize, "/detokenize": inference.detokenize} if encoder else {}
        if model._reranker:
            texts |= dict.fromkeys(RERANK_PATHS, inference.rerank)
        elif model._encoder:
            texts["/v1/embeddings"] = inference.embed
        else:
            reason = f"{model._no_encoder} For tensors, use POST /v2/models/{name}/infer."
            self.routes += refusing_routes(["/v1/embeddings"], reason)
        self.routes += [Route(path, handler, methods=["POST"]) for path, handler in texts.items()]

    async def _ready(self, http: Request) -> Response:
        self._check_path(http)
        self._check_engine()
        return json_response({"name": self._name, "ready": True})

    async def _metadata(self, http: Request) -> Response:
        self._check_path(http)
        return json_response(
            {
                "name": self._name,
                "versions": [VERSION],
                "platform": "tvmstack",
                "inputs": list(map(tensor_metadata, self._model.inputs)),
                "outputs": list(map(tensor_metadata, self._model.outputs)),
            }
        )

    async def _infer(self, http: Request) -> Response:
        if http.method != "POST":  # routed here so that "infer" is not taken for part of a name
            raise HTTPException(405, headers={"allow": "POST"})
        self._check_path(http)
        return await self._inference.infer(http)

    def _check_path(self, http: Request) -> None:
        name, version = http.path_params["name"], http.path_params.get("version", VERSION)
        self._check_name(name)
        # Where any name is accepted, another server's path such as NAME/config must not pass for one.
        if not name or ("/" in name and name != self._name and not name.endswith(f"/{self._model.name}")):
            raise HTTPException(404)
        if version != VERSION:
            raise StatusError(404, f"The model has no version {version!r:.40}. Use {VERSION}, or none.")

    def _check_engine(self) -> None:
        if (reason := self._model._engine.stopped) is not None:
            raise StatusError(503, reason)
