"""What an image classifier's artifact keeps beside its graph."""

from typing import Literal

import msgspec

from tvm_stack.artifact.pictures import PictureRecipe


class ClassifierInfo(msgspec.Struct, frozen=True):
    """The recipe makes the model's one input, and its output `logits` is [batch, labels]."""

    labels: tuple[str, ...]
    activation: Literal["softmax", "sigmoid"]
    picture: PictureRecipe
