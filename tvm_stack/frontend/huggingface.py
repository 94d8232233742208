"""Import a Hugging Face decoder, or say why it cannot be reproduced."""

import tvm

from tvm_stack.errors import UnsupportedModelError
from tvm_stack.frontend.source import SourceModel
from tvm_stack.frontend.to_relax import Precision, to_relax
from tvm_stack.frontend.trace import trace


def import_decoder(source: SourceModel, precision: Precision) -> tvm.IRModule:
    try:
        module = to_relax(source, *trace(source), precision)
        source.require_tensors()
    except UnsupportedModelError as error:
        raise refusal(source, str(error)) from error
    return module


def refusal(source: SourceModel, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"Cannot build {source.location.source.model} ({source.config.model_type}): {reason}."
    )
