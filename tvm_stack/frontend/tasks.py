"""What a model is built for, where its files do not say."""

from typing import Literal

# `tensor` is one forward pass, which takes and gives tensors.
Task = Literal["generate", "embed", "rerank", "tensor"]
