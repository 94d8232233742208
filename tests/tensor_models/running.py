"""For the process of an emulated device too, which is then spared the import of torch."""

import tvm_stack


def run(artifact, cases, device="cpu"):
    with tvm_stack.load(artifact, device, threads=1) as model:
        return [model.run(inputs) for inputs in cases]
