"""Importing a language model, by tracing its own Transformers code."""
