"""An image classifier: from a picture to its input, and from its logits to labels."""

import os
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.classifier import ClassifierInfo
from tvm_stack.artifact.tensors import TensorInfo
from tvm_stack.engine.chat.attachments import Attachment
from tvm_stack.engine.media.files import read_file
from tvm_stack.engine.media.limits import MediaLimits
from tvm_stack.engine.media.picture_files import DECODING, decoded, opened
from tvm_stack.engine.media.pixels import pixel_values
from tvm_stack.engine.tensor.inputs import Array, check_inputs
from tvm_stack.errors import RequestError

TOP_K = 5


class Label(NamedTuple):
    label: str
    score: float  # a probability


class Classifier:
    def __init__(self, info: TensorInfo, classifier: ClassifierInfo, limits: MediaLimits) -> None:
        self.labels, self.limits = classifier.labels, limits
        self._info, self._classifier = info, classifier
        self._output = [spec.name for spec in info.outputs].index("logits")

    def given(self, picture: Any) -> tuple[Any, str]:
        """The content of what a Python caller gave, and its name."""
        if isinstance(picture, str | os.PathLike):
            return read_file(picture, "image", self.limits, "picture"), repr(os.fspath(picture))
        return Attachment("image", picture, "picture").content(self.limits), "picture"

    def inputs(self, content: Any, field: str) -> list[Array]:
        """`content` is a file's bytes, or a PIL image."""
        picture = opened(content, self.limits, field)
        with DECODING:
            values = pixel_values(self._classifier.picture, decoded(picture, field))
        return check_inputs(self._info, {self._info.inputs[0].name: values})

    def probabilities(self, outputs: list[Array]) -> NDArray[np.float64]:
        (logits,) = outputs[self._output].astype(np.float64)
        if self._classifier.activation == "sigmoid":
            return np.exp(-np.logaddexp(0, -logits))
        return np.exp(logits - np.logaddexp.reduce(logits))

    def likeliest(self, probabilities: NDArray[np.float64], top_k: int) -> list[Label]:
        order = np.argsort(-probabilities, kind="stable")[:top_k]
        return [Label(self.labels[index], float(probabilities[index])) for index in order]


def check_top_k(top_k: object) -> None:
    if type(top_k) is not int or top_k < 1:
        raise RequestError(f"top_k must be a whole number from 1, but is {top_k!r:.40}.", "top_k")
