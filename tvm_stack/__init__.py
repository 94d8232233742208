"""Compile a model with Apache TVM into one portable artifact, and serve it."""

from tvm_stack.api import build, bundle, load, tune
from tvm_stack.errors import TvmStackError
from tvm_stack.version import __version__

__all__ = ["TvmStackError", "__version__", "build", "bundle", "load", "tune"]
