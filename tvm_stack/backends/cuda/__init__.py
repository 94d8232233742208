"""CUDA libraries."""
