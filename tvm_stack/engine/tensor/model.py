"""A loaded tensor model, as Python programs use it."""

import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from tvm_stack.artifact.provenance import Provenance
from tvm_stack.artifact.tensors import TensorInfo
from tvm_stack.engine.settings import POOLINGS, EngineSettings
from tvm_stack.engine.tensor.classifier import TOP_K, Classifier, Label, check_top_k
from tvm_stack.engine.tensor.encoder import Encoder, Text, in_order
from tvm_stack.engine.tensor.inputs import Array, check_inputs
from tvm_stack.engine.tensor.jobs import Job, Rows
from tvm_stack.engine.tensor.loop import TensorEngine
from tvm_stack.engine.tensor.reranker import Ranked, Reranker
from tvm_stack.errors import RequestError
from tvm_stack.runtime.tensor.memory import StepMemory
from tvm_stack.runtime.tensor.step import TensorStep


class TensorModel:
    """Any number of threads may call it at once; where `info.batched`, their requests share steps.

    Its methods raise `RequestError` for bad input before anything runs, and `GenerationError` if a valid
    request fails.
    """

    def __init__(
        self,
        step: TensorStep,
        info: TensorInfo,
        folder: Path,
        name: str,
        settings: EngineSettings,
        memory: StepMemory,
    ) -> None:
        self.name = name
        self.provenance: Provenance | None = None  # set by loading
        self.folder = folder
        self.inputs = info.inputs
        self.outputs = info.outputs
        self.summary = step.summary
        # These, and `_job`, are shared with the server, and are no part of the public interface.
        self._engine = TensorEngine(step, info, settings, memory)
        # Also runs at exit: the interpreter must not shut down under a thread that is in native code.
        weakref.finalize(self, self._engine.close)
        self.info = _with_pooling(info, name, settings.pooling)
        encoder = self.info.encoder
        self._reranker = Reranker(self.info, folder, self._engine) if encoder and encoder.pairs else None
        self._encoder = Encoder(self.info, folder, self._engine) if encoder and not encoder.pairs else None
        self._reader = self._encoder or self._reranker
        self._classifier = Classifier(info, info.classifier, settings.limits) if info.classifier else None
        self._no_encoder = (  # the reason, if there is no encoder
            f"{name} is a reranker, which scores documents against a query and gives no embeddings."
            if self._reranker
            else f"{name} has no modules.json to say how its tokens are pooled into an embedding. Give "
            f"--pooling the one that it was trained for: {', '.join(POOLINGS)}."
            if info.encoder
            else f"{name} is not a sentence encoder: its build found no tokenizer, or no way from its "
            "outputs to an embedding of text."
        )

    def run(self, inputs: Mapping[str, object]) -> dict[str, Array]:
        """Every output by name. An input is a NumPy array, a torch tensor or nested lists."""
        (outputs,) = self._engine.wait([self._job(check_inputs(self.info, inputs))])
        return {spec.name: output for spec, output in zip(self.outputs, outputs, strict=True)}

    def embed(
        self,
        texts: str | Sequence[Text],
        *,
        dimensions: int | None = None,
        truncate: bool = False,
        prompt_name: str | None = None,
    ) -> NDArray[np.float32]:
        """[len(texts), width] for strings or lists of token ids; [width] for one string.

        `dimensions` keeps the start of each vector. `truncate` cuts a text that is too long for the model.
        `prompt_name` puts one of the checkpoint's prompts, such as "query", before each text.
        """
        if (encoder := self._encoder) is None:
            raise RequestError(f"{self._no_encoder} For tensors, use `run`.", "texts")
        width, limit = encoder.width(dimensions), encoder.max_tokens if truncate else None
        listed = [texts] if isinstance(texts, str) else texts
        tokens = list(encoder.tokenize(listed, "texts", limit, prompt_name=prompt_name))
        jobs, places = encoder.jobs(tokens, dimensions)
        vectors = in_order(self._engine.wait(jobs), places, width)
        return vectors[0] if isinstance(texts, str) else vectors

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        truncate: bool = True,
        raw_scores: bool = False,
    ) -> list[Ranked]:
        """The best documents first, each with its `index`, its `score`, and whether it was `truncated`.

        Without `truncate`, a pair that is too long is refused. `raw_scores` leaves out the model's sigmoid.
        """
        if (reranker := self._reranker) is None:
            raise RequestError(
                f"{self.name} is not a reranker. If it was trained as one, build it with --task rerank.",
                "query",
            )
        if top_n is not None and (type(top_n) is not int or top_n < 1):
            raise RequestError(f"top_n must be a whole number from 1 on, but is {top_n!r:.40}.", "top_n")
        pairs = list(reranker.pairs(query, documents, reranker.max_tokens if truncate else None))
        jobs, places = reranker.jobs([pair.tokens for pair in pairs], None)
        cut = [pair.truncated for pair in pairs]
        return reranker.ranked(self._engine.wait(jobs), places, cut, top_n, raw_scores)

    def tokenize(self, text: str) -> list[int]:
        """The token ids that `embed` reads for a text, or for a reranker those of the text by itself."""
        if self._reader is None:
            raise RequestError(self._no_encoder, "text")
        return self._reader.text.tokenize(text, framed=True)

    def classify(self, picture: Any, *, top_k: int = TOP_K) -> list[Label]:
        """The likeliest labels, for a path, a file's bytes or a PIL image."""
        if (classifier := self._classifier) is None:
            raise RequestError(f"{self.name} is not an image classifier. For tensors, use `run`.", "picture")
        check_top_k(top_k)
        (outputs,) = self._engine.wait([self._job(classifier.inputs(*classifier.given(picture)))])
        return classifier.likeliest(classifier.probabilities(outputs), top_k)

    def close(self) -> None:
        """Free the device. Waiting and later requests raise `GenerationError`."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _job(self, arrays: list[Array]) -> Job:
        """The arrays must have been checked."""
        if self.info.most_rows == 1 or not (rows := len(arrays[0])):
            return Job(arrays, Rows(), None)
        return Job(arrays, Rows(), tuple(array.shape[1:] for array in arrays), rows, rows)


def _with_pooling(info: TensorInfo, name: str, pooling: str | None) -> TensorInfo:
    """An encoder that states no pooling is one only if the user names it."""
    if info.encoder and not info.encoder.pooling:
        return replace(info, encoder=replace(info.encoder, pooling=pooling) if pooling else None)
    own = info.encoder.pooling if info.encoder and not info.encoder.pairs else None
    if pooling and pooling != own:
        problem = f"has its own pooling, {own}" if own else "is no sentence encoder"
        raise RequestError(f"{name} {problem}, so --pooling does not apply. Leave it out.", "pooling")
    return info
