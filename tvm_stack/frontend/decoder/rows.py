"""How a wrapper's language model is given a tower's rows, and a trace in which any token may be one."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class RowReading:
    """A row's first columns replace an embedding. Any others are further arguments, as a deep stack is."""

    placeholder: int  # the token that the wrapper sees in a row's place
    widths: tuple[int, ...]  # of the embedding, and then of each further tensor
    further: tuple[tuple[str, int | None], ...] = ()  # each argument's name, and its length if it is a list
    flags: tuple[str, ...] = ()  # the arguments that say which tokens are rows
    rotary_axes: int = 0
    counts_tokens: bool = False  # the plain positions come before those axes
    two_way: frozenset[bool] = frozenset()  # whether the layers in which adjacent rows see each other slide

    @property
    def width(self) -> int:
        return sum(self.widths)

    def examples(self, tokens: int) -> dict[str, torch.Tensor]:
        """What a trace takes beside the tokens. Each token has a row, which only some of them read."""
        rotary = {"rotary": torch.zeros(tokens, self.rotary_axes, dtype=torch.int32)}
        return (rotary if self.rotary_axes else {}) | {"rows": torch.zeros(tokens, self.width)}

    @contextlib.contextmanager
    def applied(self, model: Any, tokens: torch.Tensor, given: dict[str, Any]) -> Iterator[torch.Tensor]:
        """Yields the tokens to run the model on. Those past its vocabulary read their rows."""
        embed = model.get_input_embeddings()
        is_row = tokens >= len(embed.weight)

        def give_rows(_: Any, args: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            first, *others = given["rows"].split(self.widths, dim=1) if self.further else [given["rows"]]
            text, ids = options.get("inputs_embeds"), options.pop("input_ids", None)
            text = embed(ids) if text is None else text
            options["inputs_embeds"] = torch.where(is_row[None, :, None], first[None], text)
            for name, count in self.further:
                options[name] = others.pop(0) if count is None else [others.pop(0) for _ in range(count)]
            options |= dict.fromkeys(self.flags, is_row[None])
            if self.rotary_axes:
                plain = [torch.arange(tokens.shape[0], dtype=torch.int32)[None]] * self.counts_tokens
                options["position_ids"] = torch.cat([*plain, given["rotary"].t()])[:, None]
            return args, options

        with (
            model.get_decoder().register_forward_pre_hook(give_rows, with_kwargs=True),
            _AllTokens() if self.flags else contextlib.nullcontext(),
        ):
            yield torch.where(is_row, self.placeholder, tokens)


class _AllTokens(TorchFunctionMode):
    """`x[flags]` gives every token, and `x[flags] = new` keeps the new values of the flagged ones."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            x, (flags, *rest) = args[0], args[1] if isinstance(args[1], tuple) and args[1] else [args[1]]
            is_mask = isinstance(flags, torch.Tensor) and flags.dtype == torch.bool and flags.dim() == 2
            if is_mask and x.dim() == 3 and all(each == slice(None) for each in rest):
                if function is torch.Tensor.__getitem__:
                    return x.clone()[0]
                return x.copy_(torch.where(flags[..., None], args[2], x))
        return function(*args, **(kwargs or {}))
