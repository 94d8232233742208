"""Re-exports the op specs, which the files of `tune --candidates` import from here."""

from tvm_stack.ops import *  # noqa: F403
