"""The specs, where the files of `tune --candidates` import them from."""

from tvm_stack.ops import *  # noqa: F403
