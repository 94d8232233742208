"""An artifact's self-test, in whichever process has the device."""

import tvm_stack
from tvm_stack.artifact.reader import read_manifest


def run(artifact, device, **settings):
    with tvm_stack.load(artifact, device, max_batch=2, **settings) as model:
        from tvm_stack.selftest.run import self_test

        return self_test(model, artifact, read_manifest(artifact))
