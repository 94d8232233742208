"""The longest text for which a traced program is right, which may be shorter than its config states."""

import contextlib
from typing import Any

import numpy as np
import sympy
import torch
from torch import fx

from tvm_stack.errors import UnsupportedModelError
from tvm_stack.frontend.decoder.evaluation import Evaluation, VariesError
from tvm_stack.frontend.decoder.token_axis import op_name, token_axes

VARIES_WITH_LENGTH = "it does not run the same ops for any number of tokens"
# Torch's own functions of sizes.
_IN_NUMPY = {"FloorDiv": np.floor_divide, "PythonMod": np.mod, "Min": np.minimum, "Max": np.maximum}


def traced_context(program: Any, context: int) -> int:
    """Tries each length on what the trace assumes and torch could not prove, such as that min(1, n) is 1.

    A model that cuts a buffer to the text's length takes another path for the very longest, so it loses that.
    """
    asserts = program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default)
    claims = [node.args[0].meta["val"].node for node in asserts if isinstance(node.args[0], fx.Node)]
    lengths = np.arange(2, context + 1)
    for claim in {claim.expr for claim in claims if claim.has_hint() and claim.expr.free_symbols}:
        holds = sympy.lambdify([*claim.free_symbols], claim, [_IN_NUMPY, "numpy"])(lengths)
        if not holds[:-1].all():
            raise UnsupportedModelError(VARIES_WITH_LENGTH)
        context = min(context, int(lengths[holds][-1]))
    return context


def context_within_tables(program: Any, context: int) -> int:
    """The longest text, up to `context`, whose positions all have a row. RoBERTa's first position is 2."""
    lookups = [
        node for node in program.graph.nodes if op_name(node) in ("embedding", "index_select", "gather")
    ]
    for token in (0, 1):  # one of them may be padding, which some models do not count
        evaluation = Evaluation(program, context, torch.full((context,), token, dtype=torch.int32))
        for node in lookups:
            with contextlib.suppress(VariesError):
                if (fitting := _tokens_that_fit(node, evaluation)) < 3:
                    raise UnsupportedModelError("one of its tables lacks the rows that even 3 tokens look up")
                if fitting < context:
                    return context_within_tables(program, fitting)
    return context


def _tokens_that_fit(lookup: fx.Node, evaluation: Evaluation) -> int:
    indices, axis = (
        (lookup.args[1], 0) if op_name(lookup) == "embedding" else (lookup.args[2], lookup.args[1])
    )
    rows, along = lookup.args[0].meta["val"].shape[axis], token_axes(indices.meta["val"])
    if not isinstance(rows, int) or len(along) != 1:
        return evaluation.length
    beyond = (evaluation.value(indices) >= rows).nonzero()[:, along[0]]
    return int(beyond.min()) if len(beyond) else evaluation.length
