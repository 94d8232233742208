"""Kernels that a language model proposes: `tvmstack tune --propose`."""
