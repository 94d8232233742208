"""The page at `/`, from the files in `page/`. They are public, so they tell nothing that the key guards."""

from collections.abc import Sequence
from html import escape
from pathlib import Path
from string import Template
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tvm_stack.artifact.tensors import TensorInfo, TensorSpec

_FOLDER = Path(__file__).with_name("page")
_ASSET_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "connect")),
    "img-src 'self' data:",  # a user's own pictures
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # with no policy allowed, no string can become markup
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "x-dns-prefetch-control": "off",  # or a browser looks up the host of each link that a model writes
    "cache-control": "no-cache",  # so that two versions' files never mix
}


def chat_page() -> list[Route]:
    return _routes((_FOLDER / "chat.html").read_bytes())


def tensor_page(name: str, info: TensorInfo, has_key: bool, others: Sequence[str] = ()) -> list[Route]:
    """What is served, and where. `others` are the names of the server's further models."""
    ranks = bool(info.encoder and info.encoder.pairs)
    kind = "reranker" if ranks else "sentence encoder" if info.encoder else "tensor model"
    model = "v2/models/" + ("NAME" if has_key else quote(name))
    also = "the other models" if has_key else ", ".join(others)
    paths = [
        ("GET v2/models", "The model's name"),
        (f"GET {model}", "Its inputs and outputs"),
        (f"POST {model}/infer", "Runs it, by the Open Inference Protocol"),
        *([("POST v1/embeddings", "Embeds text, by OpenAI's API")] if info.encoder and not ranks else []),
        *([("POST v1/rerank", "Ranks documents for a query")] if ranks else []),
        *([("GET v1/models", f"It and {also}, with the paths of each")] if others else []),
        *([("POST classify", "Labels a picture")] if info.classifier else []),
    ]
    tensors = _section("Inputs", list(map(_tensor_row, info.inputs)))
    tensors += _section("Outputs", list(map(_tensor_row, info.outputs)))
    return _paths_page(name, kind, paths, tensors, has_key)


def speech_page(name: str, has_key: bool) -> list[Route]:
    paths = [
        ("POST v1/audio/transcriptions", "Writes down the sound in a form's file, by OpenAI's API"),
        ("POST v1/audio/translations", "Writes it in English"),
        ("GET v1/models", "The model's name and languages"),
    ]
    return _paths_page(name, "speech model", paths, "", has_key)


def _paths_page(
    name: str, kind: str, paths: list[tuple[str, str]], details: str, has_key: bool
) -> list[Route]:
    common = [("GET health", "Whether it can answer"), ("GET metrics", "For Prometheus")]
    sections = _section("Paths, from this page's address", paths + common)
    if has_key:
        name, note = f"A {kind}", "Requests need the header Authorization: Bearer KEY."
    else:
        note, sections = "", sections + details
    template = Template((_FOLDER / "tensor.html").read_text(encoding="utf-8"))
    page = template.substitute(name=escape(name), kind=kind, note=note, sections=sections)
    return _routes(page.encode(errors="replace"))


def _tensor_row(spec: TensorSpec) -> tuple[str, str]:
    return spec.name, f"{spec.dtype} [{', '.join(map(str, spec.shape))}]"


def _section(title: str, rows: list[tuple[str, str]]) -> str:
    items = "".join(f"<div><dt>{escape(term)}</dt><dd>{escape(text)}</dd></div>" for term, text in rows)
    return f"<h2>{escape(title)}</h2><dl>{items}</dl>"


def _routes(page: bytes) -> list[Route]:
    assets = [file for file in sorted(_FOLDER.iterdir()) if file.suffix in _ASSET_TYPES]
    return [
        _route("/", page, "text/html"),
        *(_route(f"/page/{file.name}", file.read_bytes(), _ASSET_TYPES[file.suffix]) for file in assets),
    ]


def _route(path: str, content: bytes, media_type: str) -> Route:
    async def answer(http: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return Route(path, answer)
