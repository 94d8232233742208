"""An artifact's answer for one text. A device's own process can import this without torch."""

import numpy as np

import tvm_stack

# In a table of 700 rows, these have the first and last row of each piece.
TOKENS = [699, 0, 255, 256, 511, 512, 3, 600, 300]


def logprobs(artifact, device="cpu", tokens=TOKENS):
    with tvm_stack.load(artifact, device, max_context=16, max_batch=1, step_tokens=16) as model:
        return model.logprobs(tokens)


def save_logprobs(path, *arguments):
    np.save(path, logprobs(*arguments))
