"""Reading a layer's window off the mask function that Transformers would apply."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from tvm_stack.errors import UnsupportedModelError
from tvm_stack.frontend.decoder.evaluation import Evaluation, VariesError

_WHOLE = (Ellipsis, slice(None), slice(0, None))


class Window(NamedTuple):
    size: int = 0  # tokens; 0 for plain causal attention
    chunked: bool = False  # it does not slide, but starts again at each multiple of its size

    def shows(self, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        if not self.size:
            return key <= query
        return (key <= query) & (
            key >= (query - query % self.size if self.chunked else query + 1 - self.size)
        )


CAUSAL = Window()
IRREGULAR = "its attention mask is neither causal nor a causal window or chunk"


class Mask:
    """Stands in for the mask tensor on its way from the model to the attention function."""

    def __init__(self, mask_function: Callable[..., Any], attention_mask: Any = None, **_: object) -> None:
        self.function, self.padding = mask_function, attention_mask
        # The traced tensors that shape it: the padding, and such as each token's image, or -1 for text.
        self.tensors = _tensors_in((attention_mask, mask_function))

    def __getitem__(self, index: Any) -> "Mask":
        parts = index if isinstance(index, tuple) else [index]
        if not all(isinstance(part, slice | type(Ellipsis)) and part in _WHOLE for part in parts):
            raise TypeError("a Mask can only be taken whole")
        return self


def _tensors_in(value: Any) -> list[torch.Tensor]:
    """Through tuples, lists and the closures of functions."""
    if isinstance(value, torch.Tensor):
        return [value]
    cells = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
    parts = value if isinstance(value, tuple | list) else [cell for cell in cells if cell is not value]
    return [tensor for part in parts for tensor in _tensors_in(part)]


def is_mask_misuse(error: Exception) -> bool:
    """Whether a model failed because it took the stand-in for a tensor."""
    return isinstance(error, AttributeError | TypeError) and bool(re.search(r"\bMask\b", str(error)))


class _Replacing(TorchFunctionMode):
    def __init__(self, by_id: dict[int, torch.Tensor]) -> None:
        super().__init__()
        self._by_id = by_id

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(lambda arg: self._by_id.get(id(arg), arg), (args, kwargs or {}))
        return function(*args, **kwargs)


@functools.lru_cache(maxsize=8)
def window_of(mask: Mask, nodes: tuple[fx.Node, ...], program: Any, context: int) -> Window:
    """It probes the whole context, which no short check reaches. `nodes` make the mask's tensors."""
    try:
        real = {id(x): _uniform(node, program, context) for x, node in zip(mask.tensors, nodes, strict=True)}
        with _Replacing(real):
            zero = torch.zeros((), dtype=torch.long)
            window = probe_window(functools.partial(mask.function, zero, zero), context)
    except Exception as error:  # its tensors vary, or it reaches those of the traced batch in some other way
        raise UnsupportedModelError("its attention mask depends on more than positions") from error
    if mask.padding is not None and not real[id(mask.padding)].all():
        raise UnsupportedModelError("its attention mask hides every token")
    if window is None:
        raise UnsupportedModelError(IRREGULAR)
    return window


def probe_window(shows: Callable[[torch.Tensor, torch.Tensor], Any], context: int) -> Window | None:
    """`shows(query, key)` takes one position and all positions, in either order. None if no window fits."""
    keys = torch.arange(context)

    def seen(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(shows(query, key)).expand(context)

    size = int(seen(keys, keys[0]).sum())  # the tokens that see the first one
    if not size:
        return None
    window = Window(size, size > 1 and int(seen(keys[size], keys).sum()) == 1) if size < context else CAUSAL
    queries = keys[edge_queries(window, context)]
    return window if all(torch.equal(seen(x, keys), window.shows(x, keys)) for x in queries) else None


def edge_queries(window: Window, context: int) -> list[int]:
    """The positions at which a mask that only seems to be this window is likeliest to differ from it."""
    edges = [window.size, 2 * window.size, *(2**power for power in range(context.bit_length()))]
    near = {*range(8), *(edge + step for edge in edges for step in (-1, 0, 1)), context - 1}
    return sorted(query for query in near if 0 <= query < context)


def _uniform(node: fx.Node, program: Any, context: int) -> torch.Tensor:
    """Its value for the longest text. Raises unless it holds one number throughout, for short texts too."""
    values = [Evaluation(program, tokens).value(node) for tokens in (2, 3, context)]
    if not all((value == values[0].ravel()[0]).all() for value in values):
        raise VariesError(node.name)
    return values[-1]
