"""Tensor parallelism: one graph into a graph for each rank."""
