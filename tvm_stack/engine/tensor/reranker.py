"""Scoring documents against a query. Each pair is a text to an encoder whose embedding is one number."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tvm_stack.artifact.tensors import TensorInfo
from tvm_stack.engine.tensor.encoder import Encoder, in_order
from tvm_stack.engine.tensor.inputs import Array
from tvm_stack.engine.tensor.loop import TensorEngine
from tvm_stack.engine.tensor.pair_text import Pair, PairText
from tvm_stack.errors import RequestError


class Ranked(NamedTuple):
    index: int  # type: ignore[assignment]  # the document's place in the request, under the name of every API
    score: float
    truncated: bool  # the query or the document was cut to fit


class Reranker(Encoder):
    text: PairText
    _gives = "a score"

    def __init__(self, info: TensorInfo, folder: Path, engine: TensorEngine) -> None:
        super().__init__(info, folder, engine, PairText)

    def pairs(
        self, query: str, documents: Sequence[str], keep: int | None, keeps_end: bool | None = None
    ) -> Iterator[Pair]:
        """Each is cut to `keep` tokens. Without `keep`, one that is too long is refused."""
        if isinstance(documents, str) or not isinstance(documents, Sequence | np.ndarray):
            message = f"documents must be a list of strings, but is of type {type(documents).__name__}."
            raise RequestError(message, "documents")
        keeps_end = self._settings.keeps_end if keeps_end is None else keeps_end
        for index, pair in enumerate(self.text.pairs(query, documents, keep, keeps_end)):
            self._check_ids(pair.tokens[:, 0].tolist(), f"documents[{index}]")
            yield pair

    def ranked(
        self,
        results: Sequence[list[Array]],
        places: list[int],
        cut: Sequence[bool],
        top_n: int | None,
        raw: bool,
    ) -> list[Ranked]:
        """The best first, from the results and the places of `jobs`. `raw` leaves the activation out."""
        assert self._settings.pairs
        logits = scores = in_order(results, places, 1)[:, 0].astype(np.float64)
        if not raw and (activation := self._settings.pairs.activation) != "identity":
            scores = np.tanh(logits) if activation == "tanh" else np.exp(-np.logaddexp(0, -logits))
        order = np.argsort(-logits, kind="stable")[:top_n].tolist()  # a sigmoid rounds large logits alike
        return [Ranked(index, float(scores[index]), cut[index]) for index in order]
