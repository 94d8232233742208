"""Finding the layout of a picture's tokens in what a processor wrote for several pictures."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tvm_stack.artifact.pictures import Layout
from tvm_stack.engine.media.geometry import Plan
from tvm_stack.engine.media.layout import labels, text_of

_Label = tuple[str, dict[str, int]]  # with the numbers of its tile or cell


def layout_of(placeholder: str, row_token: str, samples: Sequence[tuple[Plan, str]]) -> Layout | None:
    """None unless one layout gives every sample's text."""
    plan, text = samples[0]
    rows, found = text.count(row_token) // plan.count, defaultdict[str, list[_Label]](list)
    if not rows:
        return None
    for plan, text in samples:
        *before, end = text.split(row_token)
        for (kind, numbers), label in zip(labels(plan), before[::rows], strict=False):
            found[kind].append((label, numbers))
    fields: dict[str, Any] = {kind: _pattern(each) for kind, each in found.items()}
    layout = Layout(placeholder, row_token, rows, end=end, **fields)
    return layout if all(text_of(layout, plan) == text for plan, text in samples) else None


def _pattern(samples: list[_Label]) -> str:
    """The first label, with a name for each of its numbers that changes as that of the cell does."""
    parts = re.split(r"(\d+)", samples[0][0].replace("$", "$$"))
    for place in range(len(parts) // 2):
        written = [(re.findall(r"\d+", label)[place:][:1], numbers) for label, numbers in samples]
        if any(digits != written[0][0] for digits, _ in written):
            names = (name for name in samples[0][1] if all(d == [str(n[name])] for d, n in written))
            parts[2 * place + 1] = "${" + next(names, "") + "}"
    return "".join(parts)
