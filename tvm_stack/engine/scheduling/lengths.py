"""What it means for a request that a model's RoPE depends on the length of the text.

Transformers' `generate` reads a prompt in one pass, so all its tokens are rotated for the prompt's length,
and each later token for the length up to itself. Keys are the same only between lengths of one regime.
"""

import sys

from tvm_stack.artifact.manifest import LengthRule


def regime_end(rule: LengthRule | None, length: int) -> int:
    """The longest text that is rotated like one of this length. It also names their regime."""
    if rule and length <= rule.threshold:
        return rule.threshold
    return length if rule and rule.gradual else sys.maxsize


def recomputed_after(rule: LengthRule | None, length: int) -> int:
    """The most tokens that a text which was read at this length may have before it is read again."""
    return rule.threshold if rule and rule.recomputes and length <= rule.threshold else sys.maxsize
