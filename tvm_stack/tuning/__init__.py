"""Searching for faster kernels by measurement."""
