"""A loaded tensor model, as Python programs use it."""

import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.tensors import TensorInfo
from tvm_stack.engine.encoder import Encoder, Text
from tvm_stack.engine.settings import EngineSettings
from tvm_stack.engine.tensor_inputs import Array, check_inputs
from tvm_stack.engine.tensor_loop import Job, Rows, TensorEngine
from tvm_stack.errors import RequestError
from tvm_stack.runtime.tensor_step import TensorStep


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
        settings: EngineSettings | None = None,
    ) -> None:
        self.name = name
        self.folder = folder
        self.info = info
        self.inputs = info.inputs
        self.outputs = info.outputs
        self.summary = step.summary
        # These two, and `_job`, are shared with the server, and are no part of the public interface.
        self._engine = TensorEngine(step, info, settings or EngineSettings())
        # Also runs at exit: the interpreter must not shut down under a thread that is in native code.
        weakref.finalize(self, self._engine.close)
        self._encoder = None if info.encoder is None else Encoder(info, folder, self._engine)

    def run(self, inputs: Mapping[str, object]) -> dict[str, Array]:
        """Every output by name. An input is a NumPy array, a torch tensor or nested lists."""
        (outputs,) = self._engine.wait([self._job(inputs)])
        return {spec.name: output for spec, output in zip(self.outputs, outputs, strict=True)}

    def embed(
        self, texts: str | Sequence[Text], *, dimensions: int | None = None, truncate: bool = False
    ) -> NDArray[np.float32]:
        """[len(texts), width] for strings or lists of token ids; [width] for one string.

        `dimensions` keeps the start of each vector. `truncate` cuts a text that is too long for the model.
        """
        if self._encoder is None:
            raise RequestError(
                f"{self.name} is not a sentence encoder: its build found no tokenizer, or no way from its "
                "outputs to an embedding. Use `run`.",
                "texts",
            )
        encoder = self._encoder
        encoder.check_dimensions(dimensions)
        limit = encoder.max_tokens if truncate else None
        tokens = encoder.tokenize([texts] if isinstance(texts, str) else texts, "texts", limit)
        vectors = np.empty((len(tokens), dimensions or encoder.width), np.float32)
        for places, jobs in encoder.rounds(tokens):
            vectors[places] = encoder.finish(self._engine.wait(jobs), dimensions)
        return vectors[0] if isinstance(texts, str) else vectors

    def close(self) -> None:
        """Free the device. Waiting and later requests raise `GenerationError`."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _job(self, inputs: Mapping[str, object]) -> Job:
        arrays = check_inputs(self.info, inputs)
        if self._engine.max_batch == 1:
            return Job(arrays, Rows(), None)
        return Job(arrays, Rows(), tuple(array.shape[1:] for array in arrays), len(arrays[0]))
