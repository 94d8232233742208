"""GPTQ, AWQ, FP8, FP4 and compressed-tensors checkpoints, as the float matrices that they stand for."""
