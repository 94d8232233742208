"""A prompt with one picture or sound, and what a wrapper gives its language model for it."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from tvm_stack.artifact.tensors import TensorSpec
from tvm_stack.engine.media.tower_inputs import DTYPES, GRID, MASK, POSITIONS, VALUES, tower_input
from tvm_stack.errors import UnsupportedModelError

_SLACK = 1e-4  # between a recipe's values and its processor's, over their size; the recipe has its own check


@dataclass(frozen=True, eq=False)
class Sample:
    """`arguments` are the processor's. The rest is what the run side's recipe makes of the same input."""

    arguments: dict[str, Any]
    placeholder: int  # the token that each row stands in for
    values: NDArray[np.float32]
    grid: tuple[int, int] | None  # None if the values are pieces of one size, such as tiles
    frames: int = 0
    offsets: NDArray[np.int32] | None = None  # as `Media` has them

    @property
    def tokens(self) -> NDArray[np.int64]:
        return self.arguments["input_ids"][0].numpy()

    @property
    def places(self) -> NDArray[np.int64]:
        return np.flatnonzero(self.tokens == self.placeholder)

    @functools.cached_property
    def inputs(self) -> dict[str, tuple[torch.Tensor | None, NDArray[Any]]]:
        """What the run side can give a tower, each with the processor's tensor that is equal to it."""
        found: dict[str, Any] = {GRID: (None, np.zeros(self.grid, DTYPES[GRID]))} if self.grid else {}
        for name, rank in ((VALUES, self.values.ndim), (POSITIONS, 2), (MASK, 2)):
            for tensor in self._tensors(per_token=False).values():
                shape = _at_rank(tuple(tensor.shape), rank)
                if (
                    shape
                    and tensor.is_floating_point() == (name == VALUES)
                    and self._gives(name, tensor, shape)
                ):
                    found[name] = tensor, tensor.numpy().astype(DTYPES[name], copy=False).reshape(shape)
        if VALUES not in found:
            raise UnsupportedModelError("its processor lays its values out in a way that is not followed")
        return found

    def _gives(self, name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> bool:
        if name == POSITIONS and (not self.grid or shape[1] != 2 or self.values.ndim != 2):
            return False
        try:
            ours = tower_input(
                TensorSpec(name, DTYPES[name], shape), self.values, self.grid or (1, 1), self.frames
            )
        except ValueError:  # it does not fit
            return False
        theirs = tensor.numpy().reshape(shape)
        if name != VALUES:
            return bool(np.array_equal(ours, theirs) and (name != MASK or self.frames))
        return bool(np.abs(ours - theirs).mean() <= _SLACK * max(np.abs(theirs).max(), 1))

    def first(self, count: int) -> Self:
        """The same with only so many of its pieces, and their tokens."""
        pieces, places = len(self.values), self.places
        kept = np.ones(len(self.tokens), bool)
        kept[places[len(places) // pieces * count - 1] + 1 : places[-1] + 1] = False
        changed = {name: x[:, kept] for name, x in self._tensors(per_token=True).items()}
        for name, x in self._tensors(per_token=False).items():
            if axes := [axis for axis, size in enumerate(x.shape[:2]) if size == pieces]:
                changed[name] = x.narrow(axes[0], 0, count).contiguous()
        return replace(self, arguments=self.arguments | changed, values=self.values[:count])

    def _tensors(self, per_token: bool) -> dict[str, torch.Tensor]:
        tensors = {name: x for name, x in self.arguments.items() if isinstance(x, torch.Tensor)}
        of_tokens = ("input_ids", "attention_mask")
        return {
            name: x
            for name, x in tensors.items()
            if (name in of_tokens or name.endswith("type_ids")) == per_token
        }


def _at_rank(shape: tuple[int, ...], rank: int) -> tuple[int, ...] | None:
    """Without its leading axes of 1."""
    return shape[-rank:] if len(shape) >= rank and set(shape[:-rank]) <= {1} else None


class _Reached(BaseException):
    """Ends a forward pass, whose code may catch ordinary errors."""


@contextlib.contextmanager
def decoder_call(model: Any, stops: bool) -> Iterator[dict[str, Any]]:
    """Yields the arguments of the language model, once a pass within it has got there. It may end there."""
    seen: dict[str, Any] = {}

    def take(_: Any, args: Any, options: dict[str, Any]) -> None:
        seen.update(options)
        if stops:
            raise _Reached

    try:
        with model.get_decoder().register_forward_pre_hook(take, with_kwargs=True):
            with contextlib.suppress(_Reached):
                yield seen
    finally:
        for module in model.modules():  # M-RoPE leaves a prompt's offset behind for the next pass
            if hasattr(module, "rope_deltas"):
                module.rope_deltas = None
    if seen.get("inputs_embeds") is None:
        raise UnsupportedModelError("its language model is not given embeddings with the rows among them")
