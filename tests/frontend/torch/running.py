"""For the process of an emulated device too, which is then spared the import of torch."""

import tvm_stack
from tvm_stack.errors import RequestError


def run(artifact, cases, device="cpu"):
    with tvm_stack.load(artifact, device, threads=1) as model:
        return [model.run(inputs) for inputs in cases]


def outcomes(artifact, cases, device="cpu"):
    """The outputs for each case, or the error that refuses it."""
    found = []
    with tvm_stack.load(artifact, device, threads=1) as model:
        for inputs in cases:
            try:
                found.append(model.run(inputs))
            except RequestError as error:
                found.append(str(error))
    return found
