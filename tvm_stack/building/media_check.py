"""Running a decoder's graph on a prompt with a tower's rows in it, beside the model's own forward pass."""

import numpy as np
import tvm

from tvm_stack.building.check import LOOSEST, TOLERANCE, StepInterpreter, largest_error
from tvm_stack.errors import UnsupportedModelError
from tvm_stack.frontend.decoder.source import SourceModel
from tvm_stack.frontend.tower.reading import ends_of, rotary_of
from tvm_stack.frontend.tower.source import Tower
from tvm_stack.ops import PAGE_SIZE
from tvm_stack.quant.interpreter import Array, layer_inputs
from tvm_stack.quant.store import Shifted

_TIED_SHARE = 0.02  # of the tokens, which may have gone to other experts after a near tie


def step_of(source: SourceModel, tower: Tower) -> dict[str, Array]:
    """The arguments of `layers` for the tower's first sample, as the engine would give them."""
    sample, reading = tower.samples[0], source.rows
    assert reading
    tokens, positions = sample.tokens.copy(), np.arange(len(sample.tokens))
    tokens[sample.places] = source.input_vocab_size + np.arange(len(sample.places))
    return {
        "tokens": tokens,
        "positions": positions,
        "lengths": np.full_like(positions, len(tokens)),
        "rotary": rotary_of(sample, reading.rotary_axes),
        "ends": ends_of(sample) if tower.reading.two_way else positions,
        "media": tower.rows(sample),
    }


def check_rows(mod: tvm.IRModule, source: SourceModel, tower: Tower, text_error: float) -> float:
    """The largest error of a token's logits, over their spread. `text_error` is what text alone showed."""
    if (count := len(tower.samples[0].tokens)) > source.max_context:
        raise UnsupportedModelError(f"its smallest input takes {count} tokens, more than its context")
    expected, step = tower.logits(), step_of(source, tower)
    interpreter = StepInterpreter(Shifted(source))
    pages = np.arange(-(-count // PAGE_SIZE))[None]
    interpreter.plan = [step["positions"], np.zeros(count, np.int32), pages, step["ends"]]
    with interpreter.running(mod, opt_level=0) as vm:
        states = vm["layers"](*layer_inputs(mod, **step))
        ours = vm["head"](tvm.runtime.tensor(np.arange(count, dtype=np.int32)), *states).numpy()
    errors = np.array([largest_error(*pair) for pair in zip(ours, expected, strict=True)])
    error = float(np.quantile(errors, 1 - _TIED_SHARE * interpreter.met_near_tie))
    # A model that amplifies its own rounding errors does so for text too.
    if not error <= (allowed := min(max(TOLERANCE, 20 * text_error), LOOSEST)):
        raise UnsupportedModelError(
            f"with its rows in a prompt, the logits differ from Transformers' by {error:.2g} of their "
            f"spread, where {allowed:.2g} is allowed"
        )
    return error
