"""The bodies of /v1/rerank, which vLLM and llama.cpp take from Jina and Cohere.

As in llama.cpp, `texts` in place of `documents` asks for the shape of Text Embeddings Inference.
"""

import secrets
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from tvm_stack.engine.tensor.pair_text import Pair
from tvm_stack.engine.tensor.reranker import Ranked, Reranker
from tvm_stack.errors import RequestError
from tvm_stack.server.kserve.protocol import Answer
from tvm_stack.server.openai.embeddings import MAX_INPUTS, TruncatingBody
from tvm_stack.server.parsing import Neutral
from tvm_stack.server.pieces import Later, pieces_of
from tvm_stack.server.responses import Json

RERANK_PATHS = ("/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking", "/reranking")


class RerankBody(TruncatingBody, kw_only=True):
    # These fields are from vLLM and hosted services.
    neutral: ClassVar[Neutral] = {
        **dict.fromkeys(("max_tokens_per_doc", "max_tokens_per_query", "max_chunks_per_doc", "top_k"), ()),
        **dict.fromkeys(("instruction", "chat_template", "chat_template_kwargs", "mm_processor_kwargs"), ()),
        **dict.fromkeys(("activation", "softmax", "normalize"), ()),
        "rank_fields": (["text"],),
        "truncation": (True,),
    }

    query: str
    documents: list[str | dict[str, Any]] | None = None
    texts: list[str] | None = None
    top_n: int = 0  # 0 is all
    truncate: bool = True
    use_activation: bool = True
    raw_scores: bool = False
    return_documents: bool = True
    return_text: bool = False

    @property
    def is_raw(self) -> bool:
        return self.raw_scores or not self.use_activation

    def strings(self) -> list[Any]:
        """A document is a string, or an object with only `text`."""
        if (self.documents is None) == (self.texts is None):
            raise RequestError(
                "Give the query's documents in exactly one of documents and texts.", "documents"
            )
        given = self.documents or self.texts or []
        if not 1 <= len(given) <= MAX_INPUTS:
            raise RequestError(f"There are {len(given)} documents; give 1 to {MAX_INPUTS}.", "documents")
        return [x["text"] if isinstance(x, dict) and x.keys() == {"text"} else x for x in given]


def tokenize(body: RerankBody, reranker: Reranker, proceed: Callable[[], None]) -> list[Pair]:
    """Checks all of the request. `proceed` may raise to stop the work."""
    if body.top_n < 0:
        raise RequestError(f"top_n must be 1 or more, or 0 for all, but is {body.top_n}.", "top_n")
    pairs = []
    for pair in reranker.pairs(body.query, body.strings(), *body.cut(reranker.max_tokens)):
        proceed()
        pairs.append(pair)
    return pairs


def write_response(model: str, body: RerankBody, ranked: Sequence[Ranked], tokens: int) -> Answer:
    documents = body.strings()

    def entry(each: Ranked) -> Json:
        text, cut = {"text": documents[each.index]}, {"truncated": True} if each.truncated else {}
        if body.texts is not None:
            return {"index": each.index, "score": each.score, **(text if body.return_text else {}), **cut}
        document = {"document": text} if body.return_documents else {}
        return {"index": each.index, **document, "relevance_score": each.score, **cut}

    results, usage = Later(map(entry, ranked), 1), {"prompt_tokens": tokens, "total_tokens": tokens}
    whole = {"id": f"rerank-{secrets.token_hex(16)}", "object": "list", "model": model, "usage": usage}
    value = whole | {"results": results} if body.texts is None else results
    return Answer(pieces_of(value), {"content-type": "application/json"})
