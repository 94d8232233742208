"""How much a build calibrates. It goes by the model alone, since any machine should do the same work."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tvm_stack.artifact.weights import Weight

# The most parameters for each count of tokens. Time follows their product, and memory the parameters.
_TOKENS_UP_TO = {2 * 10**9: 2048, 45 * 10**8: 1024, 9 * 10**9: 512}


class Effort(NamedTuple):
    tokens: int  # 0 means no calibration
    note: str | None = None  # tells the user what was chosen, and what else they can ask for


def default_effort(fitted: Sequence[Weight], weights: Sequence[Weight], predicts_text: bool) -> Effort:
    """For a build that was told nothing of calibration. `fitted` are those of `weights` that it can round."""
    if not any(weight.format.bits < 8 for weight in fitted):
        return Effort(0)
    if not predicts_text:
        return Effort(0, "Not calibrating, since the model cannot predict a sample text. --calibrate would.")
    parameters = sum(math.prod(weight.shape) for weight in weights)
    if tokens := next((count for most, count in _TOKENS_UP_TO.items() if parameters <= most), 0):
        return Effort(tokens, "Calibrating briefly. --no-calibrate is quicker, and --calibrate loses less.")
    return Effort(
        0,
        f"Not calibrating, since the model has over {max(_TOKENS_UP_TO) // 10**9} billion parameters. "
        "--calibrate loses less, and takes several times as long.",
    )
