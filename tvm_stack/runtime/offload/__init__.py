"""Running a model whose weights are partly in host memory, because its card is too small."""
