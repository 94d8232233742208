"""Kernels for the ops that we do not own: what the default schedules of all targets share."""

import tvm_ffi

from tvm_stack.errors import BuildError

tvm_ffi.register_error("BuildError", BuildError)  # so that a refusal keeps its type on its way out of a pass
